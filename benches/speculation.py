#!/usr/bin/env python3
"""Times the same answers from a server that speculates and from one that does not, in turns.

Flags after `--` go to both. Nothing else should run meanwhile.
"""

import argparse
import json
import statistics
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from running import serving

OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PASSAGE = """\
The ferry to the northern islands leaves twice a day in summer and once in winter, if the weather \
allows. It carries the post, the milk and whatever the two shops have ordered, and it takes about \
ninety minutes to reach the first harbour. Most passengers are teachers, nurses or builders who \
live on the mainland and stay for a week at a time. The captain has worked the route for thirty \
years, and says that the sandbanks move so often that no chart is right for long. Last spring the \
council proposed a bridge, which would cost more than the islands earn in a century. The farmers \
were in favour, the fishermen were against, and the owner of the only hotel changed her mind three \
times. In the end the money went to a new engine, a heated waiting room and a longer pier, so that \
the boat can now land at low tide. Visitors who miss the last crossing may sleep in the school, \
where a box of blankets is kept for them beside the piano."""
CODE = Path(__file__).with_name("running.py").read_text()


def chat(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}], "temperature": 0}


def forced(tokens: list[int], temperature: float) -> dict[str, Any]:
    """An answer of only these tokens, whatever the weights are."""
    bias = {str(token): 100 for token in tokens}
    prompt = list(range(300, 812))
    return {"prompt": prompt, "logit_bias": bias, "temperature": temperature, "ignore_eos": True}


LOADS = {
    "copy": chat(f"Repeat this text word for word.\n\n{PASSAGE}"),
    "edit": chat(f"Rename QUIET to SILENT, and give the whole file.\n\n```python\n{CODE}```"),
    "story": chat("Write a long story about a lighthouse keeper."),
    # These two need no real weights. The first shows the most that a device can gain. In the second
    # there is always a match, and it is right half of the time.
    "repeat": forced([500], 0),
    "coin": forced([500, 501], 2),
}


def post(url: str, body: dict[str, Any]) -> Any:
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + path, json.dumps(body).encode(), headers)
    return json.load(OPENER.open(request))


def drafted(url: str) -> list[float]:
    """The draft tokens so far, and the accepted ones."""
    lines = OPENER.open(f"{url}/metrics").read().decode().splitlines()
    names = [f"vllm:spec_decode_num_{kind}_tokens_total{{" for kind in ("draft", "accepted")]
    return [float(line.split()[-1]) for name in names for line in lines if line.startswith(name)]


def answer(url: str, load: dict[str, Any], streams: int, tokens: int) -> tuple[float, list[Any]]:
    """The output tokens a second and the answers, for a prompt that the model has just cached."""
    body = {**load, "cache_salt": uuid.uuid4().hex}
    post(url, {**body, "max_tokens": 1})
    bodies = [{**body, "max_tokens": tokens, "seed": seed} for seed in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        start = time.perf_counter()
        replies = list(pool.map(lambda body: post(url, body), bodies))
        seconds = time.perf_counter() - start
    output = sum(reply["usage"]["completion_tokens"] for reply in replies)
    return output / seconds, [reply["choices"] for reply in replies]


def compare(urls: list[str], name: str, streams: int, args: argparse.Namespace) -> str:
    before = drafted(urls[1])
    turns = [
        [answer(url, LOADS[name], streams, args.tokens) for url in urls] for _ in range(args.repeat)
    ]
    plain, fast = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    drafts, accepted = (now - then for now, then in zip(drafted(urls[1]), before, strict=True))
    is_same = all(turn[0][1] == turn[1][1] for turn in turns)
    cells = [name, streams, f"{plain:,.1f}", f"{fast:,.1f}", f"{fast / plain:.2f}"]
    cells += [f"{accepted:.0f} of {drafts:.0f}", "yes" if is_same else "no"]
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--config", default='{"method":"ngram","num_speculative_tokens":6}')
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=["copy", "edit", "story"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1])
    parser.add_argument("--tokens", type=int, default=256, help="the most in an answer")
    parser.add_argument("--repeat", type=int, default=3, help="turns, of which the median counts")
    parser.add_argument("serve", nargs="*")
    args = parser.parse_args()

    speculative = [*args.serve, "--speculative-config", args.config]
    with (
        serving(args.terrace, args.model, *args.serve) as plain,
        serving(args.terrace, args.model, *speculative) as fast,
    ):
        print("| Load | Streams | Tokens/s | Speculating | Ratio | Accepted | Same text |")
        print("| --- " * 7 + "|")
        for name in args.loads:
            for streams in args.streams:
                print(compare([plain, fast], name, streams, args), flush=True)
    print("The aims: 1.8 for copy on a CPU, 2 for edit on a GPU, and 0.97 or more for every load.")


if __name__ == "__main__":
    main()
