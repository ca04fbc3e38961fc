"""What is known of a table's rows, as conditions on its flow."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow.columns import Mixed
from triflow.columns.outcomes import MISSING
from triflow.flow import TriangularFlow
from triflow.flow.sampler import Known
from triflow.tables import dtypes
from triflow.tables.codec import Codec
from triflow.tables.parts import IMPOSSIBLE
from triflow.tables.summary import summarise


@dataclass
class Wanted:
    """Parts ``(parts, m)`` that are ``fixed``, or else perhaps known to be ``present``."""

    values: np.ndarray
    fixed: np.ndarray
    present: np.ndarray

    def for_flow(self, codec: Codec) -> Known:
        """A condition on a looked-up part leaves its source only some codes."""
        column = {part: index for index, part in enumerate(codec.learned)}
        allowed: dict[int, Any] = {}
        for copy in codec.carried:
            own, fixed, present = (
                part[copy.part, :, None] for part in (self.values, self.fixed, self.present)
            )
            if copy.table is not None and (fixed | present).any():
                table = np.array(copy.table, dtype=float)
                fits = np.where(
                    fixed, np.isclose(own, table, 0, 0, True), ~(present & np.isnan(table))
                )
                allowed[column[copy.source]] = allowed.get(
                    column[copy.source], True
                ) & torch.from_numpy(fits)
        learned = (
            np.ascontiguousarray(part[codec.learned].T)
            for part in (self.values, self.fixed, self.present)
        )
        x, is_fixed, is_present = map(torch.from_numpy, learned)
        for source, codes in allowed.items():  # a hole that is all that is left stays one
            is_present[:, source] &= codes[:, :-1].any(1)
        return Known(x.where(is_fixed, 0), is_fixed, is_present & ~is_fixed, allowed)

    def with_copies_solved(self, codec: Codec, flow: TriangularFlow) -> "Wanted":
        """A condition on a copy is one on its source."""
        values, fixed, present = self.values.copy(), self.fixed.copy(), self.present.copy()
        for copy in codec.carried:
            if copy.factor:
                solved = (values[copy.part] - copy.shift) / copy.factor
                source = flow.types[codec.learned.index(copy.source)]
                if isinstance(source, Mixed) and source.segments and source.segments.discrete.all():
                    solved = solved.round()
                np.copyto(values[copy.source], solved, where=fixed[copy.part] & ~fixed[copy.source])
                fixed[copy.source] |= fixed[copy.part]
                present[copy.source] |= present[copy.part]
        return Wanted(values, fixed, present)

    def impossible(self, codec: Codec, flow: TriangularFlow) -> np.ndarray:
        """The fixed parts that the model cannot give. A copy answers for its source's bounds."""
        values, fixed, _ = vars(self.with_copies_solved(codec, flow)).values()
        bad = np.zeros(values.shape, dtype=bool)
        rows = torch.from_numpy(np.where(fixed, values, IMPOSSIBLE)[codec.learned])
        for own, x, part in zip(flow.types, rows, codec.learned, strict=True):
            wrong = ~own.is_possible(x)
            if isinstance(own, Mixed) and own.relations:
                wrong |= own.breaks_relations(rows)
            bad[part] = wrong.numpy() & fixed[part]
            x[wrong] = IMPOSSIBLE  # which later columns take as unknown
        for copy in codec.carried:
            own, known = values[copy.part], fixed[copy.source] & ~bad[copy.source]
            bad[copy.part] = ~copy.holds(own, np.where(known, values[copy.source], 0))
            bad[copy.part] &= known | (copy.source == copy.part)
            if copy.table is not None:
                listed = np.nan_to_num(np.array(copy.table, dtype=float), nan=-np.inf)
                bad[copy.part] |= ~np.isin(np.where(np.isnan(own), -np.inf, own), listed)
            elif copy.factor:
                bad[copy.part] |= bad[copy.source] & ~self.fixed[copy.source]
        return bad & self.fixed


