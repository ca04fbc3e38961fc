"""Rows as the layers see them: the training batches, and the held-out rows."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import starting_quantiles
from triflow.flow.coordinates import Encoded
from triflow.rows import Rows, RowSource
from triflow.training import recipe
from triflow.training.schedules import Task
from triflow.training.split import Split

_ROWS_A_PIECE = 8192
_NUMBERS_A_PIECE = 2**22
_NUMBERS_AT_ONCE = 2**19  # in float64, so that they stay in the cache
_NUMBERS_KEPT = 2**26
# Kept rows with ties are spread in several ways, or few rows would be learned with their noise.
_FEWEST_COPIES, _COPIES = 3, 6
_COPIED_ROWS = 2**15  # very few rows get as many copies as make this many
_GOLDEN = (5**0.5 - 1) / 2


def derive_seed(*keys: int) -> int:
    """An independent seed for each list of keys, so that no part of a run depends on another."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class Batch(NamedTuple):
    """Rows in the data's units, the parts of their ``Encoded``, and their folds."""

    x: Tensor
    context: Tensor
    inputs: Tensor
    points: Tensor
    anchors: Tensor
    folds: Tensor

    def of_stages(self, stages: Tensor) -> "Batch":
        return self._replace(points=self.points[stages], anchors=self.anchors[stages])


class Pool(NamedTuple):
    """Encoded rows on the flow's device, from which batches are taken."""

    x: Tensor
    context: Tensor
    encoded: Encoded
    folds: Tensor


class Batches(NamedTuple):
    """The batches of some steps, as the ``places`` ``(steps, n)`` of their rows in a pool."""

    pool: Pool
    places: Tensor

    def batch(self, step: int) -> Batch:
        (x, context, (inputs, points, anchors, _), folds), own = self.pool, self.places[step]
        encoded = inputs.T[own].T, points[:, own], anchors[:, own]
        return Batch(x[own], context[own], *encoded, folds[own])


