"""Multiscale flows of 32 x 32 crops of photographs, in two bases, beside a full Gaussian.

python examples/recipes/pictures.py
"""

import argparse
import math
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from skimage import color, data
from torch import Tensor

import triflow

SIDE = 32
PHOTOGRAPHS = {
    "train": ["astronaut", "coffee", "rocket", "brick", "grass", "immunohistochemistry", "moon"],
    "valid": ["gravel", "clock", "text"],
    "test": ["camera", "chelsea", "coins"],
}


def crops(part: str, count: int) -> Tensor:
    """Grey crops, each pixel spread over its cell: their log density bounds their probability."""
    rng, pictures = np.random.default_rng(0), []
    for name in PHOTOGRAPHS[part]:
        picture = getattr(data, name)()
        grey = (255 * color.rgb2gray(picture)).round() if picture.ndim == 3 else picture
        pictures.append(np.lib.stride_tricks.sliding_window_view(grey, (SIDE, SIDE)))
    chosen = (pictures[index % len(pictures)] for index in range(count))
    x = np.stack([crops[tuple(rng.integers(crops.shape[:2]))] for crops in chosen]).astype(
        np.float32
    )
    if part == "train":  # turned and mirrored, since there are few photographs
        x = np.stack([np.rot90(one[:: rng.choice([1, -1])], rng.integers(4)) for one in x])
    return torch.tensor(x + 0.9999 * rng.random(x.shape, dtype=np.float32))


def draw(grids: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(9, 1.05 * len(grids)), layout="constrained")
    for axes, (name, items) in zip(figure.subplots(len(grids)), grids.items(), strict=True):
        framed = torch.nn.functional.pad(items.view(-1, SIDE, SIDE), (1, 1), value=255)
        axes.imshow(torch.cat(list(framed), dim=1), cmap="gray", vmin=0, vmax=255)
        axes.set_title(name, loc="left", fontsize="medium", pad=2)
        axes.set_axis_off()
    figure.savefig(path, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crops", type=int, default=8000)
    parser.add_argument("--steps", type=int, default=2000, help="for each level")
    parser.add_argument("--figure", type=Path, default=Path("pictures.png"))
    options = parser.parse_args()
    torch.manual_seed(0)
    train = crops("train", options.crops)
    valid, test = (crops(part, options.crops // 16) for part in ("valid", "test"))
    grids = {"Held-out crops": test[:12]}

    def report(name: str, log_prob: Tensor, samples: Tensor) -> None:
        bits = -log_prob.mean() / SIDE**2 / math.log(2)
        print(f"{name:14} {bits:.3f} bits a pixel, {time.process_time() - start:.0f} CPU s")
        grids[f"Samples: {name}"] = samples

    start = time.process_time()
    model = triflow.fit_multiscale(train, "haar", valid, steps=options.steps)
    coarse = model.coarsen(test[:12], level=2)
    grids["Their 8 x 8 versions"] = model.enlarge(coarse, level=2)
    grids["Drawn given those"] = model.upsample(coarse, level=2)
    report("Haar", model.log_prob(test), model.sample(12))

    start = time.process_time()
    model = triflow.fit_multiscale(train.floor(), "pixels", valid.floor(), steps=options.steps)
    report("pixels", model.log_prob(test.floor()), model.sample(12))

    train, valid, test = (part.flatten(1) for part in (train, valid, test))
    start, mean, covariance = time.process_time(), train.mean(0), train.double().T.cov()
    ridges = [ridge * torch.eye(SIDE**2) for ridge in (0.1, 1, 10, 30)]
    laws = [torch.distributions.MultivariateNormal(mean.double(), covariance + r) for r in ridges]
    gaussian = max(laws, key=lambda law: float(law.log_prob(valid).mean()))
    report("full Gaussian", gaussian.log_prob(test), gaussian.sample((12,)))
    draw(grids, options.figure)


if __name__ == "__main__":
    main()
