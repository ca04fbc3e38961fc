"""The values, ranges, sets and interventions that a user asks of a table's rows."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from triflow.columns import Mixed
from triflow.columns.outcomes import MISSING
from triflow.flow import TriangularFlow
from triflow.flow.known import split_given
from triflow.supports import Interval
from triflow.tables import dtypes
from triflow.tables.categories import CategoryColumn
from triflow.tables.codec import Codec
from triflow.tables.conditions import Wanted, refuse
from triflow.tables.numbers import NumberColumn, is_whole
from triflow.tables.summary import summarise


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
    refuse(wanted.impossible(codec, flow), codec, flow, frame, argument)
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
