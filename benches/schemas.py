#!/usr/bin/env python3
"""Counts the JSON Schemas that a server refuses, and checks sampled answers to the others.

It takes the `data` folder of JSONSchemaBench (github.com/guidance-ai/jsonschemabench), or any
folder of schemas, and needs the `jsonschema` package. The model has random weights and a token for
each byte, so its answers stray to the edges of a grammar. It fails on an invalid answer.
"""

import argparse
import importlib
import json
import random
import re
import tempfile
import urllib.error
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from running import serving

jsonschema = importlib.import_module("jsonschema")
CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 8192,
}
# Strings, numbers and lists must end soon, and blanks would only use up tokens.
BIAS = {'"': 4.0, ",": 3.0, "]": 3.0, "}": 2.5, " ": -3.0, "\t": -9.0, "\n": -9.0, "\r": -9.0}


def write_model(folder: Path) -> None:
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def ask(url: str, schema: Any, seed: int, max_tokens: int) -> tuple[int, Any]:
    body = {
        "prompt": [1],
        "structured_outputs": {"json": schema},
        "logit_bias": {ord(byte): bias for byte, bias in BIAS.items()},
        "max_tokens": max_tokens,
        "temperature": 1,
        "seed": seed,
    }
    try:
        with urllib.request.urlopen(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
            return reply.status, json.load(reply)["choices"][0]
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)["error"]


def judge(schema: Any, text: str) -> tuple[str, str]:
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # An empty registry keeps it from fetching what a schema refers to.
    registry = importlib.import_module("referencing").Registry()
    try:
        value = json.loads(text)
    except ValueError:
        return "invalid", f"not JSON: {text}"
    try:
        error = next(validator(schema, registry=registry).iter_errors(value), None)
    except Exception as fault:  # Such as a pattern that Python cannot compile.
        return "unchecked", repr(fault)
    return (
        ("invalid", f"{error.message[-200:]} at {error.json_path}: {text}")
        if error
        else ("valid", "")
    )


def outcomes(args: argparse.Namespace, url: str, path: Path) -> list[tuple[str, str]]:
    schema, found = json.loads(path.read_bytes()), []
    for seed in range(args.answers):
        status, reply = ask(url, schema, seed, args.max_tokens)
        if status != 200 and reply["code"] != "grammar_failed":
            return [("refused", reply["message"])]
        if status != 200:
            found.append(("failed", reply["message"]))
        elif reply["finish_reason"] == "stop":
            found.append(judge(schema, reply["text"]))
        else:
            found.append(("unfinished", ""))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--sample", type=int, default=400, help="schemas to draw, with seed 0")
    parser.add_argument("--answers", type=int, default=3, help="for each schema")
    parser.add_argument("--max-tokens", type=int, default=2000)
    parser.add_argument("--verbose", action="store_true", help="print each refusal and failure")
    args = parser.parse_args()

    paths = sorted(args.folder.rglob("*.json"))
    paths = random.Random(0).sample(paths, min(args.sample, len(paths)))
    if not paths:
        raise SystemExit(f"{args.folder} has no .json files")
    counts, causes = Counter[str](), Counter[str]()
    with tempfile.TemporaryDirectory() as model, ThreadPoolExecutor(4) as pool:
        write_model(Path(model))
        flags = "--backend cpu --threads 1 --load-format dummy --kv-device 65536tok".split()
        with serving(args.terrace, model, *flags) as url:
            results = pool.map(partial(outcomes, args, url), paths)
            for path, found in zip(paths, results, strict=True):
                for kind, detail in found:
                    counts[kind] += 1
                    if kind == "refused":
                        keyword = re.search(r"keyword (`\S+`)", detail)
                        causes[keyword[1] if keyword else detail.partition(": ")[2][:40]] += 1
                    if kind == "invalid" or args.verbose and detail:
                        print(f"{path.name}: {kind}: {detail}", flush=True)
    refused = counts.pop("refused", 0)
    print(f"Refused: {refused} of {len(paths)} schemas ({refused / len(paths):.1%}); the aim is 5%")
    for cause, count in causes.most_common():
        print(f"{count:5} {cause}")
    kinds = ["valid", "invalid", "unchecked", "unfinished", "failed"]
    print("Answers:", ", ".join(f"{counts[kind]} {kind}" for kind in kinds))
    raise SystemExit(counts["invalid"] > 0)


if __name__ == "__main__":
    main()
