#!/usr/bin/env python3
"""Keeps many streams open on the timing backend, among clients that leave, stall or send nonsense.

It fails if a well-formed request is lost, if a malformed one gets anything but a 4xx, if the
server's memory keeps growing, or if a block is still held at the end. Linux only.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

CLIENT_TIMEOUT_S = 30
# Slow steps, so that one Python process can read every stream; and a cache that keeps evicting.
ENGINE = (
    "Llama-3.1-70B --backend timing --hardware h200 --tp 8 --max-model-len 4096 "
    "--prefill-workers 1 --decode-workers 1 --kv-host 200000tok --max-queued-requests 4096"
)
KEY = "soak"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
# Memory counts as flat if its last fifth is within this share of the fifth in the middle.
MAX_GROWTH = 0.05


def message(body: bytes, path: str = "/v1/completions", key: str = KEY) -> bytes:
    """In HTTP/1.0 an answer is not chunked, and ends with its connection."""
    head = f"POST {path} HTTP/1.0\r\nAuthorization: Bearer {key}\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def malformed() -> bytes:
    deep = '{"items":' * 70 + "{}" + "}" * 70
    return random.choice(
        [
            random.randbytes(200) + b"\r\n\r\n",
            message(b'{"prompt": "cut'),
            message(b"\xff\xfe"),
            message(b"[" * 50_000),
            message(b'{"prompt": [99999999]}'),
            message(b'{"prompt": "a", "max_tokens": -1}'),
            message(b'{"prompt": "a", "bad_words": ["b"]}'),
            message(b'{"prompt": "a", "guided_regex": "("}'),
            message(b'{"prompt": "a", "guided_json": %s}' % deep.encode()),
            message(b'{"prompt": "%s"}' % (b"a" * 100_000)),
            message(b'{"messages": [{"role": "king"}]}', "/v1/chat/completions"),
            message(b'{"prompt": "a"}', key="wrong"),
            message(b"{}", "/nowhere"),
        ]
    )


class Exchange(asyncio.Protocol):
    """Sends one request and keeps all that comes back."""

    def __init__(self, request: bytes) -> None:
        self.request, self.reply = request, bytearray()
        self.closed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self.transport = transport
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.reply += data

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    async def wait(self, seconds: float) -> bool:
        """Whether the server ended it in time. Otherwise we do."""
        try:
            return await asyncio.wait_for(self.closed.wait(), seconds)
        except TimeoutError:
            self.transport.abort()
            return False


class Soak:
    def __init__(self, args: argparse.Namespace, url: str, pid: int) -> None:
        self.args, self.pid, self.port = args, pid, int(url.rsplit(":", 1)[1])
        self.start = time.monotonic()
        self.counts: Counter[str] = Counter()
        self.faults: list[str] = []
        self.open_streams = 0
        self.samples: list[dict[str, float]] = []

    def is_running(self) -> bool:
        return bool(time.monotonic() - self.start < self.args.seconds)

    async def send(self, request: bytes) -> Exchange:
        connect = asyncio.get_running_loop().create_connection
        return (await connect(lambda: Exchange(request), "127.0.0.1", self.port))[1]

    def judge(self, kind: str, is_right: bool, exchange: Exchange) -> None:
        self.counts[kind] += 1
        if not is_right:
            self.faults.append(f"{kind}: {bytes(exchange.reply[-300:])!r}")

    def request(self, **more: Any) -> tuple[bytes, int]:
        prefix = [300 + random.randrange(50)] * 64
        prompt = prefix + [random.randrange(300, 9000) for _ in range(random.randrange(8, 160))]
        tokens = random.randrange(50, 400)
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True, **more}
        return message(json.dumps(body).encode()), tokens

    async def stream(self) -> None:
        """One in five leaves at a random moment, and one in twenty has a schema."""
        draw = random.random()
        request, tokens = self.request(**({"guided_json": SCHEMA} if draw > 0.95 else {}))
        exchange = await self.send(request)
        self.open_streams += 1
        ended = await exchange.wait(10 ** random.uniform(-3, 1.3) if draw < 0.2 else 600)
        self.open_streams -= 1
        if draw < 0.2 and not ended:
            self.counts["disconnected"] += 1
            return
        reply = exchange.reply
        is_done = reply.endswith(b"data: [DONE]\n\n") and b'{"error"' not in reply
        if draw > 0.95:
            chunks = map(json.loads, re.findall(rb"^data: ({.*)$", reply, re.MULTILINE))
            text = "".join(chunk["choices"][0]["text"] for chunk in chunks) if is_done else ""
            self.judge("well_formed", "".join(text.split()) in ['{"a":1}', '{"a":2}'], exchange)
        else:
            self.judge("well_formed", is_done and reply.count(b'"text":" t') == tokens, exchange)

    async def nonsense(self) -> None:
        exchange = await self.send(malformed())
        await exchange.wait(60)
        self.judge("malformed", exchange.reply[8:10] == b" 4", exchange)
        await asyncio.sleep(random.expovariate(2))

    async def stall(self) -> None:
        request = self.request()[0]
        exchange = await self.send(request[: random.randrange(len(request))])
        self.judge("stalled", await exchange.wait(3 * CLIENT_TIMEOUT_S), exchange)

    async def deaf(self) -> None:
        """Asks for some megabytes, and reads none of them."""
        with socket.socket() as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.setblocking(False)
            loop = asyncio.get_running_loop()
            await loop.sock_connect(client, ("127.0.0.1", self.port))
            await loop.sock_sendall(client, self.request(n=32, logprobs=20, max_tokens=400)[0])
            await asyncio.sleep(3 * CLIENT_TIMEOUT_S)
        self.counts["deaf"] += 1

    async def repeat(self, client: Callable[[], Awaitable[None]]) -> None:
        await asyncio.sleep(random.uniform(0, self.args.seconds / 15))
        while self.is_running():
            try:
                await client()
            except OSError as error:
                self.faults.append(f"{client.__name__}: {error!r}")
                await asyncio.sleep(1)

    async def metrics(self) -> Counter[str]:
        """By name, and the blocks of all tiers by state."""
        exchange = await self.send(b"GET /metrics HTTP/1.0\r\n\r\n")
        await exchange.wait(60)
        totals: Counter[str] = Counter()
        for name, labels, value in re.findall(r"\n(\S+){(.*)} (\d+)\b", exchange.reply.decode()):
            state = re.search(r'state="(\w+)"', labels)
            totals[state[1] if state else name] += int(value)
        assert totals["free"] + totals["cached"] + totals["held"], "no metrics"
        return totals

    async def watch(self) -> None:
        while self.is_running():
            pages = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
            self.samples.append(
                {
                    "second": time.monotonic() - self.start,
                    "mib": pages * resource.getpagesize() / 2**20,
                    "open": self.open_streams,
                    "running": (await self.metrics())["vllm:num_requests_running"],
                }
            )
            await asyncio.sleep(1)

    def by_fifth(self, key: str) -> list[float]:
        def fifth(index: int) -> float:
            among = (s[key] for s in self.samples if 5 * s["second"] // self.args.seconds == index)
            return round(statistics.median(among), 1)

        return [fifth(index) for index in range(5)]

    async def run(self) -> dict[str, Any]:
        before = await self.metrics()
        clients = [self.stream] * self.args.streams + [self.nonsense, self.stall] * 10
        await asyncio.gather(self.watch(), *map(self.repeat, [*clients, self.deaf, self.deaf]))
        await asyncio.sleep(2)
        after, memory = await self.metrics(), self.by_fifth("mib")
        if memory[4] > memory[2] * (1 + MAX_GROWTH):
            self.faults.append("memory grew")
        if after["held"] or after["free"] + after["cached"] != before["free"]:
            self.faults.append("blocks are neither free nor cached")
        if after["vllm:num_requests_running"] or after["vllm:num_requests_waiting"]:
            self.faults.append("requests never ended")
        return {
            "requests": dict(self.counts),
            "output_tokens": after["vllm:generation_tokens_total"],
            "preemptions": after["vllm:num_preemptions_total"],
            "clients_timed_out": after["terrace_clients_timed_out_total"],
            "open_streams_by_fifth": self.by_fifth("open"),
            "running_by_fifth": self.by_fifth("running"),
            "resident_mib_by_fifth": memory,
            "blocks": {state: after[state] for state in ["free", "cached", "held"]},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    random.seed(args.seed)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    flags = (
        f"serve {ENGINE} --port 0 --api-key {KEY} --client-timeout {CLIENT_TIMEOUT_S} "
        f"--max-num-seqs {args.streams + 100} --kv-device {args.streams * 250}tok"
    )
    with subprocess.Popen([args.terrace, *flags.split()], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            soak = Soak(args, server.stdout.readline().decode().split()[-1], server.pid)
            report = asyncio.run(soak.run())
            server.terminate()
            if server.wait(10) != 0:
                soak.faults.append("the server did not shut down cleanly")
        finally:
            server.kill()
    print(json.dumps({**report, "faults": len(soak.faults), "first_faults": soak.faults[:5]}))
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
