"""The columns of a table that identify people, and which rows are one person's."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from triflow.tables import dates, headings
from triflow.tables.headings import Heading
from triflow.tables.identifiers import MANY, PERSON_KEY, UNKNOWN_KEY, identifies

_FEWEST_PEOPLE = 5  # with fewer, two columns match one to one by chance
_FEWEST_OWNERS = 10
_NEARLY = 0.95  # a few typing errors do not hide that two columns match
_LARGEST_GROUP = 0.3  # of the rows


@dataclass(frozen=True)
class People:
    """What ``find_people`` found.

    Attributes:
        reasons: What each identifying column looks like.
        owners: For each row, a number for its person; None if no person has several rows.
        groups: The same for rows that any key links. A group stays on one side of a split.
    """

    reasons: dict[Any, str]
    owners: np.ndarray | None
    groups: np.ndarray | None


def find_people(frame: pd.DataFrame, kept: Collection[Any] = ()) -> People:
    """``kept`` are the columns that are modelled whatever they hold, so they group no rows."""
    codes = {name: pd.factorize(cells)[0] for name, cells in frame.items()}
    reasons = {}
    for name, cells in frame.items():
        reason = identifies(name, cells.dropna())
        if reason in (None, UNKNOWN_KEY) and _fixes_traits(name, frame, codes):
            reason = PERSON_KEY
        listed = isinstance(cells.dtype, pd.CategoricalDtype) and not Heading.of(name).key
        if reason and not (listed and reason == UNKNOWN_KEY):
            reasons[name] = reason
    # A shop's phone number is left out too, but the shop's rows are no one person's.
    keys = [
        name
        for name in reasons
        if _repeats(codes[name]) and not Heading.of(name).has(headings.GOODS)
    ]
    for key in keys:
        for name in frame.columns.difference([*reasons], sort=False):
            if _may_stand_for(name, frame[name], reasons[key]) and _match(codes[key], codes[name]):
                reasons[name] = f"another name for {key!r}"

    keys = [key for key in keys if key not in kept and codes[key].max() > 0]
    keys.sort(key=lambda key: (reasons[key] == UNKNOWN_KEY, -codes[key].max()))
    if not keys:
        return People(reasons, None, None)
    groups = owners = _linked([codes[keys[0]]])
    for key in keys[1:]:  # a doctor whom all patients see would leave nothing to split
        joined = _linked([groups, codes[key]])
        groups = joined if np.bincount(joined).max() <= _LARGEST_GROUP * len(frame) else groups
    return People(reasons, owners if owners.max() + 1 >= _FEWEST_OWNERS else None, groups)


def count_owners(codes: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """How many people hold each code. Codes below zero are missing."""
    count = owners.max() + 1
    pairs = pd.unique((codes * count + owners)[codes >= 0])
    return np.bincount(pairs // count, minlength=codes.max() + 1)


def _repeats(codes: np.ndarray) -> bool:
    return bool((codes >= 0).sum() > codes.max() + 1)


def _decides(key: np.ndarray, other: np.ndarray) -> bool:
    """Whether rows with one key nearly always have one other value, on enough repeats to tell."""
    both = (key >= 0) & (other >= 0)
    key, other = key[both], other[both]
    distinct, pairs = len(np.unique(key)), len(np.unique(key * (other.max(initial=0) + 1) + other))
    repeats = len(key) - distinct
    return repeats >= _FEWEST_PEOPLE and pairs - distinct <= (1 - _NEARLY) * min(repeats, distinct)


def _match(key: np.ndarray, other: np.ndarray) -> bool:
    return bool(other.max() + 1 >= _FEWEST_PEOPLE and _decides(key, other) and _decides(other, key))


def _may_stand_for(name: Any, cells: pd.Series, reason: str) -> bool:
    """Shops, dates and measurements stay. A person's own whole number may be a code."""
    heading, content = Heading.of(name), types.infer_dtype(cells)
    if heading.is_about(headings.GOODS) or content.startswith("date"):
        return False
    if cells.dtype.kind in "iuf" and (reason == UNKNOWN_KEY or (cells.dropna() % 1).any()):
        return False
    written = cells.dropna()[:50].astype(str).str.removesuffix(".0")
    return not (dates.is_date(written).all() or dates.compact_format(written))


def _fixes_traits(name: Any, frame: pd.DataFrame, codes: dict[Any, np.ndarray]) -> bool:
    """A label whose rows share a sex, or a birth date, is a person's, whatever it is called."""
    heading, cells = Heading.of(name), frame[name]
    if codes[name].max() < MANY or cells.dtype.kind not in "iuO":
        return False
    if heading.has(headings.MEASURES | headings.TIMES | headings.TRAITS):
        return False
    if heading.is_about(headings.THINGS) or dates.is_date(cells.dropna()[:50].astype(str)).all():
        return False
    if cells.dtype.kind != "O":  # numbers that are keys have one length, or count up
        written = cells.dropna().astype(str).str.len()
        if written.nunique() > 1 and cells.max() > 10 * (codes[name].max() + 1):
            return False
    for trait in frame:
        if Heading.of(trait).has(headings.TRAITS):
            rows = np.bincount(codes[trait] + 1)[1:]
            # The chance that all repeats agree by luck is then below one in a million.
            luck = np.square(rows / max(rows.sum(), 1)).sum() or 1.0
            repeats = (codes[name] >= 0).sum() - codes[name].max() - 1
            evident = repeats > 0.4 * len(frame) and repeats * np.log(luck) < -14
            if evident and _decides(codes[name], codes[trait]):
                return True
    return False


def _linked(keys: list[np.ndarray]) -> np.ndarray:
    """A number for each set of rows that shared codes connect. A missing code connects none."""
    count = len(keys[0])
    rows = np.concatenate([np.flatnonzero(key >= 0) for key in keys])
    nodes = np.concatenate([key[key >= 0] + count * place for place, key in enumerate(keys, 1)])
    size = count * (len(keys) + 1)
    graph = coo_array((np.ones(len(rows)), (rows, nodes)), (size, size))
    return pd.factorize(connected_components(graph, directed=False)[1][:count])[0]
