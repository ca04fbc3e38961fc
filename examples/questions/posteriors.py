"""Posteriors from 10,000 simulations, on two tasks of sbibm (Lueckmann et al., 2021).

python examples/questions/posteriors.py DATA/posteriors
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from torch import Tensor

import triflow
from triflow.supports import Interval


def two_moons(theta: Tensor) -> Tensor:
    angle, radius = math.pi * (torch.rand(len(theta)) - 0.5), 0.1 + 0.01 * torch.randn(len(theta))
    across, up = -theta.sum(1).abs() / math.sqrt(2), theta.diff()[:, 0] / math.sqrt(2)
    return torch.stack([radius * angle.cos() + 0.25 + across, radius * angle.sin() + up], dim=1)


def slcp(theta: Tensor) -> Tensor:
    first, other = torch.randn(2, len(theta), 4, 1)
    correlation = theta[:, None, 4:].tanh()
    noise = torch.cat([first, correlation * first + (1 - correlation**2).sqrt() * other], dim=2)
    return (theta[:, None, :2] + theta[:, None, 2:4] ** 2 * noise).flatten(1)


def c2st(reference: np.ndarray, draws: np.ndarray) -> float:
    """sbibm's score: a classifier's accuracy in five folds. 0.5 is best."""
    rows = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    classifier = MLPClassifier((10 * rows.shape[1],) * 2, max_iter=10_000, random_state=1)
    folds, labels = KFold(5, shuffle=True, random_state=1), np.arange(len(rows)) < len(reference)
    return cross_val_score(classifier, rows.astype(np.float32), labels, cv=folds).mean()


def sort_draws(x: Tensor) -> Tensor:
    """slcp's four draws are exchangeable, so their order says nothing."""
    pairs = x.view(len(x), -1, 2)
    return pairs.take_along_dim(pairs[..., :1].argsort(1), dim=1).flatten(1)


# The simulator, the prior's reach, and the order: slcp's means are easier given its spreads.
TASKS = {"two_moons": (two_moons, 1.0, [0, 1]), "slcp": (slcp, 3.0, [2, 3, 4, 0, 1])}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with the observations and references")
parser.add_argument("--steps", type=int)
parser.add_argument("--observations", type=int, default=10)
parser.add_argument("--figure", type=Path, default=Path("posteriors.png"))
options = parser.parse_args()
torch.manual_seed(0)
figure = Figure(figsize=(11, 2.9), layout="constrained")

for panels, (task, (simulate, reach, order)) in zip(
    figure.subfigures(1, 2), TASKS.items(), strict=True
):
    observed = pd.read_csv(options.data / f"{task}_observations.csv", index_col=0).filter(
        like="data"
    )
    observed = observed[: options.observations]
    references = pd.read_csv(options.data / f"{task}_reference_posterior.csv.gz", index_col=0)

    theta = reach * (2 * torch.rand(10_000, len(order)) - 1)
    x, box = sort_draws(simulate(theta)), Interval(-reach, reach)
    flow = triflow.fit(theta, x, supports=box, order=order, steps=options.steps)
    draws = flow.sample(10_000, context=sort_draws(torch.tensor(observed.to_numpy()))).numpy()

    truths = [references.loc[number].to_numpy() for number in observed.index]
    scores = [c2st(truth, draws[: len(truth), place]) for place, truth in enumerate(truths)]
    print(f"{task}: C2ST {np.mean(scores):.3f}, from {min(scores):.3f} to {max(scores):.3f}")
    shown, sets = (
        [0, 1] if len(order) == 2 else [2, 3],
        {"reference": truths[0], "triflow": draws[:, 0]},
    )
    for axes, (name, x) in zip(
        panels.subplots(1, 2, sharex=True, sharey=True), sets.items(), strict=True
    ):
        axes.scatter(*x[:3000, shown].T, s=1, alpha=0.4)
        axes.set(title=f"{task}, {name}", xlabel=f"θ{shown[0] + 1}")
    panels.axes[0].set_ylabel(f"θ{shown[1] + 1}")
figure.savefig(options.figure, dpi=100)
