"""What is known of a table's rows, as conditions on its flow."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow.columns import Mixed
from triflow.columns.outcomes import MISSING
from triflow.flow import TriangularFlow
from triflow.flow.known import Choices, Known, split_given
from triflow.supports import Interval
from triflow.tables import dtypes
from triflow.tables.carried import Carried
from triflow.tables.categories import CategoryColumn
from triflow.tables.codec import Codec
from triflow.tables.numbers import NumberColumn, is_whole
from triflow.tables.parts import IMPOSSIBLE
from triflow.tables.summary import summarise


@dataclass
class Wanted:
    """Parts ``(parts, m)`` that are ``fixed``, or else perhaps known to be ``present``.

    Attributes:
        forced: The fixed parts that an intervention has set.
        ranges: The ends of some parts' ranges.
        sets: The values that some parts may have, among which NaN means missing.
    """

    values: np.ndarray
    fixed: np.ndarray
    present: np.ndarray
    forced: list[int] = field(default_factory=list)
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    sets: dict[int, np.ndarray] = field(default_factory=dict)

    def for_flow(self, codec: Codec) -> Known:
        """A condition on a part that is carried along is one on its source."""
        column = {part: index for index, part in enumerate(codec.learned)}
        x, fixed, present = (
            torch.from_numpy(np.ascontiguousarray(part[codec.learned].T))
            for part in (self.values, self.fixed, self.present)
        )
        forced = torch.zeros_like(fixed)
        forced[:, [column[part] for part in self.forced]] = True
        ranges = {column[part]: own for part, own in self.ranges.items() if part in column}
        present[:, [*ranges]] = True
        choices = {}
        for part, own in self.sets.items():
            if part in column:
                values = torch.from_numpy(np.nan_to_num(own, nan=np.inf)).unique()
                everything = torch.ones(len(x), len(values), dtype=torch.bool)
                choices[column[part]] = Choices(values, everything, everything[:, 0].clone())
        for copy in codec.carried:
            if copy.table is not None and (fits := self._fitting_codes(copy)) is not None:
                source = column[copy.source]
                choices[source] = left = _narrowed(choices.get(source), torch.from_numpy(fits))
                if not left.allowed.any(1).all() and (self.sets or self.ranges):
                    raise ValueError("given is impossible: no category meets all of it")
                # A hole that is all that is left stays one.
                present[:, source] &= left.allowed[:, left.values.isfinite()].any(1)
        return Known(x.where(fixed, 0), fixed, present & ~fixed, forced, ranges, choices)

    def _fitting_codes(self, copy: Carried) -> np.ndarray | None:
        """``(m, codes + 1)``: which of its source's codes give a looked-up part what is wanted."""
        table = np.array(copy.table, dtype=float)
        own, fixed, present = (
            part[copy.part, :, None] for part in (self.values, self.fixed, self.present)
        )
        fits = np.where(fixed, np.isclose(own, table, 0, 0, True), ~(present & np.isnan(table)))
        if copy.part in self.ranges:
            fits &= (table >= self.ranges[copy.part][0]) & (table <= self.ranges[copy.part][1])
        if copy.part in self.sets:
            fits &= np.isclose(self.sets[copy.part][:, None], table, 0, 0, True).any(0)
        return None if fits.all() else fits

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
        return replace(self, values=values, fixed=fixed, present=present)

    def impossible(self, codec: Codec, flow: TriangularFlow) -> np.ndarray:
        """The fixed parts that the model cannot give. A copy answers for its source's bounds."""
        solved = self.with_copies_solved(codec, flow)
        values, fixed = solved.values, solved.fixed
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


def _narrowed(before: Choices | None, fits: torch.Tensor) -> Choices:
    """The choices of a column of categories, less those that do not fit."""
    codes = torch.arange(fits.shape[1], dtype=torch.float64)
    codes[-1] = torch.inf
    if before:
        places = torch.searchsorted(codes, before.values)
        return before._replace(allowed=before.allowed & fits[:, places])
    return Choices(codes, fits, 2 * fits.sum(1) <= fits.shape[1])


def wanted_of(codec: Codec, flow: TriangularFlow, given: Any, do: Any, n: int | None) -> Wanted:
    """One condition, or one for each row: n, or by default as many as the longest list has."""
    seen, ranges, sets = split_given({} if given is None else given, "given")
    forced = split_given({} if do is None else do, "do")[0]
    for name in {*seen, *ranges, *sets} & {*forced}:
        raise ValueError(f"given and do both name {name!r}; it is either observed or set")
    lists = {
        (argument, name): pd.Series(own if pd.api.types.is_list_like(own) else [own])
        for argument, entries in (("given", seen), ("do", forced))
        for name, own in entries.items()
    }
    lengths = [len(own) for own in lists.values() if len(own) != 1]
    count = 1 if not lengths else max(lengths) if n is None else n
    frames: dict[str, dict[Any, Any]] = {"given": {}, "do": {}}
    for (argument, name), cells in lists.items():
        if len(cells) not in (1, count):
            raise ValueError(
                f"{argument}[{name!r}] has {len(cells)} values; pass one, or one a row: {count}"
            )
        frames[argument][name] = cells.array.take(np.arange(count) % max(len(cells), 1))
    wanted, settings = (
        _values_of(codec, flow, pd.DataFrame(own), argument, count)
        for argument, own in frames.items()
    )
    for copy in codec.carried:
        if copy.table is not None and settings.fixed[copy.part].any():
            name, source = map(codec.schema.owner_of, (copy.part, copy.source))
            raise ValueError(
                f"do names {name!r}, which is looked up from {source!r}, "
                "so its own effect cannot be told; set that column instead"
            )
    np.copyto(wanted.values, settings.values, where=settings.fixed)
    wanted.fixed |= settings.fixed
    wanted.forced = [part for part in codec.learned if settings.fixed[part].any()]
    for name in codec.schema.check_names(ranges, "given"):
        _add_range(wanted, codec, flow, name, ranges[name])
    for name in codec.schema.check_names(sets, "given"):
        _add_set(wanted, codec, flow, name, pd.Series([*sets[name]], name=name))
    if ranges:
        _check_ranges(wanted, codec, flow)
    return wanted


