"""A column of categories or booleans, and how one is fitted to its cells.

A cell is encoded as one number, its *code*: the index of its category in ``levels``. Unordered
categories are listed by falling frequency, since only the first ``MOST_LOGITS`` get a logit each.
Rare categories are merged into one, the *pool* (see ``privacy/pools.py``). ``guessing.py`` calls
``fit_categories``, and so does ``rules/recoding.py`` for numbers that turn out to be labels.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io.text import canonical
from triflow.tables.kinds import how_to_declare
from triflow.tables.privacy import pools
from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.columns import FLAG, Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, Part

MOST_CATEGORIES = 20_000
_SHOWN, _SHOWN_LENGTH = 5, 20  # How many categories a message lists, and their greatest length.


@dataclass(frozen=True)
class CategoryColumn(Column):
    """Categories, each of which is text, a number or a boolean in a model file.

    Attributes:
        dtype: The dtype of the levels, also for a pandas categorical.
        ordered: Whether the codes follow an order of the categories.
        declared: For a pandas categorical, all categories that its dtype lists, seen or not.
        declared_ordered: Whether that dtype is ordered.
    """

    kind = "category"

    name: Any
    dtype: str
    levels: Sequence[Any] = ()
    ordered: bool = False
    declared: list[Any] | None = None
    declared_ordered: bool = False
    pool: str | None = None

    @property
    def is_boolean(self) -> bool:
        return {*map(type, self.levels)} == {bool}

    @property
    def is_numeric(self) -> bool:
        return {*map(type, self.levels)} <= {bool, int, float}

    @property
    def measure(self) -> Measure | None:
        """Of two categories, the one that sorts last counts as 1, as True and "yes" do."""
        if len(self.levels) != 2 or self.pool:
            return None
        first, second = map(str, self.levels)
        if first < second:
            return Measure(FLAG, {0: Fraction(1)})
        return Measure(FLAG, {0: Fraction(-1)}, Fraction(1))

    @property
    def hints(self) -> dict[str, Any]:
        if self.is_boolean:
            return {}
        if self.levels and types.is_numeric_dtype(self.dtype):
            return {"content": "numbers", "is_float32": self.dtype.lower() == "float32"}
        if self.dtype.startswith("timedelta"):
            return {"content": "durations"}
        words = frozenset(level for level in self.levels if isinstance(level, str))
        content = "dates" if self.dtype.startswith("datetime") else "text"
        return {"content": content, "categories": words}

    def describe(self) -> tuple[str, str]:
        kind, separator = ("ordered category", " < ") if self.ordered else ("category", ", ")
        support = separator.join(f"{level!s:.{_SHOWN_LENGTH}}" for level in self.levels[:_SHOWN])
        count = len(self.levels)
        if count > _SHOWN:
            support += f"{separator}... ({count:,} in all)"
        if self.pool:
            support += f"; rare ones are {self.pool}"
        return "boolean" if self.is_boolean else kind, support

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        """Look each cell up by its value, or else by its text, since a file holds only text."""
        codes = self._codes
        indices, values = pd.factorize(cells)
        known = [codes.get(value, codes.get(canonical(str(value)), IMPOSSIBLE)) for value in values]
        return np.array([*known, math.nan])[None, indices]  # A missing cell has the index -1.

    def encode(self, cells: pd.Series) -> np.ndarray:
        codes, pool = self.encode_exactly(cells), self.pool_code
        return codes if pool is None else np.where(codes == IMPOSSIBLE, pool, codes)

    def decode(self, parts: np.ndarray) -> pd.Series:
        codes = np.where(np.isnan(parts[0]), -1, parts[0]).astype(int)
        cells = self._cells_by_code.take(codes, allow_fill=True)
        return pd.Series(cells, dtype=object if cells.dtype.name == "object" else None)

    def disguised(
        self, parts: np.ndarray, persons: Persons, rng: np.random.Generator
    ) -> np.ndarray:
        # A small pool is disguised. So is a rare value of a boolean or of an ordered categorical,
        # since those are never pooled.
        if self.pool or self.is_boolean or self.declared_ordered:
            return pools.disguise(parts[0], self.pool_code, persons, rng)[None]
        return parts

    @cached_property
    def _codes(self) -> dict[Any, int]:
        """The code of each level, and of each way in which a file may write it."""
        levels = [*enumerate(self._typed(self.levels))]
        by_text = {text: code for code, level in levels for text in _spellings_of(level)}
        return by_text | {level: code for code, level in levels}

    @cached_property
    def _cells_by_code(self) -> pd.api.extensions.ExtensionArray:
        """The levels, with the dtype that samples have."""
        levels = self._typed(self.levels).array
        if self.declared is None:
            return levels
        declared = pd.Index(self._typed(self.declared))
        return pd.Categorical(levels, declared, self.declared_ordered)

    def _typed(self, levels: Sequence[Any]) -> pd.Series:
        """Turn levels as a model file holds them into values of the column's dtype."""
        if self.dtype.startswith("interval"):
            intervals = pd.arrays.IntervalArray.from_tuples([*map(tuple, levels)], dtype=self.dtype)
            return pd.Series(intervals)
        return pd.Series(levels, dtype=self.dtype)


