"""The CPU time of a default fit and its test score, beside those of another checkout of triflow.

python examples/benchmarks/training.py DATA --baseline CHECKOUT
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import load_set, print_header, print_row

import triflow

FLOWS = ["power_plant", "htru2", "magic", "miniboone_small"]
TABLES = ["shoppers", "california_housing", "booleans"]
SMALL = ["magic:1000", "wine_white:1000", "attrition"]


def booleans() -> pd.DataFrame:
    """16 answers that three hidden traits drive."""
    rng = np.random.default_rng(0)
    traits = rng.normal(size=(20_000, 3)) @ rng.normal(size=(3, 16))
    return pd.DataFrame(traits + rng.logistic(size=traits.shape) > 1).add_prefix("answer")


def load_table(folder: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    if name == "shoppers":
        train, test = (folder / f"synthesis/shoppers_{part}.csv.gz" for part in ("train", "test"))
        return pd.read_csv(train), pd.read_csv(test)
    frame = booleans() if name == "booleans" else pd.read_csv(*folder.glob(f"tables/{name}.csv*"))
    frame = frame.sample(frac=1, random_state=0)
    return frame[len(frame) // 5 :], frame[: len(frame) // 5]


def fit_one(options: argparse.Namespace, case: str) -> dict[str, Any]:
    """The CPU seconds, the elapsed seconds, and the scores of each column's test cells."""
    name, _, count = case.partition(":")
    settings = {"steps": options.steps, "seed": options.seed, "progress": False}
    if is_flow := (options.data / f"density/{name}.npz").exists():
        train, _, test = load_set(options.data / "density", name)
        fit, train = triflow.fit, train[: int(count or len(train))]
    else:
        fit, (train, test) = triflow.fit_table, load_table(options.data, name)
    start = np.array([time.process_time(), time.perf_counter()])
    model = fit(train, **settings)
    cpu, elapsed = [time.process_time(), time.perf_counter()] - start
    warnings.simplefilter("ignore")  # of the few test rows that lie outside the supports
    with torch.no_grad():
        scores = pd.DataFrame(np.asarray(model.conditional_log_probs(test)))
    if not is_flow:  # a cell's score is a density or a probability, by its column's kind
        scores.columns = [f"{name}: {kind}" for name, kind in model.summary["kind"].items()]
    return {"cpu": cpu, "elapsed": elapsed, "scores": scores.to_dict("list")}


def measure(case: str, checkout: Path | None, threads: int = 1) -> dict[str, Any]:
    """``fit_one``, in a process of its own."""
    settings = {"OMP_NUM_THREADS": str(threads)} | ({"PYTHONPATH": checkout} if checkout else {})
    command = [sys.executable, *sys.argv, "--fit", case]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=os.environ | settings)
    return json.loads(done.stdout)


def mean_scores(*runs: dict[str, Any]) -> np.ndarray:
    """Over the columns that all runs take to be of one kind, and the rows that all can give."""
    shared = sorted(set.intersection(*(set(run["scores"]) for run in runs)))
    scores = np.array([[run["scores"][name] for name in shared] for run in runs]).sum(1)
    return scores[:, np.isfinite(scores).all(0)].mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with density, synthesis and tables")
    parser.add_argument("--baseline", type=Path, help="a checkout; by default this triflow again")
    parser.add_argument("--cases", nargs="*", default=[*FLOWS, *TABLES, *SMALL])
    parser.add_argument("--threaded", nargs="*", default=["magic", "shoppers"])
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fit", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fit:
        return print(json.dumps(fit_one(options, options.fit)))

    torch.set_num_threads(1)
    print_header("Case", "Baseline (s)", "This (s)", "Ratio", "Baseline's score", "This score")
    with ThreadPoolExecutor(2) as pool:
        runs = {
            case: [pool.submit(measure, case, checkout) for checkout in (options.baseline, None)]
            for case in options.cases
        }
        for case, pair in runs.items():
            both = [run.result() for run in pair]
            (before, now), means = (run["cpu"] for run in both), mean_scores(*both)
            cells = f"{before:.1f}", f"{now:.1f}", f"{before / now:.1f}"
            print_row(case, *cells, *(f"{mean:.3f}" for mean in means))

    print_header("Case", "One thread (s)", "Two (s)", "Ratio")
    for case in options.threaded:
        one, two = (measure(case, None, threads)["elapsed"] for threads in (1, 2))
        print_row(case, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}")


if __name__ == "__main__":
    main()
