"""The picture of the idea: conditional CDFs carry data to the unit square, and their inverses back.

python examples/idea.py
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import make_moons

import triflow

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int)
parser.add_argument("--figure", type=Path, default=Path("idea.png"))
options = parser.parse_args()
x = make_moons(3000, noise=0.09, random_state=0)[0]
flow = triflow.fit(x, steps=options.steps).requires_grad_(False)
samples = flow.sample(len(x), generator=torch.manual_seed(0))

figure = Figure(figsize=(10, 3.2), layout="constrained")
panels = {"Data x": x, "u = flow.rosenblatt(x)": flow.rosenblatt(x), "flow.sample(3000)": samples}
for axes, (title, points) in zip(figure.subplots(1, 3), panels.items(), strict=True):
    colours = flow.rosenblatt(samples if points is samples else x)[:, 1]
    dots = axes.scatter(*points.T, c=colours, s=3, cmap="viridis")
    axes.set(title=title, xticks=[], yticks=[])
figure.axes[2].set(xlim=figure.axes[0].get_xlim(), ylim=figure.axes[0].get_ylim())
figure.colorbar(dots, label="F(x₂ | x₁)")
figure.savefig(options.figure, dpi=90)
