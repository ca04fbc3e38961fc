"""Decide what part each column of a series plays. No layer is fitted here."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow import checks
from triflow.rows import FEWEST_ROWS
from triflow.series.clock import Clock
from triflow.series.courses import GRID_TOLERANCE, Courses, Sorted, column_of, unused_name
from triflow.series.design import Design, as_context, first_rows
from triflow.series.lags import Lags
from triflow.series.numbers import MOST_NUMBERS
from triflow.series.units import NumberCodec, Units, cell_values, is_number
from triflow.tables import dtypes
from triflow.tables.kinds import IGNORE, Kind
from triflow.tables.privacy.people import find_people
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.schema.contexts import ContextCodec
from triflow.tables.schema.guessing import infer_schema
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema, check_frame

_FEWEST_TIMES = 20
_LONG_COURSE = 36  # Many courses with a smaller median length are a panel.
_FEWEST_CYCLES = 1.9  # Two years of rows span a little less than two years.
_LEAST_FILLED = 0.5  # A series is regular if at least this share of its slots have a row.


class Plan(NamedTuple):
    """A design that lacks only the cells' table, and the training rows as it sorts them.

    Attributes:
        frame: The rows, with any gaps.
        cells: The names of the cells' columns.
        persons: The person behind each row ``(n,)``, as far as privacy goes.
    """

    design: Design
    frame: pd.DataFrame
    rows: Sorted
    courses: Courses
    cells: list[Any]
    persons: np.ndarray


def plan_series(
    frame: pd.DataFrame, context: Any, time: Any, key: Any, kinds: Mapping[Any, Kind | str]
) -> Plan:
    """Sort the rows, and divide the columns into constants, numbers and cells."""
    checks.check_count(len(frame), "the number of rows", _FEWEST_TIMES)
    if time is not None and time == key:
        raise ValueError(f"time and groups both name {time!r}")
    if frame.index.nlevels > 1 and time is None and key is None:
        raise ValueError(
            f"x has the index {[*frame.index.names]}; name its levels in time and groups"
        )
    clock = None
    if time is not None:
        clock = Clock.fitted(time, column_of(frame, time, "time", "x"), kinds.get(time))
    rows = Sorted.of(frame, clock, key, "x")
    lengths = np.bincount(rows.courses)
    if np.sum(lengths - 1) < FEWEST_ROWS:
        raise ValueError(
            "hardly any row follows another in its group; check groups, or use fit_table"
        )
    is_panel = len(lengths) >= FEWEST_ROWS and bool(np.median(lengths) < _LONG_COURSE)
    rows.check_times_differ(frame, may_repeat=is_panel)
    usual_gap, is_regular = _spacing(rows.gaps)
    step = usual_gap if is_regular and not is_panel else None
    courses = Courses.of(rows, step, frame)

    # A few series are taken for things, such as stations, whose values need no hiding.
    persons = courses.of_slots[courses.slots] if len(lengths) >= FEWEST_PERSONS else courses.slots
    others = frame.drop(columns=[time, key], errors="ignore")
    known = None if context is None else as_context(context)
    for name in kinds:
        if name not in (time, *others.columns, *(() if known is None else known.columns)):
            raise ValueError(f"kinds names {name!r}, which is not among {[*others.columns]}")
    schema, parts = _infer(others, kinds, persons, "x")
    constants = _constant_columns(others[[*schema.columns]], rows)
    changing = [name for name in schema.columns if name not in constants]
    dates = [name for name in changing if schema.columns[name].kind == "time"]
    if dates and time is None and dates[0] not in kinds:
        raise ValueError(
            f"column {dates[0]!r} holds times; pass time={dates[0]!r}, or declare it in kinds"
        )
    if not changing and not is_panel:
        raise ValueError("no column changes within a series, so there is nothing to forecast")
    numbers = [n for n in changing if not is_panel and is_number(schema.columns[n], frame[n], rows)]
    if len(numbers) > MOST_NUMBERS:
        raise ValueError(
            f"x has {len(numbers):,} columns of numbers, and at most {MOST_NUMBERS} work; stack "
            "them into fewer columns, and pass groups"
        )

    gap = None if step else unused_name("(gap)", frame)
    columns = [
        name
        for name in frame.index.names
        if name is not None and name in (key, time) and name not in frame
    ]
    columns += [name for name in frame.columns if name in (key, time, *schema.columns)]
    design = Design(columns, clock, key, is_panel, step, gap, usual_gap)
    changes: dict[str, Any] = {}
    if constants:
        codec = ContextCodec.fitted(*_part_of(schema, parts, constants), first_rows(frame, rows))
        changes["constants"] = dataclasses.replace(codec, lenient=True)
    if known is not None:
        if len(known) != len(frame):
            raise ValueError(
                f"context has {len(known):,} rows, and needs {len(frame):,}, one a row"
            )
        changes["known"] = ContextCodec.fitted(*_infer(known, kinds, persons, "context"), known)
    if numbers:
        changes["numbers"] = _number_codec(*_part_of(schema, parts, numbers), frame, courses)
    if not is_panel:
        changes["lags"] = _lags(_part_of(schema, parts, changing)[0], frame, courses, step)
    design = dataclasses.replace(design, **changes)
    design = dataclasses.replace(design, cycles=_cycles(design, rows.ticks))
    cells = [name for name in (*changing, gap) if name is not None and name not in numbers]
    return Plan(design, design.with_gaps(frame, rows), rows, courses, cells, persons)


def _spacing(gaps: np.ndarray) -> tuple[float, bool]:
    """Give the commonest positive gap, and tell whether the times lie on a grid of that step."""
    gaps = gaps[gaps > 0]
    if not len(gaps):
        raise ValueError("time never changes within a group; check time and groups")
    # Unrounded times, such as years in twelfths, have gaps that differ in their last digits.
    _, kinds, counts = np.unique(gaps.astype(np.float32), False, True, True)
    commonest = np.sort(gaps[counts[kinds] == counts.max()])
    usual = float(commonest[len(commonest) // 2])
    steps = gaps / usual
    is_on_grid = np.allclose(steps, steps.round().clip(1), rtol=0, atol=GRID_TOLERANCE)
    return usual, is_on_grid and bool(steps.mean() <= 1 / _LEAST_FILLED)


def _infer(
    frame: pd.DataFrame, kinds: Mapping[Any, Kind | str], persons: np.ndarray, argument: str
) -> tuple[Schema, list[Part]]:
    """Fit a frame's columns as a table's are. Numbered columns of numbers identify nobody."""
    check_frame(frame, argument)
    kinds = kinds_for(frame, kinds)
    people = find_people(frame, [name for name in kinds if kinds[name] != IGNORE], persons)
    return infer_schema(frame, kinds, people)


def kinds_for(frame: pd.DataFrame, kinds: Mapping[Any, Kind | str]) -> dict[Any, Kind | str]:
    """Give the declared kinds of a frame's columns. Those of an array are numbers."""
    numbered = [
        name
        for name, dtype in frame.dtypes.items()
        if isinstance(name, int) and dtype.kind in "fiu"
    ]
    declared = {name: kind for name, kind in kinds.items() if name in frame.columns}
    return dict.fromkeys(numbered, "number") | declared


