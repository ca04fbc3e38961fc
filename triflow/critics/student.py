"""Student's t law on a grid of degrees of freedom, for the guests' errors and for their copula."""

import functools
import math

import numpy as np
import scipy
from torch import Tensor

from triflow.critics.margin import FARTHEST_SCORE, interpolate

# The last stands for the normal law. Between the others, 1 / freedom has about equal steps.
FREEDOMS = (2.0, 2.5, 3.0, 3.7, 4.7, 6.5, 10.0, 20.0, 1000.0)
_SCORES = np.linspace(-FARTHEST_SCORE, FARTHEST_SCORE, 257)


def log_density(x: Tensor, freedom: float) -> Tensor:
    """Give the log density of the standard law."""
    constant = math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)
    constant -= math.log(math.pi * freedom) / 2
    return constant - (freedom + 1) / 2 * (x.square() / freedom).log1p()


def from_scores(scores: Tensor, freedom: float) -> Tensor:
    """Give its quantiles at these normal scores. A table is many times as fast as scipy."""
    return interpolate(scores, _SCORES, _bent_quantiles(freedom)).sinh()


def to_scores(x: Tensor, freedom: float) -> Tensor:
    """Invert ``from_scores``."""
    return interpolate(x.asinh(), _bent_quantiles(freedom), _SCORES)


@functools.lru_cache(maxsize=256)
def _bent_quantiles(freedom: float) -> np.ndarray:
    lower = scipy.special.stdtrit(freedom, scipy.special.ndtr(-abs(_SCORES)))
    return np.arcsinh(np.copysign(lower, _SCORES))
