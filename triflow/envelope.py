"""Keep drawn values near a range, without excluding any value.

A wavelet's pixel is a sum of several draws, and a series' error is a draw times a scale. No support
of a flow could bound those. The envelope leaves the range alone, and takes logarithms beyond it. So
a value that is a thousand widths out comes back to seven, and the density stays exact.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The width is the mean excess of so many items' extremes over those of all others.
_EXTREME_ITEMS = 20
_LEAST_WIDTH = 0.01  # As a share of the range. It applies where many items reach the same end.
_FARTHEST = 30.0  # Beyond so many widths, the map goes on as a line, so that it cannot overflow.


class Envelope(NamedTuple):
    """A range, and the widths over which it fades out below and above."""

    low: float
    high: float
    below: float
    above: float

    @classmethod
    def around(cls, lows: Tensor, highs: Tensor) -> "Envelope":
        """Fit it to the least and the greatest value ``(n,)`` of each item."""
        low, high = lows.min().item(), highs.max().item()

        def width(extremes: Tensor) -> float:
            top = extremes.topk(min(_EXTREME_ITEMS, len(extremes))).values
            return max((top - top[-1]).mean().item(), _LEAST_WIDTH * (high - low))

        return cls(low, high, width(-lows), width(highs))

    def expand(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Map values to those that the flows model. Also give the log slope at each."""
        inside, widths = self._nearest_end(x)
        excess = (x - inside) / widths
        log_slopes = excess.clamp(max=_FARTHEST)
        expanded = log_slopes.expm1() + (excess - _FARTHEST).relu() * math.exp(_FARTHEST)
        return inside + widths * expanded, log_slopes

    def contract(self, expanded: Tensor) -> Tensor:
        """Invert ``expand``."""
        inside, widths = self._nearest_end(expanded)
        excess = (expanded - inside) / widths
        curved = excess.clamp(max=math.expm1(_FARTHEST))
        return inside + widths * (curved.log1p() + (excess - curved) * math.exp(-_FARTHEST))

    def _nearest_end(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Give the nearest value in the range, and the width on that side, negative below it."""
        widths = torch.full_like(x, self.above).masked_fill(x < self.low, -self.below)
        return x.clamp(self.low, self.high), widths
