"""The columns that identify people: by themselves, by the traits that they fix, or as aliases."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import dates
from triflow.tables.privacy import headings
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.identifiers import MANY, PERSON_KEY, UNKNOWN_KEY, identifies

_FEWEST_MATCHES = 5  # with fewer, two columns match one to one by chance
_NEARLY = 0.95  # a few typing errors do not hide that two columns match


def identifying_columns(frame: pd.DataFrame, codes: dict[Any, np.ndarray]) -> dict[Any, str]:
    """What each looks like. ``codes`` has the columns as ``pandas.factorize`` gives them."""
    reasons = {}
    for name, cells in frame.items():
        reason = identifies(name, cells.dropna())
        if reason in (None, UNKNOWN_KEY) and _is_label_of_traits(name, cells, codes):
            reason = PERSON_KEY
        listed = isinstance(cells.dtype, pd.CategoricalDtype) and not Heading.of(name).key
        if reason and not (listed and reason == UNKNOWN_KEY):
            reasons[name] = reason
    for key in [name for name in reasons if is_key_of_people(name, codes[name])]:
        for name in frame.columns.difference([*reasons], sort=False):
            if _may_stand_for(name, frame[name], reasons[key]) and _match(codes[key], codes[name]):
                reasons[name] = f"another name for {key!r}"
    return reasons


def is_key_of_people(name: Any, codes: np.ndarray) -> bool:
    """A shop's phone number is left out too, but the shop's rows are no one person's."""
    return repeats_a_value(codes) and not Heading.of(name).has(headings.GOODS)


def fixes_a_trait(key: np.ndarray, codes: dict[Any, np.ndarray]) -> bool:
    """Whether the rows with one key share a sex, an age or the like, and not by luck."""
    repeats = (key >= 0).sum() - key.max() - 1
    for trait in codes:
        if Heading.of(trait).has(headings.TRAITS):
            rows = np.bincount(codes[trait] + 1)[1:]
            # The chance that all repeats agree by luck is then below one in a million.
            luck = np.square(rows / max(rows.sum(), 1)).sum() or 1.0
            evident = repeats > 0.4 * len(key) and repeats * np.log(luck) < -14
            if evident and decides(key, codes[trait]):
                return True
    return False


def decides(key: np.ndarray, other: np.ndarray) -> bool:
    """Whether rows with one key nearly always have one other value, on enough repeats to tell."""
    both = (key >= 0) & (other >= 0)
    key, other = key[both], other[both]
    distinct, pairs = len(np.unique(key)), len(np.unique(key * (other.max(initial=0) + 1) + other))
    repeats = len(key) - distinct
    return repeats >= _FEWEST_MATCHES and pairs - distinct <= (1 - _NEARLY) * min(repeats, distinct)


def repeats_a_value(codes: np.ndarray) -> bool:
    return bool((codes >= 0).sum() > codes.max() + 1)


def holds_dates(cells: pd.Series) -> bool:
    """As times, as text, or as numbers such as 20240131."""
    if cells.dtype.kind == "M" or types.infer_dtype(cells).startswith("date"):
        return True
    written = cells.dropna()[:50].astype(str).str.removesuffix(".0")
    return bool(len(written) and (dates.is_date(written).all() or dates.compact_format(written)))


def counts_up(cells: pd.Series) -> bool:
    """Whether most neighbouring values are one step apart, as row numbers and a calendar's are."""
    distinct = pd.Series(cells.dropna().unique())
    if cells.dtype.kind not in "iufm":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            distinct = pd.to_datetime(distinct.astype(str), "coerce", utc=True, format="mixed")
    gaps = distinct.dropna().drop_duplicates().sort_values().diff().dropna()
    # Months differ in length by a ninth.
    return bool(len(gaps) == 0 or gaps.median() <= 1.2 * gaps.min())


def _is_label_of_traits(name: Any, cells: pd.Series, codes: dict[Any, np.ndarray]) -> bool:
    """A label whose rows share a sex, or a birth date, is a person's, whatever it is called."""
    heading = Heading.of(name)
    if codes[name].max() < MANY or cells.dtype.kind not in "iuO":
        return False
    if heading.has(headings.MEASURES | headings.TIMES | headings.TRAITS):
        return False
    if heading.is_about(headings.THINGS) or holds_dates(cells):
        return False
    is_label = cells.dtype.kind == "O" or _are_codes(name, cells)
    return is_label and fixes_a_trait(codes[name], codes)


def _may_stand_for(name: Any, cells: pd.Series, reason: str) -> bool:
    """Shops, dates and measurements stay."""
    if Heading.of(name).is_about(headings.GOODS) or holds_dates(cells):
        return False
    return cells.dtype.kind not in "iuf" or (reason != UNKNOWN_KEY and _are_codes(name, cells))


def _are_codes(name: Any, numbers: pd.Series) -> bool:
    """Whole numbers that count up. Others are taken to measure something, and are never copied."""
    is_measured = Heading.of(name).has(headings.MEASURES | headings.TIMES)
    return not (is_measured or (numbers.dropna() % 1).any()) and counts_up(numbers)


def _match(key: np.ndarray, other: np.ndarray) -> bool:
    return bool(other.max() + 1 >= _FEWEST_MATCHES and decides(key, other) and decides(other, key))
