"""Value at risk of four European indices with a backtest, and the DAX given a fall of the CAC.

python examples/questions/markets.py DATA/tables
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import pyvinecopulib
import torch
from matplotlib.figure import Figure
from scipy import stats

import triflow

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with eu_stock_markets.csv")
parser.add_argument("--steps", type=int)
parser.add_argument("--draws", type=int, default=2**18)
parser.add_argument("--figure", type=Path, default=Path("markets.png"))
options = parser.parse_args()
torch.manual_seed(0)
prices = pd.read_csv(options.data / "eu_stock_markets.csv")
returns = 100 * np.log(prices).diff().dropna()
returns = returns[returns.any(axis=1)]  # on a common holiday every price repeats
early, late = returns[:1200], returns[1200:]

flow = triflow.fit(early, steps=options.steps)
portfolio = flow.sample(options.draws, qmc=True).mean(1).numpy()
dax = flow.sample(5000, given={returns.columns.get_loc("CAC"): -4.0})[:, 0].numpy()

vine = pyvinecopulib.Vinedist.from_data(early.to_numpy()).sample(options.draws, seeds=[0]).mean(1)
student, levels = stats.t(*stats.t.fit(early.mean(axis=1))), np.array([0.01, 0.001])
limits = {
    "triflow": np.quantile(portfolio, levels),
    "Student t": student.ppf(levels),
    "vine": np.quantile(vine, levels),
}
print(f"Value at risk from {len(early)} days, and the later {len(late)} days beyond it")
for name, own in limits.items():
    for level, limit in zip(levels, own, strict=True):
        breaches = int((late.mean(axis=1) < limit).sum())
        p = stats.binomtest(breaches, len(late), level).pvalue
        print(f"  {name:10} {1 - level:.1%}: {-limit:.2f}%, {breaches} days (p = {p:.3f})")
comparable = returns.DAX[returns.CAC.between(-5, -3)]
print("DAX given CAC = -4%, at 5%, 50% and 95%:", np.quantile(dax, [0.05, 0.5, 0.95]).round(1))
print(
    f"On {len(comparable)} days of -5% to -3%:",
    comparable.quantile([0.05, 0.5, 0.95]).round(1).values,
)

figure = Figure(figsize=(10, 3.6), layout="constrained")
left, right = figure.subplots(1, 2, width_ratios=[3, 2])
left.plot(late.mean(axis=1), color="0.5", linewidth=0.7)
for (name, own), colour in zip(limits.items(), ("C0", "C1", "C2"), strict=True):
    left.axhline(own[1], color=colour, label=name)
left.set(xlabel="trading day", ylabel="portfolio return (%)", title="99.9% value at risk")
left.legend(ncols=3, loc="upper left")
right.hist(dax, bins=np.linspace(-10, 3, 53), density=True, label="triflow")
right.plot(comparable, [0.02] * len(comparable), "k|", markersize=16, label="CAC -5% to -3%")
right.set(xlabel="DAX return (%)", title="Given a 4% fall of the CAC", yticks=[])
right.legend(loc="upper left")
figure.savefig(options.figure, dpi=100)
