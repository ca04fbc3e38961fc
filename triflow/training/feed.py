"""Rows as the layers see them: the batches of each step, and the held-out rows of each check.

A run makes one ``Feed`` from its split. The feed spreads tied values, encodes rows by the flow's
fixed coordinates, and keeps the result on the flow's device if it fits. Otherwise it reads and
encodes the rows piece by piece, so that they can stay on disk.
"""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.adversarial.critics import Batch
from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import starting_quantiles
from triflow.flow.coordinates import Encoded
from triflow.rows import Rows, RowSource
from triflow.training import recipe
from triflow.training.options import Task
from triflow.training.split import Split

# Encoded rows are kept for the whole run if they have at most this many numbers: 256 MB.
_NUMBERS_KEPT = 2**26
# Otherwise they come in pieces of 16 MB, within these bounds on the rows.
_NUMBERS_A_PIECE = 2**22
_FEWEST_ROWS_A_PIECE = 64
_MOST_ROWS_A_PIECE = 8192
# Encoding runs in float64, on so few numbers at a time that they stay in the processor's cache.
_NUMBERS_AT_ONCE = 2**19
_FEWEST_ROWS_AT_ONCE = 256

# Kept rows with ties are spread in several ways, or the layers would learn the noise of one way.
# Few rows are not kept at all if there is room for too few such copies.
_COPIES = 6
_FEWEST_COPIES = 3

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def derive_seed(*keys: int) -> int:
    """Give an independent seed for each list of keys, so that no draw depends on another."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


def _seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


class Batches(NamedTuple):
    """The batches of some steps, as the ``places`` ``(steps, n)`` of their rows in a pool."""

    pool: Batch
    places: Tensor


class HeldOut(NamedTuple):
    """A piece of the held-out rows, with each row's share ``(n,)`` of the weight of them all."""

    batch: Batch
    shares: Tensor


