"""Unnormalised log densities, each with its columns' supports and its exact log evidence."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy import integrate, stats
from torch import Tensor
from torch.distributions import HalfCauchy, Normal

from triflow.supports import Positive, Support

# Rubin (1981): the effect of coaching in eight schools, and its standard error.
EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


class Target(NamedTuple):
    log_density: Callable[[Tensor], Tensor]
    features: int
    supports: dict[int, Support]
    log_evidence: float


def banana(x: Tensor) -> Tensor:
    return -0.5 * x[:, 0] ** 2 - 2 * (x[:, 1] - x[:, 0] ** 2) ** 2


def funnel(x: Tensor) -> Tensor:
    """Neal (2003): the first column is the log variance of the others."""
    return -(x[:, 0] ** 2) / 18 - 0.5 * (x[:, 1:] ** 2 * (-x[:, :1]).exp() + x[:, :1]).sum(1)


def schools(x: Tensor) -> Tensor:
    """The centred form, which is the hard one: the mean, the spread and each school's effect."""
    mean, spread, effects = x[:, :1], x[:, 1:2], x[:, 2:]
    prior = Normal(0, 5).log_prob(mean) + HalfCauchy(5).log_prob(spread)
    each = Normal(mean, spread).log_prob(effects) + Normal(effects, ERRORS).log_prob(EFFECTS)
    return prior[:, 0] + each.sum(1)


def standardised_schools(x: Tensor) -> Tensor:
    """The non-centred form, in which each school's column is its normal score."""
    mean, spread, scores = x[:, :1], x[:, 1:2], x[:, 2:]
    prior = Normal(0, 5).log_prob(mean) + HalfCauchy(5).log_prob(spread)
    each = Normal(0, 1).log_prob(scores) + Normal(mean + spread * scores, ERRORS).log_prob(EFFECTS)
    return prior[:, 0] + each.sum(1)


def schools_evidence() -> float:
    def given(spread: float) -> float:
        covariance = 25 + np.diag(spread**2 + ERRORS.numpy() ** 2)
        return stats.halfcauchy.pdf(spread, scale=5) * stats.multivariate_normal.pdf(
            EFFECTS, cov=covariance
        )

    return math.log(integrate.quad(given, 0, 300, epsabs=0)[0])


TARGETS = {
    "banana": Target(banana, 2, {}, math.log(math.pi)),
    "funnel": Target(funnel, 5, {}, math.log(3) + 2.5 * math.log(math.tau)),
    "eight schools, centred": Target(schools, 10, {1: Positive()}, schools_evidence()),
    "eight schools, non-centred": Target(
        standardised_schools, 10, {1: Positive()}, schools_evidence()
    ),
}
