"""An untrained flow as the head of an encoder, in a plain Adam loop, beside zuko's NSF.

python examples/benchmarks/heads.py
"""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from common import print_header, print_row
from peers import zuko_for_speed
from sklearn.datasets import load_digits, make_friedman1
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample

import triflow

CONTEXT = 16
BATCH = 128
HELD_OUT_ROWS = 1000  # for validation, and as many for the test
STEPS_A_CHECK = 50

Pairs = tuple[Tensor, Tensor]  # the encoder's inputs, and the rows that the head models
LogProb = Callable[[Tensor, Tensor], Tensor]


def turned_digits(rows: int) -> Pairs:
    """scikit-learn's handwritten digits, and the angle and the shift by which each was moved."""
    pictures = torch.tensor(load_digits().images, dtype=torch.float32)[:, None] / 8
    pictures = pictures[torch.randperm(rows) % len(pictures)]
    moves = 2 * torch.rand(rows, 3) - 1
    angle, right, down = moves.T
    entries = [angle.cos(), -angle.sin(), right / 4, angle.sin(), angle.cos(), down / 4]
    grid = affine_grid(torch.stack(entries, 1).view(-1, 2, 3), pictures.shape, align_corners=False)
    return grid_sample(pictures, grid, align_corners=False), moves


def oscillations(rows: int) -> Pairs:
    """Noisy records of a damped sine, and its log amplitude, frequency and damping."""
    parameters, times = 2 * torch.rand(rows, 3) - 1, torch.linspace(0, 1, 32)
    log_amplitude, frequency, damping = parameters.T[..., None]
    clean = (log_amplitude - (1 + damping) * times).exp() * ((12 + 6 * frequency) * times).sin()
    return clean + 0.2 * torch.randn_like(clean), parameters


def two_moons(rows: int) -> Pairs:
    """The simulator of Greenberg, Nonnenmacher and Macke (2019), whose posterior has two arcs."""
    parameters = 2 * torch.rand(rows, 2) - 1
    first, second = parameters.T / math.sqrt(2)
    angle, radius = math.pi * (torch.rand(rows) - 0.5), 0.1 + 0.01 * torch.randn(rows)
    across = radius * angle.cos() + 0.25 - (first + second).abs()
    return torch.stack([across, radius * angle.sin() + second - first], 1), parameters


def friedman(rows: int) -> Pairs:
    """Friedman's first regression problem, in which five of ten inputs matter."""
    inputs, outputs = make_friedman1(rows, noise=0.5, random_state=int(torch.randint(2**31, ())))
    return torch.tensor(inputs).float() - 0.5, torch.tensor(outputs).float()[:, None]


TASKS = {
    "digits": turned_digits,
    "oscillations": oscillations,
    "two moons": two_moons,
    "Friedman": friedman,
}


def encoder_for(inputs: Tensor) -> nn.Module:
    """A small convolutional network for pictures, and else a perceptron."""
    if inputs.ndim == 4:
        convolutions = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(128, CONTEXT))
    hidden = nn.Linear(inputs.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, CONTEXT))


class Head(NamedTuple):
    module: nn.Module
    log_prob: LogProb


def flow_head(x: Tensor, calibrated: bool = False) -> Head:
    flow = triflow.TriangularFlow(x.shape[1], CONTEXT)
    if calibrated:
        flow.calibrate(x)
    return Head(flow, flow.log_prob)


def spline_head(x: Tensor) -> Head:
    flow = zuko_for_speed(x.shape[1], context=CONTEXT)
    return Head(flow, lambda x, context: flow(context).log_prob(x))


HEADS = {
    "triflow": flow_head,
    "After `calibrate(x)`": partial(flow_head, calibrated=True),
    "zuko NSF": spline_head,
}


def score_of(head: str, task: str, rows: int, rate: float, steps: int, seed: int) -> float:
    """The test log-likelihood at the step that did best on the validation rows."""
    torch.manual_seed(seed)
    inputs, x = TASKS[task](rows + 2 * HELD_OUT_ROWS)
    x = (x - x.mean(0)) / x.std(0)
    training, validation, test = torch.arange(len(x)).split([rows, HELD_OUT_ROWS, HELD_OUT_ROWS])
    encoder = encoder_for(inputs)
    module, log_prob = HEADS[head](x[training])
    adam = torch.optim.Adam([*encoder.parameters(), *module.parameters()], lr=rate)

    def score(chosen: Tensor) -> Tensor:
        return log_prob(x[chosen], encoder(inputs[chosen])).mean()

    checks = []
    for step in range(steps):
        adam.zero_grad()
        (-score(torch.randint(rows, (BATCH,)))).backward()
        adam.step()
        if (steps - 1 - step) % STEPS_A_CHECK == 0:
            with torch.no_grad():
                checks.append((float(score(validation)), float(score(test))))
    return max(checks)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=[*TASKS], choices=TASKS)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 10_000])
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3], help="for Adam")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Task", "Rows", "Rate", *HEADS)
    for task, rows, rate in itertools.product(options.tasks, options.rows, options.rates):
        setting = task, rows, rate, options.steps
        scores = [[score_of(h, *setting, seed) for seed in range(options.seeds)] for h in HEADS]
        print_row(task, f"{rows:,}", rate, *(f"{mean:.2f}" for mean in np.mean(scores, 1)))


if __name__ == "__main__":
    main()
