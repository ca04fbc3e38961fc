"""Decide what each column of a data frame is."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables import text
from triflow.tables.columns import (
    CategoryColumn,
    Column,
    NumberColumn,
    Part,
    TimeColumn,
    as_floats,
    is_whole,
)
from triflow.tables.kinds import Category, Kind, Number, Time, as_kind, how_to_declare

MOST_COLUMNS = 2000
MOST_CATEGORIES = 20_000
_MOST_DECIMALS = 12
_ID_NAME = re.compile(
    r"(^|[\W_])(?i:id|uuid|guid|key|ssn|phone|index|unnamed)($|[\W_])|[a-z]I[dD]$"
)


class Inferred(NamedTuple):
    """The columns to model, all their parts, and why the others are left out."""

    columns: list[Column]
    parts: list[Part]
    left_out: dict[Any, str]


def check_frame(frame: pd.DataFrame, name: str) -> None:
    """Refuse what is no data frame with distinct, plain column names."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(f"{name} must be a pandas DataFrame, not {type(frame).__name__}")
    if not 0 < frame.shape[1] <= MOST_COLUMNS:
        raise ValueError(f"{name} has {frame.shape[1]:,} columns; from 1 to {MOST_COLUMNS:,} work")
    for column in frame.columns[frame.columns.duplicated()]:
        raise ValueError(f"{name} has two columns named {column!r}; rename one")
    for column in frame.columns.tolist():
        if not isinstance(column, str | int):
            raise TypeError(f"a column's name must be text or a whole number, not {column!r}")


def infer(frame: pd.DataFrame, kinds: Mapping[Any, Kind | str] | None) -> Inferred:
    """``kinds`` overrides what is inferred."""
    kinds = {} if kinds is None else kinds
    for name in kinds:
        if name not in frame:
            raise ValueError(f"kinds names {name!r}, which is not among {frame.columns.tolist()}")
    found = Inferred([], [], {})
    for name in frame.columns.tolist():
        cells = frame[name]
        kind = as_kind(kinds[name], name) if name in kinds else _guess(name, cells.dropna())
        if kind is None or isinstance(kind, str):
            found.left_out[name] = kind or "ignored"
            continue
        if isinstance(kind, Category) or cells.isna().all():
            column, parts = _category(name, cells, getattr(kind, "order", None))
        else:
            column, parts = (
                _time(name, cells, kind) if isinstance(kind, Time) else _number(name, cells, kind)
            )
        found.columns.append(column)
        found.parts.extend(parts)
    if not found.columns:
        raise ValueError(f"no column is left to model: {found.left_out}; declare some with kinds")
    return found


def _guess(name: Any, cells: pd.Series) -> Kind | str:
    """The kind of the cells that are present, or why to leave them out."""
    content = types.infer_dtype(cells)
    if content in ("boolean", "empty") or not len(cells):
        return Category()
    if content in ("datetime64", "datetime", "date", "time"):
        return Time()
    if content in ("integer", "floating", "mixed-integer-float", "decimal", "timedelta64"):
        return "an identifier" if _is_numeric_identifier(name, cells) else Number()
    if content in ("string", "mixed", "mixed-integer"):
        words = cells.astype(str)
        if content == "string" and text.is_date(words.drop_duplicates()).all():
            return Time()
        if _ID_NAME.search(str(name)) and words.nunique() > max(20, 0.02 * len(words)):
            return "an identifier or free text"
        text.check_not_numbers(name, words)
    # The share of values seen once estimates the chance that the next one is new.
    counts = cells.astype(str).value_counts()
    once = counts.index[counts == 1]
    prose = len(once) >= 5 and np.mean([len(value) for value in once[:100]]) > 40
    if prose or (len(once) > 0.3 * len(cells) and len(once) >= min(10, len(cells))):
        return "an identifier or free text"
    return Category()


def _is_numeric_identifier(name: Any, cells: pd.Series) -> bool:
    if cells.dtype.kind not in "iuf" or cells.nunique() < 0.9 * len(cells) or (cells % 1).any():
        return False
    consecutive = float(cells.max()) - float(cells.min()) < 2 * len(cells) and len(cells) >= 20
    return bool(consecutive or _ID_NAME.search(str(name)))


