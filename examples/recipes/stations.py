"""Correct one weather station's readings to another's, with a cycle that sees no pairs.

python examples/recipes/stations.py DATA/tables
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import triflow

COLUMNS = {"temp": "temperature (°F)", "dewp": "dew point (°F)", "pressure": "pressure (hPa)"}


def energy_test(first: np.ndarray, second: np.ndarray, days: np.ndarray) -> tuple[float, float]:
    """The energy distance of readings at the same hours, and its p-value under swaps of days."""
    both = np.concatenate([first, second])
    distances = cdist(both, both, "mahalanobis")
    swaps = np.random.default_rng(0).choice([1, -1], size=(1000, days.max() + 1))[:, days]
    swaps[0] = 1
    signs = np.concatenate([swaps, -swaps], axis=1) / len(first)
    energies = -(signs @ distances * signs).sum(1)
    return energies[0], (energies >= energies[0]).mean()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with nyc_weather.csv.gz")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--figure", type=Path, default=Path("stations.png"))
    options = parser.parse_args()
    table = pd.read_csv(options.data / "nyc_weather.csv.gz", parse_dates=["time_hour"])
    table = table.pivot(index="time_hour", columns="origin", values=[*COLUMNS]).dropna()
    newark, kennedy = (table.xs(name, axis=1, level=1).to_numpy() for name in ("EWR", "JFK"))
    # Hours of one day resemble each other, so whole days are held out.
    day = table.index.day_of_year.to_numpy()
    train, valid, test = day % 5 > 1, day % 5 == 1, day % 5 == 0

    source, target = (
        triflow.fit(x[train], validation=x[valid], steps=options.steps) for x in (newark, kennedy)
    )
    cycle = triflow.Cycle(source, target)
    corrected = cycle(newark[test]).numpy()

    error = np.abs(cycle.inverse(corrected).numpy() - newark[test]).max()
    print(f"Largest cycle error on {test.sum()} held-out hours: {error:.1e}")
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, 3, sharex=True, sharey=True)
    sets = {"Newark": newark[test], "Newark, corrected": corrected, "Kennedy": kennedy[test]}
    for axes, (name, x) in zip(panels, sets.items(), strict=True):
        axes.scatter(x[:, 0], x[:, 0] - x[:, 1], s=4, alpha=0.4)
        axes.set(title=name, xlabel=COLUMNS["temp"])
        if name != "Kennedy":
            energy, p = energy_test(x, kennedy[test], day[test])
            print(f"{name} against Kennedy: energy distance {energy:.4f}, p = {p:.3f}")
    panels[0].set_ylabel("temperature less dew point (°F)")
    figure.savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
