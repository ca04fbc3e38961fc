"""Test log-likelihood and seconds on the density sets, beside tuned zuko.

python examples/benchmarks/fit.py DATA/density
"""

import argparse
import time
from pathlib import Path

import torch
from common import load_set, print_header, print_row
from peers import ZUKO_SETTINGS, fit_zuko, zuko_score
from torch import Tensor

import triflow

SETS = ["power_plant", "htru2", "magic", "wine_white", "miniboone_small", "patches"]
MODELS = ["adversarial", "likelihood", "zuko"]


def run_triflow(train: Tensor, valid: Tensor, test: Tensor, objective: str, seed: int) -> str:
    start = time.perf_counter()
    flow = triflow.fit(train, validation=valid, objective=objective, seed=seed, progress=False)
    seconds = time.perf_counter() - start
    with torch.no_grad():
        return f"{flow.log_prob(test).mean():.2f} ({seconds:.0f} s)"


def run_zuko(train: Tensor, valid: Tensor, test: Tensor, names: str, seed: int) -> str:
    """Try these settings, and report the one that is best on the validation rows, with its time."""
    runs = []
    for name in names:
        start = time.perf_counter()
        flow = fit_zuko(train, valid, ZUKO_SETTINGS[name], seed)
        runs.append((zuko_score(flow, valid), name, time.perf_counter() - start, flow))
    _, name, seconds, flow = max(runs)
    return f"{zuko_score(flow, test):.2f} ({seconds:.0f} s, {name})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=[*MODELS, "hybrid"])
    parser.add_argument("--rows", type=int, help="keep this many rows, 85%% of them for training")
    parser.add_argument("--zuko", default="".join(ZUKO_SETTINGS), help="the settings to try")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print_header("Set", "Training rows", *options.models)
    for name in options.sets:
        train, valid, test = load_set(options.data, name)
        if options.rows:
            training_rows = round(0.85 * options.rows)
            train, valid = train[:training_rows], valid[: options.rows - training_rows]
        results = [
            run_zuko(train, valid, test, options.zuko, options.seed)
            if model == "zuko"
            else run_triflow(train, valid, test, model, options.seed)
            for model in options.models
        ]
        print_row(name, f"{len(train):,} x {train.shape[1]}", *results)


if __name__ == "__main__":
    main()
