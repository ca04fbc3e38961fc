"""Times and durations as float64 counts of microseconds, for ranges and laws.

A time is on the wall clock of its column, and counts from 1970.
"""

from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.io import dates
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import NumberColumn, as_floats
from triflow.tables.schema.times import PYTHON_RANGE, TimeColumn, localised

_ONE, _EPOCH = np.timedelta64(1, "us"), np.datetime64(0, "us")
_LAST = np.datetime64(PYTHON_RANGE[1], "us")  # float64 rounds it into the next year


def holds_times(column: Column) -> bool:
    """Durations count."""
    return isinstance(column, TimeColumn) or (
        isinstance(column, NumberColumn) and column.dtype.startswith("timedelta")
    )


def from_cells(column: Column, cells: pd.Series) -> np.ndarray:
    """What a user writes for this column."""
    if isinstance(column, TimeColumn):
        return from_times(column.wall_clock(cells))
    if pd.api.types.is_numeric_dtype(cells) and cells.fillna(0).any():
        raise TypeError(f"column {column.name!r} holds durations, which need a unit: '90 min'")
    return as_floats(cells, column.name, column.dtype)


def from_times(times: np.ndarray) -> np.ndarray:
    return (times - _EPOCH) / _ONE


def as_durations(counts: np.ndarray) -> np.ndarray:
    return counts.round().astype("timedelta64[us]")


def as_times(counts: np.ndarray) -> np.ndarray:
    return np.minimum(_EPOCH + as_durations(counts), _LAST)


def as_results(column: Column, counts: np.ndarray) -> Any:
    """An array of numpy's times or durations; of objects for a zone or for times of day."""
    if not isinstance(column, TimeColumn):
        return as_durations(counts)
    times = pd.Series(as_times(counts).ravel())
    if column.cells == "time" or ("%" in column.cells and dates.is_clock(column.cells)):
        times = times.dt.time
    elif column.zone:
        times = localised(times, column.zone)
    return times.to_numpy().reshape(counts.shape)
