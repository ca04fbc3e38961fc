"""Decide what each column of a data frame is."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables import dtypes
from triflow.tables.io import dates, text
from triflow.tables.kinds import MOST_COLUMNS, Category, Kind, Number, Time, as_kind
from triflow.tables.privacy import headings
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.people import People
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.categories import MOST_CATEGORIES, fit_categories
from triflow.tables.schema.columns import Column
from triflow.tables.schema.integers import are_long, fit_long_integers
from triflow.tables.schema.numbers import fit_numbers
from triflow.tables.schema.parts import Part
from triflow.tables.schema.times import as_digits, fit_times

IGNORED = "ignored"
_FREE_TEXT = "an identifier or free text"


class Inferred(NamedTuple):
    """The columns to model, all their parts, and why the others are left out."""

    columns: list[Column]
    parts: list[Part]
    left_out: dict[Any, str]


def check_frame(frame: pd.DataFrame, name: str) -> None:
    """Refuse what is no data frame with distinct, plain column names."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"{name} must be a pandas DataFrame or the like, not {type(frame).__name__}"
        )
    if not 0 < frame.shape[1] <= MOST_COLUMNS:
        raise ValueError(f"{name} has {frame.shape[1]:,} columns; from 1 to {MOST_COLUMNS:,} work")
    for column in frame.columns[frame.columns.duplicated()]:
        raise ValueError(f"{name} has two columns named {column!r}; rename one")
    for column in frame.columns.tolist():
        if not isinstance(column, str | int):
            raise TypeError(f"a column's name must be text or a whole number, not {column!r}")


def infer(frame: pd.DataFrame, kinds: Mapping[Any, Kind | str], people: People) -> Inferred:
    """``kinds`` overrides what is inferred."""
    for name in kinds:
        if name not in frame:
            raise ValueError(f"kinds names {name!r}, which is not among {frame.columns.tolist()}")
    found = Inferred([], [], {})
    for name in frame.columns.tolist():
        cells, declared = dtypes.plain(frame[name]), name in kinds
        kind: Kind | str | None = as_kind(kinds[name], name) if declared else None
        if kind or not declared:
            dtypes.check_flat(name, cells)
            kind = kind or people.reasons.get(name) or _guess(name, cells, people.persons)
        if kind is None or isinstance(kind, str):
            found.left_out[name] = kind or IGNORED
            continue
        column: Column
        if isinstance(kind, Category) or cells.isna().all():
            order = getattr(kind, "order", None)
            column, parts = fit_categories(name, cells, order, not declared, people.persons)
            if column.levels == [column.pool] and cells.nunique() >= 10:
                found.left_out[name] = _FREE_TEXT
                continue
        elif isinstance(kind, Time):
            column, parts = fit_times(name, people.persons.without_repeats(cells), kind)
        elif kind.step != 0 and are_long(cells.dropna()):
            column, parts = fit_long_integers(name, cells, kind)
        else:
            # A value that one person repeats must not pass for one that many share, such as a cap.
            counted = people.persons.without_repeats(cells)
            column, parts = fit_numbers(name, counted, kind, dtypes.decimal_room(frame[name]))
        found.columns.append(column)
        found.parts.extend(parts)
    if not found.columns:
        raise ValueError(f"no column is left to model: {found.left_out}; declare some with kinds")
    return found


def _guess(name: Any, cells: pd.Series, persons: Persons) -> Kind | str:
    """The kind of the cells that are present, or why to leave them out."""
    cells, persons = cells.dropna(), persons.take(cells.notna().to_numpy())
    content = types.infer_dtype(cells)
    if content in ("boolean", "empty") or not len(cells):
        return Category()
    if content in ("datetime64", "datetime", "date", "time"):
        return Time()
    if content in ("integer", "floating", "mixed-integer-float", "decimal", "timedelta64"):
        return _guess_numbers(name, cells, persons)
    counts = cells.astype(str).value_counts()
    distinct = pd.Series(counts.index, dtype=object)
    if content in ("string", "mixed", "mixed-integer"):
        if content == "string" and (
            dates.is_date(distinct).all() or dates.compact_format(distinct)
        ):
            return Time()
        text.check_not_numbers(name, cells.astype(str))
    # The share of values seen once estimates the chance that the next one is new.
    once = counts.index[counts == 1]
    prose = len(once) >= 5 and np.mean([len(value) for value in once[:100]]) > 40
    unique = prose or (len(once) > 0.3 * len(cells) and len(once) >= min(10, len(cells)))
    rare = len(counts) >= 10 and counts.median() < FEWEST_PERSONS
    if (unique or (rare and content != "categorical")) and dates.resembles_dates(distinct):
        raise ValueError(
            f"column {name!r} seems to hold dates, such as {distinct[0]!r}, in a format that is "
            f"not recognised; convert it, or {dates.cure(name)}"
        )
    return _FREE_TEXT if unique else Category()


def _guess_numbers(name: Any, cells: pd.Series, persons: Persons) -> Kind | str:
    distinct = pd.Series(cells.unique())
    if cells.dtype.kind in "iuf" and not (distinct % 1).any():
        if dates.compact_format(as_digits(distinct)):
            return Time()
        if len(distinct) >= 0.9 * len(cells) and _numbers_rows(Heading.of(name), distinct):
            return "an identifier"
    # Long numbers that several persons share are codes, and those between them do not exist.
    repeated = len(distinct) <= len(persons.without_repeats(cells)) / FEWEST_PERSONS
    is_code = repeated and types.infer_dtype(cells) == "integer" and are_long(cells)
    return Category() if is_code and len(distinct) <= MOST_CATEGORIES else Number()


def _numbers_rows(heading: Heading, distinct: pd.Series) -> bool:
    """Whether distinct whole numbers are row numbers or keys, and no measurement or date."""
    if heading.is_about(headings.TIMES):
        return False
    if heading.key in headings.OPAQUE_KEYS or heading.words in (("index",), ("unnamed",)):
        return True
    dense = len(distinct) >= 18 and int(distinct.max()) - int(distinct.min()) < 2 * len(distinct)
    return dense and not heading.has(headings.MEASURES)
