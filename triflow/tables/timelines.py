"""Let later layers see the parts of a time as one, through waves of many periods."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from triflow.columns import ColumnType, Mixed
from triflow.tables.privacy.headings import Heading
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.schema import Schema
from triflow.tables.schema.times import TimeColumn

_FIELDS = {"year": 365.25, "month": 365.25 / 12, "day": 1.0, "hour": 1 / 24}  # in days


def calendar_columns(schema: Schema) -> dict[Any, float]:
    """Columns of whole numbers that spell out a date, each with its length in days."""
    found = {
        word: name
        for name, column in schema.columns.items()
        for word in Heading.of(name).words[:1]
        if Heading.of(name).words == (word,)
        and isinstance(column, NumberColumn)
        and column.decimals == 0
    }
    if not {"month", "day"} <= found.keys():
        return {}
    return {found[word]: days for word, days in _FIELDS.items() if word in found}


def with_timelines(survey: Survey, types: dict[int, ColumnType]) -> dict[int, ColumnType]:
    """The waves are features of a time's last part in the flow."""
    types, rows = dict(types), int(survey.sample.training.sum())
    for lengths in _times(survey):
        mixed = {part: own for part in lengths if isinstance(own := types.get(part), Mixed)}
        if not mixed or any(own.has_base for own in mixed.values()):  # it is near another time
            continue
        last, first = max(mixed, key=lambda part: mixed[part].column), next(iter(mixed))
        days = (np.nanmax(survey.values[first]) - np.nanmin(survey.values[first]) + 1) * lengths[
            first
        ]
        # Beside the year and the day come waves from twice the whole span down to some 64 rows.
        shortest, count = (
            days / min(max(rows / 64, 2), 512),
            min(math.isqrt(rows) // 4, 64),
        )
        if last >= survey.first and days > 0:
            types[last] = dataclasses.replace(
                mixed[last],
                timeline=[(own.column, lengths[part]) for part, own in mixed.items()],
                periods=[365.25, 1.0, 0.5, *np.geomspace(2 * days, shortest, count).tolist()],
            )
    return types


def _times(survey: Survey) -> Iterator[dict[int, float]]:
    """The parts of each, with their lengths in days."""
    schema = survey.schema
    yield {schema.parts[name][0]: days for name, days in calendar_columns(schema).items()}
    for name, time in schema.columns.items():
        if isinstance(time, TimeColumn) and time.calendar != "moment":
            period = _FIELDS["month"] if time.is_monthly else float(time.lengths()[0][0] / 86_400)
            span = schema.parts[name][bool(time.sentinels) :]
            yield dict(zip(span, [period, 1.0, 1 / 86_400e6], strict=False))
