"""What a network sees of each earlier column."""

import torch
from torch import Tensor

PLAIN_FEATURES = 2
RESIDUAL_FEATURE = 1
_LIMIT = 12.0


def feature_count(frequencies: int) -> int:
    """The number of features of one column."""
    return PLAIN_FEATURES + 2 * frequencies


def bound(value: Tensor) -> Tensor:
    """Level off smoothly at 12, so that an outlier cannot blow up the later layers.

    The eighth power keeps it within 0.05% of the identity up to 6, and linear relations linear.
    """
    # Past the clamp the function is flat to rounding in float64, and the power cannot overflow.
    value = value.clamp(-100 * _LIMIT, 100 * _LIMIT)
    return value * (1 + (value / _LIMIT).square().square().square()).rsqrt().rsqrt().rsqrt()


def describe(level: Tensor, residual: Tensor, frequencies: int) -> Tensor:
    """Features ``(..., feature_count, n)`` of columns ``(..., n)``.

    They are the bounded level, the part of it that earlier columns do not predict, and sines and
    cosines of the level. The waves resolve fine detail; they shrink as they get faster, so that
    detail is learned last.
    """
    plain = torch.stack([level, bound(residual)], dim=-2)
    if not frequencies:
        return plain
    rates = torch.arange(frequencies, dtype=level.dtype, device=level.device).exp2()[:, None]
    phases, amplitudes = level[..., None, :] * rates, rates.rsqrt()
    return torch.cat([plain, phases.sin() * amplitudes, phases.cos() * amplitudes], dim=-2)
