"""Fit a ``MultiscaleFlow``, one level after another from coarse to fine.

The items are split once into training and held-out ones. Each level turns them into rows with
contexts, and is then an ordinary call of ``triflow.fit``. An *item* is one signal or image. A
*level* is a resolution, with 0 the finest, and its *details* are what the next coarser one lacks.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns.ties import TieSpreader
from triflow.columns.types import Continuous
from triflow.flow import TriangularFlow
from triflow.modes import training_mode
from triflow.multiscale.bases import Basis, Linear, Wavelet, decompose
from triflow.multiscale.module import MultiscaleFlow
from triflow.multiscale.neighbours import Local, Neighbours, neighbours_of
from triflow.rows import RowSource
from triflow.training import fit, takes_options
from triflow.training.checkpoints import as_checkpoint
from triflow.training.split import hold_out

# Each position of an item is a row, so a level takes only so many rows, to bound its memory.
_MOST_TRAINING_ROWS = 500_000
_MOST_VALIDATION_ROWS = 20_000
# Local.calibrate sets a level's least scale from this many items. It takes a mean, so few will do.
_CALIBRATION_ITEMS = 1000
# With its contexts, a pixel becomes about this many values. That sets the size of a batch of items.
_VALUES_PER_PIXEL = 8
# These hidden widths are for a flow that serves all positions: it has many rows and a wide context.
_SHARED_WIDTHS = (96, 64, 48)


@training_mode()
@takes_options(of=fit, without=("context", "weights", "groups", "supports", "bound", "embedding"))
def fit_multiscale(
    x: Data,
    basis: str | Basis | Data = "haar",
    validation: Data | None = None,
    **options: Any,
) -> MultiscaleFlow:
    """Fit signals or images in a linear basis, from coarse to fine.

    Args:
        x: Signals ``(n, length)``, or images ``(n, height, width)`` or ``(n, channels, height,
            width)``. Values on a grid, such as 8-bit pixels, are spread over their cells.
        basis: The name of an orthogonal wavelet, an invertible matrix, a ``Wavelet`` or a
            ``Linear``.
        validation: The share of the items to hold out, or held-out items.
        **options: Those of ``fit``, for the flow of every level. ``order`` and ``parents`` go to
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
    if validation is not None and np.ndim(validation):
        validation, _ = checks.as_flat_items(validation, "validation", shape)
    generator = checks.as_generator(options.pop("seed", 0))
    all_items = RowSource.checked(flat_items, None)
    all_items.check_enough()
    training, held_out = hold_out(all_items, validation, generator)
    # Quantised pixels are spread over their cells here, since no flow could see their grid after
    # the change of basis. All pixels share that grid, so they are treated as one column.
    spread = TieSpreader(training.sample().x.reshape(-1, 1), [Continuous()])

    def batches(source: RowSource, count: int, level: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The coarser items and the details at a level, for at most ``count`` of the items."""
        chosen = source.choose(count, generator)
        for piece in checks.row_pieces(len(chosen), _VALUES_PER_PIXEL * math.prod(shape)):
            pixels = source[chosen[piece]].x.reshape(-1, 1)
            items = spread(pixels, generator).to(pixels.dtype).view(-1, *shape)
            yield decompose(basis, items)[level]

    checkpoint = as_checkpoint(options.pop("checkpoint", None))
    levels = neighbours_of(basis)
    flows: list[TriangularFlow] = []
    for level, neighbours in reversed([*enumerate(levels)]):
        level_checkpoint = checkpoint and checkpoint.with_suffix(f"level{level}")
        level_options = {**options, "checkpoint": level_checkpoint}
        if isinstance(neighbours, Local):
            _, details = next(batches(training, _CALIBRATION_ITEMS, level))
            neighbours.calibrate(details)
            level_options.setdefault("hidden_features", _SHARED_WIDTHS)
            level_options.update(order=None, parents=None)
        count = math.ceil(_MOST_TRAINING_ROWS / neighbours.positions)
        rows, contexts = _rows_of(neighbours, batches(training, count, level), _MOST_TRAINING_ROWS)
        held_out_rows = _rows_of(neighbours, batches(held_out, count, level), _MOST_VALIDATION_ROWS)
        if neighbours.context:
            flow = fit(rows, contexts, held_out_rows, seed=generator, **level_options)
        else:
            flow = fit(rows, None, held_out_rows[0], seed=generator, **level_options)
        flows.insert(0, flow)
        # After Ctrl-C the finer levels get only one step, so that the model is still complete.
        if flow.history and flow.history.interrupted:
            options.update(steps=1, schedule="batched")
            checkpoint = None
    return MultiscaleFlow(basis, levels, flows).to(flow.device)


def _as_basis(basis: str | Basis | Data, shape: tuple[int, ...]) -> Basis:
    """The basis that a name or a matrix stands for, on the CPU, for items of this shape."""
    if not isinstance(basis, Basis):
        basis = Wavelet(shape, basis) if isinstance(basis, str) else Linear(shape, basis)
    if basis.shape != shape:
        raise ValueError(f"the basis is for items of shape {basis.shape}, but x has {shape}")
    return basis.cpu()


def _rows_of(
    neighbours: Neighbours, batches: Iterator[tuple[Tensor, Tensor]], most_rows: int
) -> tuple[Tensor, Tensor]:
    """The rows ``(n, features)`` and contexts ``(n, context)`` of at most so many positions."""
    by_batch = itertools.starmap(neighbours.as_rows, batches)
    rows_by_batch, contexts_by_batch, _ = zip(*by_batch, strict=True)
    rows = torch.cat(rows_by_batch).flatten(0, 1)
    contexts = torch.cat(contexts_by_batch).flatten(0, 1)
    if len(rows) <= most_rows:
        return rows, contexts
    chosen = torch.randperm(len(rows), generator=checks.as_generator(0))[:most_rows]
    return rows[chosen], contexts[chosen]
