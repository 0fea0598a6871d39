"""Runs `terrace` for the benchmarks beside this file."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

QUIET = {**os.environ, "RUST_LOG": "error"}


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, stdout=subprocess.PIPE, env=QUIET, text=True, check=True).stdout


def report(*command: object) -> Any:
    return json.loads(output(*command, "--json"))


@contextmanager
def serving(terrace: str, model: str, *flags: str) -> Iterator[str]:
    """The address of a server that runs meanwhile. It has only the tiers that are asked for."""
    host = [] if "--kv-host" in flags else ["--kv-host", "0"]
    command = [terrace, "serve", model, "--port", "0", *host, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=QUIET, text=True) as process:
        try:
            assert process.stdout
            words = process.stdout.readline().split()
            if not words:
                raise SystemExit(f"{' '.join(command)} did not start")
            yield words[-1]
        finally:
            process.kill()
