"""What a constant is worth: default fits beside fits with other values, on validation rows.

python examples/benchmarks/ablation.py DATA adversarial.learners.LASSO=0.1
"""

import argparse
import ast
import contextlib
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from common import load_set, print_header, print_row

import triflow

# Few rows get a committee and many get one critic, so both are here. A count follows the colon.
CASES = ["power_plant:1000", "magic:600", "htru2:5000", "diamonds:1000", "attrition:1000"]
MOST_VALIDATION_ROWS = 3000


def validation_scores(options: argparse.Namespace, case: str, seed: int) -> np.ndarray:
    """The log-likelihood of each validation row, in nats a column."""
    name, _, count = case.partition(":")
    if (options.data / f"density/{name}.npz").exists():
        fit = triflow.fit
        train, valid, _ = load_set(options.data / "density", name)
    else:
        fit = triflow.fit_table
        frame = pd.read_csv(*options.data.glob(f"tables/{name}.csv*"))
        train = frame.sample(frac=0.7, random_state=0)
        valid = frame.drop(train.index).sample(frac=1, random_state=0)
    train = train[: int(count or len(train))]
    model = fit(train, seed=seed, steps=options.steps, progress=False)
    with torch.no_grad():
        return model.log_prob(valid[:MOST_VALIDATION_ROWS]).numpy() / train.shape[1]


def run_suite(options: argparse.Namespace, change: str | None) -> list[np.ndarray]:
    """For each case the scores ``(seeds, rows)``, with one constant changed."""
    patch = contextlib.nullcontext()
    if change:
        constant, value = change.split("=")
        patch = mock.patch(f"triflow.{constant}", ast.literal_eval(value))
    with patch:
        return [
            np.stack([validation_scores(options, case, seed) for seed in range(options.seeds)])
            for case in options.cases
        ]


def describe_gain(default: np.ndarray, changed: np.ndarray) -> str:
    """The mean gain and its standard error over seeds, on the rows that all fits can give."""
    possible = np.isfinite(default + changed).all(0)
    before, after = default[:, possible].mean(1), changed[:, possible].mean(1)
    error = np.sqrt((before.var(ddof=1) + after.var(ddof=1)) / len(before))
    return f"{after.mean() - before.mean():+.3f} ± {error:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with density and tables")
    parser.add_argument("changes", nargs="+", help="module.CONSTANT=value, tried one at a time")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)  # of rows that lie outside a table's supports
    defaults = run_suite(options, None)
    print_header("Gain in nats a column", *options.cases)
    for change in options.changes:
        print_row(change, *map(describe_gain, defaults, run_suite(options, change)))


if __name__ == "__main__":
    main()
