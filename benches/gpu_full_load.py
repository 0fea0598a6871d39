#!/usr/bin/env python3
"""Measures a GPU's output tokens a second at full load, through `terrace serve` and `replay`.

MODEL is a folder with a `config.json`, which gets random weights. One server takes all loads in
turn. Requests are sent at once, no two prompts share a block, and a figure covers the whole run,
from the empty server to the last token. Flags that this script does not know go to the server.
On a GPU it has its default host tier, which keeps the blocks of preempted requests.

A load is IN/OUT in tokens, then optionally xREQUESTS, then optionally one of +top-p, +penalty,
+grammar and +min-tokens: `128/128x8000+penalty`. Without those it is greedy.

The figures for TensorRT-LLM are published, and were not run here. Its performance overview has
them for one H100 SXM, from `trtllm-bench throughput`: random prompts, all queued at once inside the
process, so with no HTTP. The requests are those of PUBLISHED below, which are also the default
here; a shorter run spends more of its time filling and draining. Llama has FP8 weights, activations
and KV cache, and gpt-oss a 16-bit cache. CUDA graphs go up to 8,192 requests, and the cache takes
90 to 95% of the free memory.

llama.cpp runs beside it if it is given. `llama-batched-bench` takes one batch that fills its cache,
of at most 256 requests, and neither samples nor serves.
"""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from running import output, report, serving

# The requests and the output tokens a second, by the lengths in and out.
PUBLISHED = {
    "Llama-3.1-8B": {
        (128, 128): (30000, 28312),
        (1000, 1000): (3000, 15220),
        (2048, 128): (3000, 3450),
        (5000, 500): (1500, 3459),
        (20000, 2000): (1000, 1351),
    },
    "gpt-oss-20b": {(1000, 1000): (3000, 11557)},
}
# By `model_type`, `num_hidden_layers` and `hidden_size`.
SHAPES = {("llama", 32, 4096): "Llama-3.1-8B", ("gpt_oss", 24, 2880): "gpt-oss-20b"}
TEXT = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "penalty": {"repetition_penalty": 1.05, "frequency_penalty": 0.1, "presence_penalty": 0.1},
    "grammar": {"structured_outputs": {"json": TEXT}, "temperature": 1.0},
    "min-tokens": {"ignore_eos": False, "min_tokens": None},
}
# Further requests are sent as others end. One address has too few ports for 30,000 connections.
MAX_CONNECTIONS = 12000
LLAMA_CPP_MAX_SEQS = 256


@dataclass(frozen=True)
class Load:
    prompt: int
    answer: int
    requests: int
    sampling: str = "greedy"


def parse_load(text: str, model: str, share: float) -> Load:
    match = re.fullmatch(rf"(\d+)/(\d+)(?:x(\d+))?(?:\+({'|'.join(SAMPLING)}))?", text)
    if not match:
        raise SystemExit(f"{text} is not a load such as 128/128 or 128/128x8000+penalty")
    prompt, answer = int(match[1]), int(match[2])
    published = PUBLISHED.get(model, {}).get((prompt, answer))
    if match[3]:
        requests = int(match[3])
    elif published:
        requests = max(1, round(share * published[0]))
    else:
        raise SystemExit(f"{text} needs a number of requests, as in {prompt}/{answer}x1000")
    return Load(prompt, answer, requests, match[4] or "greedy")


def server_flags(backend: str, model: str, given: list[str]) -> list[str]:
    flags = {"--max-num-seqs": "4096", "--max-queued-requests": str(MAX_CONNECTIONS)}
    if backend == "cuda":
        flags |= {"--load-format": "dummy", "--gpu-memory-utilization": "0.95", "--kv-host": "auto"}
    else:
        flags |= {"--hardware": "h100", "--kv-host": "0"}
    if model != "gpt-oss-20b":
        flags |= {"--quant": "fp8", "--kv-cache-dtype": "fp8"}
    named = {word.split("=")[0] for word in given}
    kept = [word for flag in flags.items() if flag[0] not in named for word in flag]
    return ["--backend", backend, *kept, *given]


