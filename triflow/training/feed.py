"""Rows as the layers see them: the batches of each step, and the held-out rows of each check.

A run makes one ``Feed`` from its split. The feed *spreads ties*: it adds noise to repeated values,
such as rounded ones, which a density would otherwise fit with spikes. It then *encodes* the rows
into the networks' inputs and targets, and caches the result on the flow's device if it fits.
Otherwise it reads and encodes piece by piece, so that the rows can stay on disk. A *place* is a
row's position in a ``RowSource`` or in a pool of encoded rows. The *copies* of a row differ in the
noise on their ties, and in what was drawn for their unknown cells.
"""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.adversarial.critics import Batch
from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.flow.calibration.start import starting_quantiles
from triflow.flow.coordinates import Encoded
from triflow.rows import Rows, RowSource
from triflow.training import recipe
from triflow.training.incomplete.completions import Completions
from triflow.training.incomplete.ranges import with_ranges
from triflow.training.options import Task
from triflow.training.split import Split

# Encoded rows are cached for the whole run if they have at most this many numbers: 256 MB.
_MOST_CACHED_NUMBERS = 2**26
# Otherwise they come in pieces of 16 MB, within these bounds on the rows.
_NUMBERS_A_PIECE = 2**22
_FEWEST_ROWS_A_PIECE = 64
_MOST_ROWS_A_PIECE = 8192
# Encoding runs in float64, on so few numbers at a time that they stay in the processor's cache.
_NUMBERS_AT_ONCE = 2**19
_FEWEST_ROWS_AT_ONCE = 256

