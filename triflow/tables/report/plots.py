"""Draw real rows beside generated ones, for the report's page.

Each column is first placed on an axis as a ``Variable``. Names and categories are the user's text,
so they are never parsed as matplotlib's mathematics.
"""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from triflow.tables import dtypes
from triflow.tables.rules.statistics import observed
from triflow.tables.schema.clocks import DAY
from triflow.tables.schema.columns import Column

_COLOURS = {"real": "#1f6fb4", "generated": "#d9731a"}
_MOST_BARS, _MOST_BINS, _MOST_POINTS = 12, 50, 3000
_MOST_PAIRS, _MOST_PAIRS_OF_A_COLUMN = 8, 2
_SHOWN_QUANTILES = 0.001, 0.999  # Far outliers would squeeze all other values into a corner.
_JITTER = 0.3  # Categories are spread this far around their codes, so that points do not coincide.
_DURATION_UNITS = {"d": DAY, "h": 3.6e9, "min": 6e7, "s": 1e6, "ms": 1e3}  # In microseconds.
_FEWEST_UNITS = 3  # An axis must reach so many of a unit, or a smaller unit is taken.


class Variable(NamedTuple):
    """A column as the plots show it.

    Attributes:
        column: The column.
        values: For "real" and "generated", each row's position on the axis. That is a number, a
            category's code, a time in microseconds, or a duration in the ``duration_unit``. It is
            NaN for a missing value or a sentinel (a date such as 9999-12-31 that is only a mark).
        low: The lower end of the axis.
        high: The upper end.
        duration_unit: For a duration, the symbol of its unit, such as "min".
    """

    column: Column
    values: dict[str, np.ndarray]
    low: float
    high: float
    duration_unit: str | None

    @classmethod
    def of(cls, column: Column, real: pd.DataFrame, generated: pd.DataFrame) -> "Variable":
        values = {}
        for origin, frame in ("real", real), ("generated", generated):
            positions = column.positions(dtypes.plain(frame[column.name]))
            values[origin] = np.where(np.isin(positions, column.sentinels), np.nan, positions)
        low = high = 0.0
        if len(present := observed(np.concatenate([*values.values()]))):
            low, high = np.quantile(present, _SHOWN_QUANTILES, method="nearest")
        unit = None
        if column.kind == "number" and column.holds_times:
            unit, length = _duration_unit(max(-low, high))
            values = {origin: microseconds / length for origin, microseconds in values.items()}
            low, high = low / length, high / length
        if low == high:
            room = DAY if column.kind == "time" else 1
            low, high = low - room, high + room
        return cls(column, values, low, high, unit)

    def set_ticks(self, axis: Axis) -> None:
        """Give an axis ticks that suit this column."""
        column = self.column
        if column.kind == "time":
            # These pick the time of day, or the date, out of "2024-01-31T09:30".
            shown = slice(-5, None) if self.high - self.low < 2 * DAY else slice(-6)
            axis.set_major_locator(MaxNLocator(3))
            axis.set_major_formatter(lambda microseconds, _: _iso_time(microseconds)[shown])
        elif self.duration_unit:
            axis.set_major_locator(MaxNLocator(4))
            axis.set_major_formatter(f"{{x:.10g}} {self.duration_unit}")
        elif 0 < len(column.levels) <= _MOST_BARS:
            labels = [_short(level, 10) for level in column.levels]
            is_crowded = isinstance(axis, XAxis) and len(labels) > 3
            style: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_crowded else {}
            axis.set_ticks(range(len(labels)), labels, parse_math=False, **style)
        else:
            is_whole = column.unit == 1 and not column.is_continuous
            axis.set_major_locator(MaxNLocator(4, integer=is_whole))


