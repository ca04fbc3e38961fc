"""Turn one level of an item into rows for a flow: the details at a position, and what is near them.

``Local`` gives a row for each position of a wavelet level, and ``Whole`` one row for a whole level.
``MultiscaleFlow`` scores all positions at once, and draws them in *waves*: groups of positions that
do not see each other, and so can be drawn together. An *item* is one signal or image, and a level's
*details* are the coefficients that the next coarser resolution lacks.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor, nn

from triflow.multiscale.bases import Basis, Wavelet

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


class Neighbours(nn.Module):
    """How one level's details are laid out as rows, and what each row is conditioned on.

    Attributes:
        positions: The rows of one item.
        features: The details in a row.
        context: The width of a row's context.
        waves: The positions, in groups that are drawn in turn.
    """

    positions: int
    features: int
    context: int
    waves: list[list[int]]

    def describe(self, coarse: Tensor, rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        """The contexts ``(n, k, context)`` of k positions, and the scales ``(n, k, 1)`` there.

        Args:
            coarse: The coarser items ``(n, ...)``.
            rows: The details ``(n, positions, features)``. Only the earlier ones are read.
            at: The positions ``(k,)``.
        """
        raise NotImplementedError

    def as_rows(self, coarse: Tensor, details: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The scaled details ``(n, positions, features)``, with their contexts and their scales."""
        rows = details.reshape(len(details), self.features, self.positions).mT
        everywhere = torch.arange(self.positions, device=rows.device)
        contexts, scales = self.describe(coarse, rows, everywhere)
        return rows / scales, contexts, scales


class Whole(Neighbours):
    """All details in one row, unscaled and given all of the coarser item."""

    def __init__(self, details: int, coarse: int) -> None:
        super().__init__()
        self.positions = 1
        self.features = details
        self.context = coarse
        self.waves = [[0]]

    def describe(self, coarse: Tensor, rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        count = len(rows)
        return coarse.reshape(count, 1, self.context), rows.new_ones(count, 1, 1)


class Local(Neighbours):
    """A row for the details at each position, so that one flow serves all positions.

    A position sees the coarse item around it, and nearby details that come before it in reading
    order. Those values and its details are divided by their typical size there, so that faint
    and strong textures look alike to the flow.

    Attributes:
        around: For each position, those whose coarse values it sees, itself first.
        before: For each position, those whose details it sees. One outside the item is given as
            ``positions``, which stands for a row of zeros.
        edges: For each position and axis, -1 at the start, 1 at the end and otherwise 0.
        floor: The least scale, for where all neighbours are equal.
    """

    around: Tensor
    before: Tensor
    edges: Tensor
    floor: Tensor

    def __init__(self, basis: Wavelet, level: int) -> None:
        super().__init__()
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
        self._register("before", np.where(is_inside, _as_positions(before, sides), self.positions))

        self._register("edges", np.subtract(coords + 1 == sides, coords == 0, dtype="float32"))
        self.register_buffer("floor", torch.ones(()))
        seen_values = len(coarse_offsets) * self.channels + len(detail_offsets) * self.features
        self.context = seen_values + axes + 1  # The rest are the edges and the log scale.

        # Positions with equal 2 * row + column do not see each other. A signal has no rows.
        wave_of = coords @ (2, 1)[-axes:]
        self.waves = [np.flatnonzero(wave_of == wave).tolist() for wave in np.unique(wave_of)]

    def _register(self, name: str, table: np.ndarray) -> None:
        """Keep a table that moves with the module, and that model files do not hold."""
        self.register_buffer(name, torch.tensor(table), persistent=False)

    def calibrate(self, details: Tensor) -> None:
        """Set the floor from this level's details of some items."""
        floor = _FLOOR_SHARE * details.abs().mean()
        self.floor = floor.clamp(min=_LEAST_FLOOR).to(self.floor.device)

    def describe(self, coarse: Tensor, rows: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
        count = len(rows)
        coarse_rows = coarse.reshape(count, self.channels, self.positions).mT
        around = coarse_rows[:, self.around[at]]  # (n, k, neighbours, channels)
        centre = around[:, :, 0]
        contrasts = (around[:, :, 1:] - centre[:, :, None]).flatten(2)
        with_zero_row = nn.functional.pad(rows, (0, 0, 0, 1))
        before = with_zero_row[:, self.before[at]].flatten(2)
        scales = self.floor + _CONTRAST_SHARE * _mean_size(contrasts) + _mean_size(before)
        edges = self.edges[at].to(rows.dtype).expand(count, -1, -1)
        contexts = torch.cat([scales.log(), centre, edges, contrasts / scales, before / scales], -1)
        return contexts, scales


def neighbours_of(basis: Basis) -> list[Neighbours]:
    """The layout of each level's details, and at last that of the coarsest item."""
    sizes = [math.prod(shape) for shape in basis.shapes]
    coarsest = Whole(sizes[-1], 0)
    if isinstance(basis, Wavelet):
        return [*(Local(basis, level) for level in range(basis.levels)), coarsest]
    return [*(Whole(fine - coarse, coarse) for fine, coarse in itertools.pairwise(sizes)), coarsest]


def _offsets(axes: int, reach: int) -> list[tuple[int, ...]]:
    """The offsets within this squared distance, nearest first and otherwise in reading order."""
    grid = itertools.product(range(-_LONGEST_OFFSET, _LONGEST_OFFSET + 1), repeat=axes)
    by_distance = sorted((np.dot(offset, offset), offset) for offset in grid)
    return [offset for distance, offset in by_distance if distance <= reach]


def _as_positions(coords: np.ndarray, sides: list[int], mode: str = "clip") -> np.ndarray:
    """Coordinates ``(..., axes)`` as numbers in reading order. ``mode`` brings them inside."""
    return np.ravel_multi_index(coords.T, sides, mode).T  # type: ignore[call-overload]


def _mean_size(values: Tensor) -> Tensor:
    return values.abs().mean(-1, keepdim=True)
