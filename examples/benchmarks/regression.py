"""The law of y given x on the UCI regression sets, on their standard splits.

python examples/benchmarks/regression.py DATA/regression
"""

import argparse
import multiprocessing
import time
from pathlib import Path

import numpy as np
import torch
from common import print_header, print_row
from scipy import stats

import triflow

SPLITS = {"concrete": 20, "energy": 20, "kin8nm": 5, "power": 5, "protein": 2}
DRAWS = 500


def run(options: argparse.Namespace, name: str, split: int) -> tuple[float, float, float]:
    """The test rows' negative log-likelihood, the error of their mean draws, and CPU seconds."""
    with np.load(options.data / f"{name}.npz") as arrays:
        x, y, test = arrays["x"], arrays["y"].reshape(-1, 1), arrays["test"][split]
    training, start = np.setdiff1d(np.arange(len(y)), test), time.process_time()
    flow = triflow.fit(
        y[training],
        x[training],
        objective=options.objective,
        steps=options.steps,
        seed=split,
        progress=False,
    )
    seconds = time.process_time() - start
    means = flow.sample(DRAWS, x[test], generator=torch.Generator().manual_seed(0)).mean(0).numpy()
    loss = -flow.log_prob(y[test], x[test]).mean().item()
    return loss, np.mean((means - y[test]) ** 2) ** 0.5, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=list(SPLITS))
    parser.add_argument("--splits", type=int, help=f"how many to take, in place of {SPLITS}")
    parser.add_argument("--objective", default="adversarial")
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Set", "Splits", "Test NLL", "RMSE", "CPU seconds")
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        for name in options.sets:
            cases = [(options, name, split) for split in range(options.splits or SPLITS[name])]
            losses, errors, seconds = np.array(pool.starmap(run, cases, 1)).T
            loss = f"{losses.mean():.3f} ± {stats.sem(losses):.3f}"
            print_row(name, len(cases), loss, f"{errors.mean():.3g}", f"{seconds.mean():.1f}")


if __name__ == "__main__":
    main()
