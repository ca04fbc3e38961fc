"""Give a column another form, where its rules need that."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.margins.column_types import MOST_LOGITS
from triflow.tables.privacy.persons import Persons
from triflow.tables.rules.kinds import Formula, Near, Order, Pairs
from triflow.tables.rules.pairs import has_gaps
from triflow.tables.rules.search import Search
from triflow.tables.schema import dtypes
from triflow.tables.schema.categories import fit_categories
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.parts import Part
from triflow.tables.schema.times import TimeColumn


def recoded(
    search: Search, frame: pd.DataFrame, settled: Collection[Any]
) -> dict[Any, tuple[Column, list[Part]]]:
    """Times that are counted from another, and numbers that turn out to be codes."""
    found: dict[Any, tuple[Column, list[Part]]] = {}
    for name, calendar in _calendars(search).items():
        time = search.survey.schema.columns[name]
        if isinstance(time, TimeColumn) and time.calendar not in (calendar, "moment"):
            time = dataclasses.replace(time, calendar=calendar)
            found[name] = time, time.parts(time.wall_clock(dtypes.plain(frame[name]).dropna()))
    for name in {*_codes(search)} - {*settled}:
        found[name] = fit_categories(name, dtypes.plain(frame[name]), None, False, Persons())
    return found


def _calendars(search: Search) -> dict[Any, str]:
    """A formula needs its column in one part."""
    near = {
        own.target: own.calendar
        for own in search.of_kind(Near)
        if own.calendar in ("day", "moment")
    }
    targets = (own.target for own in search.of_kind(Formula))
    return {name: str(calendar) for name, calendar in near.items()} | {
        name: "moment" for name in targets if len(search.survey.quantities[name].linear.terms) > 1
    }


def _codes(search: Search) -> Iterator[Any]:
    """A number can be left only a range, so one with barred values among allowed ones is a code."""
    survey = search.survey
    sums = [rule for rule in search.rules if isinstance(rule, Order | Formula | Near)]
    counted = {name for rule in sums for name in rule.names(survey)}
    for pairs in search.of_kind(Pairs):
        for side, part in enumerate(pairs.parts(survey)):
            name, values = survey.owner[part], survey.values[part]
            if name in counted or not isinstance(survey.schema.columns[name], NumberColumn):
                continue
            count = len(np.unique(values[~np.isnan(values)]))
            listed = count == pairs.sides[side].size - 1 <= MOST_LOGITS
            if listed and survey.is_new(name) and has_gaps(pairs, side):
                yield name
