"""The fan chart of a forecast."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import dates as date_ticks
from matplotlib.figure import Figure

from triflow.files import FilePath, replacing
from triflow.series.forecasts import Forecast
from triflow.series.paths import Rows
from triflow.tables.schema.clocks import TIME

_MOST_PANELS = 16
_CHANCES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
_SHOWN_PATHS = 2
_HISTORY_IN_HORIZONS, _FEWEST_HISTORY_ROWS = 2, 24
_BLUE = "#1f6fb4"


def fan_chart(forecast: Forecast) -> Figure:
    """Draw a panel for each numeric column of each series, or for the first 16 of those."""
    record, history = forecast.history.record, forecast.history
    courses, clock = record.courses, forecast.design.clock
    quantiles, drawn = forecast.quantiles(_CHANCES).by_name, forecast.amounts()
    past = forecast.amounts(Rows(courses.ticks, record.numbers, record.cells))
    panels = [
        *itertools.islice(itertools.product(range(len(courses.lengths)), drawn), _MOST_PANELS)
    ]

    across = 1 if len(panels) <= 3 else 2
    down = math.ceil(len(panels) / across)
    figure = Figure(figsize=(8 if across == 1 else 11, 0.5 + 2 * down), layout="constrained")
    shown = max(_HISTORY_IN_HORIZONS * forecast.rows.ticks.shape[2], _FEWEST_HISTORY_ROWS)

    def on_axis(ticks: np.ndarray) -> Any:
        return (
            clock.moments(ticks.round().astype(np.int64)).astype(TIME)
            if clock and clock.column
            else ticks
        )

    for place, (course, name) in enumerate(panels, start=1):
        axes = figure.add_subplot(down, across, place)
        slots = np.flatnonzero(courses.of_slots == course)[-shown:]
        axes.plot(
            on_axis(courses.ticks[slots]), past[name][slots], "k", linewidth=1, label="history"
        )
        times = on_axis(np.median(forecast.rows.ticks[course], 0))
        lowest, low, median, high, highest = quantiles[name][course]
        axes.fill_between(times, lowest, highest, color=_BLUE, alpha=0.2, linewidth=0, label="90%")
        axes.fill_between(times, low, high, color=_BLUE, alpha=0.4, linewidth=0, label="50%")
        axes.plot(
            times, median, color=_BLUE, marker="o" if len(times) == 1 else None, label="median"
        )
        first, *_ = axes.plot(
            times, drawn[name][course, :_SHOWN_PATHS].T, color="C1", linewidth=0.6
        )
        first.set_label("two paths")
        title = str(name) if history.key is None else f"{history.rows.keys.iloc[course]}: {name}"
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)
        if clock and clock.column:
            axes.xaxis.set_major_formatter(
                date_ticks.ConciseDateFormatter(axes.xaxis.get_major_locator())
            )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper right", ncols=5, frameon=False
    )
    return figure


def save_chart(forecast: Forecast, path: FilePath) -> None:
    """Write the chart whole or not at all, in the format that the file's name ends in."""
    with replacing(path) as file:
        fan_chart(forecast).savefig(file, format=Path(path).suffix[1:] or "png", dpi=100)
