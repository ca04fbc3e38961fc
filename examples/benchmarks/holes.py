"""Imputation beside an iterated forest, and the blame for planted faults.

python examples/benchmarks/holes.py DATA/tables
python examples/benchmarks/holes.py DATA/imputation --incomplete
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import triflow

SETS = ["abalone", "california_housing", "diamonds", "nyc_weather", "attrition", "taxis"]
TIMES = ("pickup", "dropoff", "time_hour")
HIDDEN, COPIES, FOREST_ROUNDS = 0.15, 9, 3
# These are for training on incomplete rows, in the splits of DiffPuter (Zhang et al. 2025).
PUBLISHED_SETS = ["california", "magic", "letter"]
PUBLISHED_HIDDEN, SCORED_ROWS = 0.3, 1500


def with_forest(train: pd.DataFrame, holes: pd.DataFrame, numbers: list[str]) -> pd.DataFrame:
    """As missForest (Stekhoven and Bühlmann 2012), with forests from the whole training rows."""
    levels = {
        name: pd.Index(train[name].dropna().unique()) for name in train if name not in numbers
    }
    train, x = (
        rows.assign(
            **{n: categories.get_indexer(rows[n]) for n, categories in levels.items()}
        ).mask(rows.isna())
        for rows in (train, holes)
    )
    start = pd.concat([train[numbers].mean(), train[[*levels]].mode().max()])
    x, forests = x.fillna(start), {}
    for name in train:
        kind = RandomForestRegressor if name in numbers else RandomForestClassifier
        known = train[train[name].notna()].fillna(start)
        forest = kind(100, max_features=0.4, random_state=0)
        forests[name] = forest.fit(known.drop(columns=name), known[name])
    for name in [*train] * FOREST_ROUNDS:
        x[name] = x[name].where(holes[name].notna(), forests[name].predict(x.drop(columns=name)))
    return x.assign(
        **{name: categories[x[name].astype(int)] for name, categories in levels.items()}
    )


def errors(
    filled: pd.DataFrame, truth: pd.DataFrame, hidden: pd.DataFrame, numbers: list[str]
) -> str:
    """The mean over the numbers of RMSE / standard deviation, and the share of wrong categories."""
    values = filled[numbers].astype(float).fillna(truth[numbers].mean())  # a structural hole stays
    gaps = ((values - truth[numbers]) / truth[numbers].std()).where(hidden)
    wrong = (filled != truth).where(hidden).drop(columns=numbers).stack().dropna().mean()
    return f"{((gaps**2).mean() ** 0.5).mean():.3f} / {wrong:.1%}"


def coverage(copies: list[pd.DataFrame], truth: pd.DataFrame, hidden: pd.DataFrame) -> float:
    """How often the truth lies between the least and the greatest of the draws, ties at random."""
    rng, draws = (
        np.random.default_rng(0),
        np.stack([copy[[*truth]].astype(float) for copy in copies]),
    )
    ranks = rng.integers((draws < truth.values).sum(0), (draws <= truth.values).sum(0) + 1)
    return ((ranks > 0) & (ranks < len(copies)))[hidden[[*truth]]].mean()


def planted(rows: pd.DataFrame, numbers: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """One number in each row becomes a real value that lies two deviations or more from it."""
    rng, faulty = np.random.default_rng(0), rows.dropna().reset_index(drop=True)
    culprits = rng.choice(numbers, len(faulty))
    for row, name in enumerate(culprits):
        gaps = abs(rows[name] - faulty.loc[row, name]).dropna()
        far = gaps[gaps >= min(2 * rows[name].std(), gaps.max())]
        faulty.loc[row, name] = rows.loc[rng.choice(far.index), name]
    return faulty, culprits


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[str, Any]:
    start, result = time.process_time(), function(*arguments, **options)
    return f"{time.process_time() - start:.1f}", result


def measure(frame: pd.DataFrame, options: argparse.Namespace) -> Iterator[str]:
    truth, train = frame[: options.rows], frame[options.rows :][:5000]
    model = triflow.fit_table(train, progress=False, steps=options.steps)
    # Times stay whole, and a forest does not see them, as it would take them for categories.
    kept = [
        name for name in model.schema.columns if train[name].nunique() > 1 and name not in TIMES
    ]
    numbers = [name for name in kept if train[name].dtype.kind in "if" and truth[name].std() > 0]
    hidden = truth[kept].notna() & (np.random.default_rng(0).random(truth[kept].shape) < HIDDEN)
    holes = truth.mask(hidden.reindex(columns=truth.columns, fill_value=False))
    seconds, drawn = timed(model.impute, pd.concat([holes] * COPIES), seed=0)
    copies = [drawn[start : start + len(holes)] for start in range(0, len(drawn), len(holes))]
    yield from (seconds, f"{coverage(copies, truth[numbers], hidden):.0%}")
    if options.draws_only:
        return
    for seconds, filled in (
        ("", copies[0]),
        timed(model.impute, holes, point=True, seed=0),
        timed(with_forest, train[kept], holes[kept], numbers),
    ):
        yield errors(filled[kept], truth[kept], hidden, numbers) + f" ({seconds})" * bool(seconds)
    faulty, culprits = planted(truth, numbers)
    named = model.blame(faulty[:100]).idxmax(axis=1)
    usual = model.conditional_log_probs(train).median()
    lowest = (model.conditional_log_probs(faulty[:100]) - usual).idxmin(axis=1)
    yield from (f"{(guesses == culprits[:100]).mean():.0%}" for guesses in (named, lowest))


def measure_incomplete(name: str, options: argparse.Namespace) -> Iterator[str]:
    """Train on rows with holes, and on the same rows whole. Errors are in standard deviations."""
    rng = np.random.default_rng(0)
    train, test = (
        pd.read_csv(options.data / f"{name}_{part}.csv.gz")
        .iloc[:, :-1]
        .sample(frac=1, random_state=0)
        for part in ("train", "test")
    )
    train_holes, test_holes = (
        rows.mask(rng.random(rows.shape) < PUBLISHED_HIDDEN) for rows in (train, test)
    )

    def error(model: Any, holes: pd.DataFrame, truth: pd.DataFrame) -> str:
        holes, truth = holes[:SCORED_ROWS], truth[:SCORED_ROWS]
        gaps = (model.impute(holes, point=True, seed=0).astype(float) - truth) / train_holes.std()
        return f"{np.mean(gaps.to_numpy()[holes.isna()] ** 2) ** 0.5:.3f}"

    seconds, model = timed(triflow.fit_table, train_holes, progress=False, steps=options.steps)
    yield from (error(model, train_holes, train), error(model, test_holes, test), seconds)
    seconds, model = timed(triflow.fit_table, train, progress=False, steps=options.steps)
    yield from (error(model, test_holes, test), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the tables")
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--incomplete", action="store_true", help="train on rows with holes")
    parser.add_argument("--rows", type=int, default=250, help="held out")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--draws-only", action="store_true", help="all that triflow 0.1.0 can do")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if options.incomplete:
        print_header("Table", "Training rows", "Test rows", "Fit (s)", "From whole rows", "Fit (s)")
        for name in options.sets or PUBLISHED_SETS:
            print_row(name, *measure_incomplete(name, options))
        return
    more = ["One draw", "Point (s)", "Forest (s)", "Blame", "Lowest term"]
    print_header("Table", "Nine draws (s)", "Coverage", *more * (not options.draws_only))
    for name in options.sets or SETS:
        frame = pd.read_csv(next(options.data.glob(f"{name}.csv*")))
        print_row(name, *measure(frame.sample(frac=1, random_state=0, ignore_index=True), options))


if __name__ == "__main__":
    main()
