"""Whether spreads and effects from few rows can be trusted, on tables picked at random.

python examples/benchmarks/honesty.py coverage RDATASETS/csv
python examples/benchmarks/honesty.py effects RDATASETS/csv
"""

import argparse
import itertools
import multiprocessing
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from many_tables import pick
from table_peers import with_cart

import triflow
from triflow.interop.sklearn import FlowRegressor

TUNED_ON = 20  # The defaults were tuned on so many of the first tables.
TEST_ROWS, SAMPLES = 500, 4
ROWS = {"coverage": [15, 30, 100, 300, 1000, 3000], "effects": [300, 1000]}
MOST_PREDICTORS, MOST_CATEGORIES = 15, 8
# An interval's coverage needs a column that is nearly smooth.
FEWEST_VALUES, LARGEST_TIE = 50, 0.05
Z_OF_95 = 1.96


def regressions(folder: Path, rows: int) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield tables without holes whose last column is a number, and whose others predict it."""
    for name, frame in pick(folder):
        frame = frame.loc[:, frame.isna().mean() < 0.1].dropna()
        numbers, distinct = frame.select_dtypes("number"), frame.nunique()
        is_key = (distinct > 0.9 * len(frame)) & (frame.dtypes != "float64")
        is_usable = (distinct <= MOST_CATEGORIES) | frame.columns.isin(numbers.columns)
        usable = [*frame.columns[is_usable & ~is_key & (distinct > 1)]]
        targets = [
            column
            for column in numbers.columns.intersection(usable)
            if distinct[column] >= FEWEST_VALUES
            and frame[column].value_counts(normalize=True).max() < LARGEST_TIE
        ]
        if targets and len(usable) > 2 and len(frame) >= rows:
            usable.remove(targets[-1])
            table = frame[[*usable[:MOST_PREDICTORS], targets[-1]]].reset_index(drop=True)
            yield (
                name,
                table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category")),
            )


def coverage(frame: pd.DataFrame, rows: int, steps: int | None) -> list[float]:
    """The share of new rows in their 90% interval, and their median log density."""
    x, y, test = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(float), slice(-TEST_ROWS, None)
    model = FlowRegressor(steps=steps).fit(x[:rows], y[:rows], groups=False)
    law = model.predict_law(x[test])
    low, high = law.interval(0.9).numpy()
    return [np.mean((low <= y[test]) & (y[test] <= high)), float(law.log_prob(y[test]).median())]


def effects(frame: pd.DataFrame, rows: int, steps: int | None) -> list[float]:
    """How well a linear regression's intervals overlap the real ones, for triflow and CART."""
    real = frame[:rows]
    kinds = {real.columns[-1]: "number"}  # It must stay, even if its name is that of a key.
    model = triflow.fit_table(real, kinds=kinds, groups=False, steps=steps, progress=False)
    ours = [model.sample(rows, seed=seed) for seed in range(SAMPLES)]
    real = real[ours[0].columns]
    carts = [with_cart(real, seed) for seed in range(SAMPLES)]
    return [np.mean([overlap(real, sample) for sample in samples]) for samples in (ours, carts)]


def overlap(real: pd.DataFrame, synthetic: pd.DataFrame) -> float:
    """The mean overlap of the coefficients' 95% intervals (Karr et al. 2006), each at least 0."""
    both = pd.get_dummies(pd.concat([real, synthetic]).iloc[:, :-1], drop_first=True, dtype=float)
    x = both.to_numpy(float).reshape(2, len(real), -1)
    x = x[..., (x.std(1) > 0).all(0)]
    x = (x - x.mean(1, keepdims=True)) / x[0].std(0)
    y = np.stack([frame.iloc[:, -1].to_numpy(float) for frame in (real, synthetic)])[..., None]
    y -= y.mean(1, keepdims=True)

    solver = np.linalg.pinv(x, 1e-6)
    slopes = solver @ y
    variances = ((y - x @ slopes) ** 2).sum(1) / (len(real) - x.shape[2] - 1)
    halves = Z_OF_95 * np.sqrt(variances * (solver**2).sum(2))
    shared = (slopes[..., 0] + halves).min(0) - (slopes[..., 0] - halves).max(0)
    return np.mean(shared.clip(min=0) / (2 * halves))


def measure(options: argparse.Namespace, table: tuple[str, pd.DataFrame]) -> list[list[float]]:
    warnings.simplefilter("ignore", UserWarning)
    task = coverage if options.task == "coverage" else effects
    return [task(table[1], rows, options.steps) for rows in options.rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=list(ROWS))
    parser.add_argument("data", type=Path, help="a folder with CSV files, at any depth")
    parser.add_argument("--rows", type=int, nargs="+")
    parser.add_argument("--first", type=int, default=TUNED_ON, help="how many tables to skip")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    options = parser.parse_args()
    options.rows = options.rows or ROWS[options.task]
    tables = regressions(options.data, max(ROWS["coverage"]) + TEST_ROWS)
    tables = [*itertools.islice(tables, options.first, options.first + options.count)]

    def show(name: str, figures: np.ndarray) -> None:
        print_row(name, *(f"{first:.3f} / {second:.3f}" for first, second in figures))

    print_header("Table", *(f"{rows} rows" for rows in options.rows))
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        results = np.array(pool.map(partial(measure, options), tables, 1))
    for (name, _), figures in zip(tables, results, strict=True):
        show(name, figures)
    show("Mean", results.mean(0))


if __name__ == "__main__":
    main()
