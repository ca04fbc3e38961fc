"""Decide what each column of a data frame is, and fit it.

``infer_schema`` is the second step of a fit, after the search for people. A column's kind is the
one that the user declared, or else is guessed here from its cells. A column is left out if it
identifies people, or if its values are nearly all different and measure nothing.
"""

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from pandas.api import types

from triflow import checks
from triflow.observed import Readings
from triflow.tables import dtypes
from triflow.tables.io import dates, limits, text
from triflow.tables.kinds import Category, Kind, Number, Time, as_kind, how_to_declare
from triflow.tables.privacy import headings
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.identifiers import NUMBER_CONTENT, TEXT_CONTENT, UNKNOWN_KEY
from triflow.tables.privacy.made_up import Likeness
from triflow.tables.privacy.people import GROUP_KEY, People
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.privacy.profiles import are_dates
from triflow.tables.schema.categories import MOST_CATEGORIES, fit_categories
from triflow.tables.schema.clocks import as_digits
from triflow.tables.schema.columns import Column, inexact_refusal
from triflow.tables.schema.inexact import Seen
from triflow.tables.schema.integers import are_long, fit_long_integers
from triflow.tables.schema.numbers import as_floats, fit_numbers
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import IGNORED, NO_COLUMNS, Schema
from triflow.tables.schema.times import fit_times

_FREE_TEXT = "an identifier or free text"
_MANY_CATEGORIES = 10  # Fewer distinct values are categories, unless they are prose or all differ.
# The share of the cells whose value is seen once estimates how often the next value will be new
# (Good, 1953). Above this share, no list of categories would cover new rows.
_MOST_UNSEEN = 0.3
# Text is prose if so many values are seen once, and those exceed this mean length.
_FEWEST_SENTENCES, _SENTENCE_LENGTH = 5, 40
_MEASURED_SENTENCES = 100  # The mean is taken over so many.
# Whole numbers may be row numbers if this share of them are distinct. Unless the column's name says
# so, they must also fill half their range, and be so many that they would not do that by chance.
_DISTINCT_SHARE, _FEWEST_ROW_NUMBERS = 0.9, 18


class _LeftOut(Exception):
    """Raised for a column that is not to be modelled. Its message is the reason."""


def infer_schema(
    rows: pd.DataFrame | Seen,
    kinds: Mapping[Any, Kind | str],
    people: People,
    base: Schema = NO_COLUMNS,
) -> tuple[Schema, list[Part]]:
    """Fit the frame's columns, and warn of those that are left out.

    Args:
        rows: The training rows.
        kinds: The user's declarations, in place of guesses.
        people: What the search for people has found in these rows.
        base: The schema of a model that is being grown. Its columns come first, as they are.

    Returns:
        The schema, and a ``Part`` for each number that encodes one of its new columns.
    """
    seen = rows if isinstance(rows, Seen) else Seen(rows, rows)
    frame = seen.frame
    further = frame.drop(columns=[*base.columns, *base.left_out], errors="ignore")
    names = further.columns.tolist()
    for name in kinds:
        if name not in further:
            raise ValueError(f"kinds names {name!r}, which is not among {names}")

    columns, parts, left_out = {}, [], {}
    arrow_types, likenesses = dict(base.arrow_types), [*base.likenesses]
    for name in names:
        try:
            columns[name], new_parts = _fit_column(name, seen, kinds, people)
        except _LeftOut as reason:
            left_out[name] = str(reason)
            continue
        parts += new_parts
        if arrow_type := dtypes.arrow_type_of(frame[name]):
            arrow_types[name] = arrow_type
    if not columns:
        raise ValueError(f"no column is left to model: {left_out}; declare some with kinds")

    for name, why in left_out.items():
        if why != IGNORED:
            likenesses.append(Likeness.of(name, frame, why))
        if why not in (IGNORED, GROUP_KEY):
            kind = "number" if frame[name].dtype.kind in "iuf" else "category"
            warnings.warn(
                f"column {name!r} looks like {why}, and is left out; to keep it, pass "
                f"{how_to_declare(name, kind)}",
                stacklevel=2,
            )
    return Schema(base.columns | columns, base.left_out | left_out, arrow_types, likenesses), parts


def _fit_column(
    name: Any, seen: Seen, kinds: Mapping[Any, Kind | str], people: People
) -> tuple[Column, list[Part]]:
    """Fit one column by its declared or guessed kind, or raise ``_LeftOut``."""
    original = seen.frame[name]
    cells, persons, is_declared = dtypes.plain(original), people.persons, name in kinds
    kind = as_kind(kinds[name], name) if is_declared else None
    if is_declared and kind is None:
        raise _LeftOut(IGNORED)
    dtypes.check_flat(name, cells)
    if not is_declared and name in people.reasons:
        raise _LeftOut(people.reasons[name])
    present = cells.notna().to_numpy()
    if name in seen.inexact or (seen.holes_are_unknown and not present.any()):
        return _fit_inexact(name, cells, seen.readings_of(name), kind or Number(), persons)
    if not present.any() and not isinstance(kind, Category):
        kind = Category()  # A column without any value is a list of no categories.
    kind = kind or _guess_kind(name, cells[present], persons.take(present))

    if isinstance(kind, Category):
        column, parts = fit_categories(name, cells, kind.order, not is_declared, persons)
        if column.levels == [column.pool] and cells.nunique() >= _MANY_CATEGORIES:
            # Every one of its many values is rare, so only the pool would be left to model.
            raise _LeftOut(_FREE_TEXT)
        return column, parts
    # One person's repeats are dropped, or they would look like a value that many persons share.
    without_repeats = persons.without_repeats(cells)
    if isinstance(kind, Time):
        return fit_times(name, without_repeats, kind)
    if kind.step != 0 and are_long(cells[present]):
        return fit_long_integers(name, cells, kind)
    return fit_numbers(name, without_repeats, kind, dtypes.largest_decimal(original))


