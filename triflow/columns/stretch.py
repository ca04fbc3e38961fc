"""The map that makes a trained flow's tails those that were estimated.

Layers extrapolate in their own way, and noisily. So each tail has knots at its estimated quantiles,
and after training each knot is sent to the value that its layer exceeds with that same chance. A
spline joins them. Inside the first knots, where nearly all rows lie, it changes nothing.

Only a column's own law sees its stretched level. Later layers see the level itself.
"""

import torch
from torch import Tensor, nn

from triflow.cdfs.rational import Piece
from triflow.modes import is_eager

KNOTS = 9  # as in native/c/stretch.h
_UNUSED = 1e6  # no value comes this far


class Stretch(nn.Module):
    """Buffers are ``(knots, 2, d)``, for the mirrored lower tail and the upper one.

    Attributes:
        chances: That of lying beyond each knot; 0 for a tail that is left alone.
        least: The levels of the estimated quantiles.
        most: The farthest out that they may be left.
        knots: Where they are, between those two.
        images: What the stretch maps them to.
    """

    chances: Tensor
    least: Tensor
    most: Tensor
    knots: Tensor
    images: Tensor

    def __init__(self, count: int) -> None:
        super().__init__()
        self.register_buffer("chances", 0 * _far(count))
        for name in ("least", "most", "knots", "images"):
            self.register_buffer(name, _far(count))

    def forward(self, levels: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """These columns' levels ``(k, n)`` stretched, and the log-slopes."""
        outer, sign, spline = self._select(levels, columns)
        if spline is None:
            return levels, levels.new_zeros(())
        size = levels[outer] * sign
        value, slope = Piece.at(spline, (size >= spline[0][1:-1]).sum(0)).curve(size)
        inner = size <= spline[0][0]
        value, log_slope = size.where(inner, value) * sign, slope.log().where(~inner, 0)
        return _put(levels, outer, value), _put(torch.zeros_like(levels), outer, log_slope)

    def inverse(self, values: Tensor, columns: Tensor) -> Tensor:
        outer, sign, spline = self._select(values, columns)
        if spline is None:
            return values
        size = values[outer] * sign
        level = Piece.at(spline, (size >= spline[1][1:-1]).sum(0)).inverse(size)
        return _put(values, outer, size.where(size <= spline[1][0], level) * sign)

    def splines(self, columns: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The knots, their images and the slopes there. The outer slopes are 1."""
        knots, images = (part[..., columns].to(dtype) for part in (self.knots, self.images))
        chords = images.diff(dim=0) / knots.diff(dim=0)
        ends = torch.ones_like(chords[:1])
        return knots, images, torch.cat([ends, (chords[1:] * chords[:-1]).sqrt(), ends])

    def is_matched(self, column: int) -> bool:
        return bool((self.knots[0, :, column] < _UNUSED).any())

    def release(self) -> None:
        """Make it the identity."""
        self.knots.copy_(_far(self.knots.shape[2]))
        self.images.copy_(self.knots)

    def _select(self, values: Tensor, columns: Tensor) -> tuple[tuple, Tensor, tuple | None]:
        """Where the values beyond the first knots are, their signs, and their splines."""
        low, high = self.knots[0][:, columns, None].to(values.dtype)
        upper = values > high
        outer: tuple = ()
        column = torch.arange(len(values), device=values.device)[:, None]
        # Picking out those few is faster, but a trace or a GPU needs fixed shapes.
        if is_eager(values):
            outer = (upper | (values < -low)).nonzero(as_tuple=True)
            if not len(column := outer[0]):
                return outer, upper, None
        side = upper[outer].long()
        spline = tuple(part[:, side, column] for part in self.splines(columns, values.dtype))
        return outer, 2 * side - 1, spline


def _far(count: int) -> Tensor:
    return _UNUSED * torch.arange(1.0, KNOTS + 1)[:, None, None].repeat(1, 2, count)


def _put(whole: Tensor, places: tuple, values: Tensor) -> Tensor:
    return whole.index_put(places, values) if places else values
