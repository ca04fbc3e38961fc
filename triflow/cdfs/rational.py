"""One piece of a monotone rational-quadratic spline (Gregory and Delbourgo, 1982).

The ``Spline`` family is made of such pieces, and so is the stretch of a column's tails.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Piece(NamedTuple):
    """A curve across a box, with these slopes at its ends. Beyond the box it goes on straight."""

    left: Tensor
    width: Tensor
    bottom: Tensor
    height: Tensor
    left_slope: Tensor
    right_slope: Tensor

    @classmethod
    def at(cls, knots: tuple[Tensor, Tensor, Tensor], index: Tensor) -> "Piece":
        """Pick the pieces that start at ``index``, from knots' positions, values and slopes."""
        pair = torch.stack([index, index + 1])
        (left, right), (bottom, top), (left_slope, right_slope) = (
            values.expand(-1, *index.shape).gather(0, pair) for values in knots
        )
        return cls(left, right - left, bottom, top - bottom, left_slope, right_slope)

    def curve(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value and the slope at x."""
        share = ((x - self.left) / self.width).clamp(0, 1)
        rest = 1 - share
        chord = self.height / self.width
        below = share * (chord * share + self.left_slope * rest)
        total = below + rest * (chord * rest + self.right_slope * share)
        slope = (chord / total).square() * (
            self.right_slope * share.square()
            + 2 * chord * share * rest
            + self.left_slope * rest.square()
        )
        beyond = (x - self.left - share * self.width).where((share == 0) | (share == 1), 0)
        return self.bottom + self.height * below / total + slope * beyond, slope

    def inverse(self, value: Tensor) -> Tensor:
        """Return the x at which the curve has this value."""
        rise = ((value - self.bottom) / self.height).clamp(0, 1)
        # With r = share / (1 - share), the piece's equation is a r^2 + b r - c = 0.
        chord = self.height / self.width
        rest = 1 - rise
        a = chord * rest
        b = self.left_slope * rest - self.right_slope * rise
        c = chord * rise
        # Of the positive root's two formulas, the one without cancellation is taken.
        total = b.abs() + (b.square() + 4 * a * c).sqrt()
        share = torch.where(b > 0, 2 * c / (2 * c + total), total / (total + 2 * a))
        beyond = (value - self.bottom - rise * self.height).where((rise == 0) | (rise == 1), 0)
        end_slope = torch.where(rise == 0, self.left_slope, self.right_slope)
        return self.left + share * self.width + beyond / end_slope
