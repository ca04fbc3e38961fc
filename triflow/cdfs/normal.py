"""Normal scores to and from log-odds, without passing through a probability near 1.

Layers work in log-odds, and users and the sampler in normal scores. Both functions mirror their
argument into the lower tail, where a log-probability is precise however far out it lies.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
_LEAST_LOG_TAIL = -80  # Below it, a float32 probability is about to underflow.
_LEAST_LOG_TAIL_OF_ERFINV = -12  # Below it, 2 p - 1 keeps too few digits of p in float32.


def normal_log_density(z: Tensor) -> Tensor:
    """Return the log density of the standard normal law."""
    return -0.5 * z.square() - _LOG_SQRT_TAU


def normal_to_log_odds(z: Tensor) -> Tensor:
    """Return log Phi(z) - log Phi(-z).

    Examples:
        >>> log_odds_to_normal(normal_to_log_odds(torch.tensor([-1.0, 40.0])))
        tensor([-1., 40.])
    """
    sign = torch.where(z > 0, -1.0, 1.0)
    log_tail, _ = _lower_tail(z * sign)
    return (log_tail - torch.log1p(-log_tail.exp())) * sign


def log_odds_to_normal(log_odds: Tensor) -> Tensor:
    """Invert ``normal_to_log_odds``. Infinities pass through."""
    infinite = log_odds.isinf()
    sign = torch.where(log_odds > 0, -1.0, 1.0)
    log_tail = logsigmoid(log_odds.masked_fill(infinite, 0) * sign)
    z = _rough_quantile(log_tail.detach())
    # Newton's steps refine the asymptote, and also give the result its gradient.
    for _ in range(2):
        reached, inverse_slope = _lower_tail(z)
        z = z - (reached - log_tail) * inverse_slope
    return torch.where(infinite, log_odds, z * sign)


def _rough_quantile(log_tail: Tensor) -> Tensor:
    """Return about the z <= 0 with this log Phi(z). Far out, it follows the tail's asymptote."""
    square = -2 * log_tail
    asymptote = -(square - square.log() - 2 * _LOG_SQRT_TAU).sqrt()
    if log_tail.is_mps:  # Apple's GPUs have no ndtri.
        central = math.sqrt(2) * (2 * log_tail.exp() - 1).erfinv()
        return central.where(log_tail > _LEAST_LOG_TAIL_OF_ERFINV, asymptote)
    return torch.special.ndtri(log_tail.exp()).where(log_tail > _LEAST_LOG_TAIL, asymptote)


def _lower_tail(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return log Phi(z) and Phi(z) / phi(z), for z <= 0."""
    scaled = 0.5 * torch.special.erfcx(-z * math.sqrt(0.5))
    return scaled.log() - 0.5 * z.square(), scaled * math.sqrt(math.tau)