def wanted_of(codec: Codec, flow: TriangularFlow, given: Mapping[Any, Any], n: int) -> Wanted:
    """One condition, or n if a column has a value for each row."""
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(f"given must map column names to values, not be {given!r}")
    schema, columns = codec.schema, {}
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
    wanted = Wanted(np.zeros((schema.size, count)), *np.zeros((2, schema.size, count), dtype=bool))
    for name in columns:
        # A misspelt category must not pass for a rare one, nor a number be rounded.
        encode = getattr(schema.columns[name], "encode_exactly", schema.columns[name].encode)
        wanted.values[schema.parts[name]] = encode(dtypes.plain(frame[name]))
        wanted.fixed[schema.parts[name]] = True
    _refuse(wanted.impossible(codec, flow), codec, flow, frame, "given")
    return wanted.with_copies_solved(codec, flow)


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
        if not any(
            mixed[part].shares[MISSING] == 1 for part in schema.parts[name] if part in mixed
        ):
            holes[schema.parts[name]] = frame[name].isna().to_numpy()
    rows = np.flatnonzero(holes.any(0))
    # A hole that is to stay may, by a rule, rule out filling another. So it says nothing.
    unknown = holes.copy()
    for part, own in mixed.items():
        for source in own.relations.sources if own.relations else ():
            pair = [part, codec.learned[source]]
            unknown[pair] |= np.isnan(values[pair]) & holes[pair[::-1]]
    wanted = Wanted(values[:, rows], ~unknown[:, rows], holes[:, rows])
    _keep_structural_holes(wanted, codec, flow)
    for name, bad in codec.by_column(wanted.impossible(codec, flow)).items():
        if bad.any():
            wanted.fixed[schema.parts[name]] &= bad == 0
            warnings.warn(
                f"column {name!r} holds a value that the model cannot give in {(bad > 0).sum():,} "
                f"rows, such as {frame[name].iloc[rows[bad.argmax()]]!r}; it is not used",
                stacklevel=4,
            )
    return wanted.with_copies_solved(codec, flow), rows


def _keep_structural_holes(wanted: Wanted, codec: Codec, flow: TriangularFlow) -> None:
    """Where a later cell says that an earlier one is missing, that one is not filled."""
    x, holes = wanted.values[codec.learned], wanted.present[codec.learned]
    for own in flow.coordinates.mixed.values():
        if not (relations := own.relations):
            continue
        kept = [
            (cases.key.columns, own.needs_a_hole(cases, x[own.column])) for cases in relations.cases
        ]
        if (form := relations.formula) and form.skip_missing:  # the other terms are the whole total
            error = abs(form(torch.from_numpy(x)).numpy() - x[own.column])
            kept.append((form.columns, error <= relations.slack))
        for columns, rows in kept:
            for column in columns:
                part, source = codec.learned[column], flow.types[column]
                if isinstance(source, Mixed) and source.shares[MISSING]:
                    left = rows & holes[column] & wanted.fixed[codec.learned[own.column]]
                    for sibling in next(p for p in codec.schema.parts.values() if part in p):
                        wanted.present[sibling] &= ~left
                    wanted.fixed[part] |= left


def check_possible(
    codec: Codec, flow: TriangularFlow, values: np.ndarray, frame: pd.DataFrame
) -> None:
    """Refuse parts ``(parts, n)`` that the model cannot give."""
    fixed = np.ones(values.shape, dtype=bool)
    _refuse(Wanted(values, fixed, ~fixed).impossible(codec, flow), codec, flow, frame, "frame")


def _refuse(
    bad: np.ndarray, codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, argument: str
) -> None:
    for name, rows in codec.by_column(bad).items():
        if rows.any():
            kind, support, _, rules = summarise(codec, flow).loc[name]
            pool = getattr(codec.schema.columns[name], "pool", None)
            hint = f"; rare categories go by the name {pool!r}" * bool(pool)
            hint += f", or breaks a rule: {rules}" * bool(rules)
            raise ValueError(
                f"{argument} has {frame[name].tolist()[rows.argmax()]!r} in column {name!r}, which "
                f"is outside its support ({kind}: {support}){hint}"
            )
