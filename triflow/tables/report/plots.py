"""Real rows beside generated ones."""

import itertools
import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from triflow.tables.schema import dtypes
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.times import TimeColumn

COLOURS = {"real": "#1f6fb4", "generated": "#d9731a"}
_MOST_BARS = 12
_MOST_POINTS = 3000


def plot_marginals(columns: list[Column], real: pd.DataFrame, generated: pd.DataFrame) -> Figure:
    """A histogram, or bars, for each column."""
    across = min(len(columns), 4)
    down = math.ceil(len(columns) / across)
    figure = Figure(figsize=(3.1 * across, 0.3 + 2.2 * down), layout="constrained")
    for place, column in enumerate(columns, start=1):
        axes = figure.add_subplot(down, across, place)
        cells = [_as_numbers(column, frame) for frame in (real, generated)]
        (_bars if isinstance(column, CategoryColumn) else _histogram)(axes, column, cells)
        missing = [np.isnan(own).mean() for own in cells]
        absent = "missing or sentinel" if getattr(column, "sentinels", ()) else "missing"
        note = f"\n{absent}: {missing[0]:.1%} real, {missing[1]:.1%} generated" * bool(any(missing))
        axes.set_title(_short(column.name, 32) + note, fontsize="small", parse_math=False)
        axes.tick_params(labelsize="small")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_pairs(
    columns: list[Column], real: pd.DataFrame, generated: pd.DataFrame, count: int = 8
) -> Figure:
    """The pairs of columns that are most strongly related, with no column in more than two."""
    rng, size = np.random.default_rng(0), min(len(real), len(generated), _MOST_POINTS)
    tables = [
        np.array([_as_numbers(column, frame[:size]) for column in columns])
        for frame in (real, generated)
    ]
    strength = pd.DataFrame(tables[0].T).corr("spearman").abs().fillna(0).to_numpy()
    pairs: list[tuple[int, int]] = []
    for pair in sorted(itertools.combinations(range(len(columns)), 2), key=lambda p: -strength[p]):
        if len(pairs) < count and all(sum(j in other for other in pairs) < 2 for j in pair):
            pairs.append(pair)
    across = min(len(pairs), 2)
    down = math.ceil(len(pairs) / across)
    figure = Figure(figsize=(6.2 * across, 2.6 * down), layout="constrained")
    for place, pair in enumerate(pairs):
        left = figure.add_subplot(down, 2 * across, 2 * place + 1)
        right = figure.add_subplot(down, 2 * across, 2 * place + 2, sharex=left, sharey=left)
        for axes, table, (name, colour) in zip((left, right), tables, COLOURS.items(), strict=True):
            jitter = [
                isinstance(columns[j], CategoryColumn) * rng.uniform(-0.3, 0.3, size) for j in pair
            ]
            x, y = table[list(pair)] + jitter
            axes.scatter(x, y, min(3000 / size + 2, 10), colour, alpha=0.5, lw=0, rasterized=True)
            axes.set_title(name, fontsize="small")
            axes.set_xlabel(_short(columns[pair[0]].name, 32), parse_math=False)
            axes.tick_params(labelsize="small", labelleft=axes is left)
        left.set_ylabel(_short(columns[pair[1]].name, 28), parse_math=False)
        for letter, j in zip("xy", pair, strict=True):
            low, high = _range([table[j] for table in tables])
            margin = 0.5 if isinstance(columns[j], CategoryColumn) else 0.05 * (high - low)
            left.set(**{f"{letter}lim": (low - margin, high + margin)})
            for axes in (left, right):
                _label(getattr(axes, f"{letter}axis"), columns[j])
    return figure


def _as_numbers(column: Column, frame: pd.DataFrame) -> np.ndarray:
    """Numbers in their units, times in days, and categories as codes; -1 for an unseen one."""
    cells = dtypes.plain(frame[column.name])
    if isinstance(column, CategoryColumn):
        return column.encode(cells)[0].clip(-1)
    if isinstance(column, NumberColumn):
        return column.encode(cells)[0] / 10 ** (column.decimals or 0)
    if not isinstance(column, TimeColumn):
        return cells.astype(object).map(float, na_action="ignore").to_numpy(float, na_value=np.nan)
    times = column.wall_clock(cells)
    days = (times - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    return np.where(np.isin(times.view(np.int64), column.sentinels), np.nan, days)


def _range(cells: list[np.ndarray]) -> tuple[float, float]:
    """All but the far outliers."""
    present = np.concatenate(cells)
    present = present[~np.isnan(present)]
    low, high = np.quantile(present, [0.001, 0.999], method="nearest") if len(present) else (0, 0)
    return (low, high) if low < high else (low - 0.5, high + 0.5)


def _histogram(axes: Axes, column: Column, cells: list[np.ndarray]) -> None:
    low, high = _range(cells)
    distinct = np.unique(np.concatenate(cells))
    gaps = np.diff(distinct[(distinct >= low) & (distinct <= high)])
    step = gaps.min() if len(gaps) else high - low
    # Bins hold equally many values of a grid, or they would show a pattern that is not there.
    width = step * math.ceil((high - low) / step / min(math.isqrt(len(cells[0])) + 5, 50))
    edges = np.arange(low - step / 2, high + width, width)
    for own, (name, colour) in zip(cells, COLOURS.items(), strict=True):
        shares = np.histogram(own[~np.isnan(own)], edges)[0] / len(own)
        axes.stairs(
            shares,
            edges,
            color=colour,
            fill=name == "real",
            alpha=0.4 if name == "real" else 1,
            lw=1.4,
        )
    axes.set_yticks([])
    _label(axes.xaxis, column)


def _bars(axes: Axes, column: Any, cells: list[np.ndarray]) -> None:
    codes = np.arange(min(len(column.levels), _MOST_BARS))
    for own, colour, shift in zip(cells, COLOURS.values(), (-0.2, 0.2), strict=True):
        axes.barh(codes + shift, [(own == code).mean() for code in codes], 0.4, color=colour)
    axes.set_yticks(codes, [_short(column.levels[code], 14) for code in codes], parse_math=False)
    axes.invert_yaxis()


def _label(axis: Any, column: Column) -> None:
    if isinstance(column, CategoryColumn):
        if len(column.levels) <= _MOST_BARS:
            labels = [_short(level, 10) for level in column.levels]
            turned = (
                {"rotation": 45, "ha": "right"} if axis.axis_name == "x" and len(labels) > 3 else {}
            )
            axis.set_ticks(range(len(labels)), labels, parse_math=False, **turned)
    elif not isinstance(column, TimeColumn):
        axis.set_major_locator(MaxNLocator(4, integer=getattr(column, "decimals", 0) == 0))
    else:
        low, high = axis.get_view_interval()
        shown = slice(-5, None) if high - low < 2 else slice(-6)  # of 2024-01-31T09:30
        axis.set_major_locator(MaxNLocator(3))
        axis.set_major_formatter(lambda days, _: str(np.datetime64(round(1440 * days), "m"))[shown])


def _short(value: Any, length: int) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return shown if len(shown) <= length else shown[: length - 1] + "…"
