#!/usr/bin/env python3
"""Times the same streams in `terrace bench`, and through `terrace serve` with `terrace replay`.

Flags after `--` go to both `bench` and `serve`. It fails if HTTP adds more than 5% to the time.
The client shares the machine, so on a CPU leave it a core with `--threads`.
"""

import argparse
import statistics

from running import report, serving

AIM = 0.05


def bare_seconds(args: argparse.Namespace, engine: list[str]) -> float:
    flags = f"--prompt {args.prompt} --gen {args.gen} --batch {args.streams} --repeat {args.repeat}"
    result = report(args.terrace, "bench", args.model, *engine, *flags.split())
    prefill = args.prompt / result["prefill_tokens_per_s"]
    return float(args.streams * (prefill + args.gen / result["decode_tokens_per_s"]))


def served_seconds(args: argparse.Namespace, url: str, seed: int) -> float:
    # The prefill gives the first token, which `bench` does not count among those it decodes.
    output = args.gen + 1
    flags = f"--isl {args.prompt} --osl {output} --concurrency {args.streams}"
    flags += f" --requests {args.streams} --seed {seed}"
    result = report(args.terrace, "replay", "--url", url, *flags.split())
    if result["failed"]:
        raise SystemExit(f"requests failed: {result['errors']}")
    return float(args.streams * output / result["output_tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--prompt", type=int, default=16, help="short, so that streaming counts")
    parser.add_argument("--gen", type=int, default=256)
    parser.add_argument("--repeat", type=int, default=3, help="rounds after one that warms up")
    parser.add_argument("engine", nargs="*", help="flags for the engine, after --")
    args = parser.parse_args()

    pool = f"{2 * args.streams * (args.prompt + args.gen + 1)}tok"
    engine = [*args.engine, "--kv-device", pool, "--max-num-seqs", str(args.streams)]
    bare = bare_seconds(args, engine)
    with serving(args.terrace, args.model, *engine) as url:
        rounds = [served_seconds(args, url, seed) for seed in range(1 + args.repeat)]
    served = statistics.median(rounds[1:])
    overhead = served / bare - 1
    print(f"{args.streams} streams of {args.prompt} + {args.gen} tokens")
    print(f"bare {bare:.3f} s, over HTTP {served:.3f} s: {overhead:+.1%}; the aim is {AIM:.0%}")
    raise SystemExit(overhead > AIM)


if __name__ == "__main__":
    main()
