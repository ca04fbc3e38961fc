"""Conditions on a table's columns, as parts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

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
        values[schema.parts[name]] = schema.columns[name].encode(frame[name])
    _solve_copies(flow, values)
    check_possible(schema, flow, values, frame, "given")
    return values


def holes_of(
    schema: Schema, flow: TableFlow, frame: pd.DataFrame, names: list[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """The conditions of the rows that have a cell to fill, and their row numbers."""
    values = schema.encode(frame)
    empty = {stage.part for stage in flow.stages if stage.shares[MISSING] == 1}
    for part in {part for name in names for part in schema.parts[name]} - empty:
        values[part, np.isnan(values[part])] = PRESENT
    rows = np.flatnonzero((values == PRESENT).any(0))
    values = values[:, rows]
    _solve_copies(flow, values)
    check_possible(schema, flow, values, frame.iloc[rows], "frame")
    return values, rows


def check_possible(
    schema: Schema, flow: TableFlow, values: np.ndarray, frame: pd.DataFrame, name: str
) -> None:
    """Refuse a value that the model cannot give."""
    bad = np.zeros(values.shape, dtype=bool)
    for stage in flow.stages:
        bad[stage.part] = np.isinf(stage.encode(values[stage.part])[1].log_size)
    for rule in flow.rules:
        own, source = values[rule.part], values[rule.source]
        bad[rule.part] = ~rule.holds(own, np.where(np.isinf(source), 0, source)) & ~np.isinf(source)
        if rule.table is not None:
            listed = np.nan_to_num(np.array(rule.table, dtype=float), nan=np.inf)
            bad[rule.part] |= ~np.isin(np.nan_to_num(own, nan=np.inf), listed)
    bad &= ~np.isinf(values)
    # A copy's source may be at fault only through the copy, so the later columns are named first.
    for column, parts in reversed(schema.parts.items()):
        if column in frame and len(rows := np.flatnonzero(bad[parts].any(0))):
            kind, support, _ = summarise(schema, flow).loc[column]
            raise ValueError(
                f"{name} has {frame[column].tolist()[rows[0]]!r} in column {column!r}, which is "
                f"outside its support ({kind}: {support})"
            )
    if bad.any():
        raise ValueError(f"{name} has a value that puts the column it follows outside its support")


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