def _fit_inexact(
    name: Any, cells: pd.Series, readings: Readings, kind: Kind, persons: Persons
) -> tuple[Column, list[Part]]:
    """Fit a column with censored or noisy cells. Its exact ``cells`` alone show its rounding."""
    exact = torch.tensor(as_floats(cells, name, str(cells.dtype)), device="cpu")
    low, high = (exact.where(~exact.isnan(), end)[:, None] for end in (readings.low, readings.high))
    checks.check_columns_seen(low, high, [name])
    if not isinstance(kind, Number) or are_long(cells.dropna()):
        raise inexact_refusal(name)

    is_noisy = readings.noise > 0
    if is_noisy.any() and kind.step:
        raise ValueError(f"column {name!r} has noise, so its true values can have no step")
    if kind.step is None and (is_noisy.any() or not cells.count()):
        kind = replace(kind, step=0)
    if cells.dtype.kind in "iu" and kind.step is not None and (not kind.step or kind.step % 1):
        cells = cells.astype(float)  # Whole exact values must not round those below "<1".
    column, parts = fit_numbers(name, persons.without_repeats(cells), kind, math.inf)
    is_censored = (readings.low < readings.high) & ~readings.is_hole
    censored, noisy = (float(mask.double().mean()) for mask in (is_censored, is_noisy))
    return replace(column, censored=censored, noisy=noisy), parts


def _guess_kind(name: Any, cells: pd.Series, persons: Persons) -> Kind:
    """Guess the kind of cells, none of them missing, or raise ``_LeftOut``."""
    content = types.infer_dtype(cells)
    if content == "boolean":
        return Category()
    if content in ("datetime64", "datetime", "date", "time"):
        return Time()
    if content in (*NUMBER_CONTENT, "timedelta64"):
        return _guess_kind_of_numbers(name, cells, content, persons)

    written = cells.astype(str)
    counts = written.value_counts()
    values = pd.Series(counts.index, dtype=object)
    if content == "string" and are_dates(values):
        return Time()
    if content in TEXT_CONTENT:
        text.check_not_numbers(name, written)
        if text.are_classes(counts.to_dict()) and not all(map(limits.as_range, values)):
            warnings.warn(
                f"column {name!r} has a few recurring numbers and limits, which are taken as "
                f"categories; if the limits are censored values, pass "
                f"{how_to_declare(name, 'number')}",
                stacklevel=2,
            )

    is_free_text = _is_prose_or_identifier(counts.index[counts == 1], len(cells))
    are_rare = len(counts) >= _MANY_CATEGORIES and counts.median() < FEWEST_PERSONS
    if (is_free_text or (are_rare and content != "categorical")) and dates.resembles_dates(values):
        raise ValueError(
            f"column {name!r} seems to hold dates, such as {values[0]!r}, in a format that is "
            f"not recognised; convert it, or {dates.cure(name)}"
        )
    if is_free_text:
        raise _LeftOut(_FREE_TEXT)
    return Category()


def _is_prose_or_identifier(seen_once: pd.Index, rows: int) -> bool:
    """Say whether the values that occur once among so many rows are prose, or are too many."""
    count = len(seen_once)
    if (
        count >= _FEWEST_SENTENCES
        and seen_once[:_MEASURED_SENTENCES].str.len().to_numpy().mean() > _SENTENCE_LENGTH
    ):
        return True
    return count > _MOST_UNSEEN * rows and count >= min(_MANY_CATEGORIES, rows)


def _guess_kind_of_numbers(name: Any, cells: pd.Series, content: str, persons: Persons) -> Kind:
    """Tell quantities from dates such as 20240131, from row numbers and from long labels."""
    values = cells.drop_duplicates()
    count = len(values)
    if cells.dtype.kind in "iuf" and not (values % 1).any():
        if dates.compact_format(as_digits(values)):
            return Time()
        if count >= _DISTINCT_SHARE * len(cells) and _are_row_numbers(Heading.of(name), values):
            raise _LeftOut(UNKNOWN_KEY)
    if content == "integer" and count <= MOST_CATEGORIES and are_long(cells):
        # Long numbers that several persons share are labels, so no value between them may be drawn.
        are_shared = count * FEWEST_PERSONS <= len(persons.without_repeats(cells))
        return Category() if are_shared else Number()
    return Number()


def _are_row_numbers(heading: Heading, values: pd.Series) -> bool:
    """Say whether distinct whole numbers are row numbers or keys, not measurements or dates."""
    if heading.is_about(headings.TIMES):
        return False
    if heading.key in headings.OPAQUE_KEYS or heading.words in (("index",), ("unnamed",)):
        return True
    count = len(values)
    are_dense = count >= _FEWEST_ROW_NUMBERS and int(values.max()) - int(values.min()) < 2 * count
    return are_dense and not heading.has(headings.MEASURES)
