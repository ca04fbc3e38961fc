"""Choose the periodic features through which later layers see a whole time.

The flow models a time as several columns, its *parts*, such as a week, a day and a clock. The last
of them is wrapped as ``Timed``, which gives later layers *waves*: a sine and a cosine of the whole
time, for the year, the day, and many periods within the data's span.
``design.py`` calls this once all parts have their types.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from triflow.columns import ColumnType
from triflow.tables.privacy.headings import Heading
from triflow.tables.rules.applying.timed import Timed
from triflow.tables.rules.applying.wrapper import mixed_of, relations_of
from triflow.tables.schema.clocks import DAY
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.schema import Schema
from triflow.tables.schema.times import TimeColumn

if TYPE_CHECKING:
    from triflow.tables.rules.survey import Survey

# All lengths are in days.
_YEAR = 365.25
_FIELDS = {"year": _YEAR, "month": _YEAR / 12, "day": 1.0, "hour": 1 / 24}
_NATURAL_PERIODS = (_YEAR, 1.0, 0.5)
_SECONDS_A_DAY = 86_400
# A wave that spans few rows could only fit their noise, and each wave costs every later layer time.
_ROWS_A_WAVE = 64
_FEWEST_CYCLES, _MOST_CYCLES = 2, 512  # The shortest wave fits so many times into the span.
_MOST_WAVES = 64


def calendar_columns(schema: Schema) -> dict[Any, float]:
    """Find integer columns named year, month, day and hour, and give their units in days."""
    names = {
        Heading.of(name).words: name
        for name, column in schema.columns.items()
        if isinstance(column, NumberColumn) and column.decimals == 0
    }
    if not {("month",), ("day",)} <= names.keys():
        return {}
    return {names[(word,)]: days for word, days in _FIELDS.items() if (word,) in names}


def with_timelines(survey: "Survey", types: dict[int, ColumnType]) -> dict[int, ColumnType]:
    """Give the types by part, with the last part of each new time wrapped in its waves."""
    types = dict(types)
    rows = int(survey.sample.training.sum())
    for lengths in _part_lengths(survey.schema):
        mixed = {part: mixed_of(types[part]) for part in lengths if part in types}
        columns = {part: inner.column for part, inner in mixed.items() if inner}
        relations = filter(None, (relations_of(types[part]) for part in columns))
        # A time that is modelled as a distance from another needs no waves, as the other has them.
        if not columns or any(related.has_base for related in relations):
            continue
        coarsest = next(iter(columns))
        last = max(columns, key=columns.__getitem__)
        values = survey.values[coarsest]
        span = (np.nanmax(values) - np.nanmin(values) + 1) * lengths[coarsest]
        if last >= survey.first_new and span > 0:
            timeline = [(column, lengths[part]) for part, column in columns.items()]
            types[last] = Timed(types[last], timeline, _periods(span, rows))
    return types


def _periods(span: float, rows: int) -> list[float]:
    """Give the natural periods, and others from twice the span down to what the rows can show."""
    cycles = min(max(rows / _ROWS_A_WAVE, _FEWEST_CYCLES), _MOST_CYCLES)
    count = min(math.isqrt(rows) // 4, _MOST_WAVES)
    return [*_NATURAL_PERIODS, *np.geomspace(2 * span, span / cycles, count).tolist()]


def _part_lengths(schema: Schema) -> Iterator[dict[int, float]]:
    """Yield for each time its parts, the coarsest first, each with its unit in days.

    Columns such as year, month and day together count as one time, which comes first.
    """
    yield {schema.parts[name][0]: days for name, days in calendar_columns(schema).items()}
    for name, time in schema.columns.items():
        if isinstance(time, TimeColumn) and time.calendar != "moment":
            (period_seconds, *_), _ = time.lengths()
            period = _FIELDS["month"] if time.is_monthly else float(period_seconds / _SECONDS_A_DAY)
            parts = schema.parts[name][time.calendar_parts]
            yield dict(zip(parts, [period, 1.0, 1 / DAY], strict=True))
