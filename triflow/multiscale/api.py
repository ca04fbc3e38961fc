"""Fit a ``MultiscaleFlow``, one split after another from coarse to fine.

The items are divided once into training and held-out ones. Each split turns them into rows with
contexts, and is then an ordinary call of ``triflow.fit``. An *item* is one signal or image. A
*split* takes an item to a coarser one, and its *details* are what that one lacks.
"""

import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns.ties import TieSpreader
from triflow.columns.types import Continuous
from triflow.envelope import Envelope
from triflow.flow import TriangularFlow
from triflow.modes import training_mode
from triflow.multiscale.bases import Basis, Linear, Pixels, Wavelet, decompose
from triflow.multiscale.labels import ItemContext
from triflow.multiscale.layouts import Canvas, Layout, Local, Whole, layouts_of
from triflow.multiscale.module import MultiscaleFlow
from triflow.positions import Computed
from triflow.rows import RowSource
from triflow.training import fit, recipe, takes_options
from triflow.training.sequence import RunSequence
from triflow.training.split import hold_out

# Each position of an item is a row. A split takes only as many as its steps can use.
_MOST_TRAINING_ROWS = 12_000_000
_MOST_VALIDATION_ROWS = 20_000
_CALIBRATION_ROWS = 200_000
_MOST_BITS = 16  # Whole numbers with more are modelled as if they were continuous.


@training_mode()
@takes_options(of=fit, without=("groups", "supports", "bound", "embedding", "observe", "features"))
def fit_multiscale(
    x: Data,
    basis: str | Basis | Data = "haar",
    validation: Any = None,
    *,
    context: Any = None,
    weights: Data | None = None,
    **options: Any,
) -> MultiscaleFlow:
    """Fit signals or images, from coarse to fine.

    Args:
        x: Signals ``(n, length)``, or images ``(n, height, width)`` or ``(n, channels, height,
            width)``.
        basis: ``"pixels"``, the name of an orthogonal wavelet, an invertible matrix, or a
            ``Pixels``, a ``Wavelet`` or a ``Linear``. As pixels, whole numbers get an exact
            probability. Other values on a grid are spread over their cells.
        validation: The share of the items to hold out, held-out items, or ``(items, context)``.
        context: A label ``(n,)`` for each item, as integers or text, or numbers ``(n, c)``.
        weights: The items' weights ``(n,)``. Only their ratios matter.
        **options: Those of ``fit``, for the flow of every split. ``order`` and ``parents`` go to
            the flows that model a whole level in one row.

    Examples:
        >>> model = fit_multiscale(torch.randn(100, 16).cumsum(1), steps=20, progress=False)
        >>> model.sample(5).shape, model.sample(5, level=2).shape
        (torch.Size([5, 16]), torch.Size([5, 4]))
    """
    if isinstance(x, Tensor):
        options.setdefault("device", x.device)
    flat_items, shape = checks.as_flat_items(x, "x")
    basis = _as_basis(basis, shape)
    given = ItemContext.fitted(context, len(flat_items))
    all_items = _source_of(flat_items, given, context, weights, "x")
    all_items.check_enough()
    if not isinstance(validation, numbers.Number | None):
        is_pair = isinstance(validation, tuple) and given.width
        held_out_x, held_out_context = validation if is_pair else (validation, None)
        held_out_x, _ = checks.as_flat_items(held_out_x, "validation", shape)
        validation = _source_of(held_out_x, given, held_out_context, None, "validation")
    runs = RunSequence(options)
    generator = runs.generator
    training, held_out = hold_out(all_items, validation, generator)

    lows, highs, are_whole = _survey([training, held_out])
    span = _whole_span(lows, highs) if are_whole and isinstance(basis, Pixels) else None
    # Quantised pixels are spread over their cells here, since no flow could see their grid after
    # the change of basis. All pixels share that grid, so they are treated as one column.
    spread = None if span else TieSpreader(training.sample().x.reshape(-1, 1), [Continuous()])
    if spread and spread.cells:
        lows, highs = (spread(ends[:, None], generator)[:, 0] for ends in (lows, highs))
    envelope = None if span else Envelope.around(lows, highs)
    reader = _Reader(basis, spread, envelope, generator)

    layouts = layouts_of(basis, span)
    flows: list[TriangularFlow] = []
    for split, layout in reversed([*enumerate(layouts)]):
        if isinstance(layout, Local):
            layout.calibrate(reader.canvas(training, split, layout, _CALIBRATION_ROWS)[0])
        rows = reader.rows(training, split, layout, _MOST_TRAINING_ROWS)
        held_out_rows = reader.rows(held_out, split, layout, _MOST_VALIDATION_ROWS)
        chosen = runs.options_for(f"level{split}")
        if not isinstance(layout, Whole):
            chosen = {
                **recipe.for_shared_layer(len(rows)),
                **chosen,
                "order": None,
                "parents": None,
            }
        if span:
            chosen["supports"] = _whole_number_types(rows, span)
        flow = fit(rows, None, held_out_rows, **chosen)
        flows.insert(0, flow)
        runs.note(flow)
    return MultiscaleFlow(basis, layouts, flows, given, envelope).to(flow.device)