def plot_marginals(variables: list[Variable]) -> Figure:
    """Draw a histogram of each column, or bars for its categories."""
    across = min(len(variables), 4)
    down = math.ceil(len(variables) / across)
    figure = Figure(figsize=(3.1 * across, 0.3 + 2.2 * down), layout="constrained")
    for panel, variable in enumerate(variables, start=1):
        axes, column = figure.add_subplot(down, across, panel), variable.column
        draw = _draw_bars if column.is_categorical else _draw_histogram
        draw(axes, variable)
        title = _short(column.name, 32)
        real, generated = (np.isnan(values).mean() for values in variable.values.values())
        if real or generated:
            absent = "missing or sentinel" if column.sentinels else "missing"
            title += f"\n{absent}: {real:.1%} real, {generated:.1%} generated"
        axes.set_title(title, fontsize="small", parse_math=False)
        axes.tick_params(labelsize="small")
    handles = [Patch(color=colour, label=origin) for origin, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_pairs(variables: list[Variable]) -> Figure:
    """Draw the most strongly related pairs of columns, real beside generated."""
    rng = np.random.default_rng(0)
    points = min(*map(len, variables[0].values.values()), _MOST_POINTS)
    marker_area = min(2 + _MOST_POINTS / points, 10)

    def jittered(variable: Variable, origin: str) -> np.ndarray:
        jitter = _JITTER if variable.column.is_categorical else 0
        return variable.values[origin][:points] + rng.uniform(-jitter, jitter, points)

    pairs = _strongest_pairs(variables, points)
    across = min(len(pairs), 2)
    down = math.ceil(len(pairs) / across)
    figure = Figure(figsize=(6.2 * across, 2.6 * down), layout="constrained")
    cells = iter(figure.add_gridspec(down, 2 * across))
    for x, y in pairs:
        for origin, colour in _COLOURS.items():
            axes = figure.add_subplot(next(cells), xlim=_limits(x), ylim=_limits(y))
            positions = jittered(x, origin), jittered(y, origin)
            axes.scatter(*positions, marker_area, colour, alpha=0.5, lw=0, rasterized=True)
            axes.set_title(origin, fontsize="small")
            axes.set_xlabel(_short(x.column.name, 32), parse_math=False)
            x.set_ticks(axes.xaxis)
            y.set_ticks(axes.yaxis)
            is_left = origin == "real"
            axes.tick_params(labelsize="small", labelleft=is_left)
            if is_left:
                axes.set_ylabel(_short(y.column.name, 28), parse_math=False)
    return figure


def _duration_unit(largest: float) -> tuple[str, float]:
    """Choose the unit for an axis that reaches so many microseconds: its symbol and its length."""
    for symbol, length in _DURATION_UNITS.items():
        if largest >= _FEWEST_UNITS * length:
            return symbol, length
    return "µs", 1


def _strongest_pairs(variables: list[Variable], rows: int) -> list[tuple[Variable, Variable]]:
    """Choose pairs by their rank correlation in the first real rows, with no column in too many."""
    real = pd.DataFrame([variable.values["real"][:rows] for variable in variables]).T
    weakness = -real.corr("spearman").abs().fillna(0).to_numpy()
    uses: Counter[int] = Counter()
    pairs = []
    for first, second in sorted(itertools.combinations(real, 2), key=weakness.__getitem__):
        if max(uses[first], uses[second]) < _MOST_PAIRS_OF_A_COLUMN:
            uses.update((first, second))
            pairs.append((variables[first], variables[second]))
    return pairs[:_MOST_PAIRS]


def _limits(variable: Variable) -> tuple[float, float]:
    """Give the ends of an axis of a scatter plot, with some room around the points."""
    room = 0.5 if variable.column.is_categorical else 0.05 * (variable.high - variable.low)
    return variable.low - room, variable.high + room


def _draw_histogram(axes: Axes, variable: Variable) -> None:
    low, high = variable.low, variable.high
    real, generated = variable.values.values()
    distinct = np.union1d(real, generated)
    gaps = np.diff(distinct[(distinct >= low) & (distinct <= high)])
    step = gaps.min(initial=(high - low) / 2)
    # A bin spans a whole number of the values' steps, or rounded values would show a false comb.
    bins = min(math.isqrt(len(real)) + 5, _MOST_BINS)
    width = step * math.ceil((high - low) / step / bins)
    edges = np.arange(low - step / 2, high + width, width)
    styles: list[dict[str, Any]] = [{"fill": True, "alpha": 0.4}, {"lw": 1.4}]
    for values, colour, style in zip((real, generated), _COLOURS.values(), styles, strict=True):
        counts, _ = np.histogram(values, edges)
        axes.stairs(counts / len(values), edges, color=colour, **style)
    axes.set_yticks([])
    variable.set_ticks(axes.xaxis)


def _draw_bars(axes: Axes, variable: Variable) -> None:
    labels = [_short(level, 14) for level in variable.column.levels[:_MOST_BARS]]
    codes = np.arange(len(labels))
    for (origin, values), shift in zip(variable.values.items(), (-0.2, 0.2), strict=True):
        axes.barh(codes + shift, (values == codes[:, None]).mean(1), 0.4, color=_COLOURS[origin])
    axes.set_yticks(codes, labels, parse_math=False)
    axes.invert_yaxis()


def _iso_time(microseconds: float) -> str:
    return np.datetime_as_string(np.datetime64(round(microseconds), "us"), "m")


def _short(value: Any, length: int) -> str:
    """Write a name or a category in at most so many printable characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return text if len(text) <= length else f"{text[: length - 1]}…"
