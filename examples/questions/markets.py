"""Value at risk of four European indices, with their recent volatility as the context.

python examples/questions/markets.py DATA/tables
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy import optimize, signal, stats

import triflow

MEMORY, TRAINING_DAYS, HORIZON = 0.94, 1200, 20  # the first is RiskMetrics' daily decay
CHANCES = np.array([0.05, 0.01, 0.001])


def variances(daily: np.ndarray, floor: float, weight: float, memory: float) -> np.ndarray:
    """For each day and the next, floor + weight * the last square + memory * the last variance."""
    start = daily[:TRAINING_DAYS].var()
    later = signal.lfilter([1], [1, -memory], floor + weight * daily**2, zi=[memory * start])[0]
    return np.r_[start, later]


def garch_limits(daily: np.ndarray) -> np.ndarray:
    """Each day's quantiles under a GARCH(1, 1) with Student errors, fitted to the training days."""

    def laws(parameters: np.ndarray) -> stats.rv_continuous:
        mean, degrees, *recursion = parameters
        return stats.t(degrees, mean, variances(daily - mean, *recursion)[:-1] ** 0.5)

    def loss(parameters: np.ndarray) -> float:
        return -laws(parameters).logpdf(daily)[:TRAINING_DAYS].mean()

    bounds = [(-1, 1), (2.1, 50), (1e-6, 1), (0, 1), (0, 0.999)]
    return laws(optimize.minimize(loss, [0, 6, 0.02, 0.05, 0.9], bounds=bounds).x).ppf(
        CHANCES[:, None]
    )


def simulate(flow: triflow.TriangularFlow, variance: float, paths: int) -> np.ndarray:
    """The portfolio's log returns so far ``(days, paths)``. Each draw feeds the next context."""
    now, days = torch.full((paths,), variance, dtype=torch.float64), [torch.zeros(paths)]
    for _ in range(HORIZON):
        days.append(now.sqrt() * flow.sample(context=now.log()[:, None]).mean(1))
        now = MEMORY * now + (1 - MEMORY) * days[-1] ** 2
    return np.cumsum(days, 0)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with eu_stock_markets.csv")
parser.add_argument("--steps", type=int)
parser.add_argument("--draws", type=int, default=2**14)
parser.add_argument("--figure", type=Path, default=Path("markets.png"))
options = parser.parse_args()
torch.manual_seed(0)
returns = 100 * np.log(pd.read_csv(options.data / "eu_stock_markets.csv")).diff().dropna()
returns = returns[returns.any(axis=1)].to_numpy()  # on a common holiday every price repeats
portfolio = returns.mean(1)
variance = variances(portfolio, 0, 1 - MEMORY, MEMORY)  # each day's uses only earlier days
context, early, late = np.log(variance[:-1, None]), slice(TRAINING_DAYS), slice(TRAINING_DAYS, None)

# Returns are modelled in units of the volatility, which holds also on days stormier than any seen.
volatility = variance[:-1, None] ** 0.5
flow = triflow.fit((returns / volatility)[early], context[early], steps=options.steps)
plain = triflow.fit(returns[early], steps=options.steps)
draws = [flow.sample(options.draws, day, qmc=True).mean(1) for day in context[late]]
limits = {
    "triflow": np.quantile(draws, CHANCES, axis=1) * volatility[late, 0],
    "GARCH": garch_limits(portfolio)[:, late],
    "no context": np.quantile(plain.sample(16 * options.draws).mean(1), CHANCES[:, None]),
}
print(
    f"Of {len(draws)} later days, those beyond the value at risk; expected: {len(draws) * CHANCES}"
)
for name, limit in limits.items():
    breaches = (portfolio[late] < limit).sum(1)
    tests = [
        stats.binomtest(k, len(draws), p).pvalue for k, p in zip(breaches, CHANCES, strict=True)
    ]
    print(f"  {name:11} {breaches}, p = {np.round(tests, 3)}")

figure = Figure(figsize=(10, 3.6), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[3, 2])
left.plot(portfolio[late], color="0.6", linewidth=0.7)
for name, limit in limits.items():
    left.plot(np.broadcast_to(limit[1], len(draws)), label=name, linewidth=1.1)
left.set(xlabel="trading day", ylabel="portfolio return (%)", title="99% value at risk")
left.legend(loc="upper left")
for name, chance, colour in (("stormy", 0.95, "C3"), ("calm", 0.05, "C0")):
    paths = simulate(flow, np.quantile(variance[early], chance), options.draws)
    print(f"From a {name} day, {HORIZON} days' 1% quantile: {np.quantile(paths[-1], 0.01):.1f}%")
    right.plot(paths[:, :12], color=colour, linewidth=0.5, alpha=0.6)
    right.plot(
        np.quantile(paths, 0.01, axis=1),
        color=colour,
        linewidth=2,
        label=f"1% quantile, {name} start",
    )
right.set(xlabel="days ahead", title="Simulated paths", xticks=range(0, HORIZON + 1, 5))
right.legend(loc="upper left")
figure.savefig(options.figure, dpi=100)