def _check_ranges(wanted: Wanted, codec: Codec, flow: TriangularFlow) -> None:
    """Refuse ranges that the rules leave no room for, which particles would take long to find."""
    ends = np.empty((2, len(codec.learned), wanted.fixed.shape[1]))
    for column, (part, own) in enumerate(zip(codec.learned, flow.types, strict=True)):
        span = own.within(*wanted.ranges.get(part, (-np.inf, np.inf)))
        may_miss = isinstance(own, Mixed) and own.shares[MISSING] and part not in wanted.ranges
        free = np.array(span)[:, None] * (np.nan if may_miss else 1)
        ends[:, column] = np.where(wanted.fixed[part], wanted.values[part], free)
    for own in flow.coordinates.mixed.values():
        ruled = own.relations if codec.learned[own.column] not in wanted.forced else None
        if ruled and ruled.excludes(own.column, *torch.from_numpy(ends)).any():
            name = codec.schema.owner_of(codec.learned[own.column])
            rules = summarise(codec, flow).rules[name]
            raise ValueError(f"given is impossible: its ranges break a rule of {name!r}: {rules}")


def _values_of(
    codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, argument: str, count: int
) -> Wanted:
    schema = codec.schema
    wanted = Wanted(np.zeros((schema.size, count)), *np.zeros((2, schema.size, count), dtype=bool))
    for name in schema.check_names(frame, argument):
        # A misspelt category must not pass for a rare one, nor a number be rounded.
        encode = getattr(schema.columns[name], "encode_exactly", schema.columns[name].encode)
        wanted.values[schema.parts[name]] = encode(dtypes.plain(frame[name]))
        wanted.fixed[schema.parts[name]] = True
    _refuse(wanted.impossible(codec, flow), codec, flow, frame, argument)
    return wanted.with_copies_solved(codec, flow)


def _add_range(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, name: Any, interval: Interval
) -> None:
    column, part = codec.schema.columns[name], codec.schema.parts[name][0]
    if isinstance(column, CategoryColumn) and column.is_numeric:
        inside = [c for c, v in enumerate(column.levels) if interval.low <= v <= interval.high]
        ends, wanted.sets[part] = np.array([0, len(inside) - 1]), np.array(inside, dtype=float)
    elif isinstance(column, NumberColumn) and not column.dtype.startswith("timedelta"):
        ends = np.array([interval.low, interval.high]) * 10 ** (column.decimals or 0)
        ends = (
            ends if column.decimals is None else np.where(is_whole(ends, False), ends.round(), ends)
        )
        for copy in (own for own in codec.carried if own.part == part and own.table is None):
            if not copy.factor:  # a constant
                ends = np.array([0, int(ends[0] <= copy.shift <= ends[1]) - 1])
            else:
                part, ends = copy.source, np.sort((ends - copy.shift) / copy.factor).round(9)
        low, high = wanted.ranges.get(part, ends)
        ends = ends.clip([low, -np.inf], [np.inf, high])
        wanted.ranges[part] = float(ends[0]), float(ends[1])
        if part in codec.learned:
            ends = np.array(flow.types[codec.learned.index(part)].within(*wanted.ranges[part]))
    else:
        raise TypeError(f"given[{name!r}] is a range, which needs a column of numbers; use a set")
    if ends[0] > ends[1]:
        raise ValueError(f"given has {interval!r} for column {name!r}, outside its support")


def _add_set(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, name: Any, cells: pd.Series
) -> None:
    own = _values_of(codec, flow, cells.to_frame(), "given", len(cells))
    parts = [part for part in codec.learned if own.fixed[part].all()] or codec.schema.parts[name]
    if len(codec.schema.parts[name]) > 1 or not all(
        flow.types[codec.learned.index(part)].stepped for part in parts if part in codec.learned
    ):
        raise TypeError(f"given[{name!r}] is a set, which needs categories or discrete numbers")
    # In one order, as a set's own can change from run to run.
    wanted.sets[parts[0]] = np.sort(own.values[parts[0]])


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
    codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, names: list[Any]
) -> Wanted:
    """What the rows say of another column. Where the model knows holes, a hole says something."""
    wanted = cells_of(codec, frame, names)
    for part, own in zip(codec.learned, flow.types, strict=True):
        named = any(part in codec.schema.parts[name] for name in names)
        wanted.fixed[part] |= named and isinstance(own, Mixed) and own.shares[MISSING] > 0
    bad = wanted.impossible(codec, flow)
    if len(frame) and bad.all(1).any():  # such as wrong units, or a misspelt category
        _refuse(bad & bad.all(1, keepdims=True), codec, flow, frame, "given")
    return _without_impossible(wanted, codec, flow, frame)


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
    return _without_impossible(wanted, codec, flow, frame.iloc[rows]), rows


def _without_impossible(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, frame: pd.DataFrame
) -> Wanted:
    for name, bad in codec.by_column(wanted.impossible(codec, flow)).items():
        if bad.any():
            wanted.fixed[codec.schema.parts[name]] &= bad == 0
            warnings.warn(
                f"column {name!r} holds a value that the model cannot give in {(bad > 0).sum():,} "
                f"rows, such as {frame[name].iloc[bad.argmax()]!r}; it is not used",
                stacklevel=6,
            )
    return wanted.with_copies_solved(codec, flow)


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
