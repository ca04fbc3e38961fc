"""Say what each position of one level sees: the coarser item around it, and the earlier details.

``Local`` has a position for each place in a wavelet level, ``Interlaced`` one for each new pixel,
and ``Whole`` a single one for a whole level. A ``Canvas`` joins a layout to some items, and is the
neighbourhood that ``positions.py`` scores and draws. An *item* is one signal or image, and a
level's *details* are the coefficients that the next coarser resolution lacks.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from triflow.multiscale.bases import Basis, Pixels, Wavelet
from triflow.positions import View

# For signals and for images, the squared distances up to which a position sees the coarse item and
# the earlier details. They set the width of the flows' contexts, so model files depend on them.
_COARSE_REACH = {1: 9, 2: 5}
_DETAIL_REACH = {1: 9, 2: 4}
_LONGEST_OFFSET = 3

# The scale at a position is the mean size of the earlier details, plus this share of the mean size
# of the contrasts, plus a floor. A contrast is a coarse neighbour's value minus the position's own.
# Model files depend on this share too.
_CONTRAST_SHARE = 0.1
# The floor is this share of a level's mean absolute detail. It is never 0, as scales are divisors.
_FLOOR_SHARE = 0.1
_LEAST_FLOOR = 1e-30


# A pixel sees so many of the nearest known values, in all channels together, and so many cosines of
# its place along each axis. Model files depend on all these numbers.
_KNOWN_VALUES = 40
_FEWEST_KNOWN_PIXELS = 20
_PLACE_WAVES = 6
# It sees the very nearest once more, as log-odds within their range. Those tell pure black or white
# from nearly so. This offset keeps them finite.
_VALUES_AS_LOG_ODDS = 12
_LOG_ODDS_OFFSET = 0.3


class Layout(nn.Module):
    """How one level's details are laid out as rows, and what each row is conditioned on.

    Attributes:
        positions: The rows of one item.
        features: The details in a row.
        waves: The positions, in groups that are drawn in turn.
    """

    positions: int
    features: int
    waves: list[list[int]]

    def view(self, coarse: Tensor, details: Tensor, items: Tensor, at: Tensor) -> View:
        """Give the view from some positions.

        Args:
            coarse: The coarser items ``(n, ...)``.
            details: ``(n, positions, features)``. Only the earlier ones count.
            items: The number of each position's item.
            at: The positions. Their shape broadcasts with that of ``items``.
        """
        raise NotImplementedError

    def _register(self, name: str, table: np.ndarray) -> None:
        """Keep a table that moves with the module, and that model files do not hold."""
        self.register_buffer(name, torch.tensor(table), persistent=False)


class Canvas(NamedTuple):
    """One level of n items.

    Attributes:
        coarse: The coarser items ``(n, ...)``.
        details: ``(n, positions, features)``.
        given: The items' contexts ``(n, c)``.
    """

    layout: Layout
    coarse: Tensor
    details: Tensor
    given: Tensor

    @classmethod
    def of(cls, layout: Layout, coarse: Tensor, details: Tensor, given: Tensor) -> "Canvas":
        """Take details in the shape that a basis gives them."""
        by_position = details.reshape(len(details), layout.features, layout.positions).mT
        return cls(layout, coarse.contiguous(), by_position.contiguous(), given)

    def look(self, at: Tensor, items: Tensor | None = None) -> View:
        """Give the view ``(n, k, ...)`` from k positions, or that from one in each listed item."""
        if items is None:
            items = torch.arange(len(self.details), device=at.device)[:, None]
        view = self.layout.view(self.coarse, self.details, items, at)
        given = self.given[items].to(view.context).expand(*view.context.shape[:-1], -1)
        return view._replace(context=torch.cat([view.context, given], -1))

    def reveal(self, at: Tensor, values: Tensor) -> None:
        self.details[:, at] = values


class Whole(Layout):
    """All details in one row, unscaled and given all of the coarser item."""

    def __init__(self, details: int) -> None:
        super().__init__()
        self.positions = 1
        self.features = details
        self.waves = [[0]]

    def view(self, coarse: Tensor, details: Tensor, items: Tensor, at: Tensor) -> View:
        return View.unscaled(coarse.flatten(1)[items])


class Interlaced(Layout):
    """A row for each pixel that a split of ``Pixels`` adds, or for each of the coarsest item.

    A pixel sees its place, and the nearest ones that are coarser or earlier in reading order.

    Attributes:
        seen: For each position, the pixels that it sees. The coarser item's are numbered first,
            and then the details. The very first pixel sees only zeros.
        places: For each position, cosines of its coordinates.
        span: The least and the greatest possible value, if the pixels are whole numbers.
    """

    seen: Tensor
    places: Tensor

    def __init__(self, basis: Pixels, split: int, span: tuple[int, int] | None) -> None:
        super().__init__()
        self.span = span
        self.features = math.prod(basis.channels)
        sides = basis.shapes[split][-basis.axes :]
        coords = np.argwhere(np.ones(sides))
        spacing = np.ones(basis.axes)
        is_new = np.full(len(coords), True)
        if split < basis.splits:
            is_new = coords[:, split % basis.axes] % 2 == 1
            spacing[: split % basis.axes] = 2  # These axes are halved already.
        self.positions = int(is_new.sum())
        self.coarse_pixels = len(coords) - self.positions
        # This is the order in which the pixels become known.
        numbers = np.argsort(np.argsort(is_new, kind="stable")).reshape(sides)

        count = max(_KNOWN_VALUES // self.features, _FEWEST_KNOWN_PIXELS)
        offsets = _known_offsets(spacing, split % basis.axes if split < basis.splits else None)
        # Beyond the edge, a pixel sees the edge. If that is still unknown, it sees the nearest
        # known pixel.
        seen = numbers.flat[_as_positions(coords[is_new, None] + offsets[:count], sides)]
        new_numbers = self.coarse_pixels + np.arange(self.positions)[:, None]
        is_known = seen < new_numbers
        nearest = np.take_along_axis(seen, is_known.argmax(1)[:, None], 1)
        seen = np.where(is_known, seen, nearest.clip(max=new_numbers - 1))
        self._register("seen", seen)

        phases = np.pi * (coords[is_new] + 0.5) / sides
        cosines = np.cos(phases[..., None] * np.arange(1, _PLACE_WAVES + 1))
        self._register("places", cosines.reshape(self.positions, -1).astype("float32"))
        self.waves = _waves_of(seen - self.coarse_pixels)

    def view(self, coarse: Tensor, details: Tensor, items: Tensor, at: Tensor) -> View:
        seen = self.seen[at] - self.coarse_pixels
        values = details[items[..., None], seen.clamp(min=0)]
        if self.coarse_pixels:
            coarse = coarse.reshape(len(coarse), self.features, -1).mT
            values = values.where(
                seen[..., None] >= 0, coarse[items[..., None], seen.clamp(max=-1)]
            )
        else:
            values = values.where(at[..., None, None] > 0, 0)
        values = values.flatten(-2)
        features = [values, self.places[at].to(values).expand(*values.shape[:-1], -1)]
        if self.span:
            low, high = self.span
            nearest = values[..., :_VALUES_AS_LOG_ODDS].clamp(low, high)
            odds = (nearest - low + _LOG_ODDS_OFFSET) / (high - nearest + _LOG_ODDS_OFFSET)
            features.append(odds.log())
        return View.unscaled(torch.cat(features, -1))


class Local(Layout):
    """A row for the details at each position, so that one flow serves all positions.

    A position sees the coarse item around it, and nearby details that come before it in reading
    order. Those values and its details are divided by their typical size there, so that faint
    and strong textures look alike to the flow.

    Attributes:
        around: For each position, those whose coarse values it sees, itself first.
        before: For each position, those whose details it sees. One outside the item is given as
            -1, and counts as zeros.
        edges: For each position and axis, -1 at the start, 1 at the end and otherwise 0.
        floor: The least scale, for where all neighbours are equal.
        ceiling: The greatest scale. Without one, a large draw would widen the next draws without
            end. It is None in files of version 2.
    """

    around: Tensor
    before: Tensor
    edges: Tensor
    floor: Tensor

    def __init__(self, basis: Wavelet, level: int, ceiling: float | None) -> None:
        super().__init__()
        self.ceiling = ceiling
        axes = basis.axes
        sides = [side >> (level + 1) for side in basis.sides]
        self.positions = math.prod(sides)
        self.channels = math.prod(basis.channels)
        self.features = basis.bands * self.channels
        coords = np.argwhere(np.ones(sides))  # (positions, axes), in reading order

        coarse_offsets = _offsets(axes, _COARSE_REACH[axes])
        around = coords[:, None] + coarse_offsets
        # Filters longer than Haar's wrap around the edges, so their neighbourhoods do too.
        mode = "wrap" if len(basis.taps) > 2 else "clip"
        self._register("around", _as_positions(around, sides, mode))

        # Tuples compare in reading order, so offset < origin picks the earlier positions.
        origin = coarse_offsets[0]
        detail_offsets = [
            offset for offset in _offsets(axes, _DETAIL_REACH[axes]) if offset < origin
        ]
        before = coords[:, None] + detail_offsets
        is_inside = (before % sides == before).all(-1)
        self._register("before", np.where(is_inside, _as_positions(before, sides), -1))

        self._register("edges", np.subtract(coords + 1 == sides, coords == 0, dtype="float32"))
        self.register_buffer("floor", torch.ones(()))
        self.waves = _waves_of(self.before.numpy())

    def calibrate(self, canvas: Canvas) -> None:
        """Set the floor and the ceiling from this level of some items."""
        self.floor = (_FLOOR_SHARE * canvas.details.abs().mean()).clamp(min=_LEAST_FLOOR)
        self.ceiling = canvas.look(torch.arange(self.positions)).scale.max().item()

    def view(self, coarse: Tensor, details: Tensor, items: Tensor, at: Tensor) -> View:
        coarse = coarse.reshape(len(coarse), self.channels, self.positions).mT
        around = coarse[items[..., None], self.around[at]]  # (..., neighbours, channels)
        centre = around[..., 0, :]
        contrasts = (around[..., 1:, :] - centre[..., None, :]).flatten(-2)
        earlier = self.before[at]
        before = details[items[..., None], earlier].where(earlier[..., None] >= 0, 0).flatten(-2)

        scales = self.floor + _CONTRAST_SHARE * _mean_size(contrasts) + _mean_size(before)
        scales = scales.clamp(max=self.ceiling or math.inf)
        edges = self.edges[at].to(details.dtype).expand(*scales.shape[:-1], -1)
        context = torch.cat([scales.log(), centre, edges, contrasts / scales, before / scales], -1)
        return View(context, scales.new_zeros(1), scales)


def layouts_of(
    basis: Basis, span: tuple[int, int] | None, ceilings: list[float | None] | None = None
) -> list[Layout]:
    """The layout of each split's details, and at last that of the coarsest item."""
    if isinstance(basis, Pixels):
        return [Interlaced(basis, split, span) for split in range(basis.splits + 1)]
    sizes = [math.prod(shape) for shape in basis.shapes]
    coarsest = Whole(sizes[-1])
    if isinstance(basis, Wavelet):
        ceilings = ceilings or [None] * basis.levels
        return [*(Local(basis, level, ceilings[level]) for level in range(basis.levels)), coarsest]
    return [*(Whole(fine - coarse) for fine, coarse in itertools.pairwise(sizes)), coarsest]


