"""Times and durations as float64 counts of microseconds, for the ranges and laws in ``queries/``.

A time is on the wall clock of its column, and counts from 1970. The inverse of ``as_times`` is
``times.as_microseconds``.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import dates
from triflow.tables.schema.clocks import EPOCH, localised
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import as_floats
from triflow.tables.schema.times import PYTHON_RANGE, TimeColumn

_LAST_TIME = np.datetime64(PYTHON_RANGE[1], "us")  # As a float64 it rounds into the year 10000.


def from_cells(column: Column, cells: pd.Series) -> np.ndarray:
    """Count the microseconds ``(n,)`` in n cells that a user has written for this column."""
    if isinstance(column, TimeColumn):
        return column.positions(cells)
    if types.is_numeric_dtype(cells) and cells.fillna(0).any():
        raise TypeError(f"column {column.name!r} holds durations, which need a unit: '90 min'")
    return as_floats(cells, column.name, column.dtype)


def as_durations(counts: np.ndarray) -> np.ndarray:
    """Round counts of any shape to ``timedelta64[us]``. NaN becomes NaT."""
    return counts.round().astype("timedelta64[us]")


def as_times(counts: np.ndarray) -> np.ndarray:
    """Round counts of any shape to ``datetime64[us]``. NaN becomes NaT."""
    return np.minimum(EPOCH + as_durations(counts), _LAST_TIME)


def as_results(column: Column, counts: np.ndarray) -> Any:
    """Give counts of any shape as numpy's times or durations, or as objects where those fail.

    numpy has no type for a time of day, or for a time with a zone.
    """
    if not isinstance(column, TimeColumn):
        return as_durations(counts)
    times = pd.Series(as_times(counts).ravel())
    if column.cells == "time" or ("%" in column.cells and dates.is_clock(column.cells)):
        times = times.dt.time
    elif column.zone:
        times = localised(times, column.zone)
    return times.to_numpy().reshape(counts.shape)
