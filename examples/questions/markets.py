"""Value at risk of four European indices, from a model of their daily returns.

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

TRAINING_DAYS, HORIZON = 1200, 20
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


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with eu_stock_markets.csv")
parser.add_argument("--steps", type=int)
parser.add_argument("--draws", type=int, default=2**14)
parser.add_argument("--every", type=int, default=1, help="test only every so many days")
parser.add_argument("--figure", type=Path, default=Path("markets.png"))
options = parser.parse_args()
torch.manual_seed(0)
returns = 100 * np.log(pd.read_csv(options.data / "eu_stock_markets.csv")).diff().dropna()
returns = returns[returns.any(axis=1)].to_numpy()  # on a common holiday every price repeats
portfolio = returns.mean(1)
early, late = slice(TRAINING_DAYS), slice(TRAINING_DAYS, None, options.every)

model = triflow.fit_series(returns[early], steps=options.steps)
plain = triflow.fit(returns[early], steps=options.steps)
days = range(TRAINING_DAYS, len(returns), options.every)
draws = [model.forecast(returns[:day], 1, options.draws)[:, 0].mean(1) for day in days]
limits = {
    "triflow": np.quantile(draws, CHANCES, axis=1),
    "GARCH": garch_limits(portfolio)[:, late],
    "independent days": np.quantile(plain.sample(16 * options.draws).mean(1), CHANCES[:, None]),
}
print(
    f"Of {len(draws)} later days, those beyond the value at risk; expected: {len(draws) * CHANCES}"
)
for name, limit in limits.items():
    breaches = (portfolio[late] < limit).sum(1)
    tests = [
        stats.binomtest(k, len(draws), p).pvalue for k, p in zip(breaches, CHANCES, strict=True)
    ]
    print(f"  {name:17} {breaches}, p = {np.round(tests, 3)}")

figure = Figure(figsize=(10, 3.6), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[3, 2])
left.plot(portfolio[late], color="0.6", linewidth=0.7)
for name, limit in limits.items():
    left.plot(np.broadcast_to(limit[1], len(draws)), label=name, linewidth=1.1)
left.set(xlabel="trading day", ylabel="portfolio return (%)", title="99% value at risk")
left.legend(loc="upper left")
recent = pd.Series(portfolio).rolling(HORIZON).std()[late]
for name, day, colour in (("stormy", recent.idxmax(), "C3"), ("calm", recent.idxmin(), "C0")):
    daily = model.forecast(returns[: day + 1], HORIZON, options.draws).mean(2).T
    paths = np.pad(daily.cumsum(0), [(1, 0), (0, 0)])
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
