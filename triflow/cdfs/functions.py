"""Small functions that the families and the layers share."""

import math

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


def squash(value: Tensor, low: float, high: float) -> Tensor:
    """A smooth increasing map onto (low, high), with value 0 and slope 1 at zero."""
    gain, shift = (high - low) / (-low * high), math.log(-low / high)
    return torch.sigmoid(value * gain + shift) * (high - low) + low


def unsquash(value: Tensor, low: float, high: float) -> Tensor:
    """The inverse of ``squash``."""
    return ((1 - value / low).log() - (1 - value / high).log()) * (-low * high / (high - low))
