"""Wall time and peak memory of fitting a file, and of writing many rows. Linux only.

python examples/benchmarks/commands.py DATA/tables/diamonds.csv.gz
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

from common import print_header, print_row


def run(*words: str) -> None:
    start = time.perf_counter()
    process = os.posix_spawn(
        sys.executable, [sys.executable, "-m", "triflow", *words, "-q"], os.environ
    )
    _, status, usage = os.wait4(process, 0)
    if status:
        raise SystemExit(f"triflow {words[0]} failed")
    shown = " ".join(Path(word).name for word in words)
    print_row(f"`{shown}`", f"{time.perf_counter() - start:.0f}", f"{usage.ru_maxrss / 1000:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a CSV or Parquet file")
    parser.add_argument("--steps")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    print_header("Command", "Seconds", "Peak memory (MB)")
    with tempfile.TemporaryDirectory() as folder:
        model, budget = f"{folder}/model", ["--steps", options.steps] if options.steps else []
        run("fit", options.data, "-o", model, *budget)
        for rows in (options.rows, 4 * options.rows):
            run("sample", model, "-n", str(rows), "-o", f"{folder}/rows.parquet")


if __name__ == "__main__":
    main()