def _as_basis(basis: str | Basis | Data, shape: tuple[int, ...]) -> Basis:
    """The basis that a name or a matrix stands for, on the CPU, for items of this shape."""
    if isinstance(basis, str):
        basis = Pixels(shape) if basis == "pixels" else Wavelet(shape, basis)
    elif not isinstance(basis, Basis):
        basis = Linear(shape, basis)
    if basis.shape != shape:
        raise ValueError(f"the basis is for items of shape {basis.shape}, but x has {shape}")
    return basis.cpu()


def _source_of(
    flat_items: np.ndarray, given: ItemContext, context: Any, weights: Data | None, name: str
) -> RowSource:
    """Check items with their contexts and their weights. Each item is one row of the result."""
    argument = "context" if name == "x" else "the context in validation=(items, context)"
    encoded = given.encode(context, argument)
    contexts = encoded if given.width else None
    return RowSource.checked(flat_items, contexts, weights, arguments=(name, argument))


def _survey(sources: list[RowSource]) -> tuple[Tensor, Tensor, bool]:
    """Give each item's least and greatest value, and tell whether all values are whole numbers."""
    lows, highs, are_whole = [], [], True
    for source in sources:
        for piece in source.pieces():
            x = source[piece].x
            lows.append(x.amin(1))
            highs.append(x.amax(1))
            are_whole &= x.equal(x.round())
    least, greatest = torch.cat(lows).double(), torch.cat(highs).double()
    if least.min() == greatest.max():
        raise ValueError(f"all values of x are {least.min().item():g}, so there is no law to learn")
    return least, greatest, are_whole


def _whole_span(lows: Tensor, highs: Tensor) -> tuple[int, int] | None:
    """Give the range of the fewest bits that hold these whole numbers, such as 0 to 255."""
    low, high = int(lows.min()), int(highs.max())
    bits = max(high, -low - 1).bit_length()
    return None if bits > _MOST_BITS else (-(2**bits) if low < 0 else 0, 2**bits - 1)


def _whole_number_types(rows: RowSource, span: tuple[int, int]) -> list[Any]:
    """Give each channel the margin that a table's column of such whole numbers would have."""
    from triflow.tables.margins.column_types import whole_number_type  # pandas is slow to import.

    x, _, weights = rows.sample()
    return [
        whole_number_type(channel, values, weights.numpy(), *span)
        for channel, values in enumerate(x.T.double().numpy())
    ]


class _Reader(NamedTuple):
    """Turns items into the rows of a split's flow."""

    basis: Basis
    spread: TieSpreader | None
    envelope: Envelope | None
    generator: torch.Generator

    def canvas(
        self, source: RowSource, split: int, layout: Layout, rows: int
    ) -> tuple[Canvas, Tensor]:
        """Give a split of enough random items for so many rows, and those items' weights."""
        chosen = source.choose(math.ceil(rows / layout.positions), self.generator)
        pieces = []
        for piece in checks.row_pieces(len(chosen), math.prod(self.basis.shape)):
            x, given, weights = source[chosen[piece]]
            if self.spread:
                x = self.spread(x.reshape(-1, 1), self.generator).to(x.dtype)
            if self.envelope:
                x, _ = self.envelope.expand(x)
            coarse, details = decompose(self.basis, x.view(-1, *self.basis.shape))[split]
            pieces.append((coarse.clone(), details.clone(), given, weights))
        coarse, details, given, weights = map(torch.cat, zip(*pieces, strict=True))
        return Canvas.of(layout, coarse, details, given), weights

    def rows(self, source: RowSource, split: int, layout: Layout, count: int) -> RowSource:
        """Give at most so many positions as rows. Held-out ones come from many items."""
        canvas, weights = self.canvas(source, split, layout, _MOST_TRAINING_ROWS)
        size, total = layout.positions, len(weights) * layout.positions

        def contexts_of(numbers: Tensor) -> Tensor:
            return canvas.look(numbers % size, numbers // size).context

        def rows_of(numbers: Tensor) -> Tensor:
            values = canvas.details.flatten(0, 1)[numbers]
            is_scaled = isinstance(layout, Local)
            return (
                canvas.look(numbers % size, numbers // size).to_rows(values)
                if is_scaled
                else values
            )

        x: Any = Computed(rows_of, total)
        contexts: Any = Computed(contexts_of, total)
        row_weights = None if source.weights is None else weights.repeat_interleave(size)
        rows = RowSource(
            x, contexts, row_weights, torch.arange(total, dtype=torch.int32), source.name
        )
        return replace(rows, index=rows.choose(count, self.generator).sort().values.int())