def _waves_of(seen: np.ndarray) -> list[list[int]]:
    """Group the positions that can be drawn together.

    ``seen`` ``(positions, k)`` has the earlier ones that each sees, and negative numbers for none.
    """
    wave_of = np.zeros(len(seen), dtype=int)
    for position, others in enumerate(seen):
        wave_of[position] = 1 + wave_of[others[others >= 0]].max(initial=0)
    return [np.flatnonzero(wave_of == wave).tolist() for wave in np.unique(wave_of)]


def _known_offsets(spacing: np.ndarray, axis: int | None) -> np.ndarray:
    """The offsets from a new pixel to known ones, nearest first. The split halves ``axis``."""
    reach = _KNOWN_VALUES if len(spacing) == 1 else _KNOWN_VALUES // 5
    grid = np.array([*itertools.product(range(-reach, reach + 1), repeat=len(spacing))])
    is_known = np.arange(len(grid)) < len(grid) // 2  # The pixel itself is in the middle.
    if axis is not None:
        is_known |= grid[:, axis] % 2 == 1
    offsets = grid[is_known]
    return offsets[np.linalg.norm(offsets * spacing, axis=1).argsort(kind="stable")]


def _offsets(axes: int, reach: int) -> list[tuple[int, ...]]:
    """The offsets within this squared distance, nearest first and otherwise in reading order."""
    grid = itertools.product(range(-_LONGEST_OFFSET, _LONGEST_OFFSET + 1), repeat=axes)
    by_distance = sorted((np.dot(offset, offset), offset) for offset in grid)
    return [offset for distance, offset in by_distance if distance <= reach]


def _as_positions(coords: np.ndarray, sides: Sequence[int], mode: str = "clip") -> np.ndarray:
    """Coordinates ``(..., axes)`` as numbers in reading order. ``mode`` brings them inside."""
    return np.ravel_multi_index(coords.T, sides, mode).T  # type: ignore[call-overload]


def _mean_size(values: Tensor) -> Tensor:
    return values.abs().mean(-1, keepdim=True)
