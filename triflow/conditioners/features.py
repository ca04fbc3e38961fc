"""What a network sees of each earlier column."""

from typing import NamedTuple

import torch
from torch import Tensor

LIMIT = 12.0


class Features(NamedTuple):
    """The layout of one column's features.

    Attributes:
        sizes: For each feature, the relative size of its starting weights.
        residual: Which of them is the column's residual, if one is.
    """

    sizes: list[float]
    residual: int | None

    @classmethod
    def smooth(cls, frequencies: int) -> "Features":
        """That of ``describe``. The weights of waves start at zero."""
        return cls([1.0, 1.0] + [0.0] * (2 * frequencies), 1)


def bound(value: Tensor) -> Tensor:
    """Level off smoothly at 12, so that an outlier cannot blow up the later layers.

    The eighth power keeps it within 0.05% of the identity up to 6, and linear relations linear.
    """
    # Past the clamp the function is flat to rounding in float64, and the power cannot overflow.
    value = value.clamp(-100 * LIMIT, 100 * LIMIT)
    return value * (1 + (value / LIMIT).square().square().square()).rsqrt().rsqrt().rsqrt()


def describe(level: Tensor, residual: Tensor, frequencies: int) -> Tensor:
    """Features ``(..., 2 + 2 * frequencies, n)`` of columns ``(..., n)``.

    They are the bounded level, the part of it that earlier columns do not predict, and its waves.
    """
    plain = torch.stack([level, bound(residual)], dim=-2)
    return torch.cat([plain, *waves(level, frequencies)], dim=-2) if frequencies else plain


def waves(level: Tensor, frequencies: int) -> tuple[Tensor, Tensor]:
    """Sines and cosines, for fine detail. Faster ones are smaller, so detail is learned last."""
    rates = torch.arange(frequencies, dtype=level.dtype, device=level.device).exp2()[:, None]
    phases, amplitudes = level[..., None, :] * rates, rates.rsqrt()
    return phases.sin() * amplitudes, phases.cos() * amplitudes
