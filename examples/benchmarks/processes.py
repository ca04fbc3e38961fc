"""Learn known laws through measuring processes, and unfold a spectrum beside the usual method.

python examples/benchmarks/processes.py
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from common import print_header, print_row
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from torch import Tensor, distributions

import triflow
from triflow.supports import Interval, Positive

TEST_ROWS, SIMULATED_ROWS = 20_000, 500_000
BINS = np.linspace(0, 10, 41)  # The outer bins of the spectrum also take whatever lies beyond.
USUAL_ITERATIONS, MOST_ITERATIONS = 4, 200


class Parabola:
    def sample(self, shape: tuple[int]) -> Tensor:
        along, across = torch.randn(2, *shape)
        return torch.stack([along, along**2 + 0.15 * across], dim=1)

    def log_prob(self, x: Tensor) -> Tensor:
        along, height = x.T
        across = distributions.Normal(along**2, 0.15)
        return distributions.Normal(0, 1).log_prob(along) + across.log_prob(height)


def mixture(shares: list[float], components: distributions.Distribution) -> Any:
    choice = distributions.Categorical(torch.tensor(shares))
    return distributions.MixtureSameFamily(choice, distributions.Independent(components, 1))


def blur(x: Tensor) -> Tensor:
    return x + 0.35 * torch.randn_like(x)


def survey(x: Tensor) -> Tensor:
    """Faint things, with a low first column, are seldom seen."""
    return x[torch.rand(len(x)) < torch.sigmoid(2 * x[:, 0])]


def detector(energy: Tensor) -> Tensor:
    """A calorimeter that misses low energies, reads 10% low, and has a resolution of 0.3 sqrt E."""
    seen = energy[torch.rand(len(energy)) < 1 - 0.7 * (-energy[:, 0] / 2).exp()]
    return 0.9 * seen + 0.3 * seen.sqrt() * torch.randn_like(seen)


def throw(x: Tensor) -> Tensor:
    """From a speed and an angle to the range and the time of flight, each with an error of 3%."""
    speed, angle = x.T
    flight = 2 * speed * angle.sin() / 9.81
    outputs = torch.stack([flight * speed * angle.cos(), flight], dim=1)
    return outputs * (1 + 0.03 * torch.randn_like(outputs))


def add_pairs(x: Tensor) -> Tensor:
    return x.view(-1, 2, x.shape[1]).sum(1)


class Case(NamedTuple):
    law: Any
    observe: Callable[[Tensor], Tensor]
    supports: Any = None


NORMAL = distributions.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.7], [0.7, 1]]))
SPECTRUM = mixture(
    [0.75, 0.25], distributions.Gamma(torch.tensor([[2.0], [150]]), torch.tensor([[1.0], [30]]))
)
THROWS = mixture(
    [0.5, 0.5], distributions.Normal(torch.tensor([[20, 0.6], [28, 0.9]]), torch.tensor([2, 0.07]))
)
CASES = {
    "parabola": Case(Parabola(), blur),
    "selection": Case(NORMAL, survey),
    "detector": Case(SPECTRUM, detector, Positive()),
    "simulator": Case(THROWS, throw, [Positive(), Interval(0, math.pi / 2)]),
    "sums": Case(NORMAL, add_pairs),
    "rounding": Case(NORMAL, torch.round),
}


def observations(law: Any, case: Case, rows: int) -> Tensor:
    return case.observe(law.sample((4 * rows,)))[:rows]


def auc(real: Tensor, simulated: Tensor) -> float:
    """Boosted trees learn from half of the rows, and are scored on the others."""
    rows = torch.cat([real, simulated]).numpy()
    labels = np.arange(len(rows)) < len(real)
    trees = HistGradientBoostingClassifier(random_state=0).fit(rows[::2], labels[::2])
    return roc_auc_score(labels[1::2], trees.predict_proba(rows[1::2])[:, 1])


def timed_fit(rows: Tensor, **options: Any) -> tuple[triflow.TriangularFlow, float]:
    start = time.process_time()
    return triflow.fit(rows, progress=False, **options), time.process_time() - start


def shares(values: Tensor) -> np.ndarray:
    counts, _ = np.histogram(values.clamp(BINS[0], BINS[-1]), BINS)
    return counts / max(len(values), 1)


def binned_scores(flow: triflow.TriangularFlow, measured: Tensor) -> list[float]:
    """Give the KL on bins of the flow, and of D'Agostini's unfolding: as usual, and at its best.

    The unfolding starts flat. Its response comes from true energies that are flat within each bin.
    """
    truth = shares(SPECTRUM.sample((SIMULATED_ROWS,)))
    count = SIMULATED_ROWS // len(truth)
    outputs = [detector(low + BINS[1] * torch.rand(count, 1)) for low in BINS[:-1]]
    response = np.stack([shares(seen) * len(seen) / count for seen in outputs], axis=1)
    estimates = [np.ones(len(truth))]
    for _ in range(MOST_ITERATIONS):
        ratios = shares(measured) / (response @ estimates[-1]).clip(min=1e-300)
        estimates.append(estimates[-1] * (ratios @ response) / response.sum(0))

    def divergence(estimate: np.ndarray) -> float:
        return float(truth @ np.log(truth * estimate.sum() / estimate.clip(min=1e-6)))

    unfolded = [divergence(estimate) for estimate in estimates]
    fitted = divergence(shares(flow.sample(SIMULATED_ROWS)))
    return [fitted, unfolded[USUAL_ITERATIONS], min(unfolded)]


def measure(case: Case, seed: int, options: argparse.Namespace) -> list[float]:
    torch.manual_seed(seed)
    real, test = observations(case.law, case, options.rows), case.law.sample((TEST_ROWS,))
    settings = {"seed": seed, "steps": options.steps}
    flow, seconds = timed_fit(real, observe=case.observe, supports=case.supports, **settings)
    exact = case.law.sample((options.rows,))
    _, exact_seconds = timed_fit(exact, supports=case.supports, **settings)
    naive, _ = timed_fit(real, **settings)

    with torch.no_grad():
        kls = [float((case.law.log_prob(test) - f.log_prob(test)).mean()) for f in (flow, naive)]
    score = auc(*(observations(law, case, TEST_ROWS) for law in (case.law, flow)))
    binned = binned_scores(flow, real) if case.law is SPECTRUM else []
    return [*kls, score, seconds, seconds / exact_seconds, *binned]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[*CASES], choices=CASES)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    triflow.fit(torch.randn(500, 2), steps=2, progress=False).sample(1)  # This loads the kernels.
    titles = ["KL (worst)", "KL if ignored", "AUC (worst)", "CPU s", "Times an exact fit"]
    print_header("Process", *titles, "KL on bins: triflow, 4 iterations, best")
    for name in options.cases:
        runs = [measure(CASES[name], 10 + seed, options) for seed in range(options.seeds)]
        kl, naive, score, seconds, ratio, *binned = np.mean(runs, 0)
        worst_kl, _, worst_score, *_ = np.max(runs, 0)
        print_row(
            name,
            f"{kl:.3f} ({worst_kl:.3f})",
            f"{naive:.2f}",
            f"{score:.3f} ({worst_score:.3f})",
            f"{seconds:.1f}",
            f"{ratio:.1f}",
            ", ".join(f"{value:.3f}" for value in binned),
        )


if __name__ == "__main__":
    main()
