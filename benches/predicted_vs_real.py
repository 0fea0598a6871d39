#!/usr/bin/env python3
"""Measures this machine, then replays a trace against a real server and simulates it.

It does so for three cache strategies, and sets the reports side by side. Flags after `--` go to
`calibrate`, `serve` and `simulate` alike: give a `--kv-device` that the trace overflows. Nothing
else should run meanwhile.
"""

import argparse
import json
from pathlib import Path

from running import output, report, serving

STRATEGIES = {
    "device-only": "--kv-host 0",
    "host-after-reuse": "--kv-host {size} --kv-write reuse",
    "host": "--kv-host {size}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--terrace", default="target/release/terrace")
    parser.add_argument("--kv-host", default="2GiB")
    parser.add_argument("--threads", help="of the CPU backend; leave a core to the client")
    parser.add_argument("--output", type=Path, required=True, help="for the profile and reports")
    parser.add_argument("engine", nargs="*")
    args = parser.parse_args()
    terrace, model, folder = args.terrace, args.model, args.output
    real = [*args.engine, *(["--threads", args.threads] if args.threads else [])]
    tokenizer = [] if "dummy" in args.engine else ["--tokenizer", model]

    output(terrace, "calibrate", "--measure", model, "--output", folder, *real)
    machine = ["--model", model, "--hardware", folder / "local.toml", *args.engine]
    files = []
    for name, template in STRATEGIES.items():
        flags = template.format(size=args.kv_host).split()
        with serving(terrace, model, *real, *flags) as url:
            replayed = report(terrace, "replay", args.trace, "--url", url, *tokenizer)
        simulated = report(terrace, "simulate", args.trace, *machine, *flags)
        for kind, result in [("real", replayed), ("simulated", simulated)]:
            files.append(folder / f"{name}.{kind}.json")
            files[-1].write_text(json.dumps(result))
    print(output(terrace, "diff", *files))


if __name__ == "__main__":
    main()
