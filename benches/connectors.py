#!/usr/bin/env python3
"""The throughput of each --kv-connector, between two servers on this host.

Blocks are handed from prefill to decode, and taken from a peer's cache. The rate is that of the
receiver's own metrics: bytes over the time from its first request until the blocks are in its pool.
Flags after `--` go to both servers. It fails if the connectors give different tokens.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

from running import serving

# Little to compute, and blocks of 2 MiB like those of Llama-3.1-8B.
SHAPE = {
    "model_type": "llama",
    "vocab_size": 1024,
    "max_position_embeddings": 32768,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "eos_token_id": None,
}
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, prompt: list[int], **more: object) -> Any:
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0, **more}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    with HTTP.open(request) as response:
        return json.load(response)


def counters(url: str, direction: str) -> list[float]:
    """The bytes moved, their microseconds, and the bytes that NIXL read."""
    with HTTP.open(f"{url}/metrics") as response:
        lines = response.read().decode().splitlines()
    label = f'"{direction}"'
    names = [("moved_bytes", label), ("transfer_microseconds", label), ("nixl_read_bytes", "")]
    return [
        sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith(f"terrace_kv_{name}_total") and wanted in line
        )
        for name, wanted in names
    ]


def measure(args: argparse.Namespace, model: str, connector: str) -> list[object]:
    """Prints the rates, and returns the answers."""
    flags = ["--load-format", "dummy", "--kv-load", "always", "--kv-connector", connector]
    flags += ["--kv-device", f"{4 * args.tokens}tok", "--max-model-len", f"{2 * args.tokens}"]
    flags += args.flags
    rng = random.Random(0)
    answers: list[object] = []
    with (
        serving(args.terrace, model, *flags, "--role", "prefill") as source,
        serving(args.terrace, model, *flags, "--kv-peer", source) as target,
    ):
        time.sleep(1)
        for name, direction in [("handoff", "handoff"), ("peer hit", "load")]:
            rates = []
            for _ in range(args.repeat + 1):
                prompt = [rng.randrange(1000) for _ in range(args.tokens + 1)]
                asked = {"do_remote_decode": True}
                reply = complete(source, prompt, max_tokens=1, kv_transfer_params=asked)
                params = reply["kv_transfer_params"] if direction == "handoff" else None
                before = counters(target, direction)
                answer = complete(target, prompt, kv_transfer_params=params)
                answers.append(answer["choices"][0]["logprobs"]["tokens"])
                after = counters(target, direction)
                moved, took, by_nixl = (a - b for a, b in zip(after, before, strict=True))
                if not moved or by_nixl != (moved if connector == "nixl" else 0):
                    raise SystemExit(f"{connector}: {moved} bytes moved, {by_nixl} of them by NIXL")
                rates.append(moved / took / 1e3)
            # The first touches the pools' memory.
            rates = rates[1:]
            print(
                f"{connector:4}  {name:8}  {moved / 2**20:5.0f} MiB  "
                f"{statistics.median(rates):6.2f} GB/s  ({min(rates):.2f} to {max(rates):.2f})",
                flush=True,
            )
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--model", help="a folder with config.json [default: blocks of 2 MiB]")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        tcp, nixl = (measure(args, args.model or folder, name) for name in ["tcp", "nixl"])
    if tcp != nixl:
        raise SystemExit("the connectors gave different tokens")


if __name__ == "__main__":
    main()
