"""Sends costly requests, and reports the server's peak memory and how long other clients wait.

    python3 benches/limits.py [--binary PATH] [CASE ...]

Each case gets a fresh server with the timing backend and a real tokenizer. Three other clients keep
asking for a few tokens: with a short prompt, with 100 kB of text, and with a schema. Linux only.
"""

import argparse
import json
import re
import subprocess
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SERVE = (
    "serve Llama-3.1-8B --backend timing --hardware gb300 --port 0"
    " --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct"
)
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODY = (8 << 20) - 200
# A server that takes more is killed, to spare the machine.
MAX_MIB = 3072

Json = dict[str, Any]


def chat(**more: Any) -> Json:
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4} | more


def fields(count: int, name: str = "p") -> Json:
    field = {"type": "string", "description": "Says what this argument of the tool is for. " * 3}
    return {"type": "object", "properties": {f"{name}{at}": field for at in range(count)}}


def tools(count: int) -> list[Json]:
    return [
        {"type": "function", "function": {"name": f"f{at}", "parameters": fields(6, f"f{at}_")}}
        for at in range(count)
    ]


def wide(count: int) -> Json:
    return {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(count)}}


def history() -> list[Json]:
    text = "The quick brown fox jumps over the lazy dog. " * 10
    return [{"role": ["user", "assistant"][at % 2], "content": text} for at in range(801)]


# The route, the body, and how many of it are sent at once.
CASES: dict[str, Callable[[], tuple[str, Json, int]]] = {
    "idle": lambda: (CHAT, chat(max_tokens=200), 1),
    "agent": lambda: (CHAT, chat(messages=history(), tools=tools(128), tool_choice="required"), 1),
    "open-logprobs": lambda: (
        CHAT,
        chat(n=128, logprobs=True, top_logprobs=20, max_tokens=None),
        1,
    ),
    "echo-logprobs": lambda: (
        COMPLETIONS,
        {"prompt": [1000] * 100_000, "echo": True, "logprobs": 20, "max_tokens": 0},
        1,
    ),
    "nested-lists": lambda: (CHAT, chat(extra=[[0]] * (BODY // 4)), 1),
    "messages": lambda: (CHAT, chat(messages=[{"role": "user", "content": ""}] * (BODY // 29)), 1),
    "token-ids": lambda: (COMPLETIONS, {"prompt": [1] * (BODY // 2)}, 1),
    "blanks": lambda: (COMPLETIONS, {"prompt": " " * BODY, "max_tokens": 1}, 1),
    "detokenize": lambda: ("/detokenize", {"tokens": [1] * (BODY // 2)}, 1),
    "prompts": lambda: (COMPLETIONS, {"prompt": ["a"] * 8, "n": 128, "max_tokens": 500}, 1),
    "many-texts": lambda: ("/tokenize", {"prompt": "a b " * 4000}, 700),
    "many-schemas": lambda: (CHAT, chat(guided_json=wide(120), max_tokens=1), 700),
    "any-of": lambda: (CHAT, chat(guided_json={"anyOf": [wide(3 + n % 4) for n in range(700)]}), 1),
    "slow-masks": lambda: (CHAT, chat(guided_regex="(?s:.*[a-m].{12})x", n=128, max_tokens=16), 1),
}
OTHERS = {
    "short": chat(),
    "long": chat(messages=[{"role": "user", "content": "internationalization " * 5000}]),
    "schema": chat(guided_json=wide(2)),
}


def encode(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def post(url: str, body: bytes) -> str:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            while response.read(1 << 20):
                pass
            return str(response.status)
    except urllib.error.HTTPError as error:
        return str(error.code)
    except OSError:
        return "no answer"


def measure(binary: str, route: str, body: bytes, count: int) -> str:
    command = [binary, *SERVE.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout is not None
        url, done = server.stdout.readline().split()[-1].decode(), threading.Event()

        def watch_memory() -> int:
            peak, ended = 0, False
            while not ended and peak < MAX_MIB:
                ended = done.wait(0.05)
                found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
                peak = int(found[1]) >> 10 if found else peak
            server.kill()
            return peak

        def longest_wait(other: Json) -> float:
            longest, text = 0.0, encode(other)
            while not done.is_set():
                start = time.monotonic()
                post(url + CHAT, text)
                longest = max(longest, time.monotonic() - start)
                done.wait(0.2)
            return longest

        for other in OTHERS.values():
            assert post(url + CHAT, encode(other)) == "200"
        with ThreadPoolExecutor(count + 1 + len(OTHERS)) as pool:
            peak = pool.submit(watch_memory)
            waits = {name: pool.submit(longest_wait, other) for name, other in OTHERS.items()}
            start = time.monotonic()
            statuses = Counter(pool.map(post, [url + route] * count, [body] * count))
            took = time.monotonic() - start
            done.set()
        others = ", ".join(f"{name} {wait.result():.2f}" for name, wait in waits.items())
        return f"{dict(statuses)} in {took:.1f} s; peak {peak.result()} MiB; waits in s: {others}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", default="target/release/terrace")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    args = parser.parse_args()
    for name in args.cases or CASES:
        route, body, count = CASES[name]()
        print(f"{name}: {measure(args.binary, route, encode(body), count)}", flush=True)


if __name__ == "__main__":
    main()
