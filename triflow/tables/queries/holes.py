"""What the rows of a frame with holes say."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow.columns import Mixed
from triflow.flow import TriangularFlow
from triflow.tables.codec import Codec
from triflow.tables.queries.conditions import Wanted, refuse
from triflow.tables.schema import dtypes


def cells_of(codec: Codec, frame: pd.DataFrame, names: Iterable[Any]) -> Wanted:
    """These columns of each row. A hole is not known."""
    values = np.full((codec.schema.size, len(frame)), np.nan)
    fixed = np.zeros(values.shape, dtype=bool)
    for name in names:
        own = codec.schema.parts[name]
        values[own] = codec.schema.columns[name].encode(dtypes.plain(frame[name]))
        fixed[own] = frame[name].notna().to_numpy()
    return Wanted(values, fixed, np.zeros_like(fixed))


def evidence_of(
    codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, names: list[Any], asked: Any
) -> Wanted:
    """What the rows say of ``asked``. Where the model knows holes, a hole says something."""
    wanted = cells_of(codec, frame, names)
    for part, own in zip(codec.learned, flow.types, strict=True):
        named = any(part in codec.schema.parts[name] for name in names)
        wanted.fixed[part] |= named and own.missing_share > 0
    bad = wanted.impossible(codec, flow)
    if len(frame) and bad.all(1).any():  # such as wrong units, or a misspelt category
        refuse(bad & bad.all(1, keepdims=True), codec, flow, frame, "given")
    wanted = _without_impossible(wanted, codec, flow, frame)
    wanted.present[codec.schema.parts[asked]] = True
    _keep_structural_holes(wanted, codec, flow, by_totals=False)  # a term may be 0 as well
    return replace(wanted, present=np.zeros_like(wanted.present))


def holes_of(
    codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, names: list[Any]
) -> tuple[Wanted, np.ndarray]:
    """The conditions of the rows that have a cell to fill, and their row numbers."""
    schema, values = codec.schema, codec.schema.encode(frame)
    mixed = {
        part: own
        for part, own in zip(codec.learned, flow.types, strict=True)
        if isinstance(own, Mixed)
    }
    holes = np.zeros(values.shape, dtype=bool)
    for name in names:
        if not any(mixed[part].missing_share == 1 for part in schema.parts[name] if part in mixed):
            holes[schema.parts[name]] = frame[name].isna().to_numpy()
    rows = np.flatnonzero(holes.any(0))
    # A hole that is to stay may, by a rule, rule out filling another. So it says nothing.
    unknown = holes.copy()
    for part, own in mixed.items():
        for source in own.relations.sources if own.relations else ():
            pair = [part, codec.learned[source]]
            unknown[pair] |= np.isnan(values[pair]) & holes[pair[::-1]]
    wanted = Wanted(values[:, rows], ~unknown[:, rows], holes[:, rows])
    _keep_structural_holes(wanted, codec, flow, by_totals=True)
    return _without_impossible(wanted, codec, flow, frame.iloc[rows]), rows


def _without_impossible(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, frame: pd.DataFrame
) -> Wanted:
    for name, bad in codec.by_column(wanted.impossible(codec, flow)).items():
        if bad.any():
            wanted.fixed[codec.schema.parts[name]] &= bad == 0
            warnings.warn(
                f"column {name!r} holds a value that the model cannot give in {(bad > 0).sum():,} "
                f"rows, such as {frame[name].tolist()[bad.argmax()]!r}; it is not used",
                stacklevel=6,
            )
    return wanted.with_copies_solved(codec, flow)


def _keep_structural_holes(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, by_totals: bool
) -> None:
    """Where a later cell says that an earlier one is missing, that one is not filled."""
    x, holes = wanted.values[codec.learned], wanted.present[codec.learned]
    for own in flow.coordinates.mixed.values():
        if not (relations := own.relations):
            continue
        kept = [
            (cases.key.columns, own.needs_a_hole(cases, x[own.column])) for cases in relations.cases
        ]
        form = relations.formula
        if by_totals and form and form.skip_missing:  # the other terms are the whole total
            error = abs(form(torch.from_numpy(x)).numpy() - x[own.column])
            kept.append((form.columns, error <= relations.slack))
        for columns, rows in kept:
            for column in columns:
                part, source = codec.learned[column], flow.types[column]
                if source.missing_share:
                    left = rows & holes[column] & wanted.fixed[codec.learned[own.column]]
                    for sibling in next(p for p in codec.schema.parts.values() if part in p):
                        wanted.present[sibling] &= ~left
                    wanted.fixed[part] |= left
