"""Small functions that the families and the layers share."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def logistic_log_density(z: Tensor) -> Tensor:
    """The log density of the standard logistic law, which is the law of a draw's log-odds."""
    return torch.add(-z, logsigmoid(z), alpha=2)


def uniform_noise(
    shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Draws from [0, 1) with the dtype and device of ``like``, wherever the generator lives."""
    device = like.device if generator is None else generator.device
    return torch.rand(shape, dtype=like.dtype, device=device, generator=generator).to(like.device)


def logistic_noise(
    shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """Standard logistic draws, all finite."""
    return uniform_noise(shape, like, generator).logit_(torch.finfo(like.dtype).eps / 2)


def widen(
    noise: Tensor,
    log_density: Callable[[Tensor], Tensor],
    factor: float,
    probability: float,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor]:
    """Multiply each entry of standard noise by a factor, with this probability.

    ``log_density`` is that of the noise's law. The second result has the log of each entry's new
    density over that one, which an importance weight divides out.
    """
    is_wide = uniform_noise(noise.shape, noise, generator) < probability
    noise = (factor * noise).where(is_wide, noise)
    ratios = (log_density(noise / factor) - log_density(noise)).double().exp() / factor
    return noise, (1 - probability + probability * ratios).log()


class Noise(NamedTuple):
    """What a draw is made from, so that every way of computing it gives the same.

    Attributes:
        picks: Uniform numbers, which choose among outcomes and components.
        log_odds: Logistic numbers, for the place within a component.
        generator: For a family that draws in its own way.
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
    """The index ``(1, ...)`` on which each uniform number falls. It overwrites the weights."""
    for before, weight in pairwise(weights):  # far faster on the CPU than cumsum(0)
        weight += before
    return weights[:-1].lt_(picks * weights[-1]).sum(0, keepdim=True).long()


def squash(value: Tensor, low: float, high: float) -> Tensor:
    """A smooth increasing map onto (low, high), with value 0 and slope 1 at zero."""
    gain, shift = (high - low) / (-low * high), math.log(-low / high)
    return torch.sigmoid(value * gain + shift) * (high - low) + low


def unsquash(value: Tensor, low: float, high: float) -> Tensor:
    """The inverse of ``squash``."""
    return ((1 - value / low).log() - (1 - value / high).log()) * (-low * high / (high - low))


def log_mass_between(low: Tensor, high: Tensor) -> Tensor:
    """The log-probability between two places where a CDF has these log-odds."""
    # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b))
    rest = (-(low - high).expm1()).log()
    return (logsigmoid(high) + logsigmoid(-low) + rest).where(low < high, -math.inf)


def log_odds_between(low: Tensor, high: Tensor, log_odds: Tensor) -> Tensor:
    """Those of the CDF where the law that is cut to that range has ``log_odds``.

    The CDF and its complement are blends of their values at the ends.
    """
    below, above = (
        torch.logaddexp(
            logsigmoid(sign * low) + logsigmoid(-log_odds),
            logsigmoid(sign * high) + logsigmoid(log_odds),
        )
        for sign in (1, -1)
    )
    return below - above
