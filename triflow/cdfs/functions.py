"""Noise, bounded parameters, and arithmetic on log-odds, for the families and the columns.

The package states a probability p as its log-odds, log p - log(1 - p), which keep their precision
in both tails. The log-odds of a uniform number follow the standard logistic law.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import modes


def logistic_log_density(z: Tensor) -> Tensor:
    """Return the log density of the standard logistic law."""
    return torch.add(-z, logsigmoid(z), alpha=2)


def uniform_noise(
    shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draw from [0, 1) with the dtype and device of ``like``, wherever the generator lives."""
    if generator is None:  # With ``generator=None``, a compiler could not keep the shape symbolic.
        return torch.rand(shape, dtype=like.dtype, device=like.device)
    noise = torch.rand(shape, dtype=like.dtype, device=generator.device, generator=generator)
    return noise.to(like.device)


def logistic_noise(
    shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draw from the standard logistic law, like ``uniform_noise``. All draws are finite."""
    return uniform_noise(shape, like, generator).logit(torch.finfo(like.dtype).eps / 2)


def widen(
    noise: Tensor,
    log_density: Callable[[Tensor], Tensor],
    factor: float,
    probability: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Multiply each entry of standard noise by a factor, with this probability.

    ``log_density`` is the standard noise's. The second result is each entry's log density ratio, of
    the widened noise to the standard one. An importance weight divides by those ratios.
    """
    is_wide = uniform_noise(noise.shape, noise, generator) < probability
    noise = (factor * noise).where(is_wide, noise)
    ratios = (log_density(noise / factor) - log_density(noise)).double().exp() / factor
    return noise, (1 - probability + probability * ratios).log()


class Noise(NamedTuple):
    """The random numbers of a draw, so that torch and the kernels can compute the same draw.

    Attributes:
        picks: Uniform numbers, which choose among outcomes and components.
        log_odds: Logistic numbers, which choose the value within a component.
        generator: The source of further numbers, for a family that cannot use these.
    """

    picks: Tensor
    log_odds: Tensor
    generator: torch.Generator | None

    @classmethod
    def fresh(
        cls, shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
    ) -> "Noise":
        log_odds = logistic_noise(shape, like, generator)
        return cls(uniform_noise(shape, like, generator), log_odds, generator)


def pick_component(weights: Tensor, picks: Tensor) -> Tensor:
    """Return the index ``(1, ...)`` of the component on which each uniform number falls.

    The weights ``(components, ...)`` need not add up to 1, and may be overwritten.
    """
    if not modes.is_eager(weights, picks):
        totals = weights.cumsum(0)
        return (totals[:-1] < picks * totals[-1]).sum(0, keepdim=True)
    # On the CPU, this loop is far faster than cumsum(0).
    for before, weight in pairwise(weights):
        weight += before
    return weights[:-1].lt_(picks * weights[-1]).sum(0, keepdim=True).long()


def running_sums(values: Tensor) -> Tensor:
    """Return the cumulative sums ``(k + 1, ...)`` of values ``(k, ...)``, starting with 0."""
    return torch.cat([torch.zeros_like(values[:1]), values.cumsum(0)])


def squash(value: Tensor, low: float, high: float) -> Tensor:
    """Map the line onto (low, high) by a sigmoid, with value 0 and slope 1 at zero."""
    width = high - low
    gain = width / (-low * high)
    shift = math.log(-low / high)
    return torch.sigmoid(value * gain + shift) * width + low


def unsquash(value: Tensor, low: float, high: float) -> Tensor:
    """Invert ``squash``."""
    return ((1 - value / low).log() - (1 - value / high).log()) * (-low * high / (high - low))


def mixture_log_odds(log_weights: Tensor, log_odds: Tensor) -> Tensor:
    """Return the log-odds of a mixture's CDF, from its components' ``(components, ...)``."""
    log_below = (log_weights + logsigmoid(log_odds)).logsumexp(0)
    log_above = (log_weights + logsigmoid(-log_odds)).logsumexp(0)
    return log_below - log_above


def log_mass_between(low: Tensor, high: Tensor) -> Tensor:
    """Return the log-probability between two points at which a CDF has these log-odds."""
    # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b))
    rest = (-(low - high).expm1()).log()
    return (logsigmoid(high) + logsigmoid(-low) + rest).where(low < high, -math.inf)


def log_odds_between(low: Tensor, high: Tensor, log_odds: Tensor) -> Tensor:
    """Turn the log-odds of a law that is truncated to a range into those of the whole law.

    ``low`` and ``high`` are the whole law's log-odds at the range's ends. If the truncated CDF is
    u, then the whole CDF is F = (1 - u) F(low) + u F(high), and 1 - F is the same blend.
    """
    log_of_low = logsigmoid(-log_odds)
    log_of_high = logsigmoid(log_odds)

    def log_blend(first: Tensor, second: Tensor) -> Tensor:
        return torch.logaddexp(logsigmoid(first) + log_of_low, logsigmoid(second) + log_of_high)

    return log_blend(low, high) - log_blend(-low, -high)
