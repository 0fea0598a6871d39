"""Runs vllm-router, with its usual flags, for clients that have the key in OPENAI_API_KEY.

The router presents that key to the workers whatever its client sent. It can check a client's key by
asking a URL, but its command line has no flag for that, so this sets the option and answers at the
URL. There is one key only: workers cannot tell the router's clients apart, so they share a cache.
"""

import hmac
import multiprocessing
import os
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_router.launch_router import launch_router, parse_router_args

KEY = os.environ.get("OPENAI_API_KEY", "").strip()


class KeyCheck(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        offered = self.headers.get("Authorization", "")
        is_valid = hmac.compare_digest(offered.encode(), f"Bearer {KEY}".encode())
        self.send_response_only(HTTPStatus.OK if is_valid else HTTPStatus.UNAUTHORIZED)
        self.end_headers()


class KeyServer(ThreadingHTTPServer):
    # The router remembers a check that could not connect as a wrong key.
    request_queue_size = 4096


def answer_until_the_router_ends(server: KeyServer) -> None:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    router = multiprocessing.parent_process()
    assert router is not None
    router.join()


def main() -> None:
    args = parse_router_args(sys.argv[1:])
    if not KEY:
        sys.exit("error: set OPENAI_API_KEY to the workers' API key, which clients must send too")
    # A key from a file of secrets often ends in a newline, which no header can carry.
    os.environ["OPENAI_API_KEY"] = KEY
    server = KeyServer(("127.0.0.1", 0), KeyCheck)
    # The router holds the interpreter's lock while it runs, so a thread could not answer it.
    context = multiprocessing.get_context("fork")
    context.Process(target=answer_until_the_router_ends, args=(server,), daemon=True).start()
    server.server_close()
    args.api_key_validation_urls = [f"http://127.0.0.1:{server.server_port}/"]
    launch_router(args)


if __name__ == "__main__":
    main()
