"""The law of y given x on the UCI regression sets, on their standard splits.

python examples/benchmarks/regression.py DATA/regression
python examples/benchmarks/regression.py DATA/regression --small --sets kin8nm
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np
import torch
from common import print_header, print_row
from scipy import stats
from sklearn.model_selection import train_test_split

import triflow

SPLITS = {"concrete": 20, "energy": 20, "kin8nm": 5, "power": 5, "protein": 2}
DRAWS = 500


def standard_split(arrays: dict[str, np.ndarray], split: int) -> list[np.ndarray]:
    test = arrays["test"][split]
    return [np.setdiff1d(np.arange(len(arrays["y"])), test), test]


def small_split(arrays: dict[str, np.ndarray], split: int) -> list[np.ndarray]:
    """The 750 training rows and 250 test rows of Izbicki and Rodrigues (2026)."""
    rows = np.random.RandomState(42).choice(len(arrays["y"]), 1000, replace=False)
    return train_test_split(rows, test_size=0.25, random_state=split)


def run(options: argparse.Namespace, name: str, split: int) -> list[float]:
    """The test rows' negative log-likelihood, RMSE and CRPS, and the fit's CPU seconds."""
    arrays = dict(np.load(options.data / f"{name}.npz"))
    x, y = arrays["x"], arrays["y"].reshape(-1, 1)
    training, test = (small_split if options.small else standard_split)(arrays, split)
    start = time.process_time()
    flow = triflow.fit(
        y[training],
        x[training],
        objective=options.objective,
        steps=options.steps,
        seed=split,
        progress=False,
    )
    seconds = time.process_time() - start
    draws = flow.sample(DRAWS, x[test], generator=torch.Generator().manual_seed(0)).numpy()
    loss = -flow.log_prob(y[test], x[test]).mean().item()
    rmse = np.mean((draws.mean(0) - y[test]) ** 2) ** 0.5
    crps = abs(draws - y[test]).mean() - abs(draws[1:] - draws[:-1]).mean() / 2
    return [loss, rmse, crps, seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=list(SPLITS))
    parser.add_argument("--splits", type=int, help=f"how many to take, in place of {SPLITS}")
    parser.add_argument("--small", action="store_true", help="take 1,000 rows of each set")
    parser.add_argument("--objective", default="adversarial")
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Set", "Splits", "Test NLL", "RMSE", "CRPS", "CPU seconds")
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        for name in options.sets:
            cases = [(options, name, split) for split in range(options.splits or SPLITS[name])]
            losses, *errors, seconds = np.array(pool.starmap(run, cases, 1)).T
            loss = f"{losses.mean():.3f} ± {stats.sem(losses):.3f}"
            cells = [f"{error.mean():.3g}" for error in errors]
            print_row(name, len(cases), loss, *cells, f"{seconds.mean():.1f}")


if __name__ == "__main__":
    main()
