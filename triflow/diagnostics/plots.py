"""Pictures of a diagnosis. ``Diagnosis.plot`` imports them on demand, as matplotlib is slow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from triflow import checks
from triflow.diagnostics.diagnosis import Diagnosis

_MOST_STAGES = 18
_MOST_POINTS = 2000  # More would blot out a scatter plot.
_PANEL_INCHES = 2.1
_TITLE_LETTERS = 24
_LABEL_LETTERS = 18
_BAND = 0.99  # A true model's quantile lies within the grey band with this probability.
_LEAST_TAIL = 1e-7  # It keeps the normal score of an absurd value on the page.
_RED = "#c0392b"
_BLUE = "#1f6fb4"


def plot_stages(diagnosis: Diagnosis, columns: Sequence[Any] | None) -> Figure:
    """Draw two panels for each of these columns' stages, in red if the stage fails."""
    shown = _stage_indices(diagnosis, columns)
    across = min(len(shown), 2 if len(shown) <= 4 else 3)
    down = math.ceil(len(shown) / across)
    size = _PANEL_INCHES * 2 * across, _PANEL_INCHES * down
    figure = Figure(figsize=size, layout="constrained")
    cells = iter(figure.add_gridspec(down, 2 * across))

    count = len(diagnosis.residuals)
    ranks = np.arange(1, count + 1)
    expected = stats.norm.ppf(ranks / (count + 1))
    band = stats.norm.ppf(stats.beta.interval(_BAND, ranks, ranks[::-1]))
    for index in shown:
        stage = diagnosis.stages[index]
        u = diagnosis.residuals[:, index]
        colour = _RED if stage.least_p < diagnosis.stage_limit else _BLUE
        scores = stats.norm.ppf(np.sort(u).clip(_LEAST_TAIL, 1 - _LEAST_TAIL))
        left = figure.add_subplot(next(cells))
        left.fill_between(expected, *band, color="0.85")
        left.plot(expected, scores, ".", ms=2, c=colour)
        left.set_title(f"{stage.column!s:.{_TITLE_LETTERS}}", fontsize="medium", parse_math=False)
        left.set(xlabel="normal quantile", ylabel="normal score")

        right_cell = next(cells)
        if stage.follows is not None:
            against = diagnosis.against[:_MOST_POINTS, index]
            right = figure.add_subplot(right_cell)
            right.plot(against, u[:_MOST_POINTS], ".", ms=2, alpha=0.5, c=colour)
            right.set_xlabel(f"rank of {stage.follows!s:.{_LABEL_LETTERS}}", parse_math=False)
            right.set(ylabel="residual", xticks=[0, 1], yticks=[0, 1])
    return figure


def _stage_indices(diagnosis: Diagnosis, columns: Sequence[Any] | None) -> Sequence[int]:
    """Return the indices in ``diagnosis.stages`` of the columns that a user lists."""
    labels = [stage.column for stage in diagnosis.stages]
    if columns is None:
        return range(min(len(labels), _MOST_STAGES))
    if names := diagnosis.names:
        columns = [names[checks.index_of(column, "columns", names)] for column in columns]
    if not (len(columns) and set(columns) <= set(labels)):
        raise ValueError(f"columns must be among {labels}, not {columns}")
    return [index for index, label in enumerate(labels) if label in columns]
