#!/usr/bin/env python3
"""Compares a served model's logprobs on a text with those of `transformers` in float32.

It needs PyTorch and `transformers`, and memory for the model in float32. Flags after `--` go to
`terrace serve`.
"""

import argparse
import importlib
import json
import statistics
import urllib.request
from pathlib import Path

from running import serving


def reference(model: str, text: str, tokens: int) -> tuple[list[int], list[float]]:
    """The first tokens of the text, and the logprob of each but the first."""
    torch, transformers = map(importlib.import_module, ["torch", "transformers"])
    ids = transformers.AutoTokenizer.from_pretrained(model)(text)["input_ids"][:tokens]
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logprobs = network(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    return ids, logprobs.gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


def served(url: str, ids: list[int]) -> list[float]:
    body = json.dumps({"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", body, headers)
    with urllib.request.urlopen(request) as reply:
        return list(json.load(reply)["choices"][0]["logprobs"]["token_logprobs"][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("flags", nargs="*")
    args = parser.parse_args()

    ids, expected = reference(args.model, args.text.read_text(encoding="utf-8"), args.tokens)
    with serving(args.terrace, args.model, *args.flags) as url:
        differences = [abs(a - b) for a, b in zip(served(url, ids), expected, strict=True)]
    mean, most = statistics.mean(differences), max(differences)
    print(f"{len(ids)} tokens: logprobs differ by {mean:.4f} on average, and at most {most:.4f}")


if __name__ == "__main__":
    main()
