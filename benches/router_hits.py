#!/usr/bin/env python3
"""Counts the cache hits of two replicas behind vllm-router, with `kv_aware` and with `round_robin`.

The replicas are modelled H100s, so only their caches and their KV events are real. One server with
the memory of both shows what routing can reach. Flags after `--` go to `terrace serve`.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from running import output, report, serving

MODEL = "Llama-3.1-8B"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def routing(router: str, flags: list[str]) -> Iterator[str]:
    """The address of a router that runs meanwhile."""
    port = free_port()
    own = f"""--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --log-level error
        --prometheus-port {free_port()} --worker-startup-check-interval 1"""
    with subprocess.Popen([router, *own.split(), *flags], stdout=subprocess.DEVNULL) as process:
        try:
            while not is_up(f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    raise SystemExit("the router did not start")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def is_up(url: str) -> bool:
    with suppress(OSError), OPENER.open(f"{url}/health"):
        return True
    return False


def counter(url: str, name: str) -> float:
    lines = OPENER.open(f"{url}/metrics").read().decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def measure(args: argparse.Namespace, trace: Path, policy: str | None) -> str:
    """Replays the trace through a router with this policy, or to one server."""
    count = 2 if policy else 1
    device = f"--backend timing --hardware h100 --kv-device {args.kv_tokens // count}tok".split()
    with ExitStack() as stack:
        urls, flags = [], ["--policy", str(policy)]
        for _ in range(count):
            endpoint = f"tcp://127.0.0.1:{free_port()}"
            events = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint})
            server = serving(
                args.terrace, MODEL, *device, "--kv-events-config", events, *args.serve
            )
            urls.append(stack.enter_context(server))
            if policy == "kv_aware":
                flags += ["--kv-event-model", MODEL, "--kv-event-source", f"{urls[-1]}={endpoint}"]
        router = routing(args.router, [*flags, "--worker-urls", *urls])
        url = stack.enter_context(router) if policy else urls[0]
        load = f"--concurrency {args.concurrency} --max-think 0 --model {MODEL}".split()
        failed = report(args.terrace, "replay", trace, "--url", url, *load)["failed"]
        hits, queries = (
            [counter(url, f"vllm:prefix_cache_{name}_total") for url in urls]
            for name in ["hits", "queries"]
        )
    shares = " and ".join(f"{each / sum(queries):.0%}" for each in queries)
    return f"{sum(hits) / sum(queries):.1%} hits, {failed} failed, prompt tokens split {shares}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--router", default=str(Path(sys.executable).with_name("vllm-router")))
    parser.add_argument("--workload", choices=["agent", "chat", "rag"], default="agent")
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--concurrency", type=int, default=16, help="conversations at a time")
    parser.add_argument("--kv-tokens", type=int, default=400_000, help="of both replicas together")
    parser.add_argument("serve", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        shape = f"{args.workload} --requests {args.requests} --output-tokens 64 --context 32000"
        output(args.terrace, "trace", "synth", *shape.split(), "--output", trace)
        for policy in ["round_robin", "kv_aware", None]:
            print(f"{policy or 'one server'}: {measure(args, trace, policy)}", flush=True)


if __name__ == "__main__":
    main()
