"""What the sampler is given and what it returns, and the arithmetic of weighted particles.

A particle is one vector of noise, and a condition is one independent problem of the batch.
Particles are kept on the CPU as ``(conditions, particles, width)``, and their weights in float64.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# greatest_power bisects on a log scale from limit / 2**32 to limit, to within a few percent.
_POWER_RANGE = 2.0**32
_BISECTIONS = 10


class Weights(NamedTuple):
    """The weights of particles: ``exp(log_weight)`` where ``violation`` is 0, and otherwise 0.

    Attributes:
        log_weight: NaN and -inf mean that a particle is impossible, with no hint of a better one.
        violation: How far a particle is from meeting its constraints, in any units. The sampler
            follows it downhill, so it can meet a constraint that random draws would never meet.
    """

    log_weight: Tensor
    violation: Tensor


# It maps noise (n, width), and the ascending index (n,) of each row's condition, to weights (n,).
Weigh = Callable[[Tensor, Tensor], Weights]


class Sample(NamedTuple):
    """The sampler's result for a batch of conditions.

    Attributes:
        noise: Draws ``(conditions, draws, width)`` of equal weight.
        effective_size: The number of independent draws that the particles behind them are worth,
            ``(conditions,)``. It is 0 if no particle met the condition.
        log_mean_weight: The log of the weight's mean under normal noise, ``(conditions,)``.
    """

    noise: Tensor
    effective_size: Tensor
    log_mean_weight: Tensor

    @classmethod
    def unmet(cls, conditions: int, draws: int, width: int) -> "Sample":
        """Return the sample of conditions that no particle has met yet."""
        sizes = torch.zeros(conditions, dtype=torch.float64)
        return cls(torch.zeros(conditions, draws, width), sizes, sizes - math.inf)

    def improve(self, conditions: Tensor, other: "Sample", enough: float) -> None:
        """Copy in ``other`` wherever its effective size is no smaller, or reaches ``enough``."""
        better = other.effective_size >= self.effective_size[conditions].clamp(max=enough)
        for field, other_field in zip(self, other, strict=True):
            field[conditions[better]] = other_field[better]


def weigh_particles(weigh: Weigh, noise: Tensor, conditions: Tensor) -> Weights:
    """Weigh particles ``(conditions, particles, width)``.

    An impossible particle gets an infinite violation, so that every log weight is finite.
    """
    shape = noise.shape[:2]
    weights = weigh(noise.flatten(0, 1), conditions.repeat_interleave(shape[1]))
    log_weight, violation = (values.cpu().double().view(shape) for values in weights)
    possible = log_weight.isfinite() & violation.isfinite()
    return Weights(log_weight.where(possible, 0), violation.where(possible, math.inf))


def effective_size(log_weights: Tensor) -> Tensor:
    """Return Kish's effective sample size along the last axis, or 0 if all weights are 0."""
    return (1 / log_weights.softmax(-1).square().sum(-1)).nan_to_num(0)


def log_mean(log_weights: Tensor) -> Tensor:
    """Return the log of the mean weight along the last axis."""
    return log_weights.logsumexp(-1) - math.log(log_weights.shape[-1])


def greatest_power(log_weights: Tensor, limit: Tensor, size: Tensor | float) -> Tensor:
    """Return the greatest power of the weights whose effective sample size is at least ``size``.

    The weights are ``(conditions, particles)``. The powers ``(conditions,)`` are positive, and at
    most ``limit``.
    """

    def leaves_enough(power: Tensor) -> Tensor:
        return effective_size(power[:, None] * log_weights) >= size

    high = limit
    low = limit / _POWER_RANGE
    for _ in range(_BISECTIONS):
        middle = (low * high).sqrt()
        enough = leaves_enough(middle)
        low = middle.where(enough, low)
        high = high.where(enough, middle)
    return limit.where(leaves_enough(limit), low)


def resample(log_weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return ascending indices ``(conditions, count)`` of particles, by systematic resampling."""
    conditions, particles = log_weights.shape
    offsets = torch.rand(conditions, 1, dtype=torch.float64, generator=generator)
    ticks = (torch.arange(count) + offsets) / count
    totals = log_weights.softmax(1).cumsum(1)
    return torch.searchsorted(totals, ticks, right=True).clamp(max=particles - 1)


def pick(noise: Tensor, log_weights: Tensor, draws: int, generator: torch.Generator) -> Tensor:
    """Return particles ``(conditions, draws, width)`` by their weights, in a random order."""
    indices = resample(log_weights, draws, generator)
    shuffled = indices[:, torch.randperm(draws, generator=generator)]
    return noise.take_along_dim(shuffled[..., None], dim=1)