def _spellings_of(level: Any) -> list[str]:
    """List the ways in which a file may write a level."""
    written = canonical(str(level))
    if isinstance(level, bool | np.bool_):
        return [written, written.lower(), written.upper()]
    if isinstance(level, float) and level.is_integer():
        return [written, f"{int(level)}"]
    return [written]


def fit_categories(
    name: Any, cells: pd.Series, order: Sequence[Any] | None, pooled: bool, persons: Persons
) -> tuple[CategoryColumn, list[Part]]:
    """Fit a column to cells, and describe its one part.

    Args:
        name: The column's name.
        cells: Its n cells.
        order: All categories in their order, if the user has declared one.
        pooled: Whether to pool rare categories. Booleans and ordered categoricals never are.
        persons: The person behind each cell.

    Examples:
        >>> column, _ = fit_categories("size", pd.Series([*"SMMMMML"]), None, True, Persons())
        >>> column.levels
        ['M', '(other)']
    """
    dtype, pool = str(cells.dtype), None
    is_categorical = dtype == "category"
    if cells.dtype.kind in "OU":
        if order is None and not is_categorical:
            cells = _with_one_spelling(name, cells)
        if pooled and not _is_ordered_or_boolean(cells):
            cells, pool = pools.pool_rare(cells, persons)

    declared, declared_ordered = None, False
    if is_categorical:
        listed = cells.cat.categories
        dtype, declared_ordered = str(listed.dtype), bool(cells.cat.ordered)
        declared = [_as_json(name, level, dtype) for level in listed.tolist()]
        if order is None and declared_ordered:
            order = listed

    levels = [_as_json(name, level, dtype) for level in _levels_of(name, cells, order)]
    is_ordered = order is not None
    column = CategoryColumn(name, dtype, levels, is_ordered, declared, declared_ordered, pool)
    return column, [Part(name, levels=len(levels), pool=column.pool_code)]


def _levels_of(name: Any, cells: pd.Series, order: Sequence[Any] | None) -> list[Any]:
    """List the categories that occur: in the given order, or else the commonest first."""
    counts = cells.value_counts(sort=False)
    levels = counts[counts > 0].sort_values(ascending=False, kind="stable").index.tolist()
    if len(levels) > MOST_CATEGORIES:
        raise ValueError(
            f"column {name!r} has {len(levels):,} categories, and the limit is "
            f"{MOST_CATEGORIES:,}; group them, or pass {how_to_declare(name, 'ignore')}"
        )
    if order is None:
        return levels
    ranks = {level: rank for rank, level in enumerate(order)}
    try:
        return sorted(levels, key=ranks.__getitem__)
    except KeyError as unlisted:
        raise ValueError(
            f"column {name!r} holds {unlisted}, which its order does not list"
        ) from None


def _with_one_spelling(name: Any, cells: pd.Series) -> pd.Series:
    """Replace each text by the commonest one with the same ``canonical`` form.

    Texts that differ in letter case stay apart, with a warning, since case may mean something.
    """
    commonest: dict[str, str] = {}  # It maps each canonical form to a spelling.
    respelled = {}
    for value in cells.value_counts().index:
        if isinstance(value, str):
            respelled[value] = commonest.setdefault(canonical(value), value)

    by_case: dict[str, str] = {}
    clashes = []
    for form in commonest:
        first = by_case.setdefault(form.casefold(), form)
        if first != form:
            clashes.append(f"{first!r} and {form!r}")
    if clashes:
        warnings.warn(
            f"column {name!r} has categories that differ only in letter case, and are kept apart: "
            f"{'; '.join(clashes[:_SHOWN])}",
            stacklevel=2,
        )
    if len(commonest) == len(respelled):
        return cells
    return cells.astype(object).map(lambda cell: respelled.get(cell, cell), na_action="ignore")


def _is_ordered_or_boolean(cells: pd.Series) -> bool:
    if cells.dtype == "category":
        return cells.cat.ordered or cells.cat.categories.inferred_type == "boolean"
    return types.infer_dtype(cells) == "boolean"


def _as_json(name: Any, level: Any, dtype: str = "") -> Any:
    """Turn a level into a value that JSON holds, and that its column's dtype can read again."""
    if isinstance(level, np.generic):
        level = level.item()
    if dtype.startswith("interval"):
        return [_as_json(name, level.left), _as_json(name, level.right)]
    if dtype.startswith(("datetime", "timedelta", "period")) or level in (np.inf, -np.inf):
        return str(level)
    if not isinstance(level, str | int | float):
        raise TypeError(f"column {name!r} holds {level!r}; convert it to text, or leave it out")
    return level
