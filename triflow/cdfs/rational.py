"""Monotone rational-quadratic splines (Gregory and Delbourgo, 1982), given by their knots.

The ``Spline`` family is such a spline, and so is the stretch of a column's tails.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Knots(NamedTuple):
    """Splines through knots ``(knots, *batch)``. Beyond the outer knots they go on straight."""

    positions: Tensor
    values: Tensor
    slopes: Tensor

    def curve(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and the slopes at x ``(*batch)``."""
        return self._piece_around(x, self.positions).curve(x)

    def inverse(self, value: Tensor) -> Tensor:
        """Return the x at which the splines have these values ``(*batch)``."""
        return self._piece_around(value, self.values).inverse(value)

    def _piece_around(self, point: Tensor, edges: Tensor) -> "Piece":
        """Pick the piece that holds each point. ``edges`` are the knots' positions or values."""
        index = (point >= edges[1:-1]).sum(0)
        pair = torch.stack([index, index + 1])
        (left, right), (bottom, top), (left_slope, right_slope) = (
            field.expand(-1, *index.shape).gather(0, pair) for field in self
        )
        return Piece(left, right - left, bottom, top - bottom, left_slope, right_slope)


class Piece(NamedTuple):
    """The curve between two knots, from (left, bottom) to (left + width, bottom + height)."""

    left: Tensor
    width: Tensor
    bottom: Tensor
    height: Tensor
    left_slope: Tensor
    right_slope: Tensor

    def curve(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the value and the slope at x."""
        fraction = ((x - self.left) / self.width).clamp(0, 1)
        rest = 1 - fraction
        chord = self.height / self.width
        below = fraction * (chord * fraction + self.left_slope * rest)
        total = below + rest * (chord * rest + self.right_slope * fraction)
        slope = (chord / total).square() * (
            self.right_slope * fraction.square()
            + 2 * chord * fraction * rest
            + self.left_slope * rest.square()
        )
        beyond = (x - self.left - fraction * self.width).where((fraction == 0) | (fraction == 1), 0)
        return self.bottom + self.height * below / total + slope * beyond, slope

    def log_slope_derivative(self, x: Tensor) -> Tensor:
        """Return the derivative of the slope's logarithm, at an x from ``left`` on."""
        fraction = (x - self.left) / self.width
        chord = self.height / self.width
        bulge = self.left_slope + self.right_slope - 2 * chord
        # The slope is proportional to a quadratic in the fraction, over the square of another.
        numerator = self.left_slope + fraction * (2 * (chord - self.left_slope) + bulge * fraction)
        of_numerator = 2 * (chord - self.left_slope + bulge * fraction) / numerator
        of_total = bulge * (1 - 2 * fraction) / (chord + bulge * fraction * (1 - fraction))
        return ((of_numerator - 2 * of_total) / self.width).where(fraction < 1, 0)

    def inverse(self, value: Tensor) -> Tensor:
        """Return the x at which the curve has this value."""
        rise = ((value - self.bottom) / self.height).clamp(0, 1)
        # With r = fraction / (1 - fraction), the piece's equation is a r^2 + b r - c = 0.
        chord = self.height / self.width
        rest = 1 - rise
        a = chord * rest
        b = self.left_slope * rest - self.right_slope * rise
        c = chord * rise
        # Of the positive root's two formulas, the one without cancellation is taken.
        total = b.abs() + (b.square() + 4 * a * c).sqrt()
        fraction = (2 * c / (2 * c + total)).where(b > 0, total / (total + 2 * a))
        beyond = (value - self.bottom - rise * self.height).where((rise == 0) | (rise == 1), 0)
        end_slope = self.left_slope.where(rise == 0, self.right_slope)
        return self.left + fraction * self.width + beyond / end_slope
