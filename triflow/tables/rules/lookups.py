"""Find parts that follow from a category, a code or a date."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables.rules.kinds import Bins, Lookup
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import EVIDENCE, Survey
from triflow.tables.rules.wording import SECONDS
from triflow.tables.schema.text import FEWEST_PERSONS

_FIRST_ROWS = 200
_MOST_EDGES = 20_000
_DAY, _HOUR = SECONDS["day"], SECONDS["hour"]


class Key(NamedTuple):
    """A way to read a column.

    Attributes:
        codes: For each of the bins' states, the code that entries are kept by, or -1 for none.
        numbers: For a field of the calendar, the number that each code stands for.
    """

    source: Any
    bins: Bins
    codes: np.ndarray
    numbers: np.ndarray | None = None


def keys_of(survey: Survey, name: Any) -> Iterator[Key]:
    """The coarser ones first, as they also serve for dates that were not seen."""
    for part in survey.schema.parts[name]:
        if (levels := survey.parts[part].levels or 0) > 1 and part not in survey.hidden:
            codes = np.arange(levels + 1)
            yield Key(
                name,
                Bins.of_codes(part, levels),
                np.where(codes == survey.parts[part].pool, -1, codes),
            )
    own = survey.usable.get(name)
    if not own or (survey.parts[survey.schema.parts[name][0]].levels and not own.is_time):
        return
    if own.is_time:
        yield from _calendar_keys(survey, name)
        days = {part: factor for part, factor in own.linear.terms.items() if factor >= _DAY}
        if days and len(days) < len(own.linear.terms):
            yield from _repeated(survey, name, Linear(days))
    yield from _repeated(survey, name, Linear(own.linear.terms))


def find_lookups(
    survey: Survey, key: Key, targets: list[int], declared: bool = False
) -> list[Lookup]:
    """A code gets an entry only if five persons hold it, or that would copy one."""
    codes, count = key.codes[key.bins.at(survey.values)], key.codes.max() + 1
    rows = np.flatnonzero(codes >= 0)
    example = np.zeros(count, dtype=int)
    example[codes[rows]] = rows

    def agreeing(parts: np.ndarray, rows: np.ndarray) -> np.ndarray:
        own, theirs = (survey.values[np.ix_(parts, r)] for r in (rows, example[codes[rows]]))
        return parts[((own == theirs) | (np.isnan(own) & np.isnan(theirs))).all(1)]

    parts = np.array(targets, dtype=int)
    if not declared and not len(parts := agreeing(agreeing(parts, rows[:_FIRST_ROWS]), rows)):
        return []
    holders, lookups = survey.persons.count(codes, count), []
    shared = holders >= FEWEST_PERSONS
    for part in parts.tolist():
        entries, listed = survey.values[part, example], shared
        if declared:
            entries = _commonest(codes[rows], survey.values[part, rows], entries)
        shift = None if key.numbers is None else (entries - key.numbers)[holders > 0]
        if (
            shift is not None
            and len(shift) > 1
            and np.ptp(shift) == 0
            and not survey.parts[part].levels
        ):
            entries, listed = key.numbers + shift[0], np.ones(count, dtype=bool)  # the field itself
        outcomes = np.unique(entries[listed], return_inverse=True)[1]
        repeats = np.bincount(outcomes, (holders[listed] - 1).clip(0), 1)
        evidence = repeats.sum() - repeats.max()
        if declared or evidence >= EVIDENCE:
            unused = (holders == 0) & (key.numbers is None)  # as missing is, in a full column
            entries, listed = np.append(entries, 0), np.append(listed | unused, False)
            lookups.append(
                Lookup(
                    part,
                    key.source,
                    key.bins,
                    entries[key.codes],
                    listed[key.codes],
                    evidence=evidence,
                )
            )
    return lookups


def _commonest(codes: np.ndarray, values: np.ndarray, entries: np.ndarray) -> np.ndarray:
    counts = pd.DataFrame({"code": codes, "value": values}).value_counts(dropna=False)
    found = counts.index.to_frame(index=False).drop_duplicates("code")
    entries[found.code] = found.value
    return entries


def _repeated(survey: Survey, name: Any, linear: Linear) -> Iterator[Key]:
    """Each value by itself, if most rows share theirs with several others."""
    linear = linear * linear.scale
    values = linear.at(survey.values)
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if counts[counts >= FEWEST_PERSONS].sum() >= counts.sum() / 2 and len(distinct) < _MOST_EDGES:
        edges = np.stack([distinct, np.nextafter(distinct, np.inf)], 1).ravel()
        codes = np.full(len(edges) + 2, -1)
        codes[1::2] = np.arange(len(distinct) + 1)
        yield Key(name, Bins(linear, edges), codes)


def _calendar_keys(survey: Survey, name: Any) -> Iterator[Key]:
    """The year, the month and the like, for two years or more around the rows; and the hour."""
    own = survey.quantities[name]
    monthly = own.family[0]
    unit = Fraction(1 if monthly else _DAY)
    low, high = (int(end(own.values) // unit) for end in (np.nanmin, np.nanmax))
    margin = 24 if monthly else 730  # rounded outwards, so that no end is a row's date
    counts = np.arange((low // margin - 1) * margin, (high // margin + 2) * margin)
    if len(counts) < 10 * _MOST_EDGES:
        dates = pd.DatetimeIndex(counts.astype("M8[M]" if monthly else "M8[D]").astype("M8[s]"))
        fields = [dates.year, dates.quarter, dates.month, 12 * dates.year + dates.month]
        if not monthly:
            fields += [dates.day_of_week, dates.day, dates.isocalendar().week, dates.day_of_year]
        for field in fields:
            yield from _stepped(name, own.linear, counts * float(unit), np.asarray(field, float))
    clock = Linear({part: factor for part, factor in own.linear.terms.items() if factor < _DAY})
    if not monthly and clock.terms and np.nanmax(clock.at(survey.values)) < _DAY:
        yield from _stepped(name, clock, np.arange(25.0) * _HOUR, np.arange(25.0))


def _stepped(name: Any, key: Linear, starts: np.ndarray, field: np.ndarray) -> Iterator[Key]:
    """``field`` has a value from each start on. From the last on, nothing is known."""
    changes = np.flatnonzero(np.diff(field[:-1], prepend=np.nan) != 0)
    numbers, codes = np.unique(field[changes], return_inverse=True)
    if len(changes) < _MOST_EDGES:
        edges = np.append(starts[changes], starts[-1])
        yield Key(name, Bins(key, edges), np.r_[-1, codes, -1, -1], numbers)
