"""The *stretch*: a spline that gives a trained flow the tails that were estimated from its data.

It acts on levels, which are values after their margin. A layer's extrapolation beyond the data
is noisy. So ``knots.py`` records the levels of each tail's estimated quantiles. After training,
``flow/calibration/matching.py`` puts a knot at each, and maps it to the layer's quantile of the
same probability, its *image*. Between the two tails' first knots, where nearly all rows lie, the
stretch is the identity.

Only a column's law sees its stretched level. Later layers see the level itself.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from triflow.cdfs.rational import Knots
from triflow.modes import is_eager

KNOTS = 9
_UNUSED = 1e6  # No level comes this far, so a tail whose knots start here is left alone.


class _Outer(NamedTuple):
    """The values that may lie beyond a first knot, mirrored into an upper tail.

    Attributes:
        indices: Their indices among all values, or an empty tuple if all values were taken.
        signs: -1 for those in a lower tail, and 1 for the others.
        mirrored: The values times those signs.
        spline: The spline of the tail that each of them lies in.
    """

    indices: tuple[Tensor, ...]
    signs: Tensor
    mirrored: Tensor
    spline: Knots

    def put(self, whole: Tensor, values: Tensor) -> Tensor:
        """Return a copy of ``whole`` that has these values at ``indices``."""
        return whole.index_put(self.indices, values) if self.indices else values


class Stretch(nn.Module):
    """The stretches of d columns. Buffers are ``(knots, 2, d)``, the mirrored lower tail first.

    Attributes:
        chances: The probability of lying beyond each knot, or 0 for a tail that gets no stretch.
        least: The lowest acceptable level of the quantile with each of those probabilities.
        most: The highest acceptable level of that quantile.
        knots: The levels at which matching has put the knots.
        images: What the stretch maps the knots to.
    """

    chances: Tensor
    least: Tensor
    most: Tensor
    knots: Tensor
    images: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("chances", torch.zeros(KNOTS, 2, count))
        for name in ("least", "most", "knots", "images"):
            self.register_buffer(name, _unused_knots().repeat(1, 2, count))

    def forward(self, levels: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Stretch the levels ``(k, n)`` of these columns ``(k,)``, and return the log-slopes too.

        If no level moves, the log-slopes may be a single zero.
        """
        outer = self._outer(levels, columns)
        if outer is None:
            return levels, levels.new_zeros(())
        _, signs, mirrored, spline = outer
        images, slopes = spline.curve(mirrored)
        is_inner = mirrored <= spline.positions[0]
        stretched = outer.put(levels, mirrored.where(is_inner, images) * signs)
        return stretched, outer.put(torch.zeros_like(levels), slopes.log().where(~is_inner, 0))

    def inverse(self, stretched: Tensor, columns: Tensor) -> Tensor:
        """Undo ``forward`` for stretched levels ``(k, n)`` of these columns ``(k,)``."""
        # A first knot is its own image, so the same values lie beyond it before and after.
        outer = self._outer(stretched, columns)
        if outer is None:
            return stretched
        _, signs, mirrored, spline = outer
        is_inner = mirrored <= spline.values[0]
        return outer.put(stretched, mirrored.where(is_inner, spline.inverse(mirrored)) * signs)

    def splines(self, columns: Tensor, dtype: torch.dtype) -> Knots:
        """Return the splines ``(knots, 2, k)`` of these columns.

        An inner slope is the geometric mean of the slopes of the two chords beside it. The outer
        slopes are 1, so that the density is continuous where the stretch begins and ends.
        """
        knots = self.knots[..., columns].to(dtype)
        images = self.images[..., columns].to(dtype)
        chords = images.diff(dim=0) / knots.diff(dim=0)
        inner_slopes = (chords[1:] * chords[:-1]).sqrt()
        return Knots(knots, images, nn.functional.pad(inner_slopes, [0, 0, 0, 0, 1, 1], value=1))

    def is_matched(self, column: int) -> bool:
        """Say whether either tail of this column is stretched."""
        return bool(self.knots[0, :, column].min() < _UNUSED)

    def release(self) -> None:
        """Make every stretch the identity."""
        self.knots.copy_(_unused_knots())
        self.images.copy_(self.knots)

    def _outer(self, values: Tensor, columns: Tensor) -> _Outer | None:
        """Pick out the values ``(k, n)`` beyond the first knots. Return None if there are none."""
        low, high = self.knots[0][:, columns, None].to(values.dtype)
        is_upper = values > high
        indices: tuple[Tensor, ...] = ()
        if is_eager(values):
            indices = (is_upper | (values < -low)).nonzero(as_tuple=True)
            rows, _ = indices
            if not len(rows):
                return None
        else:  # A trace or a GPU needs fixed shapes, and so takes all values.
            rows = torch.arange(len(values), device=values.device)[:, None]
        sides = is_upper[indices].long()
        signs = 2 * sides - 1
        spline = Knots(*(field[:, sides, rows] for field in self.splines(columns, values.dtype)))
        return _Outer(indices, signs, values[indices] * signs, spline)


def _unused_knots() -> Tensor:
    """Return ascending knots ``(knots, 1, 1)`` that lie beyond every level."""
    return _UNUSED * torch.arange(1.0, KNOTS + 1).view(-1, 1, 1)
