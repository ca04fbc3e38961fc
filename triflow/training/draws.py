"""Train a flow on weighted draws, which ``density.py`` and ``process/`` make in place of rows."""

import numpy as np
import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.inputs import all_names
from triflow.history import History
from triflow.rows import RowSource
from triflow.training.options import Options
from triflow.training.run import train_on
from triflow.training.split import Folds, Split

_HELD_OUT_EVERY = 10


def by_likelihood(steps: int, learning_rate: float, batch_size: int | None = None) -> Options:
    """Give the options of a silent run by likelihood, which each rank makes alone."""
    return Options(
        "likelihood",
        progress=False,
        steps=steps,
        batch_size=batch_size,
        learning_rate=learning_rate,
        distributed=False,
    )


def leave_tails_unmatched(flow: TriangularFlow) -> None:
    """Let a calibrated flow keep the tails that its layers learn, which tend to be heavy."""
    flow.coordinates.margins.stretch.chances.zero_()


def train_on_draws(
    flow: TriangularFlow, x: Tensor, weights: Tensor, options: Options, generator: torch.Generator
) -> History:
    """Train a flow on draws ``(n, d)`` in a random order, as a proposal for further draws.

    A proposal's tails are best left heavy, so they are not matched to those of the draws.
    """
    if not flow.coordinates.calibrated:
        flow.calibrate(x[::2], weights=weights[::2])
        leave_tails_unmatched(flow)
    rows = RowSource.checked(x, None, weights, names=all_names(flow))
    is_held_out = np.arange(len(rows)) % _HELD_OUT_EVERY == 0
    training = rows.subset(~is_held_out)
    split = Split(training, rows.subset(is_held_out), Folds.none(len(training)))
    return train_on(flow, split, options, generator)
