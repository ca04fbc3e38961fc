"""Remark 3.5: wrapped normal noise gives any law on the cube a smooth, positive density.

The paper's bounds need such a density, so noisy rows meet them whatever the rows' own law.
"""

import math

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data

_WIDEST_SIGMA = 3.0  # From here on, the wrapped density is 1 to far within rounding.
# The wrapped density sums the normal one over integer shifts. Larger ones than this add nothing.
_TURNS = 40


def add_wrapped_noise(x: Data, sigma: float, seed: int | torch.Generator | None = None) -> Tensor:
    """Return (x + sigma * normal noise) mod 1, for x of any shape in the unit cube.

    Examples:
        >>> add_wrapped_noise(torch.ones(100, 2), sigma=0.1).max().item() <= 1
        True
    """
    points = checks.as_tensor(x, "x")
    checks.check_range(points, "x", 0, 1, "scale the columns to the unit cube first")
    sigma = checks.check_between(sigma, "sigma", 0, math.inf)
    generator = checks.as_generator(seed)
    noise = torch.randn(points.shape, dtype=points.dtype, device="cpu", generator=generator)
    return (points + sigma * noise.to(points.device)) % 1


def log_wrapped_density_floor(sigma: float, features: int) -> float:
    """Return the log of the least density that ``add_wrapped_noise`` can leave.

    The wrapped normal density is lowest at distance 1/2 from its centre.
    A point mass attains the bound.

    Examples:
        >>> round(math.exp(log_wrapped_density_floor(0.4, features=1)), 2)
        0.92
    """
    sigma = checks.check_between(sigma, "sigma", 0, math.inf)
    features = checks.check_count(features, "features", minimum=1)
    sigma = min(sigma, _WIDEST_SIGMA)
    distances = torch.arange(-_TURNS, _TURNS, dtype=torch.float64) + 0.5
    log_sum = float((-0.5 * (distances / sigma).square()).logsumexp(0))
    return features * (log_sum - math.log(sigma * math.sqrt(math.tau)))
