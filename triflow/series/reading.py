"""Read the rows that a fitted model is asked about."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.series.courses import Courses, Sorted, with_labels
from triflow.series.design import Design, Record, as_context


class Read(NamedTuple):
    """A user's rows, as they came and as arrays.

    Attributes:
        frame: The rows, with any gaps.
        key: The name of their column of groups, if they have one.
        ahead: The context ``(courses, steps, g)`` of a forecast.
    """

    frame: pd.DataFrame
    key: Any
    rows: Sorted
    record: Record
    ahead: np.ndarray


def read(
    design: Design, frame: pd.DataFrame, context: Any, groups: Any, argument: str, steps: int = 0
) -> Read:
    """Check and encode rows. With ``steps``, they are the history of a forecast."""
    has_key = design.key is not None and design.key in (*frame.columns, *frame.index.names)
    frame, key = with_labels(frame, design.key if groups is None and has_key else groups)
    is_numbered = all(isinstance(name, int) for name in frame.columns.drop(key, errors="ignore"))
    names = [name for name in design.columns if name != design.key]
    if is_numbered and not design.clock:
        width = frame.columns.size - (key is not None)
        if width != len(names):
            raise ValueError(f"{argument} has {width} columns, and the model has {len(names)}")
        if {*names} != {*frame.columns} - {key}:
            frame = frame.rename(columns=dict(enumerate(names)))

    rows = Sorted.of(frame, design.clock, key, argument)
    if not design.is_panel:
        rows.check_times_differ(frame)
    courses = Courses.of(rows, design.step, frame)
    count = len(courses.lengths)
    ahead = np.empty((count, steps, 0))
    if steps:
        _check_length(design, rows, courses, key)
        if design.known and context is not None:
            context, ahead = _split_context(design, as_context(context), len(frame), count, steps)
    frame = design.with_gaps(frame, rows)
    return Read(frame, key, rows, design.record(frame, rows, courses, context, argument), ahead)


def _check_length(design: Design, rows: Sorted, courses: Courses, key: Any) -> None:
    """Refuse a history that does not reach back to the longest lag. A panel needs only one row."""
    needed = 1 if design.is_panel else max(design.lags.lags)
    shortest = courses.lengths.argmin()
    if courses.lengths[shortest] < needed:
        whose = "" if key is None else f" of {rows.keys.tolist()[shortest]!r}"
        raise ValueError(
            f"the history{whose} is too short: its length is {courses.lengths[shortest]}, and "
            f"the model looks back {needed} steps; give more rows, or leave that series out"
        )


def _split_context(
    design: Design, context: pd.DataFrame, rows: int, courses: int, steps: int
) -> tuple[pd.DataFrame, np.ndarray]:
    """Give the history's context, and the features ``(courses, steps, g)`` of the future's."""
    if len(context) != rows + courses * steps:
        raise ValueError(
            f"context has {len(context):,} rows, and needs {rows + courses * steps:,}: those of "
            f"the history, and then {steps:,} more for each series"
        )
    ahead = design.encode_known(context.iloc[rows:], courses * steps)
    return context.iloc[:rows], ahead.reshape(courses, steps, -1)
