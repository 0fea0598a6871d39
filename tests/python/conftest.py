"""Starts the processes that the tests talk to. TERRACE names the binary."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

BINARY = os.environ.get("TERRACE", str(Path(__file__).parents[2] / "target/debug/terrace"))


@pytest.fixture(scope="module")
def spawn():
    with ExitStack() as stack:

        def start(command, **options):
            process = stack.enter_context(subprocess.Popen(command, text=True, **options))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="module")
def serve(spawn):
    def start(flags=""):
        model = "HuggingFaceTB/SmolLM2-135M-Instruct --served-model-name smol"
        command = f"serve {model} --backend cpu --port 0 {flags}".split()
        process = spawn([BINARY, *command], stdout=subprocess.PIPE)
        return SimpleNamespace(process=process, url=process.stdout.readline().split()[-1])

    return start
