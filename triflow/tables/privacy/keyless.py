"""Persons without a key: which repeated combinations are people's, and which are things'.

Where nothing says, they are taken for people's, since that mistake gives nobody away.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.privacy import headings
from triflow.tables.privacy.combinations import (
    Coded,
    Combination,
    find_combinations,
    most_repeat,
    tell_apart,
)
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.identifiers import MANY
from triflow.tables.privacy.keys import counts_up, fixes_a_trait, holds_dates

_MOST_SEARCHED = 64  # columns


def combinations_of_people(frame: pd.DataFrame, declared: Collection[Any]) -> list[Combination]:
    """Those that are not a named thing's. Of a wide table, the first columns are searched."""
    names = sorted(frame, key=lambda name: not Heading.of(name).is_personal)[:_MOST_SEARCHED]
    columns = {name: _coded(frame[name]) for name in names}
    lasting = {n: c.codes for n, c in columns.items() if Heading.of(n).has(headings.LASTING)}
    identifying = [n for n in names if _identifies_alone(n, frame[n], columns[n], lasting)]
    return [
        combination
        for combination in find_combinations(columns, identifying)
        if not _is_of_named_things(combination, frame, columns, declared)
        and ({*identifying} & {*combination.traits} or _says_enough(combination, frame, columns))
    ]


def _coded(cells: pd.Series) -> Coded:
    if types.infer_dtype(cells) == "decimal":
        cells = cells.astype(float)
    is_ordered = cells.dtype.kind in "iufmM" or holds_dates(cells)
    if is_ordered and cells.dtype.kind == "O":  # objects of several types may have no order
        cells = cells.astype(str).where(cells.notna())
    codes = pd.factorize(cells, sort=is_ordered)[0]
    is_telling = codes >= 0
    if cells.dtype.kind in "iuf":
        is_telling &= cells.to_numpy(float, na_value=0) != 0
    return Coded(codes, is_ordered, is_telling)


def _identifies_alone(
    name: Any, cells: pd.Series, coded: Coded, lasting: dict[Any, np.ndarray]
) -> bool:
    """Whether it is a birth date, or a fine number that fixes a lasting trait such as sex.

    Neither tells persons apart if the table has nearly every value of its range.
    """
    if Heading.of(name).has(headings.BIRTH) and holds_dates(cells):
        return not (coded.is_fine and counts_up(cells))
    if not (coded.is_ordered and coded.is_fine):
        return False
    return fixes_a_trait(coded.codes, lasting) and not counts_up(cells)


def _says_enough(combination: Combination, frame: pd.DataFrame, columns: dict[Any, Coded]) -> bool:
    """Whether it could single out a person: by two fine columns, or by one and further evidence.

    One number that repeats within a place, as a state's tax rate does, is not enough.
    """
    traits = [name for name in combination.traits if not _names_things(name, frame[name])]
    fine = [name for name in traits if columns[name].is_fine and not _holds_words(frame[name])]
    if len(fine) != 1 or len(traits) == 1:
        return len(fine) > 1
    return most_repeat(combination.numbers) or any(Heading.of(n).is_personal for n in traits)


def _is_of_named_things(
    combination: Combination,
    frame: pd.DataFrame,
    columns: dict[Any, Coded],
    declared: Collection[Any],
) -> bool:
    """Whether a column names what the rows are about, such as a product, a town or a day."""
    traits = {name: Heading.of(name) for name in combination.traits}

    def are_named_by(names: Collection[Any]) -> bool:
        return bool(names) and tell_apart([columns[n].codes for n in names], combination.numbers)

    personal = [heading for heading in traits.values() if heading.is_personal]
    # Clothes have a gender, but no product has a birth date.
    goods = [name for name, heading in traits.items() if heading.is_about(headings.GOODS)]
    if are_named_by(goods):
        return not any(heading.has(headings.BIRTH) for heading in personal)
    # A postcode or a job title can stand for a person, and then goes with a person's traits.
    if len(personal) > 1 or any(heading.has(headings.PRIVATE) for heading in personal):
        return False
    things = [name for name in traits if _names_things(name, frame[name])]
    if are_named_by(things):
        return True
    words = [name for name in traits if name in declared or _holds_words(frame[name])]
    return not personal and any(are_named_by([name]) for name in words)


def _names_things(name: Any, cells: pd.Series) -> bool:
    """Whether its values stand for things. Days or years do, if few in their range are absent."""
    heading = Heading.of(name)
    if heading.is_personal:
        return False
    if heading.has(headings.TIMES) or holds_dates(cells):
        return counts_up(cells)
    return heading.is_about(headings.THINGS)


def _holds_words(cells: pd.Series) -> bool:
    """Whether it is text that is a short list, or has words and not codes."""
    if cells.dtype.kind != "O" or holds_dates(cells):
        return False
    distinct = pd.Series(cells.dropna().unique()).astype(str)
    return len(distinct) <= MANY or distinct.str.contains(r"\d").mean() < 0.5