class Feed:
    """The rows of a split, encoded for a flow.

    Layers train without the stretch of their tails, which is matched afterwards. So the feed leaves
    it out, unless it is to be ``stretched``.

    Attributes:
        sample: As many training rows as statistics of them need.
        effective_rows: The number of equally weighted rows that the training rows are worth.
        scarcity: That of ``recipe.scarcity``.
        has_items: Whether the contexts are still to be made by an embedding that learns.
    """

    def __init__(self, flow: TriangularFlow, rows: Split, stretched: bool = False) -> None:
        self.training, self.validation, self.folds = rows
        self.flow = flow
        self.coordinates = copy.deepcopy(flow.coordinates).double()
        if not stretched:
            self.coordinates.margins.stretch.release()

        self.sample = self.training.sample()
        self.spread_ties = TieSpreader(self.sample.x, flow.types)
        self.effective_rows = self.training.effective_count
        self.scarcity = recipe.scarcity(self.effective_rows, flow.features + flow.context)
        self.has_items = self.training.items is not None

        # One encoded row shows the shapes of all, and how many numbers each takes.
        self._one_row = self._encode_at_once(self.sample.x[:1], self.sample.context[:1])
        self._row_size = flow.features + sum(tensor.numel() for tensor in self._one_row)
        fitting = _NUMBERS_A_PIECE // self._row_size
        self._rows_a_piece = min(max(fitting, _FEWEST_ROWS_A_PIECE), _MOST_ROWS_A_PIECE)
        self._kept_pool: Batch | None = None
        self._kept_held_out: dict[int | None, list[HeldOut]] = {}
        self._latest_piece: dict[tuple[int, ...], Batches] = {}

    @property
    def checked_rows(self) -> float:
        """The effective number of the rows that validate a run."""
        if self.validation:
            return self.validation.effective_count
        return self.folds.share * self.folds.critics * self.effective_rows

    def batches(self, task: Task, seed: int, steps: range) -> Iterator[Batches]:
        """Yield the batches of these steps, in pieces. Rows come up as their weights say."""
        copies = self._copies(task)
        rows = _MOST_ROWS_A_PIECE if copies else self._rows_a_piece
        length = max(min(rows // task.batch_size, task.steps), 1)

        for piece in range(steps.start // length, math.ceil(steps.stop / length)):
            key = seed, piece, length, task.batch_size, copies
            if key not in self._latest_piece:
                self._latest_piece.clear()  # This frees its rows before the next ones are read.
                self._latest_piece[key] = self._draw_piece(*key)
            pool, places = self._latest_piece[key]
            first = piece * length
            yield Batches(pool, places[max(steps.start - first, 0) : steps.stop - first])

    def held_out(self, fold: int | None = None) -> Iterable[HeldOut]:
        """Give the validation rows, or those of a fold, in pieces."""
        if fold in self._kept_held_out:
            return self._kept_held_out[fold]
        rows, sets = self.validation, 1
        if fold is not None:
            rows = self.training.subset((self.folds.of_rows == fold).numpy())
            sets = self.folds.critics
        assert rows is not None
        pieces = self._read_held_out(rows)
        if sets * len(rows) * self._row_size > _NUMBERS_KEPT:
            return pieces
        return self._kept_held_out.setdefault(fold, list(pieces))

    def encode(self, x: Tensor, context: Tensor, folds: Tensor, index: Tensor) -> Batch:
        """Make a batch of rows whose ties are already spread."""
        flow = self.flow
        count, like = len(x), flow.layers.networks.biases[0]
        inputs, *by_stage = self._one_row
        # The inputs of each row lie side by side, so that a step can gather them quickly.
        encoded = Encoded(
            like.new_empty(count, len(inputs)).T,
            *(like.new_empty(flow.features, count, *tensor.shape[2:]) for tensor in by_stage),
        )
        size = max(_NUMBERS_AT_ONCE // self._row_size, _FEWEST_ROWS_AT_ONCE)
        for start in range(0, count, size):
            rows = slice(start, start + size)
            for whole, piece in zip(
                encoded, self._encode_at_once(x[rows], context[rows]), strict=True
            ):
                whole[:, rows] = piece

        x, context = (tensor.to(flow.device, flow.dtype) for tensor in (x, context))
        folds, index = (tensor.to(flow.device, torch.int64) for tensor in (folds, index))
        stages = torch.arange(flow.features, device=flow.device)
        return Batch(x, context, encoded, stages, folds, index)

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """Give the quantiles ``(m, stages)`` of the training rows' residuals."""
        x, context, weights = self.sample
        rows = Rows(self.spread_ties(x, _seeded(0)), context.double(), weights)
        return starting_quantiles(copy.deepcopy(self.coordinates).cpu(), rows)[stages.cpu()].T

    def _encode_at_once(self, x: Tensor, context: Tensor) -> Encoded:
        return self.coordinates(
            *(rows.to(self.flow.device, torch.float64) for rows in (x, context))
        )

    def _read_held_out(self, rows: RowSource) -> Iterator[HeldOut]:
        generator, weights = _seeded(0), rows.row_weights
        total = len(rows) if weights is None else weights.sum()
        for places in torch.arange(len(rows)).split(self._rows_a_piece):
            x, context, weights = rows[places]
            no_folds = torch.full_like(places, -1)
            batch = self.encode(
                self.spread_ties(x, generator), context, no_folds, rows.index[places]
            )
            yield HeldOut(batch, (weights / total).to(batch.encoded.inputs))

    def _copies(self, task: Task) -> int:
        """Say how many times the kept pool has each row. With 0, each piece is encoded anew."""
        rows = len(self.training)
        visits = task.steps * task.batch_size // rows
        room = _NUMBERS_KEPT // (rows * self._row_size)
        if not self.spread_ties.cells:
            return min(visits, room, 1)
        copies = min(visits, room, _COPIES)
        return copies if copies >= _FEWEST_COPIES or rows >= recipe.MANY_ROWS else 0

    def _draw_piece(self, seed: int, piece: int, steps: int, size: int, copies: int) -> Batches:
        """Draw the batches of one piece, which depend on no other: a run can resume anywhere."""
        rows = len(self.training)
        generator = _seeded(derive_seed(seed, piece))
        places = self._stratified_places(steps * size, seed, piece, generator)
        if copies:
            if self._kept_pool is None or len(self._kept_pool.x) != copies * rows:
                self._kept_pool = self._read(torch.arange(rows).repeat(copies), _seeded(1))
            pool = self._kept_pool
            places += rows * torch.randint(copies, places.shape, generator=generator)
        else:
            pool = self._read(places, generator)
            places = torch.arange(len(places))
        return Batches(pool, places.view(steps, size).to(self.flow.device))

    def _stratified_places(
        self, count: int, seed: int, piece: int, generator: torch.Generator
    ) -> Tensor:
        """Pick one training row from each of ``count`` strata of equal weight, in random order.

        From piece to piece, the pick moves along its stratum by the golden ratio. That visits all
        rows more evenly than random draws do.
        """
        offsets = torch.rand(count, dtype=torch.float64, generator=_seeded(seed))
        strata = torch.randperm(count, generator=generator)
        positions = (strata + (offsets[strata] + piece * _GOLDEN_RATIO) % 1) / count
        rows, weights = len(self.training), self.training.row_weights
        if weights is None:
            places = (positions * rows).long()
        else:
            places = torch.searchsorted(weights.cumsum(0), positions * weights.sum())
        return places.clamp(max=rows - 1)

    def _read(self, places: Tensor, generator: torch.Generator) -> Batch:
        x, context, _ = self.training[places]
        folds, index = self.folds.of_rows[places], self.training.index[places]
        return self.encode(self.spread_ties(x, generator), context, folds, index)
