"""Conditions on a table's columns, as parts."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.categories import CategoryColumn
from triflow.tables.flow import FREE, PRESENT, TableFlow
from triflow.tables.schema import Schema
from triflow.tables.stages import MISSING
from triflow.tables.summary import summarise


def encode_given(schema: Schema, flow: TableFlow, given: Mapping[Any, Any], n: int) -> np.ndarray:
    """``(parts, 1)``, or ``(parts, n)`` if a column has a value for each row."""
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(f"given must map column names to values, not be {given!r}")
    columns = {}
    for name in schema.check_names(given, "given"):
        value = given[name]
        cells = pd.Series(value if pd.api.types.is_list_like(value) else [value])
        if len(cells) not in (1, n):
            raise ValueError(
                f"given[{name!r}] has {len(cells)} values; pass one, or one a row: {n}"
            )
        columns[name] = cells
    count = n if any(len(cells) != 1 for cells in columns.values()) else 1
    frame = pd.DataFrame(
        {
            name: cells.array.take(np.arange(count) % max(len(cells), 1))
            for name, cells in columns.items()
        }
    )
    values = np.full((schema.size, count), FREE)
    for name in columns:
        column = schema.columns[name]
        # A misspelt category must not pass for a rare one.
        encode = column.encode_named if isinstance(column, CategoryColumn) else column.encode
        values[schema.parts[name]] = encode(dtypes.plain(frame[name]))
    _solve_copies(flow, values)
    check_possible(schema, flow, values, frame, "given")
    return values


def holes_of(
    schema: Schema, flow: TableFlow, frame: pd.DataFrame, names: list[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The conditions of the rows that have a cell to fill, and their row numbers."""
    values = schema.encode(frame)
    empty = {stage.part for stage in flow.stages if stage.shares[MISSING] == 1}
    gated = {stage.part for stage in flow.stages if stage.gate is not None}
    holes = np.zeros(values.shape[1], dtype=bool)
    for name in names:
        parts, own = schema.parts[name], frame[name].isna().to_numpy()
        if empty.isdisjoint(parts):
            values[parts.start : parts.stop, own] = [
                [FREE if part in gated else PRESENT] for part in parts
            ]
            holes |= own
    rows = np.flatnonzero(holes)
    values = values[:, rows]
    bad = _impossible(flow, values)
    _solve_copies(flow, solved := np.where(bad, FREE, values))
    beyond = _impossible(flow, solved)
    for rule in flow.rules:  # a copy may fit its rule, and yet put its source out of bounds
        bad[rule.part] |= beyond[rule.source] & bool(rule.factor)
    for name, parts in schema.parts.items():
        if (own := bad[parts].any(0)).any():
            values[parts.start : parts.stop, own] = FREE
            warnings.warn(
                f"column {name!r} holds a value that the model cannot give in {own.sum():,} rows, "
                f"such as {frame[name].iloc[rows[own][0]]!r}; they are filled without it",
                stacklevel=4,
            )
    _solve_copies(flow, values)
    return values, rows


def check_possible(
    schema: Schema, flow: TableFlow, values: np.ndarray, frame: pd.DataFrame, name: str
) -> None:
    """Refuse a value that the model cannot give."""
    bad = _impossible(flow, values)
    # A copy's source may be at fault only through the copy, so the later columns are named first.
    for column, parts in reversed(schema.parts.items()):
        if column in frame and len(rows := np.flatnonzero(bad[parts].any(0))):
            kind, support, _ = summarise(schema, flow).loc[column]
            pool = getattr(schema.columns[column], "pool", None)
            hint = f"; rare categories go by the name {pool!r}" * bool(pool)
            raise ValueError(
                f"{name} has {frame[column].tolist()[rows[0]]!r} in column {column!r}, which is "
                f"outside its support ({kind}: {support}){hint}"
            )
    if bad.any():
        raise ValueError(f"{name} has a value that puts the column it follows outside its support")


def _impossible(flow: TableFlow, values: np.ndarray) -> np.ndarray:
    bad = np.zeros(values.shape, dtype=bool)
    for stage in flow.stages:
        bad[stage.part] = np.isinf(stage.encode(values[stage.part])[1].log_size)
    for rule in flow.rules:
        own, source = values[rule.part], values[rule.source]
        known = ~np.isinf(source) & ~bad[rule.source]
        bad[rule.part] |= ~rule.holds(own, np.where(known, source, 0)) & (
            known | (rule.source == rule.part)
        )
        if rule.table is not None and rule.pool is None:
            listed = np.nan_to_num(np.array(rule.table, dtype=float), nan=np.inf)
            bad[rule.part] |= ~np.isin(np.nan_to_num(own, nan=np.inf), listed)
    return bad & ~np.isinf(values)


def _solve_copies(flow: TableFlow, values: np.ndarray) -> None:
    """A condition on a copy is one on its source."""
    for rule in flow.rules:
        if rule.factor:
            own, source = values[rule.part], values[rule.source]
            stage = next(stage for stage in flow.stages if stage.part == rule.source)
            solved = (own - rule.shift) / rule.factor
            if stage.margin and stage.margin.discrete.all():
                solved = solved.round()
            np.copyto(source, solved, where=np.isinf(source) & ~np.isinf(own))
