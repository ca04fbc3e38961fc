"""The Jensen-Shannon divergence of the default fit against the number of rows.

python examples/papers/convergence.py
"""

import itertools
import math

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from shared import make_parser, mean_and_error, print_table, run_all

import triflow
from triflow.adversarial import empirical_loss
from triflow.diagnostics import js_divergence
from triflow.theory import TwoModes, Waves

LAWS = {"Waves": Waves, "TwoModes": TwoModes}
FEATURES = (1, 2, 4)


@torch.no_grad()
def measure(
    name: str, features: int, rows: int, seed: int, steps: int | None
) -> tuple[float, float]:
    """The divergence, and the gap between the empirical and the true loss at the best D."""
    law = LAWS[name](features)
    generator = torch.Generator().manual_seed(rows + seed)
    real = law.sample(rows, generator=generator)
    flow = triflow.fit(real, supports=law.supports, seed=seed, steps=steps, progress=False)
    divergence = js_divergence(law, flow, samples=50_000, seed=seed).value
    fake = flow.sample(rows, generator=generator)
    empirical = empirical_loss(*(law.log_prob(x) - flow.log_prob(x) for x in (real, fake)))
    return divergence, abs(float(empirical) - (divergence - math.log(2)))


def main() -> None:
    parser = make_parser(__doc__, "convergence.png", seeds=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[250, 1000, 4000, 16_000, 64_000])
    parser.add_argument("--law", choices=LAWS, default="Waves")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    law, sizes, seeds = options.law, np.array(options.rows), range(options.seeds)
    cases = list(itertools.product([law], FEATURES, options.rows, seeds, [options.steps]))
    results = run_all(measure, cases, options.jobs)

    figure = Figure(figsize=(9, 4), layout="constrained")
    panels = figure.subplots(1, 2)
    table = []
    for features in FEATURES:
        runs = np.array(
            [[results[law, features, n, seed, options.steps] for seed in seeds] for n in sizes]
        )
        slopes = np.polyfit(np.log(sizes), np.log(runs[..., 0]), 1)[0]
        means = [f"{value:.5f}" for value in runs[..., 0].mean(1)]
        table.append([features, *means, mean_and_error(slopes, ".2f")])
        for panel, values in zip(panels, runs.transpose(2, 0, 1), strict=True):
            errors = stats.sem(values, axis=1)
            panel.errorbar(sizes, values.mean(1), errors, capsize=3, label=f"d = {features}")
    titles = "Jensen-Shannon divergence", "|empirical loss - true loss|"
    for panel, title, height in zip(panels, titles, (0.8, 0.1), strict=True):
        panel.loglog(sizes, height / np.sqrt(sizes), "k:", label="slope -1/2")
        panel.set(title=f"{law}: {title}", xlabel="rows")
    panels[0].legend()
    figure.savefig(options.figure, dpi=100)
    print_table(["d", *(f"n = {n:,}" for n in sizes), "Slope"], table)


if __name__ == "__main__":
    main()
