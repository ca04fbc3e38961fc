"""The ways in which a column can serve as the key of a lookup.

A key sorts the rows into codes, and a lookup has an entry for each code. A category is a key as it
is, and so is a number whose values repeat. A time offers several keys: its year, its month and
other fields of the calendar, its date, and itself. ``lookup.py`` tries them in turn.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.rules.kinds.states import States
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import observed
from triflow.tables.rules.survey import DAY, SECONDS, Quantity, Survey

NO_CODE = -1
_MOST_STATES = 20_000  # A model file lists the states of each lookup.
_MOST_DATES = 200_000  # Over five centuries of days would take too long to list.
_TWO_YEARS_IN_DAYS, _TWO_YEARS_IN_MONTHS = 730, 24


class Key(NamedTuple):
    """A reading of a column as codes, each of which can have an entry in a lookup.

    Attributes:
        source: The name of the column.
        states: The intervals into which its values are sorted.
        codes: The code of each state, or ``NO_CODE``. All Mays, for instance, share one code.
        numbers: For a field of the calendar, the number that each code stands for, such as 5.
    """

    source: Any
    states: States
    codes: np.ndarray
    numbers: np.ndarray | None = None

    def at(self, values: np.ndarray) -> np.ndarray:
        """Give the code ``(n,)`` of each row of the parts ``(parts, n)``."""
        return self.codes[self.states.at(values)]


def keys_of(survey: Survey, name: Any) -> Iterator[Key]:
    """Yield a column's keys. Coarse ones come first, as they also serve for dates not yet seen."""
    for part in survey.spans[name]:
        levels = survey.category_counts[part]
        if levels > 1 and part not in survey.hidden:
            codes = np.arange(levels + 1)
            codes[codes == survey.parts[part].pool] = NO_CODE
            yield Key(name, States.of_codes(part, levels), codes)
    quantity = survey.usable.get(name)
    if not quantity or survey.schema.columns[name].is_categorical:
        return
    terms = quantity.in_parts.terms
    if quantity.is_time:
        yield from _calendar_keys(name, quantity)
        clock = Linear({part: length for part, length in terms.items() if length < DAY})
        date = Linear(terms) - clock
        # The parts with units below a day are the time of day, unless they count on past one day.
        if clock.terms and not quantity.is_monthly and np.nanmax(clock.at(survey.values)) < DAY:
            hours = np.arange(25.0)
            yield from _field_key(name, clock, hours * SECONDS["hour"], hours)
        if clock.terms and date.terms:
            yield from _value_key(survey, name, date)
    yield from _value_key(survey, name, Linear(terms))


def _value_key(survey: Survey, name: Any, key: Linear) -> Iterator[Key]:
    """Yield a key with a code for each value, if most rows have a value that repeats often."""
    key *= key.scale
    distinct, rows = np.unique(observed(key.at(survey.values)), return_counts=True)
    repeats = rows[rows >= FEWEST_PERSONS].sum() >= rows.sum() / 2
    if repeats and len(distinct) < _MOST_STATES:
        # Every second state is one value, or missing. The gaps between them get no code.
        edges = np.ravel([distinct, np.nextafter(distinct, np.inf)], "F")
        states = States(key, edges)
        codes = np.full(states.size, NO_CODE)
        codes[1::2] = np.arange(len(distinct) + 1)
        yield Key(name, states, codes)


def _calendar_keys(name: Any, time: Quantity) -> Iterator[Key]:
    """Yield keys such as the year and the month. They reach two years or more beyond the rows."""
    if time.is_monthly:
        dtype, period, margin = "datetime64[M]", 1.0, _TWO_YEARS_IN_MONTHS
    else:
        dtype, period, margin = "datetime64[D]", DAY, _TWO_YEARS_IN_DAYS
    # The ends are rounded outwards, so that neither gives away a row's date.
    blocks = observed(time.values) // (period * margin)
    periods = np.arange((blocks.min() - 1) * margin, (blocks.max() + 2) * margin)
    if len(periods) >= _MOST_DATES:
        return
    dates = pd.DatetimeIndex(periods.astype(int).astype(dtype).astype("datetime64[s]"))
    fields = [dates.year, dates.quarter, dates.month, 12 * dates.year + dates.month]
    if not time.is_monthly:
        fields += [dates.day_of_week, dates.day, dates.isocalendar().week, dates.day_of_year]
    for field in fields:
        yield from _field_key(name, time.in_parts, periods * period, np.asarray(field, float))


def _field_key(name: Any, key: Linear, starts: np.ndarray, field: np.ndarray) -> Iterator[Key]:
    """Yield a key with a code for each value of a field, such as the month, unless it is too long.

    The field is ``field[i]`` from ``starts[i]`` to ``starts[i + 1]``. Outside, a row has no code.
    """
    changes = np.flatnonzero(np.diff(field[:-1], prepend=np.nan))
    if len(changes) < _MOST_STATES:
        numbers, codes = np.unique(field[changes], return_inverse=True)
        states = States(key, starts[[*changes, -1]])
        yield Key(name, states, np.r_[NO_CODE, codes, NO_CODE, NO_CODE], numbers)
