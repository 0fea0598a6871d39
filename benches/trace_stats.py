#!/usr/bin/env python3
"""Shows that `terrace trace stats` streams, on made-up rows in Azure's format of 2024.

    cargo build --release
    benches/trace_stats.py

It needs 450 MB of temporary disk, and exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

ROWS_PER_SECOND = 50
REPEATS = 3


def write_rows(path: Path, rows: int) -> int:
    """Writes the file, and returns the sum of its prompt lengths."""
    draw = random.Random(0).random
    start = datetime(2024, 5, 12, tzinfo=UTC)
    total = 0
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for second in range(rows // ROWS_PER_SECOND):
            stamp = f"{start + timedelta(seconds=second):%Y-%m-%d %H:%M:%S}"
            for micros in sorted(int(draw() * 1e6) for _ in range(ROWS_PER_SECOND)):
                prompt, answer = 1 + int(draw() * 8000), 1 + int(draw() * 1000)
                total += prompt
                file.write(f"{stamp}.{micros:06}+00:00,{prompt},{answer}\n")
    return total


def measure(terrace: Path, path: Path, rows: int, total: int) -> tuple[float, float]:
    """The seconds and the peak resident megabytes of one run, whose result is checked."""
    began = time.perf_counter()
    command = [str(terrace), "trace", "stats", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        stats = json.load(process.stdout)
        _, _, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    if (stats["requests"], stats["input_tokens"]) != (rows, total):
        sys.exit(f"wrong result for {rows} rows: {stats}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--terrace", type=Path, default=Path("target/release/terrace"))
    terrace = parser.parse_args().terrace
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for rows in (1_000_000, 10_000_000):
            path = Path(folder, "azure.csv")
            total = write_rows(path, rows)
            runs = [measure(terrace, path, rows, total) for _ in range(REPEATS)]
            seconds, megabytes = (
                min(run[0] for run in runs),
                max(run[1] for run in runs),
            )
            print(f"{rows:>10} rows: {seconds:.2f} s, {megabytes:.0f} MB", flush=True)
            results.append((seconds, megabytes))
    (small_s, _), (large_s, large_mb) = results
    met = large_s <= 12 * small_s and large_mb <= 500
    print(
        f"{'met' if met else 'MISSED'}: ten times the rows take {large_s / small_s:.1f} times "
        "the time (targets: 12 times at most, and 500 MB)"
    )
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
