"""Pictures of a diagnosis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from triflow import checks

_MOST_STAGES = 18


def plot_stages(diagnosis: Any, columns: Sequence[Any] | None) -> Figure:
    """Two panels a stage, in red if the stage fails."""
    names = [stage.column for stage in diagnosis.stages]
    if columns is not None and diagnosis.names:
        columns = [diagnosis.names[checks.index_of(c, "columns", diagnosis.names)] for c in columns]
    if columns is not None and not (len(columns) and set(columns) <= set(names)):
        raise ValueError(f"columns must be among {names}, not {columns}")
    shown = [place for place, name in enumerate(names) if columns is None or name in columns]
    shown = shown[:_MOST_STAGES] if columns is None else shown
    across = min(len(shown), 2 if len(shown) <= 4 else 3)
    down = math.ceil(len(shown) / across)
    figure = Figure(figsize=(4.2 * across, 2.1 * down), layout="constrained")
    count = len(diagnosis.residuals)
    ranks = np.arange(1, count + 1)
    expected = stats.norm.ppf(ranks / (count + 1))
    band = stats.norm.ppf(stats.beta.interval(0.99, ranks, count + 1 - ranks))
    for panel, place in enumerate(shown):
        stage, u = diagnosis.stages[place], diagnosis.residuals[:, place]
        colour = "#c0392b" if min(stage.p_values) < diagnosis.stage_limit else "#1f6fb4"
        left = figure.add_subplot(down, 2 * across, 2 * panel + 1)
        left.fill_between(expected, *band, color="0.85")
        left.plot(expected, stats.norm.ppf(np.sort(u).clip(1e-7, 1 - 1e-7)), ".", ms=2, c=colour)
        left.set_title(str(stage.column)[:24], fontsize="medium", parse_math=False)
        left.set(xlabel="normal quantile", ylabel="normal score")
        if stage.follows is not None:
            right = figure.add_subplot(down, 2 * across, 2 * panel + 2)
            right.plot(diagnosis.against[:2000, place], u[:2000], ".", ms=2, alpha=0.5, c=colour)
            right.set_xlabel(f"rank of {str(stage.follows)[:18]}", parse_math=False)
            right.set(ylabel="residual", xticks=[0, 1], yticks=[0, 1])
    return figure
