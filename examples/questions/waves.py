"""An environmental contour of wave height and surge, and the chance of overtopping a wall.

python examples/questions/waves.py DATA/tables
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

import triflow
from triflow.reliability import contour, failure_probability
from triflow.supports import Positive, Real

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder with wavesurge.csv")
parser.add_argument("--steps", type=int)
parser.add_argument("--figure", type=Path, default=Path("waves.png"))
options = parser.parse_args()
sea = pd.read_csv(options.data / "wavesurge.csv")

flow = triflow.fit(sea, supports=[Positive(), Real()], steps=options.steps)
contours = {chance: contour(flow, chance) for chance in (1e-2, 1e-3, 1e-5)}
overtopping = failure_probability(flow, lambda x: 5.0 - (0.3 * x[:, 0] + x[:, 1]))

low, high = contours[1e-5][:, 0].aminmax()
print(
    f"The 1e-5 contour has waves from {low:.2f} to {high:.1f} m; the data reach {sea.wave.max()}."
)
print(f"P(0.3 wave + surge > 5 m) = {overtopping.value:.2e} ± {overtopping.error:.0e}")
for qmc in (False, True):
    draws = [flow.sample(4096, qmc=qmc, generator=torch.manual_seed(seed)) for seed in range(50)]
    print(f"qmc={qmc}: mean wave of 4,096 draws ± {torch.stack(draws)[..., 0].mean(1).std():.5f} m")

figure = Figure(figsize=(8, 4.4), layout="constrained")
axes = figure.add_subplot(xlabel="wave height (m)", ylabel="surge (m)")
axes.scatter(sea.wave, sea.surge, s=4, color="0.5", label="observed")
for chance, points in contours.items():
    axes.plot(*points.T, label=f"exceedance {chance:.0e}")
figure.legend(loc="outside upper center", ncols=4, frameon=False)
figure.savefig(options.figure, dpi=100)
