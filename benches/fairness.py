#!/usr/bin/env python3
"""Times what a long prompt costs other clients: a short request's wait, and a stream's longest gap.

Flags after `--` go to `terrace serve`. Nothing else should run meanwhile.
"""

import argparse
import json
import random
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from running import serving

SHORT_TOKENS = 16
# When short requests arrive, as shares of the prefill's time.
MOMENTS = [0.05, 0.3, 0.55, 0.8]
AIM = 0.15
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url: str, tokens: int, **fields: Any) -> Any:
    """Sends a prompt that shares no block with any other."""
    body = {"prompt": [random.randrange(256, 1000) for _ in range(tokens)], **fields}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    return OPENER.open(request)


def first_token(url: str, tokens: int) -> float:
    start = time.perf_counter()
    complete(url, tokens, max_tokens=1).read()
    return time.perf_counter() - start


def short_waits(url: str, tokens: int, prefill: float) -> list[float]:
    """The seconds that short requests take during one long prefill."""

    def short(moment: float) -> float:
        time.sleep(moment * prefill)
        return first_token(url, SHORT_TOKENS)

    with ThreadPoolExecutor(len(MOMENTS)) as pool:
        waits = pool.map(short, MOMENTS)
        first_token(url, tokens)
        return list(waits)


def beside_stream(url: str, tokens: int) -> tuple[float, float]:
    """The seconds of a long prefill beside a stream, and the stream's longest gap meanwhile."""
    stamps: list[float] = []
    done = threading.Event()

    def prefill() -> float:
        try:
            return first_token(url, tokens)
        finally:
            done.set()

    fields = {"max_tokens": tokens, "ignore_eos": True, "stream": True, "logprobs": 0}
    with ThreadPoolExecutor(1) as pool, complete(url, SHORT_TOKENS, **fields) as stream:
        for line in stream:
            if line.startswith(b"data: {"):
                stamps.append(time.perf_counter())
                if len(stamps) == 1:
                    seconds = pool.submit(prefill)
                elif done.is_set():
                    return seconds.result(), max(b - a for a, b in pairwise(stamps))
    raise SystemExit("the stream ended before the prefill did")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--tokens", type=int, default=4000, help="of the long prompt")
    parser.add_argument("serve", nargs="*")
    args = parser.parse_args()

    def server() -> Any:
        # Each figure is of a server that has just started, and has yet to learn its speed.
        return serving(args.terrace, args.model, *args.serve)

    with server() as url:
        prefill = first_token(url, args.tokens)
    print(f"the prefill alone: {prefill:.2f} s, {args.tokens / prefill:.0f} tokens/s")
    with server() as url:
        waits = short_waits(url, args.tokens, prefill)
    shares = ", ".join(f"{wait / prefill:.1%}" for wait in waits)
    print(f"short requests wait {shares} of that; the aim is at most {AIM:.0%}")
    with server() as url:
        seconds, gap = beside_stream(url, args.tokens)
    print(f"beside a stream it takes {seconds:.2f} s, and the longest gap is {1000 * gap:.0f} ms")


if __name__ == "__main__":
    main()
