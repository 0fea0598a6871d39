"""Finds ports for the processes that tests start, and waits for what they do."""

import re
import socket
import time
import urllib.request

import openai


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(test):
    deadline = time.monotonic() + 120
    while True:
        try:
            return test()
        except (AssertionError, OSError, openai.APIError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def metric(server, name, label=""):
    text = urllib.request.urlopen(server.url + "/metrics").read().decode()
    return sum(map(float, re.findall(rf"^{name}{{.*{label}.*}} (\S+)$", text, re.MULTILINE)))