# Rows with ties are cached in several copies, each with fresh noise, or the layers would learn the
# noise of the one copy. A small table that would get too few copies is not cached at all.
_COPIES = 6
_FEWEST_COPIES = 3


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

    The *stretch* is the spline that corrects a column's far quantiles. It is fitted after training,
    so the feed leaves it out unless ``stretched`` is true.

    Attributes:
        sample: The training rows, or a fixed random sample of them if they are many.
        effective_rows: The number of equally weighted rows that the training rows are worth.
        scarcity: From near 0 for plentiful rows to 1 for scarce ones; see ``recipe.scarcity``.
        row_size: The numbers that an encoded row takes.
        has_items: Whether the rows hold raw inputs for an embedding, in place of contexts.
        completions: What draws the unknown cells, if the rows are incomplete.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        rows: Split,
        completions: Completions | None = None,
        stretched: bool = False,
    ) -> None:
        self.training, self.validation, self.folds = rows
        self.completions = completions
        self.flow = flow
        self.coordinates = copy.deepcopy(flow.coordinates).double()
        if not stretched:
            self.coordinates.margins.stretch.release()

        self.sample = self.training.sample()
        self.spread_ties = TieSpreader(self.training.exact_sample(), flow.types)
        self.effective_rows = self.training.effective_count
        self.scarcity = recipe.scarcity(self.effective_rows, flow.features + flow.context)
        self.has_items = self.training.items is not None

        # One encoded row shows the shapes of all, and how many numbers each takes.
        self._one_row = self._encode_at_once(self.sample.x[:1], self.sample.context[:1])
        self.row_size = flow.features + sum(tensor.numel() for tensor in self._one_row)
        rows_that_fit = _NUMBERS_A_PIECE // self.row_size
        self._rows_a_piece = min(max(rows_that_fit, _FEWEST_ROWS_A_PIECE), _MOST_ROWS_A_PIECE)
        self._pool: Batch | None = None
        self._cached_held_out: dict[int | None, list[HeldOut]] = {}

    @property
    def effective_held_out_rows(self) -> float:
        """The effective number of the rows that validate a run."""
        if self.validation:
            return self.validation.effective_count
        return self.folds.share * self.folds.critics * self.effective_rows

    def renew(self) -> None:
        """Draw the unknown cells of all rows anew, under the flow as it is now."""
        assert self.completions
        self.completions.renew(self.flow)
        self.sample = self.training.sample()
        self._pool = None
        self._cached_held_out = {}

    def batches(self, task: Task, steps: int, generator: torch.Generator) -> Iterator[Batches]:
        """Yield the batches of so many steps, in pieces. Rows are drawn by their weights."""
        size = task.batch_size
        copies = self._copies(task)
        places = self._stratified_places(steps * size, generator).view(steps, size)
        # Cached rows come in pieces too, since a kernel sees no Ctrl-C until its piece ends.
        rows_a_piece = _MOST_ROWS_A_PIECE if copies else self._rows_a_piece
        for piece in places.split(max(rows_a_piece // size, 1)):
            if copies:
                pool = self._cached_pool(copies)
                copy_numbers = torch.randint(copies, piece.shape, generator=generator)
                in_pool = piece + len(self.training) * copy_numbers
            else:
                pool = self._read_training(piece.flatten(), None, generator)
                in_pool = torch.arange(piece.numel()).view_as(piece)
            yield Batches(pool, in_pool.to(self.flow.device))

    def held_out(self, fold: int | None = None) -> Iterable[HeldOut]:
        """Give the validation rows, or those of a fold, in pieces."""
        if fold in self._cached_held_out:
            return self._cached_held_out[fold]
        rows, cached_sets = self.validation, 1
        if fold is not None:
            rows = self.training.subset((self.folds.of_rows == fold).numpy())
            cached_sets = self.folds.critics
        assert rows is not None
        pieces = self._read_held_out(rows)
        if cached_sets * self._completed_copies * len(rows) * self.row_size > _MOST_CACHED_NUMBERS:
            return pieces
        return self._cached_held_out.setdefault(fold, list(pieces))

    def batch_of(
        self,
        x: Tensor,
        context: Tensor,
        folds: Tensor,
        index: Tensor,
        encoded: Encoded | None = None,
    ) -> Batch:
        """Make a batch of rows whose ties are already spread, and encode them unless they are."""
        flow = self.flow
        encoded = encoded or self._encode(x, context)
        x, context = (tensor.to(flow.device, flow.dtype) for tensor in (x, context))
        folds, index = (tensor.to(flow.device, torch.int64) for tensor in (folds, index))
        stages = torch.arange(flow.features, device=flow.device)
        return Batch(x, context, encoded, stages, folds, index)

    def as_cached(self, encoded: Encoded) -> Encoded:
        """Give encoded rows in the networks' dtype, and laid out as the kernels read them."""
        cached = self._room_for(encoded.inputs.shape[1])
        for whole, given in zip(cached, encoded, strict=True):
            whole.copy_(given)
        return cached

    def starting_quantiles(self, stages: Tensor) -> Tensor:
        """Give the quantiles ``(m, stages)`` that new layers start from: the residuals'."""
        x, context, weights = self.sample
        rows = Rows(self.spread_ties(x, _seeded(0)), context.double(), weights)
        return starting_quantiles(copy.deepcopy(self.coordinates).cpu(), rows)[stages.cpu()].T

    def _room_for(self, count: int) -> Encoded:
        like = self.flow.layers.networks.biases[0]
        inputs, *by_stage = self._one_row
        # The inputs of each row lie side by side, so that a step can gather them quickly.
        return Encoded(
            like.new_empty(count, len(inputs)).T,
            *(like.new_empty(len(tensor), count, *tensor.shape[2:]) for tensor in by_stage),
        )

    def _encode(self, x: Tensor, context: Tensor) -> Encoded:
        count = len(x)
        encoded = self._room_for(count)
        size = max(_NUMBERS_AT_ONCE // self.row_size, _FEWEST_ROWS_AT_ONCE)
        for start in range(0, count, size):
            rows = slice(start, start + size)
            pieces = self._encode_at_once(x[rows], context[rows])
            for whole, piece in zip(encoded, pieces, strict=True):
                whole[:, rows] = piece
        return encoded

    def _encode_at_once(self, x: Tensor, context: Tensor) -> Encoded:
        return self.coordinates(
            *(rows.to(self.flow.device, torch.float64) for rows in (x, context))
        )

    def _read_held_out(self, rows: RowSource) -> Iterator[HeldOut]:
        generator, weights = _seeded(0), rows.row_weights
        copies = self._completed_copies
        total = copies * (len(rows) if weights is None else weights.sum())
        for positions in torch.arange(copies * len(rows)).split(self._rows_a_piece):
            places = positions % len(rows)
            no_folds = torch.full_like(places, -1)
            batch = self._read(rows, places, positions // len(rows), no_folds, generator)
            yield HeldOut(batch, (rows[places].weights / total).to(batch.encoded.inputs))

    @property
    def _completed_copies(self) -> int:
        """How many copies of each row differ in what was drawn for its unknown cells."""
        return self.completions.distinct_copies if self.completions else 1

    def _copies(self, task: Task) -> int:
        """Say how many copies of the training rows to cache. With 0, each piece is encoded anew."""
        rows = len(self.training)
        epochs = task.steps * task.batch_size // rows
        copies_that_fit = _MOST_CACHED_NUMBERS // (rows * self.row_size)
        if self.completions and self.completions.has_draws:  # A renewal spreads the ties anew too.
            copies = self._completed_copies
            return copies if copies <= min(epochs, copies_that_fit) else 0
        if not self.spread_ties.cells:  # Without ties, all copies would be the same.
            return min(epochs, copies_that_fit, 1)
        copies = min(epochs, copies_that_fit, _COPIES)
        return copies if copies >= _FEWEST_COPIES or rows >= recipe.MANY_ROWS else 0

    def _cached_pool(self, copies: int) -> Batch:
        """Give so many copies of all training rows, one after another."""
        rows = len(self.training)
        if self._pool is None or len(self._pool.x) != copies * rows:
            positions = torch.arange(copies * rows)
            generator = _seeded(1 + (self.completions.renewals if self.completions else 0))
            self._pool = self._read_training(positions % rows, positions // rows, generator)
        return self._pool

    def _stratified_places(self, count: int, generator: torch.Generator) -> Tensor:
        """Pick one training row from each of ``count`` strata of equal weight, in random order.

        That epochs the rows more evenly than independent draws do.
        """
        offsets = torch.rand(count, dtype=torch.float64, generator=generator)
        positions = (torch.randperm(count, generator=generator) + offsets) / count
        rows, weights = len(self.training), self.training.row_weights
        if weights is None:
            places = (positions * rows).long()
        else:
            places = torch.searchsorted(weights.cumsum(0), positions * weights.sum())
        return places.clamp(max=rows - 1)

    def _read_training(
        self, places: Tensor, copy_numbers: Tensor | None, generator: torch.Generator
    ) -> Batch:
        folds = self.folds.of_rows[places]
        return self._read(self.training, places, copy_numbers, folds, generator)

    def _read(
        self,
        rows: RowSource,
        places: Tensor,
        copy_numbers: Tensor | None,
        folds: Tensor,
        generator: torch.Generator,
    ) -> Batch:
        """Read the rows at these places, each from the copy of that number or from a random one."""
        x, context, _ = rows[places]
        index = rows.index[places]
        if not (self.completions and rows.readings):
            return self.batch_of(self.spread_ties(x, generator), context, folds, index)

        readings = rows.readings.take(index)
        x = rows.completed(places, copy_numbers, generator).double()
        x = x.where(readings.is_uncertain, self.spread_ties(x, generator))  # Draws have no ties.
        encode = partial(self._encode, context=context)
        encoded = with_ranges(self.flow, encode, x, readings, self.completions.scored_columns)
        return self.batch_of(x, context, folds, index, encoded)
