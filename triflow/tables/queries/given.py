"""The values, ranges, sets and interventions that a user asks of a table's rows."""

from typing import Any

import numpy as np
import pandas as pd

from triflow.flow import TriangularFlow
from triflow.inference.known import split_given
from triflow.tables.codec import Codec
from triflow.tables.queries.conditions import Wanted, refuse
from triflow.tables.queries.ranges import add_ranges
from triflow.tables.schema import dtypes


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
    for name in codec.schema.check_names(sets, "given"):
        _add_set(wanted, codec, flow, name, pd.Series([*sets[name]], name=name))
    if ranges:
        add_ranges(wanted, codec, flow, ranges)
    return wanted


def _values_of(
    codec: Codec, flow: TriangularFlow, frame: pd.DataFrame, argument: str, count: int
) -> Wanted:
    schema = codec.schema
    wanted = Wanted(np.zeros((schema.size, count)), *np.zeros((2, schema.size, count), dtype=bool))
    for name in schema.check_names(frame, argument):
        column, entry = schema.columns[name], f"{argument}[{name!r}]"
        if frame[name].dtype == "interval" and not column.dtype.startswith("interval"):
            raise TypeError(f"write the range in {entry} as a triflow.supports.Interval")
        # A misspelt category must not pass for a rare one, nor a number be rounded.
        encode = getattr(column, "encode_exactly", column.encode)
        wanted.values[schema.parts[name]] = encode(dtypes.plain(frame[name]))
        wanted.fixed[schema.parts[name]] = True
    refuse(wanted.impossible(codec, flow), codec, flow, frame, argument)
    return wanted.with_copies_solved(codec, flow)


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