def _part_of(schema: Schema, parts: list[Part], names: list[Any]) -> tuple[Schema, list[Part]]:
    """Give the schema and the parts of some columns."""
    arrow_types = {name: kind for name, kind in schema.arrow_types.items() if name in names}
    columns = {name: schema.columns[name] for name in names}
    return Schema(columns, {}, arrow_types), [
        parts[k] for name in names for k in schema.parts[name]
    ]


def _constant_columns(frame: pd.DataFrame, rows: Sorted) -> list[Any]:
    """List the columns that never change within a course, if there are several courses."""
    goes_on = np.diff(rows.courses) == 0
    constants = []
    for name, cells in frame.items():
        codes, _ = pd.factorize(dtypes.plain(cells))
        if len(rows.keys) > 1 and not np.diff(codes[rows.order])[goes_on].any():
            constants.append(name)
    return constants


def _number_codec(
    schema: Schema, parts: list[Part], frame: pd.DataFrame, courses: Courses
) -> NumberCodec:
    values = courses.spread(cell_values(schema, frame, "x"))
    goes_on = courses.slots_left > 0
    return NumberCodec(
        schema, [Units.fitted(*pair, goes_on) for pair in zip(values.T, parts, strict=True)]
    )


def _lags(schema: Schema, frame: pd.DataFrame, courses: Courses, step: float | None) -> Lags:
    """Search all columns, with categories by their codes. Only a regular series has seasons."""
    values = courses.spread(schema.encode(frame).T)
    lags = Lags.found(np.split(values, courses.starts[1:]))
    return lags if step else lags._replace(seasons=())


def _cycles(design: Design, ticks: np.ndarray) -> list[float]:
    """List the periods that the times can resolve, and that they cover at least twice.

    Without times, the phase of a history would be unknown.
    """
    if design.clock is None:
        return []
    periods = {*design.clock.cycles, *(season * design.usual_gap for season in design.lags.seasons)}
    return sorted(p for p in periods if 2 * design.usual_gap <= p <= np.ptp(ticks) / _FEWEST_CYCLES)
