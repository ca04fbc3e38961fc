"""How often the bootstrap's 90% interval for a 100-year level holds the true one.

python examples/benchmarks/intervals.py
"""

import argparse
import time

import numpy as np
import torch
from common import print_header, print_row
from scipy import stats

import triflow

# A law, the rows of a record, and the rows in a year.
CASES = {
    "Gumbel, 50 annual maxima": (stats.gumbel_r(4, 0.2), 50, 1),
    "GEV with shape 0.2, 100 annual maxima": (stats.genextreme(-0.2, 30, 8), 100, 1),
    "Weibull, 20 storms a year for 50 years": (stats.weibull_min(1.5, scale=3), 1000, 20),
    "Lognormal, the same": (stats.lognorm(0.6), 1000, 20),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--trials", type=int, default=25)
    parser.add_argument("--first", type=int, default=0, help="the first trial's seed")
    parser.add_argument("--refits", type=int, default=20)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header(
        "Record", "Covered", "Too low", "Too high", "Width over the level", "CPU s a trial"
    )
    for name in ([*CASES][case] for case in options.cases):
        (law, rows, yearly), start = CASES[name], time.process_time()
        chance, ends = 1 - 1 / (100 * yearly), []
        for seed in range(options.first, options.first + options.trials):
            levels = triflow.bootstrap(
                lambda flow, chance=chance: flow.conditional(0).quantile(chance),
                law.rvs(rows, random_state=seed),
                options.refits,
                seed=seed,
                progress=False,
                steps=options.steps,
            )
            ends.append(np.quantile(levels, [0.05, 0.95]) / law.ppf(chance))
        (low, high), seconds = np.array(ends).T, (time.process_time() - start) / options.trials
        shares = ((low <= 1) & (high >= 1)).mean(), (high < 1).mean(), (low > 1).mean()
        print_row(
            name, *(f"{share:.0%}" for share in (*shares, np.median(high - low))), f"{seconds:.0f}"
        )


if __name__ == "__main__":
    main()
