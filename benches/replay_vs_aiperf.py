#!/usr/bin/env python3
"""Measures `terrace replay` beside aiperf on scripted servers, and runs aiperf on `terrace serve`.

    cargo build --release --bins --examples
    benches/replay_vs_aiperf.py --aiperf PATH/TO/aiperf

It exits with status 1 if a target is missed. To read a trace, aiperf needs the whole model in the
Hugging Face cache: `hf download HuggingFaceTB/SmolLM2-135M-Instruct`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# What `terrace serve` runs, and whose tokenizer aiperf uses. The scripted server counts words.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE = Path(__file__).parent.parent / "traces/samples/chat.jsonl"

Json = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """A closed loop of streamed chat requests."""

    concurrency: int
    output_tokens: int
    input_tokens: int = 128


@dataclass(frozen=True)
class Tools:
    build: Path
    aiperf_path: str

    @contextmanager
    def mock(self, first_ms: int, gap_ms: int) -> Iterator[str]:
        """Runs a scripted server, which ends when its stdin is closed, and gives its address."""
        command = [str(self.build / "examples/mock_server"), str(first_ms), str(gap_ms)]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as server:
            assert server.stdout is not None
            yield server.stdout.readline().strip()

    @contextmanager
    def serve(self) -> Iterator[str]:
        """Runs `terrace serve` under the scripted server's model name, and gives its address."""
        flags = f"serve {MODEL} --port 0 --served-model-name mock".split()
        with subprocess.Popen(
            [self.build / "terrace", *flags], stdout=subprocess.PIPE, text=True
        ) as server:
            assert server.stdout is not None
            try:
                address = re.search(r"http://\S+", server.stdout.readline())
                yield address[0] if address else sys.exit("terrace serve did not start")
            finally:
                server.terminate()

    def terrace(self, url: str, flags: str) -> Json:
        command = [str(self.build / "terrace"), "replay", "--url", url, "--json"]
        report: Json = json.loads(run([*command, "--endpoint", "chat", *flags.split()]))
        if report["failed"]:
            sys.exit(f"terrace had failures: {report['error_examples']}")
        return report

    def terrace_loop(self, url: str, shape: Shape, requests: int) -> Json:
        return self.terrace(
            url,
            f"--isl {shape.input_tokens} --osl {shape.output_tokens} "
            f"--concurrency {shape.concurrency} --requests {requests}",
        )

    def aiperf_loop(self, url: str, shape: Shape, requests: int) -> Json:
        load = (
            f"--endpoint-type chat --isl {shape.input_tokens} --osl {shape.output_tokens} "
            f"--concurrency {shape.concurrency} --request-count {requests}"
        )
        return self.aiperf(url, load.split(), requests)

    def aiperf(self, url: str, load: list[str], requests: int) -> Json:
        """aiperf's report, unless fewer than `requests` succeed."""
        flags = (
            f"profile -m mock --tokenizer {MODEL} --url {url} --streaming "
            "--extra-inputs ignore_eos:true --use-server-token-count --ui none "
            "--no-gpu-telemetry --no-server-metrics"
        )
        with tempfile.TemporaryDirectory() as folder:
            run([self.aiperf_path, *flags.split(), *load, "--artifact-dir", folder])
            report: Json = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
        if report.get("error_summary") or report["request_count"]["avg"] != requests:
            sys.exit(f"aiperf had failures: {report['error_summary']}")
        return report


def run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def verdict(line: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'} {line}", flush=True)
    return met


def request_rate(tools: Tools) -> bool:
    """Each tool's own figure, which leaves out its start-up, on one core beside the server's."""
    shape, cores = Shape(concurrency=32, output_tokens=16), os.sched_getaffinity(0)
    load = f"--isl {shape.input_tokens} --osl {shape.output_tokens} --warmup 1 --duration 5"
    os.sched_setaffinity(0, cores - {max(cores)} or cores)
    with tools.mock(0, 0) as url:
        os.sched_setaffinity(0, {max(cores)})
        theirs = tools.aiperf_loop(url, shape, 3000)["request_throughput"]["avg"]
        ours = tools.terrace(url, f"{load} --concurrency {shape.concurrency}")["requests_per_s"]
    os.sched_setaffinity(0, cores)
    return verdict(
        f"requests a second on one core: terrace {ours:.0f}, aiperf {theirs:.0f}, "
        f"{ours / theirs:.1f}x (target: 20x)",
        ours >= 20 * theirs,
    )


def send_lag(tools: Tools) -> bool:
    with tools.mock(0, 0) as url:
        report = tools.terrace(url, "--isl 128 --osl 16 --rate 1000 --requests 20000")
    lag = report["send_lag_ms"]
    return verdict(
        f"send lag at {report['requests_per_s']:.0f} requests a second: p50 {lag['p50']:.3f} ms, "
        f"p99 {lag['p99']:.3f} ms, max {lag['max']:.3f} ms (target: p99 under 2 ms)",
        lag["p99"] < 2,
    )


def agreement(tools: Tools) -> bool:
    shape = Shape(concurrency=4, output_tokens=32)
    with tools.mock(200, 10) as url:
        theirs = tools.aiperf_loop(url, shape, 100)
        ours = tools.terrace_loop(url, shape, 100)
    results = []
    # What aiperf calls inter-token latency is our TPOT.
    for name, scripted, our_ms, their_ms in [
        ("TTFT", 200, ours["ttft_ms"]["mean"], theirs["time_to_first_token"]["avg"]),
        ("TPOT", 10, ours["tpot_ms"]["mean"], theirs["inter_token_latency"]["avg"]),
    ]:
        apart = abs(our_ms / their_ms - 1)
        line = (
            f"mean {name}, scripted as {scripted} ms: terrace {our_ms:.2f}, "
            f"aiperf {their_ms:.2f}, {apart:.1%} apart (target: 5%)"
        )
        results.append(verdict(line, apart <= 0.05))
    return all(results)


def against_serve(tools: Tools) -> bool:
    """A closed loop of chats, and completions on the clock of a trace in Mooncake's format."""
    requests, shape = 20, Shape(concurrency=4, output_tokens=16)
    with tools.serve() as url, tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        edits = f"--limit {requests} --format mooncake".split()
        convert = [str(tools.build / "terrace"), "trace", "convert", str(SAMPLE)]
        trace.write_text(run([*convert, *edits]))
        rows = [json.loads(line) for line in trace.read_text().splitlines()]
        load = "--endpoint-type completions --custom-dataset-type mooncake_trace --fixed-schedule"
        reports = [
            tools.aiperf_loop(url, shape, requests),
            tools.aiperf(url, [*load.split(), "--input-file", str(trace)], requests),
        ]
    asked = requests * shape.output_tokens + sum(row["output_length"] for row in rows)
    got = round(sum(requests * report["output_sequence_length"]["avg"] for report in reports))
    return verdict(
        f"aiperf on terrace serve: {requests} chats and {requests} completions without errors, "
        f"{got} tokens of the {asked} asked for",
        got == asked,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--aiperf", default="aiperf", help="the aiperf command")
    parser.add_argument("--build", type=Path, default=Path("target/release"))
    measures = {m.__name__: m for m in (request_rate, send_lag, agreement, against_serve)}
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    args = parser.parse_args()
    tools = Tools(args.build, args.aiperf)
    results = [measures[name](tools) for name in args.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