def replay(terrace: str, url: str, load: Load) -> Any:
    body = {"temperature": 0.0, **SAMPLING[load.sampling]}
    if "min_tokens" in body:
        body["min_tokens"] = load.answer
    flags = (
        f"--url {url} --isl {load.prompt} --osl {load.answer} --requests {load.requests} "
        f"--concurrency {min(load.requests, MAX_CONNECTIONS)} --timeout 7200"
    )
    result = report(terrace, "replay", *flags.split(), "--extra-body", json.dumps(body))
    if result["failed"] or result["cached_tokens"]:
        raise SystemExit(f"{load}: {result['errors']}, {result['cached_tokens']} cached tokens")
    return result


def llama_cpp(args: argparse.Namespace, load: Load) -> tuple[int, float]:
    """The requests in its batch, and its output tokens a second."""
    context = (load.prompt + load.answer + 255) // 256 * 256
    requests = min(load.requests, LLAMA_CPP_MAX_SEQS, args.llama_cpp_tokens // context)
    flags = (
        f"-ngl 999 -fa on -b 4096 -ub 4096 -c {requests * context} --output-format jsonl "
        f"-npp {load.prompt} -ntg {load.answer} -npl {requests}"
    )
    lines = output(args.llama_cpp / "llama-batched-bench", "-m", args.gguf, *flags.split())
    row = json.loads(lines[lines.index('{"n_kv_max"') :].splitlines()[0])
    return requests, requests * load.answer / row["t"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--loads", nargs="+", help="by default, those that are published")
    parser.add_argument("--share", type=float, default=1.0, help="of the published requests")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--backend", choices=["cuda", "sim"], default="cuda")
    parser.add_argument("--llama-cpp", type=Path, metavar="BIN_FOLDER")
    parser.add_argument("--gguf", help="the same shape for llama.cpp, in Q8_0")
    parser.add_argument("--llama-cpp-tokens", type=int, default=460_000, help="its cache, in F16")
    parser.add_argument("--only-llama-cpp", action="store_true")
    args, given = parser.parse_known_args()
    if bool(args.llama_cpp) != bool(args.gguf) or args.only_llama_cpp and not args.gguf:
        parser.error("llama.cpp needs both --llama-cpp and --gguf")

    config = json.loads((args.model / "config.json").read_text())
    shape = tuple(config.get(key) for key in ["model_type", "num_hidden_layers", "hidden_size"])
    model = SHAPES.get(shape, "")
    published = PUBLISHED.get(model, {})
    names = args.loads or [f"{prompt}/{answer}" for prompt, answer in published]
    loads = [parse_load(name, model, args.share) for name in names]
    if not loads:
        parser.error("nothing is published for this shape, so name the --loads")

    if not args.only_llama_cpp:
        flags = server_flags(args.backend, model, given)
        print(f"terrace serve {args.model} {' '.join(flags)}\n")
        if args.backend == "sim":
            print("No GPU ran: these are the times of Terrace's model of an H100.\n")
        print(
            "| In / out | Requests | Sampling | Seconds | Output tokens | Output tokens/s "
            "| TensorRT-LLM, published | Ratio |"
        )
        print("| --- " * 8 + "|", flush=True)
        with serving(args.terrace, str(args.model), *flags) as url:
            for sampling in {load.sampling for load in loads}:
                replay(args.terrace, url, Load(128, 4, 64, sampling))
            for load in loads:
                result = replay(args.terrace, url, load)
                rate, peer = result["output_tokens_per_s"], " |"
                if load.sampling == "greedy" and (load.prompt, load.answer) in published:
                    theirs = published[load.prompt, load.answer][1]
                    peer = f"{theirs:,} | {rate / theirs:.2f}"
                print(
                    f"| {load.prompt} / {load.answer} | {load.requests:,} | {load.sampling} "
                    f"| {result['duration_s']:.1f} | {result['output_tokens']:,} | {rate:,.0f} "
                    f"| {peer} |",
                    flush=True,
                )
    if args.llama_cpp:
        print("\n| In / out | Requests | llama.cpp, output tokens/s |\n| --- | --- | --- |")
        for load in (load for load in loads if load.sampling == "greedy"):
            requests, rate = llama_cpp(args, load)
            print(f"| {load.prompt} / {load.answer} | {requests} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
