"""What a network sees of each earlier column: its level, its residual, and waves of its level.

A *level* is a value after the margin has made it roughly standard normal, and its *residual* is
what a linear regression on earlier columns leaves of it. *Waves* are sines and cosines.

The column types in ``columns/`` build their features from these functions, and ``wiring.py`` lays
the features of all columns out side by side. ``kernels/features.py`` has their twin.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Features saturate at this size, so that an outlier cannot blow up the later layers.
LIMIT = 12.0
# Beyond this, ``bound`` is flat to rounding in float64, and within it the power cannot overflow.
_FLAT_FROM = 100 * LIMIT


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
        """Give the layout of ``describe``. The weights of its waves start at zero."""
        return cls([1.0, 1.0] + [0.0, 0.0] * frequencies, residual=1)


def bound(value: Tensor) -> Tensor:
    """Saturate a value smoothly at ``LIMIT``, as v / (1 + (v / 12)^8)^(1/8).

    The eighth power keeps it within 0.05% of the identity up to 6, so linear relations stay linear.

    Examples:
        >>> bound(torch.tensor([1.0, 1e9])).round(decimals=3)
        tensor([ 1., 12.])
    """
    value = value.clamp(-_FLAT_FROM, _FLAT_FROM)
    # Repeated squares and roots are much faster than general powers.
    eighth_power = (value / LIMIT).square().square().square()
    return value * (1 + eighth_power).rsqrt().rsqrt().rsqrt()


def describe(level: Tensor, residual: Tensor, frequencies: int) -> Tensor:
    """Give the features ``(..., 2 + 2 * frequencies, n)`` of columns ``(..., n)``.

    They are the bounded level, what earlier columns do not predict of it, and the level's waves.
    """
    plain = torch.stack([level, bound(residual)], dim=-2)
    return torch.cat([plain, *waves(level, frequencies)], dim=-2) if frequencies else plain


def waves(level: Tensor, frequencies: int) -> tuple[Tensor, Tensor]:
    """Give the sines and the cosines ``(..., frequencies, n)`` of a level, an octave apart.

    They let a small network learn fine detail. Faster waves are smaller, and so learned last.
    """
    rates = torch.arange(frequencies, dtype=level.dtype, device=level.device).exp2()[:, None]
    phases = level[..., None, :] * rates
    amplitudes = rates.rsqrt()
    return phases.sin() * amplitudes, phases.cos() * amplitudes
