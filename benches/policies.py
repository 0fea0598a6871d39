#!/usr/bin/env python3
"""Simulates each cache policy on agent and on chat traffic, beside LRU and the oracle.

The policies were tuned on every second WEKA conversation and on the first half of Mooncake's
hour. This runs the others, unless --tuning is given.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

MACHINE = "--model Llama-3.1-8B --quant fp8 --hardware gb300 --max-model-len 262144"
AGENTS = (
    "--tp 2 --concurrency 32 --max-think 300 --warmup 300 --duration 2000 --kv-device 1000000tok"
)
CHAT = "--tp 4 --warmup 600 --kv-device 1000000tok"
POLICIES = {
    "the defaults": "",
    "--kv-eviction lru": "--kv-eviction lru",
    "--kv-write back": "--kv-write back",
    "--kv-write reuse": "--kv-write reuse",
    "--kv-load always": "--kv-load always",
    "--prefetch none": "--prefetch none",
    "--prefetch next-turn": "--prefetch next-turn",
    "--oracle-eviction": "--oracle-eviction",
}


def split(args: argparse.Namespace, folder: Path) -> tuple[Path, Path]:
    """Writes one half of each trace to `folder`."""
    agents, chat = folder / "agents", folder / "chat.jsonl"
    agents.mkdir()
    for file in sorted(args.conversations.glob("*.json"))[0 if args.tuning else 1 :: 2]:
        (agents / file.name).write_bytes(file.read_bytes())
    lines = args.mooncake.read_text().splitlines(keepends=True)
    half = (line for line in lines if (json.loads(line)["timestamp"] < 1800e3) == args.tuning)
    chat.write_text("".join(half))
    return agents, chat


def measure(terrace: str, runs: list[str], policy: str) -> tuple[float, float, float]:
    """The mean hits in percent, TTFT, and tokens written for each prompt token."""

    def run(flags: str) -> tuple[float, float, float]:
        words = f"{flags} {MACHINE} --block-size 512 {policy} --json".split()
        done = subprocess.run([terrace, "simulate", *words], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        result = json.loads(done.stdout)
        prompts = result["input_tokens"]
        stored = sum(tier["stored_tokens"] for tier in result["tiers"].values())
        return 100 * result["cached_tokens"] / prompts, result["ttft_ms"]["mean"], stored / prompts

    with ThreadPoolExecutor(2) as pool:
        hits, ttft, stored = zip(*pool.map(run, runs), strict=True)
    return mean(hits), mean(ttft), mean(stored)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--conversations", type=Path, required=True, help="a folder of WEKA's")
    parser.add_argument("--mooncake", type=Path, required=True, help="its conversation trace")
    parser.add_argument("--tuning", action="store_true", help="run the halves that were tuned on")
    parser.add_argument("--seeds", type=int, default=4)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        agents, chat = split(args, Path(folder))
        seeds = [f"{agents} {AGENTS} --seed {seed}" for seed in range(args.seeds)]
        columns = {
            "Agents, host": [
                f"{run} --kv-host {k}000tok" for run in seeds for k in (500, 900, 1300)
            ],
            "Agents, disk": [f"{run} --kv-disk 8000000tok" for run in seeds],
            "Chat, host": [f"{chat} {CHAT} --kv-host {m}000000tok" for m in (1, 2, 5)],
        }
        rows = {
            name: [measure(args.terrace, runs, flags) for runs in columns.values()]
            for name, flags in POLICIES.items()
        }
    print("Each cell has the hits, the mean TTFT, and the tokens written for each prompt token.\n")
    print("| Policy |", " | ".join(columns), "|\n|" + " --- |" * (1 + len(columns)))
    for name, cells in rows.items():
        texts = (f"{hits:.1f}%, {ttft:,.0f} ms, {stored:.2f}" for hits, ttft, stored in cells)
        print(f"| {name} |", " | ".join(texts), "|")
    ours, lru, oracle = (
        rows[it] for it in ["the defaults", "--kv-eviction lru", "--oracle-eviction"]
    )
    for index, column in enumerate(columns):
        gap = oracle[index][0] - lru[index][0]
        closed = f"{(ours[index][0] - lru[index][0]) / gap:.0%}" if gap >= 1 else "none"
        print(f"{column}: of {gap:.1f} points from LRU to the oracle, the defaults close {closed}")


if __name__ == "__main__":
    main()
