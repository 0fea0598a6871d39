#!/usr/bin/env python3
"""Times the first token of a conversation that comes back from each tier, against computing it.

Flags after `--` go to `terrace serve`. Nothing else should run meanwhile.
"""

import argparse
import json
import os
import random
import re
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from running import serving

NEW_TOKENS = 8
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tokens(count: int) -> list[int]:
    return [random.randrange(256, 1000) for _ in range(count)]


class Server:
    def __init__(self, stack: ExitStack, args: argparse.Namespace, flags: str) -> None:
        server = serving(args.terrace, args.model, *args.serve, *flags.split())
        self.url = stack.enter_context(server)

    def open(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        return OPENER.open(request)

    def hint(self, route: str, prompt: list[int]) -> None:
        self.open(f"/v1/kv/{route}", {"prompt": prompt, "wait": True}).read()

    def first_token(self, history: list[int], tier: str | None) -> float:
        """Milliseconds for a new turn, whose history must come from `tier`."""
        body = {"prompt": history + tokens(NEW_TOKENS), "max_tokens": 1}
        start = time.perf_counter()
        reply = json.load(self.open("/v1/completions", body))
        elapsed = 1000 * (time.perf_counter() - start)
        hits = reply["usage"]["prompt_tokens_details"]["hit_tokens"]
        if hits != {name: len(history) * (name == tier) for name in hits}:
            raise SystemExit(f"the history was to come from {tier}, but the hits are {hits}")
        self.settle()
        return elapsed

    def token_times(self, count: int) -> Iterator[float]:
        body = {"prompt": tokens(8), "max_tokens": count, "ignore_eos": True, "stream": True}
        for line in self.open("/v1/completions", {**body, "logprobs": 0}):
            if line.startswith(b"data: {"):
                yield time.perf_counter()

    def metric(self, name: str, *labels: str) -> float:
        text = OPENER.open(self.url + "/metrics").read().decode()
        samples = re.findall(rf"^terrace_kv_{name}{{(.*)}} (\S+)$", text, re.MULTILINE)
        return sum(float(v) for have, v in samples if all(f'"{x}"' in have for x in labels))

    def speed(self, tier: str, direction: str) -> float:
        """GB/s while copying."""
        micros = self.metric("transfer_microseconds_total", tier, direction)
        return self.metric("moved_bytes_total", tier, direction) / micros / 1000

    def settle(self) -> None:
        while self.metric("blocks", "held"):
            time.sleep(0.01)


def forget_pages(folder: str) -> None:
    """Has the next read go to the disk itself, for pages that the server has not mapped yet."""
    for path in Path(folder).iterdir():
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def returning(args: argparse.Namespace, tier: str) -> None:
    size = (args.rounds + 2) * args.tokens
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=args.disk_dir))
        flags = {"host": f"--kv-host {size}tok", "disk": f"--kv-disk {size}tok"}.get(tier)
        if flags is None:
            lender = Server(stack, args, f"--kv-device {size + 64}tok --kv-remote {size}tok")
            flags = f"--kv-peer {lender.url}"
        server = Server(stack, args, f"--kv-device {size}tok --kv-disk-dir {folder} {flags}")
        while not server.metric("blocks", tier):
            time.sleep(0.05)

        times = defaultdict(list)
        for _ in range(args.rounds):
            history = tokens(args.tokens)
            times["computed"].append(server.first_token(history, None))
            times["device"].append(server.first_token(history, "device"))
            if tier == "disk":
                server.hint("demote", history)
                forget_pages(folder)
                times["disk, not in the page cache"].append(server.first_token(history, tier))
            server.hint("demote", history)
            times[tier].append(server.first_token(history, tier))
            server.hint("demote", history)
            server.hint("prefetch", history)
            times["prefetched"].append(server.first_token(history, "device"))
        print(f"{tier}: loads at {server.speed(tier, 'load'):.1f} GB/s")
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, ms in medians.items():
        gain, lag = medians["computed"] / ms, ms / medians["device"]
        print(f"  {name:28} {ms:8.1f} ms  {gain:5.1f}x faster  {lag:5.2f}x a device hit")


def beside_offload(args: argparse.Namespace) -> None:
    """Decodes one stream, and during part of it has conversations leave the device back to back."""
    size = (args.beside_offload + 2) * args.tokens
    with ExitStack() as stack:
        server = Server(
            stack, args, f"--kv-device {2 * size}tok --kv-host {size}tok --kv-write back"
        )
        histories = [tokens(args.tokens) for _ in range(args.beside_offload)]
        for history in histories:
            server.first_token(history, None)

        def offload() -> tuple[float, float]:
            start = time.perf_counter()
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda history: server.hint("demote", history), histories))
            return start, time.perf_counter()

        stamps, pool = [], stack.enter_context(ThreadPoolExecutor(1))
        for index, stamp in enumerate(server.token_times(400)):
            stamps.append(stamp)
            if index == 150:
                window = pool.submit(offload)
        start, end = window.result()
        gaps = defaultdict(list)
        for before, after in pairwise(stamps[20:]):
            gaps[start < after and before < end].append(1000 * (after - before))
        alone, beside = statistics.mean(gaps[False]), statistics.mean(gaps[True])
        speed = server.speed("host", "store")
        print(
            f"a token takes {alone:.3f} ms alone, and {beside:.3f} ms ({beside / alone - 1:+.1%},"
            f" {len(gaps[True])} tokens) beside an offload at {speed:.1f} GB/s"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--tokens", type=int, default=2000, help="a multiple of the block size")
    parser.add_argument("--rounds", type=int, default=3, help="conversations for each median")
    tiers = ["host", "remote", "disk"]
    parser.add_argument("--tiers", nargs="*", choices=tiers, default=tiers)
    parser.add_argument("--disk-dir", help="a folder on the disk to measure")
    parser.add_argument("--beside-offload", type=int, metavar="N", help="offload N conversations")
    parser.add_argument("serve", nargs="*")
    args = parser.parse_args()
    for tier in args.tiers:
        returning(args, tier)
    if args.beside_offload:
        beside_offload(args)


if __name__ == "__main__":
    main()
