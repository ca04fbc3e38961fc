"""What a committee of critics gains on few rows, beside an ensemble of likelihood fits.

python examples/benchmarks/few_rows.py DATA/density
"""

import argparse
import math
import multiprocessing
import time
import timeit
from pathlib import Path

import numpy as np
import torch
from common import load_set, print_header, print_row

import triflow

SETS = ["power_plant", "htru2", "magic", "wine_white"]
# Each model's options, and its number of flows. Those differ in their seeds and splits.
MODELS = {
    "committee": ({}, 1),
    "one critic": ({"critics": 1}, 1),
    "likelihood": ({"objective": "likelihood"}, 1),
    "ensemble": ({"objective": "likelihood"}, 5),
}
TIMED_ROWS = 20_000


@torch.no_grad()
def run(options: argparse.Namespace, name: str, model: str, seed: int) -> list[float]:
    """The test score, the fit's CPU seconds, and microseconds to draw and to score a row."""
    (train, _, test), (own, count) = load_set(options.data, name), MODELS[model]
    start, quiet = time.process_time(), {"steps": options.steps, "progress": False}
    flows = [
        triflow.fit(train[: options.rows], seed=seed + 100 * member, **own, **quiet)
        for member in range(count)
    ]
    seconds = time.process_time() - start

    def sample() -> torch.Tensor:
        return torch.cat([flow.sample(TIMED_ROWS // count) for flow in flows])

    def log_prob(rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([flow.log_prob(rows) for flow in flows]).logsumexp(0) - math.log(count)

    drawn = sample()
    times = (
        min(timeit.repeat(call, timer=time.process_time, number=1, repeat=2))
        for call in (sample, lambda: log_prob(drawn))
    )
    return [log_prob(test).mean().item(), seconds, *(1e6 * own / TIMED_ROWS for own in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Model", *options.sets, "Fit (s)", "Sample (µs)", "Density (µs)")
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        for model in options.models:
            cases = [
                (options, name, model, s) for name in options.sets for s in range(options.seeds)
            ]
            found = np.array(pool.starmap(run, cases, 1)).reshape(len(options.sets), -1, 4).mean(1)
            costs = (f"{cost:.1f}" for cost in found[:, 1:].mean(0))
            print_row(
                model, *(f"{score:.2f} ({seconds:.0f})" for score, seconds in found[:, :2]), *costs
            )


if __name__ == "__main__":
    main()
