"""Remark 3.5: wrapped normal noise gives any law on the cube a smooth, positive density."""

import math

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data


def add_wrapped_noise(x: Data, sigma: float, seed: int | torch.Generator | None = None) -> Tensor:
    """(x + sigma * normal noise) mod 1, for x in the unit cube."""
    points = checks.as_tensor(x, "x")
    checks.check_range(points, "x", 0, 1, "scale the columns to the unit cube first")
    sigma = checks.check_between(sigma, "sigma", 0, math.inf)
    generator = checks.as_generator(seed)
    noise = torch.randn(points.shape, dtype=points.dtype, device="cpu", generator=generator)
    return (points + sigma * noise.to(points.device)) % 1


def log_wrapped_density_floor(sigma: float, features: int) -> float:
    """The log of a lower bound on the density after ``add_wrapped_noise``, whatever x's law.

    The wrapped normal density is least half a turn from its centre. A point mass attains the bound.
    """
    sigma = checks.check_between(sigma, "sigma", 0, math.inf)
    features = checks.check_count(features, "features", minimum=1)
    sigma = min(sigma, 3.0)  # from here on the density is 1 to within 1e-77
    distances = torch.arange(-40, 40, dtype=torch.float64) + 0.5
    log_sum = float((-0.5 * (distances / sigma).square()).logsumexp(0))
    return features * (log_sum - math.log(sigma * math.sqrt(math.tau)))
