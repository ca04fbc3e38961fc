"""Normal scores to and from log-odds, without passing through a probability near 1."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


def normal_to_log_odds(z: Tensor) -> Tensor:
    """log Phi(z) - log Phi(-z)."""
    sign = torch.where(z > 0, -1.0, 1.0)
    log_tail, _ = _lower_tail(z * sign)
    return (log_tail - torch.log1p(-log_tail.exp())) * sign


def log_odds_to_normal(log_odds: Tensor) -> Tensor:
    """The inverse of ``normal_to_log_odds``; infinities pass through."""
    infinite = log_odds.isinf()
    sign = torch.where(log_odds > 0, -1.0, 1.0)
    log_tail = logsigmoid(log_odds.masked_fill(infinite, 0) * sign)
    with torch.no_grad():
        square = -2 * log_tail
        asymptote = -(square - square.log() - 2 * _LOG_SQRT_TAU).sqrt()
        z = torch.where(log_tail > -80, torch.special.ndtri(log_tail.exp()), asymptote)
    # Newton's steps refine the asymptote, and carry the gradient.
    for _ in range(2):
        reached, inverse_slope = _lower_tail(z)
        z = z - (reached - log_tail) * inverse_slope
    return torch.where(infinite, log_odds, z * sign)


def _lower_tail(z: Tensor) -> tuple[Tensor, Tensor]:
    """log Phi(z) and Phi(z) / phi(z), for z <= 0."""
    scaled = 0.5 * torch.special.erfcx(-z * math.sqrt(0.5))
    return scaled.log() - 0.5 * z.square(), scaled * math.sqrt(math.tau)
