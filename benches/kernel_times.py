#!/usr/bin/env python3
"""Runs a command and says where its time on the GPU goes. It needs g++ and CUDA's CUPTI.

Kernels overlap, so each is charged the time from the end of the one before it to its own end.
Work on the two sides of a pause, such as two loads of a benchmark, is reported apart.
"""

import argparse
import os
import subprocess
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path

# These run several times in a layer, and are told apart by their turn.
MATMULS = ("fp8_matmul", "packed_matmul", "single_", "chain_", "batched_", "grouped_", "nvjet")
ATTENTION = ("attend_", "delta_")
PAUSE_NS = 150_000_000


def record(command: list[str], cuda: Path, cupti: Path) -> list[tuple[int, int, str]]:
    """The end, start and name of each kernel, in the order of their ends."""
    with tempfile.TemporaryDirectory() as folder:
        library, times = Path(folder, "kernel_times.so"), Path(folder, "times")
        source = Path(__file__).with_suffix(".cpp")
        shared = next(cupti.glob("lib*/libcupti.so*"), None)
        if shared is None:
            raise SystemExit(
                f"{cupti} has no libcupti; give --cupti, such as a wheel's nvidia/cu13"
            )
        includes = [f"-I{cupti / 'include'}", f"-I{cuda / 'include'}"]
        link = [str(shared), f"-Wl,-rpath,{shared.parent}", "-o", str(library)]
        subprocess.run(["g++", "-shared", "-fPIC", *includes, str(source), *link], check=True)
        added = {"CUDA_INJECTION64_PATH": str(library), "KERNEL_TIMES": str(times)}
        subprocess.run(command, env=os.environ | added, check=True)
        lines = (line.split(maxsplit=2) for line in times.read_text().splitlines())
        return sorted((int(end), int(start), name) for start, end, name in lines if end != "0")


def print_shares(kernels: list[tuple[int, int, str]]) -> None:
    nanoseconds: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    before, turn, since = kernels[0][1], 0, "the start"
    for end, start, name in kernels:
        if name.startswith(ATTENTION):
            turn, since = 0, "attention"
        elif name.startswith(("select_rows", "embed_")):
            turn, since = 0, name.split("_")[0]
        elif name.startswith(MATMULS):
            turn += 1
            name = f"{name[:30]}, matmul {min(turn, 5)} after {since}"
        nanoseconds["idle"] += max(start - before, 0)
        nanoseconds[name] += end - max(start, before)
        launches[name] += 1
        before = end
    total = nanoseconds.total()
    for name, time in nanoseconds.most_common():
        if time > total / 500:
            each = (
                f"{launches[name]:8} x {time / launches[name] / 1e3:8.1f} us"
                if launches[name]
                else ""
            )
            print(f"{time / total:6.1%} {each:22} {name[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", type=Path, default=Path("/usr/local/cuda"))
    parser.add_argument("--cupti", type=Path, default=Path("/usr/local/cuda/extras/CUPTI"))
    parser.add_argument("--last", type=float, default=1e9, help="only the last so many seconds")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()

    kernels = record(args.command, args.cuda, args.cupti)
    kernels = [kernel for kernel in kernels if kernel[0] > kernels[-1][0] - args.last * 1e9]
    pauses = [i for i in range(1, len(kernels)) if kernels[i][1] - kernels[i - 1][0] > PAUSE_NS]
    for first, end in pairwise([0, *pauses, len(kernels)]):
        seconds = (kernels[end - 1][0] - kernels[first][1]) / 1e9
        if seconds > 1 or end == len(kernels):
            print(f"\n{seconds:.2f} s")
            print_shares(kernels[first:end])


if __name__ == "__main__":
    main()
