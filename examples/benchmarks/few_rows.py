"""What a committee of critics gains on few rows, beside likelihood fits that take as long together.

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
MODELS = {
    "committee": {},
    "one critic": {"critics": 1},
    "likelihood": {"objective": "likelihood"},
    "ensemble": {"objective": "likelihood"},
}
TIMED_ROWS = 20_000


def compare(options: argparse.Namespace, name: str, seed: int) -> list[list[float]]:
    """The results of each model. The ensemble gets the CPU time that the committee took."""
    train, _, test = load_set(options.data, name)
    train, quiet = train[: options.rows], {"steps": options.steps, "progress": False}
    triflow.fit(train, steps=1, progress=False)  # a first fit pays for imports
    results = {}
    for model, settings in MODELS.items():
        budget = results["committee"][1] if model == "ensemble" else 0
        start, seconds, flows = time.process_time(), 0.0, []
        # Members differ in their seeds and splits. Their count is the one nearest to the budget.
        while not flows or seconds * (1 + 0.5 / len(flows)) < budget:
            flows.append(triflow.fit(train, seed=seed + 100 * len(flows), **settings, **quiet))
            seconds = time.process_time() - start
        score, *speeds = measure(flows, test)
        results[model] = [score, seconds, len(flows), *speeds]
    return [*results.values()]


@torch.no_grad()
def measure(flows: list[triflow.TriangularFlow], test: torch.Tensor) -> list[float]:
    """The test score of the flows' mean density, and microseconds to draw and to score a row."""
    count = len(flows)

    def sample() -> torch.Tensor:
        return torch.cat([flow.sample(TIMED_ROWS // count) for flow in flows])

    def log_prob(rows: torch.Tensor) -> torch.Tensor:
        return torch.stack([flow.log_prob(rows) for flow in flows]).logsumexp(0) - math.log(count)

    drawn = sample()
    times = (
        min(timeit.repeat(call, timer=time.process_time, number=1, repeat=2))
        for call in (sample, lambda: log_prob(drawn))
    )
    return [log_prob(test).mean().item(), *(1e6 * seconds / TIMED_ROWS for seconds in times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [(options, name, seed) for name in options.sets for seed in range(options.seeds)]
    spawning = multiprocessing.get_context("spawn")
    with spawning.Pool(options.processes, torch.set_num_threads, (1,)) as pool:
        results = np.array(pool.starmap(compare, cases, 1))
    results = results.reshape(len(options.sets), options.seeds, len(MODELS), -1).mean(1)
    print_header("Model", *options.sets, "Mean", "Fit (s)", "Flows", "Sample (µs)", "Density (µs)")
    for model, by_set in zip(MODELS, results.swapaxes(0, 1), strict=True):
        scores, costs = by_set[:, 0], by_set[:, 1:].mean(0)
        cells = [f"{score:.2f}" for score in (*scores, scores.mean())]
        print_row(model, *cells, *(f"{cost:.1f}" for cost in costs))


if __name__ == "__main__":
    main()
