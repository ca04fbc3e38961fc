"""Laws from noisy rows, beside extreme deconvolution.

python examples/benchmarks/noise.py DATA/noisy
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import print_header, print_row
from scipy import special, stats
from sklearn.mixture import GaussianMixture

import triflow

COMPONENTS, ROUNDS = (2, 4, 8, 12, 16), 300


class Task(NamedTuple):
    """Clean rows to fit and to score, the errors' deviation, and the least possible loss."""

    train: np.ndarray
    test: np.ndarray
    noise: float
    entropy: float = 0.0


def parabola(rng: np.random.Generator) -> Task:
    x, errors = rng.normal(size=(2, 25_000))
    rows = np.c_[x, x**2 + 0.15 * errors]
    log_densities = stats.norm.logpdf(x) + stats.norm.logpdf(0.15 * errors, scale=0.15)
    return Task(rows[:5000], rows[5000:], 0.35, -log_densities[5000:].mean())


def wine(folder: Path) -> Task:
    with np.load(folder / "wine_red.npz") as arrays:
        return Task(*np.split(arrays["x"], [arrays["train_end"]]), 0.1**0.5)


def log_terms(x: np.ndarray, mixture: tuple[np.ndarray, ...], noise: float) -> np.ndarray:
    """Each component's weighted log density (m, n) of rows with this noise."""
    errors = noise**2 * np.eye(x.shape[1])
    return np.stack(
        [
            np.log(weight) + stats.multivariate_normal(mean, covariance + errors, True).logpdf(x)
            for weight, mean, covariance in zip(*mixture, strict=True)
        ]
    )


def deconvolve(x: np.ndarray, noise: float, size: int, rounds: int) -> tuple[np.ndarray, ...]:
    """Extreme deconvolution (Bovy, Hogg and Roweis 2011), from a plain mixture of the rows."""
    start = GaussianMixture(size, random_state=0).fit(x)
    weights, means, covariances = start.weights_, start.means_, start.covariances_
    for _ in range(rounds):
        shares = special.softmax(log_terms(x, (weights, means, covariances), noise), 0)
        gains = covariances @ np.linalg.inv(covariances + noise**2 * np.eye(x.shape[1]))
        expected = means[:, None] + (x - means[:, None]) @ gains.mT
        weights, shares = shares.mean(1), (shares / shares.sum(1, keepdims=True))[..., None]
        means = (shares * expected).sum(1)
        expected -= means[:, None]
        covariances = (shares * expected).mT @ expected + covariances - gains @ covariances
    return weights, means, covariances


def with_mixture(noisy: np.ndarray, task: Task, rounds: int) -> float:
    """The loss of the mixture whose size scores best on a fifth of the noisy rows."""
    held_out, rest = np.split(noisy, [len(noisy) // 5])

    def score(size: int) -> float:
        mixture = deconvolve(rest, task.noise, size, rounds)
        return special.logsumexp(log_terms(held_out, mixture, task.noise), 0).mean()

    mixture = deconvolve(noisy, task.noise, max(COMPONENTS, key=score), rounds)
    return -special.logsumexp(log_terms(task.test, mixture, 0), 0).mean()


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    start, result = time.process_time(), function(*arguments, **options)
    return result, time.process_time() - start


def losses(task: Task, seed: int, steps: int | None) -> Iterator[tuple[float, float]]:
    noisy = task.train + task.noise * np.random.default_rng(seed).normal(size=task.train.shape)
    for rows in (triflow.Observed(noisy, noise=task.noise), noisy, task.train):
        flow, seconds = timed(triflow.fit, rows, seed=seed, steps=steps, progress=False)
        yield -flow.log_prob(task.test).mean().item() - task.entropy, seconds
    loss, seconds = timed(with_mixture, noisy, task, steps or ROUNDS)
    yield loss - task.entropy, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with wine_red.npz")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    triflow.fit(np.arange(50.0), steps=1, progress=False)  # This loads the kernels.
    print_header("Loss (s)", "`Observed`", "Noise ignored", "Clean rows", "Extreme deconvolution")
    tasks = {"Parabola": parabola, "`wine_red`": lambda _: wine(options.data)}
    for name, make in tasks.items():
        # These seeds are not those on which the recipe was chosen.
        seeds = range(1000, 1000 + options.seeds)
        results = [
            [*losses(make(np.random.default_rng([s, 0, 1])), s, options.steps)] for s in seeds
        ]
        print_row(name, *("{:.2f} ({:.1f})".format(*mean) for mean in np.mean(results, 0)))


if __name__ == "__main__":
    main()
