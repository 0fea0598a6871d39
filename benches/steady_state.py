#!/usr/bin/env python3
"""Measures long runs: the memory of a replay, the speed of a simulation, and whether they agree.

    cargo build --release --bins --examples
    benches/steady_state.py [--conversations WEKA_FOLDER] [--only memory rack agreement]

Without --conversations the agents are synthetic. This exits with status 1 if a target is missed.
`memory` reads /proc, and takes an hour unless --seconds says otherwise.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from running import output, report, serving

# The method of InferenceX's AgentX.
AGENTX = "--warmup-requests 10 --max-think 300 --duration 3600"
RACK = (
    "--model Qwen3.5-397B-A17B --quant fp8 --hardware gb300 --workers 18 --tp 4 --block-size 64 "
    "--kv-host 200GB --max-model-len 1000000"
)
# Its devices hold a part of the agents' contexts, so both tiers are hit.
WORKERS = (
    "Llama-3.1-70B --quant fp8 --hardware h200 --workers 2 --tp 4 --block-size 64 "
    "--kv-device 200000tok --kv-host 2000000tok"
)


@dataclass(frozen=True)
class Setup:
    build: Path
    conversations: Path
    seconds: float
    folder: Path

    @property
    def terrace(self) -> str:
        return str(self.build / "terrace")


def check(met: bool, text: str) -> bool:
    print(f"{'ok  ' if met else 'MISS'}  {text}", flush=True)
    return met


def peak_megabytes(pid: int) -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1e3 if found else sys.exit("the replay has ended early")


def memory(setup: Setup) -> bool:
    """256 agents without pauses against a scripted server, with rows and a page being written."""
    mock = [str(setup.build / "examples/mock_server"), "200", "5"]
    with subprocess.Popen(mock, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        flags = (
            f"--url {server.stdout.readline().strip()} --concurrency 256 --max-think 0 "
            f"--shrink-to 8192 --max-output 16 --duration {setup.seconds} --rows /dev/null --json"
        )
        command = [setup.terrace, "replay", str(setup.conversations), *flags.split()]
        command += ["--html", str(setup.folder / "page.html")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as replay:
            time.sleep(0.25 * setup.seconds)
            early = peak_megabytes(replay.pid)
            time.sleep(0.74 * setup.seconds)
            late = peak_megabytes(replay.pid)
            result = json.loads(replay.communicate()[0])
    return check(
        late <= 1.1 * early and not result["failed"],
        f"replay of {result['requests']} requests in {setup.seconds:.0f} s: at most {early:.1f} MB "
        f"in the first quarter and {late:.1f} MB in all (within 10%)",
    )


def rack(setup: Setup) -> bool:
    """An hour of 256 agents on 72 GPUs, reading of the trace included."""
    flags = f"{RACK} --concurrency 256 {AGENTX}"
    before, began = os.times().children_user, time.perf_counter()
    result = report(setup.terrace, "simulate", setup.conversations, *flags.split())
    seconds, cpu = time.perf_counter() - began, os.times().children_user - before
    return check(
        seconds < 60 and not result["failed"],
        f"an hour of 256 agents on a rack, {result['requests']} requests of "
        f"{result['input_tokens'] / result['requests']:.0f} tokens: {seconds:.1f} s, "
        f"{cpu:.1f} s of it computing (under 60)",
    )


def agreement(setup: Setup) -> bool:
    """One steady-state command, over HTTP against the timing backend and simulated.

    The load leaves the workers room. Near saturation, steps that are 0.5% slower move the median
    TTFT of a short simulation by 30%, and no two runs agree. Here 1% moves no figure by 10%.
    """
    flags = (
        "--concurrency 32 --shrink-to 32000 --max-think 10 "
        "--warmup-requests 2 --warmup 20 --duration 300"
    )
    load = [str(setup.conversations), *flags.split()]
    with serving(setup.terrace, *WORKERS.split(), "--backend", "timing") as url:
        real = report(setup.terrace, "replay", *load, "--url", url)
    simulated = report(setup.terrace, "simulate", *load, "--model", *WORKERS.split())
    results = []
    for tier in ("device", "host"):
        ours, theirs = (run["hit_tokens"][tier] / run["input_tokens"] for run in (real, simulated))
        text = f"hits on the {tier}: {ours:.1%} replayed, {theirs:.1%} simulated (2 points)"
        results.append(check(abs(ours - theirs) <= 0.02, text))
    for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
        for point in ("p50", "p90"):
            ours, theirs = real[latency][point], simulated[latency][point]
            text = f"{latency} {point}: {ours:.1f} replayed, {theirs:.1f} simulated (10%)"
            results.append(check(abs(theirs / ours - 1) <= 0.1, text))
    return all(results)


def main() -> int:
    measures = {measure.__name__: measure for measure in (rack, agreement, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--conversations", type=Path, help="a trace of agents")
    parser.add_argument("--build", type=Path, default=Path("target/release"))
    parser.add_argument("--seconds", type=float, default=3600, help="how long `memory` runs")
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        conversations = args.conversations or folder / "agents.jsonl"
        setup = Setup(args.build, conversations, args.seconds, folder)
        if not args.conversations:
            output(
                setup.terrace, "trace", "synth", "agent", "--requests", 2000, "-o", conversations
            )
        results = [measures[name](setup) for name in args.only]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
