"""The mean and variance of g(t), where g is increasing and each of B rows has its own law of t.

A column's value is such a function of a point t on its line, and its layer gives t a law. Only g
and the laws' CDFs are evaluated, so no quantile is searched for. The line is cut into intervals.
Each row halves those in which its error could be large. A CDF cannot miss a narrow mode, and the
ends of an interval show any jump of g, as between rounded values. All rows halve the same first
intervals, so they share the work on g, and yet no row's result depends on the others.

A *piece* is one row's part of an interval. Tensors are in float64, on the CPU.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# It maps points (n,), and the index (n,) of each one's row, to the probabilities below them.
RowCDF = Callable[[Tensor, Tensor], Tensor]
Increasing = Callable[[Tensor], Tensor]

LEFT_OUT = 1e-9  # The moments leave out this much of each tail, so that they are always finite.
# Points are about standard normal, but an outlier among the parents can move a law far away.
_UPPER_EDGES = (0.5, 1, 1.5, 2, 3, 4, 8, 16, 256, 2**20)
_FIRST_EDGES = (*(-edge for edge in reversed(_UPPER_EDGES)), 0, *_UPPER_EDGES)
# A piece is halved while its error could exceed this fraction of the row's mean distance from its
# centre, or of its mean squared distance. With a heavy tail, neither implies the other.
_TOLERANCE = 3e-4
_STEPS = 32  # An interval is cut into this many equal steps, at whose ends g is evaluated.
_MOST_HALVINGS = 60  # By then even the widest interval is down to rounding error.
_LARGEST_VALUE = 1e150  # A sum of its squares is still finite.


class _Intervals(NamedTuple):
    """k intervals of the line."""

    starts: Tensor
    widths: Tensor

    def halves(self, chosen: Tensor) -> "_Intervals":
        """Give the lower halves of the intervals in this mask, and then their upper halves."""
        starts, widths = self.starts[chosen], self.widths[chosen] / 2
        return _Intervals(torch.cat([starts, starts + widths]), widths.repeat(2))


class _Pieces(NamedTuple):
    """n pieces: the index of each one's row and interval, and the row's CDF at both its ends."""

    rows: Tensor
    intervals: Tensor
    at_start: Tensor
    at_end: Tensor

    def take(self, indices: Tensor) -> "_Pieces":
        return _Pieces(*(field.index_select(0, indices) for field in self))


def moments_on_line(
    cdf: RowCDF, value_at: Increasing, centres: Tensor, shares: Tensor | float = 1.0
) -> tuple[Tensor, Tensor]:
    """Give the means and the variances ``(B,)``.

    Args:
        cdf: The laws of t.
        value_at: The function g.
        centres: The medians ``(B,)`` of g(t), or values near them.
        shares: If the laws are parts of larger ones, their probabilities in those. ``LEFT_OUT``
            is then a probability in the larger law.

    Examples:
        >>> def normal_cdf(points, rows):
        ...     return torch.special.ndtr(points)
        >>> mean, _ = moments_on_line(normal_cdf, torch.exp, torch.ones(1).double())
        >>> mean.log().round(decimals=3)
        tensor([0.5000], dtype=torch.float64)
    """
    tails = (torch.full_like(centres, LEFT_OUT) / shares).clamp(max=0.5)

    def trimmed_cdf(points: Tensor, rows: Tensor) -> Tensor:
        left_out = tails.index_select(0, rows)
        return cdf(points, rows).clamp(left_out, 1 - left_out)

    intervals, pieces = _first_pieces(trimmed_cdf, tails)
    # Over the pieces that are done, these add up the distance from the centre, its size and its
    # square, each times its probability.
    sums = centres.new_zeros(3, len(centres))
    for halvings in range(_MOST_HALVINGS + 1):
        rows, indices, at_start, at_end = pieces
        middles = intervals.starts + intervals.widths / 2
        at_middle = trimmed_cdf(middles.index_select(0, indices), rows)
        masses = at_end - at_start
        tilts = (at_end - at_middle) - (at_middle - at_start)
        values, variances = _values_in(intervals, value_at)
        distances = values[:, indices] - centres.index_select(0, rows)
        least, lower_means, upper_means, greatest = distances

        # With each value as near the centre as it can be, the moments are too small and not too
        # large. So no piece is done too early.
        nearest = least.clamp(min=0) + greatest.clamp(max=0)
        _, sizes, squares = sums.index_add(1, rows, _terms(masses, nearest))[:, rows]
        # A tilt may be a narrow mode anywhere in its half, and a jump of g anywhere in its step.
        errors = (tilts.abs() / 4 + masses / (2 * _STEPS)) * (greatest - least)
        errors_in_squares = errors * greatest.maximum(-least)
        is_rough = (errors > _TOLERANCE * sizes) | (errors_in_squares > _TOLERANCE * squares)
        is_rough &= halvings < _MOST_HALVINGS

        # A sixth more of the tilt makes the mean exact where the density and g are linear.
        upper_masses = (at_end - at_middle + tilts / 6).clamp(min=0).minimum(masses)
        lower_variances, upper_variances = variances[:, indices]
        terms = _terms(masses - upper_masses, lower_means, lower_variances)
        terms += _terms(upper_masses, upper_means, upper_variances)
        sums.index_add_(1, rows, terms * ~is_rough)

        if not len(rough := is_rough.nonzero()[:, 0]):
            break
        intervals, pieces = _halved(intervals, pieces.take(rough), at_middle[rough])
    offsets, _, squares = sums
    return centres + offsets, (squares - offsets.square()).clamp(min=0)


def _terms(masses: Tensor, distances: Tensor, variances: Tensor | float = 0.0) -> Tensor:
    """Give what values at these mean distances from the centre add to the sums, as ``(3, n)``."""
    return masses * torch.stack([distances, distances.abs(), distances.square() + variances])


def _first_pieces(cdf: RowCDF, tails: Tensor) -> tuple[_Intervals, _Pieces]:
    """Give the first intervals, and their pieces with any mass between the ``tails`` ``(B,)``."""
    count = len(tails)
    edges = torch.tensor(_FIRST_EDGES, dtype=torch.float64, device="cpu")
    rows, inner_edges = torch.arange(count), edges[1:-1]
    inner = cdf(inner_edges.repeat_interleave(count), rows.repeat(len(inner_edges)))
    pieces = _Pieces(
        rows=rows.repeat(len(edges) - 1),
        intervals=torch.arange(len(edges) - 1).repeat_interleave(count),
        at_start=torch.cat([tails, inner]),
        at_end=torch.cat([inner, 1 - tails]),
    )
    with_mass = (pieces.at_start != pieces.at_end).nonzero()[:, 0]
    return _Intervals(edges[:-1], edges.diff()), pieces.take(with_mass)


def _halved(
    intervals: _Intervals, pieces: _Pieces, at_middle: Tensor
) -> tuple[_Intervals, _Pieces]:
    """Halve these pieces, and the intervals that they lie in. The other intervals are dropped."""
    is_used = pieces.intervals.bincount(minlength=len(intervals.starts)) > 0
    lower_halves = (is_used.cumsum(0) - 1).index_select(0, pieces.intervals)
    halves = _Pieces(
        rows=pieces.rows.repeat(2),
        intervals=torch.cat([lower_halves, lower_halves + is_used.sum()]),
        at_start=torch.cat([pieces.at_start, at_middle]),
        at_end=torch.cat([at_middle, pieces.at_end]),
    )
    return intervals.halves(is_used), halves


def _values_in(intervals: _Intervals, value_at: Increasing) -> tuple[Tensor, Tensor]:
    """Summarise g over k intervals, by the trapezoid rule.

    Returns:
        ``(4, k)``: its value at the start, its means over both halves, and its value at the end.
        ``(2, k)``: its variances over both halves.
    """
    fractions = torch.linspace(0, 1, _STEPS + 1, dtype=torch.float64, device="cpu")
    points = intervals.starts[:, None] + intervals.widths[:, None] * fractions
    values = value_at(points.flatten()).view_as(points).clamp(-_LARGEST_VALUE, _LARGEST_VALUE)
    half = _STEPS // 2
    by_half = values.unfold(1, half + 1, half)
    means = torch.trapezoid(by_half) / half
    variances = torch.trapezoid((by_half - means[..., None]).square()) / half
    return torch.cat([values[:, :1], means, values[:, -1:]], dim=1).T, variances.T
