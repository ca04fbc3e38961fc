"""Fits to unnormalised log densities, beside zuko's flows trained for the same CPU time.

python examples/benchmarks/densities.py
"""

import argparse
import math
import time
from collections.abc import Callable

import numpy as np
import torch
import zuko
from common import print_header, print_row
from targets import TARGETS, Target
from torch import Tensor

import triflow

DRAWS, REPEATS = 10_000, 9
# A flow, and its learning rate. The better of them counts.
PEERS = {
    "MAF": (lambda d: zuko.flows.MAF(d, transforms=3, hidden_features=(64, 64)), 3e-3),
    "NSF": (lambda d: zuko.flows.NSF(d, transforms=2, hidden_features=(64, 64)), 3e-3),
}


def effective_share(log_weights: Callable[[int], Tensor]) -> float:
    """The median over sets of draws, as a rare huge weight can swamp one set."""
    with torch.no_grad():
        weights = torch.stack([log_weights(DRAWS).double().softmax(0) for _ in range(REPEATS)])
    return float((1 / weights.square().sum(1) / DRAWS).nan_to_num(0).median())


def with_zuko(target: Target, name: str, seconds: float) -> float:
    """By the reverse Kullback-Leibler divergence, with the fast direction drawing.

    A learned affine map follows the flow, and a positive column is the exponential of its output.
    """
    build, rate = PEERS[name]
    flow, scales = build(target.features), torch.zeros(2, target.features, requires_grad=True)
    flow = zuko.flows.Flow(flow.transform.inv, flow.base)
    positive = torch.tensor([column in target.supports for column in range(target.features)])

    def log_weights(count: int) -> Tensor:
        y, density = flow().rsample_and_log_prob((count,))
        y = 5 * scales[0] + y * scales[1].exp()
        x = y.clamp(-20, 20).exp().where(positive, y)
        return target.log_density(x) + (y * positive).sum(1) + scales[1].sum() - density

    parameters = [*flow.parameters(), scales]
    adam, start = torch.optim.Adam(parameters), time.process_time()
    while (done := (time.process_time() - start) / seconds) < 1:
        adam.param_groups[0]["lr"] = rate * (1 + math.cos(math.pi * done))
        adam.zero_grad()
        (-log_weights(128).mean()).backward()
        if torch.nn.utils.clip_grad_norm_(parameters, 10).isfinite():
            adam.step()
    return effective_share(log_weights)


def measure(target: Target, seed: int, options: argparse.Namespace) -> list[float]:
    torch.manual_seed(seed)
    start = time.process_time()
    flow = triflow.fit_density(*target[:3], seed, progress=False, steps=options.steps)
    seconds = time.process_time() - start

    def log_weights(count: int) -> Tensor:
        x, density = flow.sample_and_log_prob(count)
        return target.log_density(x) - density

    error = flow.history.log_evidence - target.log_evidence
    peers = [with_zuko(target, name, seconds) for name in PEERS]
    return [seconds, effective_share(log_weights), *peers, flow.history.pareto_k, error]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", default=[*TARGETS], choices=TARGETS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=triflow.training.recipe.LONG_STEPS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print_header("Target", "CPU s", "triflow", *PEERS, "Pareto k", "Error of the log evidence")
    for name in options.targets:
        runs = [measure(TARGETS[name], 10 + seed, options) for seed in range(options.seeds)]
        seconds, *middle, error = np.mean(runs, 0)
        print_row(name, f"{seconds:.1f}", *(f"{score:.2f}" for score in middle), f"{error:+.3f}")


if __name__ == "__main__":
    main()