class Feed:
    """Spreads ties, and encodes rows in float64. It keeps them on the flow's device if they fit."""

    def __init__(self, flow: TriangularFlow, rows: Split, stretched: bool = False) -> None:
        self.training, self.validation, self.folds = rows
        self.device, self.dtype, self.data_dtype = flow.device, flow.layers.dtype, flow.dtype
        self.coordinates = coordinates = copy.deepcopy(flow.coordinates).double()
        if not stretched:  # the layers train as they are, and their tails are matched afterwards
            coordinates.margins.stretch.release()
        self.sample = self.training.sample()
        self.spread_ties = TieSpreader(self.sample.x, flow.types)
        cells = 12 + coordinates.outcomes if coordinates.mixed else 3
        self.width = coordinates.wiring.starts[-1] + flow.features * cells
        self.kept: Pool | None = None
        self.piece: tuple[tuple[int, ...], Batches] | None = None
        self.held: dict[int | None, list[tuple[Encoded, Tensor]]] = {}

    @property
    def sources(self) -> list[RowSource]:
        """The training rows, and any validation rows."""
        return [rows for rows in (self.training, self.validation) if rows]

    @property
    def checked_rows(self) -> float:
        """The effective count of the rows that validate a run."""
        folded = self.folds.share * self.folds.critics
        return (
            self.validation.effective_count
            if self.validation
            else folded * self.training.effective_count
        )

    def batches(self, task: Task, seed: int, steps: range) -> Iterator[Batches]:
        """Those of these steps, in runs. Rows come up as their weights say."""
        size, copies = task.batch_size, self._copies(task)
        rows = _ROWS_A_PIECE if copies else min(_ROWS_A_PIECE, _NUMBERS_A_PIECE // self.width)
        count = max(min(rows // size, task.steps), 1)
        for piece in range(steps.start // count, math.ceil(steps.stop / count)):
            key = seed, piece, count, size, copies
            if not self.piece or self.piece[0] != key:
                self.piece = None  # frees its rows first
                self.piece = key, self._draw_piece(*key)
            (pool, places), first = self.piece[1], piece * count
            yield Batches(pool, places[max(steps.start - first, 0) : steps.stop - first])

    def pool_of(self, x: Tensor, context: Tensor, folds: Tensor) -> Pool:
        """Rows whose ties are already spread."""
        encoded = self._encode(x, context)
        x, context = (part.to(self.device, self.data_dtype) for part in (x, context))
        return Pool(x, context, encoded, folds.to(self.device).long())

    def held_out(self, fold: int | None = None) -> Iterable[tuple[Encoded, Tensor]]:
        """Pieces of the validation rows or of a fold, with each row's share of the weight."""
        if fold in self.held:
            return self.held[fold]
        rows = (
            self.validation
            if fold is None
            else self.training.subset((self.folds.of_rows == fold).numpy())
        )
        assert rows is not None
        generator, weights = torch.Generator().manual_seed(0), rows.own_weights
        total = len(rows) if weights is None else weights.sum()
        size = min(max(_NUMBERS_A_PIECE // self.width, 64), _ROWS_A_PIECE)
        pieces = (
            (
                self._encode(self.spread_ties(own.x, generator), own.context),
                (own.weights / total).to(self.device, self.dtype),
            )
            for own in (rows[at : at + size] for at in range(0, len(rows), size))
        )
        if len(rows) * self.width * (1 if fold is None else self.folds.critics) > _NUMBERS_KEPT:
            return pieces
        return self.held.setdefault(fold, list(pieces))

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """The quantiles ``(m, stages)`` of the training rows' residuals."""
        x, context, weights = self.sample
        rows = Rows(
            self.spread_ties(x, torch.Generator().manual_seed(0)), context.double(), weights
        )
        return starting_quantiles(copy.deepcopy(self.coordinates).cpu(), rows)[stages.cpu()].T

    def _copies(self, task: Task) -> int:
        """How many times the kept pool has each row; 0 if each piece is to be encoded anew."""
        count = len(self.training)
        visits, room = task.steps * task.batch_size // count, _NUMBERS_KEPT // (count * self.width)
        if not self.spread_ties.cells:
            return min(visits, room, 1)
        copies = min(visits, room, max(_COPIES, _COPIED_ROWS // count))
        return copies if copies >= _FEWEST_COPIES or count >= recipe.MANY_ROWS else 0

    def _draw_piece(self, seed: int, piece: int, count: int, size: int, copies: int) -> Batches:
        # The rows are cut into as many equal stretches as a piece has rows, and each gives one.
        # From piece to piece, the pick moves along its stretch by the golden ratio. That visits
        # all rows more evenly than random draws do, and a resumed run can start at any piece.
        generator, rows = torch.Generator().manual_seed(seed), self.training
        offsets = torch.rand(count * size, dtype=torch.float64, generator=generator)
        generator.manual_seed(derive_seed(seed, piece))
        strata = torch.randperm(len(offsets), generator=generator)
        draws = (strata + (offsets[strata] + piece * _GOLDEN) % 1) / len(offsets)
        if (weights := rows.own_weights) is None:
            places = (draws * len(rows)).long()
        else:
            places = torch.searchsorted(weights.cumsum(0), draws * weights.sum())
        places = places.clamp(max=len(rows) - 1)
        if copies:
            if not self.kept or len(self.kept.x) != copies * len(rows):
                everything = torch.arange(len(rows)).repeat(copies)
                self.kept = self._pool_at(everything, torch.Generator().manual_seed(1))
            pool = self.kept
            places += len(rows) * torch.randint(copies, places.shape, generator=generator)
        else:
            pool, places = self._pool_at(places, generator), torch.arange(len(places))
        return Batches(pool, places.view(count, size).to(self.device))

    def _pool_at(self, places: Tensor, generator: torch.Generator) -> Pool:
        x, context, _ = self.training[places]
        return self.pool_of(self.spread_ties(x, generator), context, self.folds.of_rows[places])

    def _encode(self, x: Tensor, context: Tensor) -> Encoded:
        """The features of each row lie side by side, so that a batch can gather them."""
        size, whole = max(_NUMBERS_AT_ONCE // self.width, 256), None
        for at in range(0, len(x), size):
            rows = (part[at : at + size].to(self.device, torch.float64) for part in (x, context))
            piece = self.coordinates(*rows)
            if whole is None:
                like = piece.inputs.new_empty(0, dtype=self.dtype)
                rest = (like.new_empty(len(own), len(x), *own.shape[2:]) for own in piece[1:])
                whole = Encoded(like.new_empty(len(x), len(piece.inputs)).T, *rest)
            for part, own in zip(whole, piece, strict=True):
                part[:, at : at + size] = own
        assert whole
        return whole