def _number(name: Any, cells: pd.Series, kind: Number) -> tuple[Column, list[Part]]:
    dtype = (
        cells.dtype.categories.dtype
        if isinstance(cells.dtype, pd.CategoricalDtype)
        else cells.dtype
    )
    x = as_floats(cells.dropna(), name, str(dtype))
    low, high = (
        (-np.inf if kind.low is None else kind.low),
        (np.inf if kind.high is None else kind.high),
    )
    for place in np.flatnonzero(np.isinf(x) | (x < low) | (x > high))[:1]:
        raise ValueError(
            f"column {name!r} holds {x[place]} in {cells.index.name or 'row'} "
            f"{cells.dropna().index[place]}, which is not a finite number within "
            f"[{low}, {high}]; correct it, or make it missing"
        )
    single = "float32" in str(dtype).lower()
    decimals = (
        None if kind.step == 0 else _decimals(np.array([kind.step]) if kind.step else x, single)
    )
    content = {"string": "text", "decimal": "decimal"}.get(types.infer_dtype(cells), "number")
    column, unit = NumberColumn(name, str(dtype), decimals, content), 10.0 ** (decimals or 0)
    if decimals is not None and not single:
        distinct, counts = np.unique(x, return_counts=True)
        column.spellings = distinct[
            (counts >= 5) & (distinct != (distinct * unit).round() / unit)
        ].tolist()
    step = 0 if decimals is None else kind.step and round(kind.step * unit)
    if step and (off := (column.encode(cells.dropna())[0] - (x[0] * unit).round()) % step).any():
        raise ValueError(f"column {name!r} holds {x[off != 0][0]}, off its step of {kind.step}")
    limits: Any = (-(2.0**52), 2.0**52) if decimals is not None else Part(name).limits
    if dtype.kind in "iuf":
        storage: Any = getattr(dtype, "numpy_dtype", dtype)
        own = np.finfo(storage) if dtype.kind == "f" else np.iinfo(storage)
        # The largest int64 rounds up to a float that no longer fits.
        ends = (
            float(own.min) * unit,
            min(float(own.max), np.inf if dtype.kind == "f" else 9e18) * unit,
        )
        limits = max(limits[0], ends[0]), min(limits[1], ends[1])
    declared = [
        None if end is None else round(end * unit, 6 if decimals is not None else 300)
        for end in (kind.low, kind.high)
    ]
    return column, [Part(name, None, declared[0], declared[1], step, limits, unit)]


def _decimals(x: np.ndarray, single: bool) -> int | None:
    """The fewest decimals that write all values, if that says more than their dtype does."""
    for decimals in range(_MOST_DECIMALS + 1):
        scaled = x * 10**decimals
        if abs(scaled).max() > (2**52 if not decimals else 1e6 if single else 1e12):
            break
        if is_whole(scaled, single).all():
            # Large floats are whole because they have no room for a fraction.
            return None if single and abs(scaled).max() > 2**24 else decimals
    return None


def _category(name: Any, cells: pd.Series, order: Any) -> tuple[Column, list[Part]]:
    column = CategoryColumn(name, str(cells.dtype), [])
    try:
        counts = cells.value_counts(sort=False)
    except TypeError:
        raise TypeError(f"column {name!r} holds lists or the like; leave it out") from None
    seen = counts[counts > 0].sort_values(ascending=False, kind="stable").index.tolist()
    if len(seen) > MOST_CATEGORIES:
        raise ValueError(
            f"column {name!r} has {len(seen):,} categories, and the limit is {MOST_CATEGORIES:,}; "
            f"group them, or pass {how_to_declare(name, 'ignore')}"
        )
    if isinstance(cells.dtype, pd.CategoricalDtype):
        declared = cells.dtype.categories
        column.dtype, column.declared_ordered = str(declared.dtype), bool(cells.dtype.ordered)
        column.declared = [_plain(name, column.dtype, level) for level in declared.tolist()]
        order = declared if order is None and cells.dtype.ordered else order
    if order is not None:
        places = {level: place for place, level in enumerate(order)}
        for level in set(seen) - set(places):
            raise ValueError(f"column {name!r} holds {level!r}, which its order does not list")
        seen, column.ordered = sorted(seen, key=places.__getitem__), True
    column.levels = [_plain(name, column.dtype, level) for level in seen]
    return column, [Part(name, levels=len(seen))]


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


def _time(name: Any, cells: pd.Series, kind: Time) -> tuple[Column, list[Part]]:
    present, content = cells.dropna(), types.infer_dtype(cells)
    form, zone = content if content in ("date", "time") else "timestamp", None
    if content == "string":
        form = kind.format or text.date_format(name, present)
        zone = text.parse_dates(present, form).dt.tz
    elif form == "timestamp":
        zone = getattr(present.iloc[0], "tzinfo", None)
    column = TimeColumn(name, str(cells.dtype), form, zone and str(zone))
    times = column.wall_clock(present)
    if times.nunique() > 2 and (times.dt.is_month_start.all() or times.dt.is_month_end.all()):
        calendar = "month start" if times.dt.is_month_start.all() else "month end"
        column = dataclasses.replace(column, calendar=calendar)
    else:
        column.origin = int(times.to_numpy("datetime64[D]").min().view(np.int64))
    return column, column.parts()
