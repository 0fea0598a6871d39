#!/usr/bin/env python3
"""Runs `terrace bench` on a GPU beside `transformers`.

Both get random weights in the shapes of two folders with a `config.json`. It needs PyTorch with
CUDA, and `transformers`. Nothing else should run meanwhile.
"""

import argparse
import importlib
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection

from running import report


@dataclass(frozen=True)
class Load:
    model: str
    quant: str
    prompt: int
    gen: int
    streams: int = 1


LOADS = [
    Load("large", "bf16", 512, 64),
    Load("large", "fp8", 512, 64),
    Load("large", "nvfp4", 512, 64),
    Load("small", "bf16", 512, 64),
    Load("large", "fp8", 1024, 64, 64),
    Load("large", "bf16", 8192, 0),
    Load("large", "fp8", 8192, 0),
]


def peer(folder: str, device: str, pipe: Connection) -> None:
    """Compiles a model in BF16, and then answers each load with its tokens a second."""
    torch, transformers = map(importlib.import_module, ["torch", "transformers"])
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id = None

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            with torch.no_grad():
                work()
            getattr(torch, device).synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    def rate(load: Load) -> float:
        ids = torch.randint(config.vocab_size, (load.streams, load.prompt), device=device)
        if not load.gen:
            return load.prompt / seconds(lambda: model(ids, logits_to_keep=1))
        # On a GPU, a static cache makes `generate` compile its decode step into a CUDA graph.
        generate = partial(model.generate, ids, do_sample=False, cache_implementation="static")
        whole, start = (seconds(partial(generate, max_new_tokens=n)) for n in [1 + load.gen, 1])
        return load.streams * load.gen / (whole - start)

    while load := pipe.recv():
        pipe.send(rate(load))


def bench(args: argparse.Namespace, load: Load) -> float:
    flags = f"--prompt {load.prompt} --gen {load.gen} --batch {load.streams} --repeat {args.repeat}"
    result = report(
        args.terrace, "bench", vars(args)[load.model], *engine(args, load), *flags.split()
    )
    return float(result["decode_tokens_per_s" if load.gen else "prefill_tokens_per_s"])


def engine(args: argparse.Namespace, load: Load) -> list[str]:
    return ["--backend", args.device, "--load-format", "dummy", "--quant", load.quant]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", required=True, help="the shape of Llama-3.1-8B")
    parser.add_argument("--small", required=True, help="the shape of SmolLM2-1.7B")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--repeat", type=int, default=3, help="rounds to take the median of")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()

    # Compiling takes long, so both models do it at once, before anything is timed.
    context, pipes = multiprocessing.get_context("spawn"), {}
    for model in ["large", "small"]:
        pipes[model], theirs = context.Pipe()
        context.Process(target=peer, args=(vars(args)[model], args.device, theirs)).start()
        theirs.close()
        pipes[model].send(LOADS[0])
    for pipe in pipes.values():
        pipe.recv()

    print("| Shape | Weights | Streams x prompt + output | Terrace, tokens/s | transformers |")
    print("| --- | --- | --- | --- | --- |")
    for load in LOADS:
        ours, other = bench(args, load), ""
        if load.quant == "bf16":
            pipes[load.model].send(load)
            other = f"{pipes[load.model].recv():.1f}"
        sizes = f"{load.streams} x {load.prompt} + {load.gen}"
        print(f"| {load.model} | {load.quant} | {sizes} | {ours:.1f} | {other} |", flush=True)
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
