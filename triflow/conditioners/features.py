"""What a network sees of each earlier column."""

import torch
from torch import Tensor

PLAIN_FEATURES = 2
RESIDUAL_FEATURE = 1
LIMIT = 12.0


def feature_count(frequencies: int) -> int:
    """The number of features of one column."""
    return PLAIN_FEATURES + 2 * frequencies


def bound(value: Tensor) -> Tensor:
    """Level off smoothly at 12, so that an outlier cannot blow up the later layers.

    The eighth power keeps it within 0.05% of the identity up to 6, and linear relations linear.
    """
    # Past the clamp the function is flat to rounding in float64, and the power cannot overflow.
    value = value.clamp(-100 * LIMIT, 100 * LIMIT)
    return value * (1 + (value / LIMIT).square().square().square()).rsqrt().rsqrt().rsqrt()


def describe(
    level: Tensor, residual: Tensor, frequencies: int, angular: Tensor | None = None
) -> Tensor:
    """Features ``(..., feature_count, n)`` of columns ``(..., n)``.

    They are the bounded level, the part of it that earlier columns do not predict, and sines and
    cosines of the level. The waves resolve fine detail; they shrink as they get faster, so that
    detail is learned last.

    The residual of an ``angular`` column is its angle, which is seen only through waves.
    """
    plain = torch.stack([level, bound(residual)], dim=-2)
    if angular is not None:
        circle = 2**0.5 * torch.stack([residual.cos(), residual.sin()], dim=-2)
        level, plain = residual.where(angular, level), circle.where(angular[..., None], plain)
    if not frequencies:
        return plain
    rates = torch.arange(frequencies, dtype=level.dtype, device=level.device).exp2()[:, None]
    phases, amplitudes = level[..., None, :] * rates, rates.rsqrt()
    return torch.cat([plain, phases.sin() * amplitudes, phases.cos() * amplitudes], dim=-2)
