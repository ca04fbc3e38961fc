"""What more rows gain: the KL divergence from a known mixture of 60 normal laws in 8 columns.

python examples/benchmarks/many_rows.py
"""

import argparse
import time

import torch
from common import print_header, print_row
from torch import distributions

import triflow

COMPONENTS, COLUMNS, TEST_ROWS = 60, 8, 50_000


def mixture(seed: int) -> distributions.Distribution:
    """Its components overlap, and each is stretched along directions of its own."""
    torch.manual_seed(seed)
    means = 1.5 * torch.randn(COMPONENTS, COLUMNS)
    roots = torch.randn(COMPONENTS, COLUMNS, COLUMNS) / 4
    normals = distributions.MultivariateNormal(means, roots @ roots.mT + 0.05 * torch.eye(COLUMNS))
    return distributions.MixtureSameFamily(
        distributions.Categorical(torch.ones(COMPONENTS)), normals
    )


def measure(rows: int, seed: int, **options: object) -> tuple[float, float]:
    """The KL divergence of a fit to so many rows, and its CPU seconds."""
    law = mixture(seed)
    train = torch.cat([law.sample((len(piece),)) for piece in torch.arange(rows).split(TEST_ROWS)])
    test, start = law.sample((TEST_ROWS,)), time.process_time()
    flow = triflow.fit(train, seed=seed, progress=False, **options)
    seconds = time.process_time() - start
    return (law.log_prob(test) - flow.log_prob(test)).mean().item(), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[5000, 50_000, 500_000])
    parser.add_argument("--objectives", nargs="+", default=["adversarial", "likelihood"])
    parser.add_argument("--seed", type=int, default=1, help="seed 0 served for tuning")
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Rows", *options.objectives)
    for rows in options.rows:
        results = [
            measure(rows, options.seed, objective=objective, steps=options.steps)
            for objective in options.objectives
        ]
        print_row(rows, *(f"{kl:.3f} ({seconds:.0f} s)" for kl, seconds in results))


if __name__ == "__main__":
    main()
