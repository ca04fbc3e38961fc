"""A column of categories, and how one is fitted to its cells."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.io.text import canonical
from triflow.tables.kinds import how_to_declare
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.columns import FLAG, Column, Measure
from triflow.tables.schema.parts import IMPOSSIBLE, Part

MOST_CATEGORIES = 20_000
_POOL = "(other)"


@dataclass
class CategoryColumn(Column):
    """``levels`` are in the order of their codes. ``declared`` has a pandas categorical's own.

    ``pool`` is the level that stands for all rare and unseen categories, if there is one.
    """

    name: Any
    dtype: str
    levels: list[Any]
    ordered: bool = False
    declared: list[Any] | None = None
    declared_ordered: bool = False
    pool: str | None = None

    kind = "category"

    @property
    def measure(self) -> Measure | None:
        if len(self.levels) != 2 or self.pool:
            return None
        # The level that sorts last counts as 1, as True and "yes" do.
        if str(self.levels[0]) < str(self.levels[1]):
            return Measure(FLAG, {0: Fraction(1)})
        return Measure(FLAG, {0: Fraction(-1)}, Fraction(1))

    @property
    def hints(self) -> dict[str, Any]:
        words = frozenset(level for level in self.levels if isinstance(level, str))
        is_float32 = self.dtype.lower() == "float32"
        return {"content": self._content(), "categories": words, "is_float32": is_float32}

    def _content(self) -> str | None:
        if self.is_boolean:
            return None
        if self.dtype.startswith("timedelta"):
            return "durations"
        if self.dtype.startswith("datetime"):
            return "dates"
        return "numbers" if self.levels and pd.api.types.is_numeric_dtype(self.dtype) else "text"

    def describe(self) -> tuple[str, str]:
        separator = " < " if self.ordered else ", "
        support = separator.join(str(level)[:20] for level in self.levels[:5])
        if len(self.levels) > 5:
            support += f"{separator}... ({len(self.levels):,} in all)"
        if self.pool:
            support += f"; rare ones are {self.pool}"
        if self.is_boolean:
            return "boolean", support
        return "ordered category" if self.ordered else "category", support

    @property
    def is_boolean(self) -> bool:
        return bool(self.levels) and all(isinstance(level, bool) for level in self.levels)

    @property
    def is_numeric(self) -> bool:
        """Booleans count."""
        return all(isinstance(level, int | float) for level in self.levels)

    def encode(self, cells: pd.Series) -> np.ndarray:
        codes, pool = self.encode_exactly(cells), self.pool_code
        return codes if pool is None else np.where(codes == IMPOSSIBLE, pool, codes)

    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        """Without the pool. A cell that is no level is tried as text, as a file has it."""
        levels, (found, distinct) = self._typed(self.levels), pd.factorize(cells)
        codes: dict[Any, int] = {}
        for code, level in enumerate(levels):
            if isinstance(level, bool | np.bool_):
                codes |= dict.fromkeys((str(level).lower(), str(level).upper()), code)
            if isinstance(level, float) and level.is_integer():
                codes[str(int(level))] = code
            codes[canonical(str(level))] = code
        codes |= {level: code for code, level in enumerate(levels)}
        known = [codes.get(cell, codes.get(canonical(str(cell)), IMPOSSIBLE)) for cell in distinct]
        return np.array([*known, math.nan], dtype=float)[found][None]

    def decode(self, parts: np.ndarray) -> pd.Series:
        codes, levels = np.nan_to_num(parts[0], nan=-1).astype(int), self._typed(self.levels).array
        if self.declared is not None:
            declared = pd.Index(self._typed(self.declared))
            levels = pd.Categorical(levels, declared, self.declared_ordered)
        cells = levels.take(codes, allow_fill=True)
        return pd.Series(cells, dtype=object if cells.dtype.name == "object" else None)

    def _typed(self, levels: list[Any]) -> pd.Series:
        if self.dtype.startswith("interval"):
            pairs = [tuple(level) for level in levels]
            return pd.Series(pd.arrays.IntervalArray.from_tuples(pairs, dtype=self.dtype))
        return pd.Series(levels, dtype=self.dtype)


def fit_categories(
    name: Any,
    cells: pd.Series,
    order: Sequence[Any] | None,
    pooled: bool,
    persons: Persons,
) -> tuple[CategoryColumn, list[Part]]:
    """If ``pooled``, an unordered category that few persons have is not kept by name."""
    column = CategoryColumn(name, str(cells.dtype), [])
    if cells.dtype.kind in "OU" and order is None and cells.dtype != "category":
        cells = _with_one_spelling(name, cells)
    if pooled and cells.dtype.kind in "OU" and not _is_ordered_or_boolean(cells):
        cells, column.pool = _with_pool(cells, persons)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = cells.dtype.categories
        column.dtype, column.declared_ordered = str(declared.dtype), bool(cells.dtype.ordered)
        column.declared = [_plain(name, column.dtype, level) for level in declared.tolist()]
        order = declared if order is None and cells.dtype.ordered else order
    counts = cells.value_counts(sort=False)
    seen = counts[counts > 0].sort_values(ascending=False, kind="stable").index.tolist()
    if len(seen) > MOST_CATEGORIES:
        raise ValueError(
            f"column {name!r} has {len(seen):,} categories, and the limit is {MOST_CATEGORIES:,}; "
            f"group them, or pass {how_to_declare(name, 'ignore')}"
        )
    if order is not None:
        places = {level: place for place, level in enumerate(order)}
        for level in set(seen) - set(places):
            raise ValueError(f"column {name!r} holds {level!r}, which its order does not list")
        seen, column.ordered = sorted(seen, key=places.__getitem__), True
    column.levels = [_plain(name, column.dtype, level) for level in seen]
    return column, [Part(name, levels=len(seen), pool=column.pool_code)]


def _with_one_spelling(name: Any, cells: pd.Series) -> pd.Series:
    """Text that looks the same takes its commonest spelling. Letter case may mean something."""
    spellings: dict[str, str] = {}
    cases: dict[str, str] = {}
    chosen, clashes = {}, []
    for value in cells.value_counts().index:
        if isinstance(value, str):
            key = canonical(value)
            chosen[value] = spellings.setdefault(key, value)
            if cases.setdefault(key.casefold(), key) != key:
                clashes.append(f"{cases[key.casefold()]!r} and {key!r}")
    if clashes:
        warnings.warn(
            f"column {name!r} has categories that differ only in letter case, and are kept apart: "
            + "; ".join(clashes[:5]),
            stacklevel=2,
        )
    if len(spellings) == len(chosen):
        return cells
    return cells.astype(object).map(lambda cell: chosen.get(cell, cell), na_action="ignore")


def _is_ordered_or_boolean(cells: pd.Series) -> bool:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return bool(cells.dtype.ordered) or cells.dtype.categories.inferred_type == "boolean"
    return pd.api.types.infer_dtype(cells) == "boolean"


def _with_pool(cells: pd.Series, persons: Persons) -> tuple[pd.Series, str | None]:
    codes, distinct = pd.factorize(cells)
    rare = persons.count(codes, len(distinct)) < FEWEST_PERSONS
    if not rare.any() and _POOL not in [*distinct]:
        return cells, None
    pooled = np.append(rare, False)[codes]
    if not isinstance(cells.dtype, pd.CategoricalDtype):
        return cells.mask(pooled, _POOL), _POOL
    # The dtype must not list the rare levels either. Beside the pool's name, the others are text.
    named = cells.mask(pooled).cat.remove_unused_categories().cat.rename_categories(str)
    levels = dict.fromkeys([*named.cat.categories, _POOL])
    return named.cat.set_categories([*levels]).mask(pooled, _POOL), _POOL


def _plain(name: Any, dtype: str, level: Any) -> Any:
    """A level as JSON holds it."""
    level = level.item() if isinstance(level, np.generic) else level
    if dtype.startswith("interval"):
        return [_plain(name, "", end) for end in (level.left, level.right)]
    if dtype.startswith(("datetime", "timedelta", "period")) or level in (np.inf, -np.inf):
        return str(level)
    if not isinstance(level, str | int | float):
        raise TypeError(f"column {name!r} holds {level!r}; convert it to text, or leave it out")
    return level
