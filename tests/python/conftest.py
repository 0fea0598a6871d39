"""Starts the processes that the tests talk to. TERRACE names the binary."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from probes import free_port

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


@pytest.fixture(scope="module")
def route(spawn):
    def start(flags):
        port = free_port()
        flags += f""" --host 127.0.0.1 --port {port} --log-level error
            --prometheus-host 127.0.0.1 --prometheus-port {free_port()}
            --health-check-interval-secs 1 --health-failure-threshold 1
            --worker-startup-check-interval 1"""
        spawn([str(Path(sys.executable).with_name("vllm-router")), *flags.split()])
        return f"http://127.0.0.1:{port}"

    return start
