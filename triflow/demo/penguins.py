"""Fit four measurements of the Palmer penguins, and show how well that went."""

import itertools
import time
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats

from triflow.supports import Positive
from triflow.training import fit

COLUMNS = {
    "bill_length_mm": "bill length (mm)",
    "bill_depth_mm": "bill depth (mm)",
    "flipper_length_mm": "flipper length (mm)",
    "body_mass_g": "body mass (g)",
}
CREDIT = "Palmer penguins: Horst, Hill and Gorman; Palmer Station LTER; CC0"


def load_penguins() -> np.ndarray:
    """The 342 birds that have all four measurements."""
    with resources.files("triflow.demo").joinpath("penguins.csv").open(encoding="utf-8") as file:
        table = np.genfromtxt(file, delimiter=",", names=True)
    rows = np.column_stack([table[name] for name in COLUMNS])
    return rows[np.isfinite(rows).all(1)]


def run_demo(folder: Path) -> None:
    """Print held-out quality, and write samples and a picture into the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = np.random.default_rng(0).permutation(load_penguins())
    test, known = np.split(rows, [len(rows) // 5])
    print(f"{CREDIT}\nFitting {len(known)} birds adversarially; {len(test)} are held out.")

    start = time.perf_counter()
    flow = fit(known, supports=Positive())
    if flow.history and flow.history.interrupted:
        raise KeyboardInterrupt
    fitted = time.perf_counter()
    samples = flow.sample(1_000_000, generator=torch.Generator().manual_seed(0))[:1000].numpy()
    sampled = time.perf_counter()
    print(f"Fitted in {fitted - start:.1f} s; drew a million rows in {sampled - fitted:.1f} s.")

    with torch.no_grad():
        score, u = flow.log_prob(test).numpy(), flow.rosenblatt(test).numpy()
    gaussian = stats.multivariate_normal(known.mean(0), np.cov(known.T)).logpdf(test)
    print("\nHeld-out log-likelihood in nats a bird (higher is better)")
    print(f"  triflow   {score.mean():7.2f}\n  Gaussian  {gaussian.mean():7.2f}")
    print(f"  gain      {(score - gaussian).mean():7.2f} +- {stats.sem(score - gaussian):.2f}")
    print("\nHeld-out conditional CDFs against a uniform law (Kolmogorov-Smirnov; small p is bad)")
    for name, column in zip(COLUMNS, u.T, strict=True):
        print(f"  {name:18} p = {stats.kstest(column, 'uniform').pvalue:.2f}")

    table, picture = folder / "penguin-samples.csv", folder / "penguins.png"
    np.savetxt(table, samples, fmt="%.1f", delimiter=",", header=",".join(COLUMNS), comments="")
    _draw(rows, samples[: len(rows)]).savefig(picture, dpi=110)
    print(f"\nWrote {len(samples)} generated birds to {table}, and a picture to {picture}.")


def _draw(real: np.ndarray, generated: np.ndarray) -> Figure:
    labels = list(COLUMNS.values())
    pairs = list(itertools.pairwise(range(len(labels))))
    figure = Figure(figsize=(7.5, 8.5), layout="constrained")
    grid = figure.subplots(len(pairs), 2, sharex="row", sharey="row")
    for (left, right), (across, up) in zip(grid, pairs, strict=True):
        left.scatter(real[:, across], real[:, up], s=10, alpha=0.7, color="#1f6fb4")
        right.scatter(generated[:, across], generated[:, up], s=10, alpha=0.7, color="#d9731a")
        left.set(xlabel=labels[across], ylabel=labels[up])
        right.set(xlabel=labels[across])
    grid[0, 0].set_title("Real")
    grid[0, 1].set_title("Generated")
    figure.supxlabel(CREDIT, fontsize=8, color="grey")
    return figure
