"""Give a column another form, where its rules need that."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.categories import fit_categories
from triflow.tables.column_types import MOST_LOGITS
from triflow.tables.columns import Column
from triflow.tables.numbers import NumberColumn
from triflow.tables.parts import Part
from triflow.tables.rules.kinds import Formula, Near, Pairs
from triflow.tables.rules.pairs import has_gaps
from triflow.tables.rules.search import Search
from triflow.tables.times import TimeColumn


def recoded(
    search: Search, frame: pd.DataFrame, declared: Any
) -> dict[Any, tuple[Column, list[Part]]]:
    """Times that are counted from another, and numbers that turn out to be codes.

    A number's relations can leave it only a range, so one with barred values among the allowed
    ones becomes a category, unless its kind is ``declared``.
    """
    survey, found = search.survey, {}
    columns = survey.schema.columns
    calendars = {
        rule.target: rule.calendar
        for rule in search.of_kind(Near)
        if getattr(columns[rule.target], "calendar", None) == "week"
    }
    for rule in search.of_kind(Formula):
        calendars[rule.target] = (
            "moment" if len(survey.quantities[rule.target].linear.terms) > 1 else None
        )
    for name, calendar in calendars.items():
        if isinstance(time := columns[name], TimeColumn) and calendar not in (None, time.calendar):
            time = dataclasses.replace(time, calendar=calendar)  # type: ignore[arg-type]
            found[name] = time, time.parts(time.wall_clock(dtypes.plain(frame[name]).dropna()))
    counted = {
        n
        for rule in search.rules
        if not isinstance(rule, Pairs) and hasattr(rule, "linear")
        for n in rule.names(survey)
    }
    for pairs in search.of_kind(Pairs):
        for side, (name, part) in enumerate(
            zip(pairs.names(survey), pairs.parts(survey), strict=True)
        ):
            values = survey.values[part]
            listed = (
                len(np.unique(values[~np.isnan(values)]))
                == pairs.sides[side].count - 1
                <= MOST_LOGITS
            )
            free = survey.is_new(name) and name not in declared and name not in counted
            if (
                isinstance(columns[name], NumberColumn)
                and listed
                and free
                and has_gaps(pairs, side)
            ):
                found[name] = fit_categories(name, dtypes.plain(frame[name]), None, False, None)  # type: ignore[assignment]
    return found  # type: ignore[return-value]
