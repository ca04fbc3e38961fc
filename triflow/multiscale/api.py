"""``fit_multiscale``."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns import Continuous
from triflow.columns.ties import TieSpreader
from triflow.flow import TriangularFlow
from triflow.modes import training_mode
from triflow.multiscale.bases import Basis, Linear, Wavelet
from triflow.multiscale.module import MultiscaleFlow, as_rows, decompose
from triflow.multiscale.neighbours import Local, Neighbours, neighbours_of
from triflow.rows import RowSource
from triflow.training.api import fit
from triflow.training.checkpoints import as_checkpoint
from triflow.training.run import Settings
from triflow.training.split import hold_out

# A level trains on at most this many positions, and validates on a twenty-fifth as many.
_MOST_ROWS = 500_000
_SHARED_WIDTHS = (96, 64, 48)


@training_mode()
@checks.takes_options_of(fit, Settings)
def fit_multiscale(
    x: Data,
    basis: str | Basis | Data = "haar",
    validation: Data | None = None,
    *,
    seed: int | torch.Generator | None = 0,
    **options: Any,
) -> MultiscaleFlow:
    """Fit signals or images in a linear basis, from coarse to fine.

    Args:
        x: Signals ``(n, length)``, or images ``(n, height, width)`` or ``(n, channels, height,
            width)``. Values on a grid, such as 8-bit pixels, are spread over their cells.
        basis: The name of an orthogonal wavelet, an invertible matrix, a ``Wavelet`` or a
            ``Linear``.
        validation: The share of the items to hold out, or held-out items.
        seed: Makes the run repeatable.
        **options: Those of ``fit``, for the flow of every level. ``order`` and ``parents`` go to
            the flows that model a whole level in one row.

    Examples:
        >>> model = fit_multiscale(torch.randn(100, 16).cumsum(1), steps=20, progress=False)
        >>> model.sample(5).shape, model.sample(5, level=2).shape
        (torch.Size([5, 16]), torch.Size([5, 4]))
    """
    for name in {"context", "weights", "groups", "supports", "bound"}.intersection(options):
        raise TypeError(f"fit_multiscale does not take {name}")
    if isinstance(x, Tensor):
        options.setdefault("device", x.device)
    rows, shape = checks.as_flat_items(x, "x")
    if not isinstance(basis, Wavelet | Linear):
        basis = Wavelet(shape, basis) if isinstance(basis, str) else Linear(shape, basis)
    if basis.shape != shape:
        raise ValueError(f"the basis is for items of shape {basis.shape}, but x has {shape}")
    if validation is not None and np.ndim(validation):
        validation = checks.as_flat_items(validation, "validation", shape)[0]
    generator = checks.as_generator(seed)
    source = RowSource.checked(rows, None)
    source.check_enough()
    training, held_out = hold_out(source, validation, generator)
    # All pixels lie on one grid, and the basis would hide it from the flows.
    spread = TieSpreader(training.sample().x.reshape(-1, 1), [Continuous()])

    def items(source: RowSource, count: int) -> Iterator[Tensor]:
        chosen = source.choose(count, generator)
        for piece in checks.row_pieces(len(chosen), 8 * math.prod(shape)):
            x = source[chosen[piece]].x
            yield spread(x.reshape(-1, 1), generator).to(x.dtype).view(-1, *shape)

    checkpoint = as_checkpoint(options.pop("checkpoint", None))
    levels = neighbours_of(basis.cpu())
    flows: list[TriangularFlow] = []
    for level, neighbours in reversed(list(enumerate(levels))):
        neighbours.calibrate(list(decompose(basis, next(items(training, 1000))))[level][1])
        most = math.ceil(_MOST_ROWS / neighbours.positions)
        x, context = _level_rows(basis, level, neighbours, items(training, most))
        held = _level_rows(basis, level, neighbours, items(held_out, most), _MOST_ROWS // 25)
        own = dict(options)
        own["checkpoint"] = checkpoint and checkpoint.with_suffix(f"level{level}")
        if isinstance(neighbours, Local):
            own = {"hidden_features": _SHARED_WIDTHS} | own | {"order": None, "parents": None}
        flow = fit(x, context, held if neighbours.context else held[0], seed=generator, **own)
        flows.insert(0, flow)
        if flow.history and flow.history.interrupted:  # the finer levels get only their start
            options, checkpoint = options | {"steps": 1, "schedule": "batched"}, None
    return MultiscaleFlow(basis, levels, flows).to(flows[0].device)


def _level_rows(
    basis: Basis,
    level: int,
    neighbours: Neighbours,
    items: Iterator[Tensor],
    most: int = _MOST_ROWS,
) -> tuple[Tensor, Tensor | None]:
    pieces = [as_rows(neighbours, *list(decompose(basis, piece))[level])[:2] for piece in items]
    x, context = (torch.cat(parts).flatten(0, 1) for parts in zip(*pieces, strict=True))
    if len(x) > most:
        kept = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:most]
        x, context = x[kept], context[kept]
    return x, context if neighbours.context else None
