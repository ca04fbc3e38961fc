"""CPU time of read_table beside that of pandas.read_csv, on made-up files.

python examples/benchmarks/reading.py
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import print_header, print_row

from triflow.tables import read_table

ISO, DAY_FIRST = "%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M"


def make_tables(rows: int) -> dict[str, tuple[pd.DataFrame, str]]:
    """Tables of ten columns, each with the format of its dates."""
    rng = np.random.default_rng(0)
    seconds = rng.integers(10**8, size=(rows, 10)).astype("timedelta64[s]")
    towns = ["Oslo", "Bern", "New York", "Lima", "Kuala Lumpur"]
    decimals = pd.DataFrame(rng.normal(size=(rows, 10)).round(3)).add_prefix("size_")
    integers = pd.DataFrame(rng.integers(1000, size=(rows, 10))).add_prefix("count_")
    words = pd.DataFrame(rng.choice(towns, (rows, 10))).add_prefix("town_")
    times = pd.DataFrame(np.datetime64("2020-01-01") + seconds).add_prefix("time_")
    notes = "order " + pd.DataFrame(rng.integers(10**9, size=(rows, 10))).astype(str) + " is late"
    incomplete = decimals.mask(rng.random(decimals.shape) < 0.1)
    counts = (
        (incomplete, 3),
        (integers, 2),
        (words, 3),
        (notes.add_prefix("note_"), 1),
        (times, 1),
    )
    mixed = pd.concat([table.iloc[:, :count] for table, count in counts], axis=1)
    return {
        "Decimals": (decimals, ISO),
        "Integers": (integers, ISO),
        "Categories": (words, ISO),
        "Free text": (notes.add_prefix("note_"), ISO),
        "ISO dates": (times, ISO),
        "Day-first dates": (times, DAY_FIRST),
        "Mixed": (mixed, ISO),
    }


def least_seconds(read: Callable[[], pd.DataFrame]) -> float:
    seconds = []
    for _ in range(5):
        start = time.process_time()
        read()
        seconds.append(time.process_time() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    options = parser.parse_args()
    print_header("File", "`read_table` (ms)", "`read_csv` (ms)", "Ratio", "With dates left as text")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        for name, (table, form) in make_tables(options.rows).items():
            table.to_csv(path, index=False, date_format=form)
            dates = list(table.select_dtypes("datetime"))
            ours = least_seconds(partial(read_table, path))
            theirs = least_seconds(partial(pd.read_csv, path, parse_dates=dates, date_format=form))
            unparsed = f"{ours / least_seconds(partial(pd.read_csv, path)):.1f}" if dates else ""
            times = f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}"
            print_row(name, *times, f"{ours / theirs:.1f}", unparsed)


if __name__ == "__main__":
    main()
