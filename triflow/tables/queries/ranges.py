"""A range of a table's column, as limits on its parts."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.inference.known import Span
from triflow.supports import Interval
from triflow.tables.codec import Codec
from triflow.tables.queries.conditions import Wanted
from triflow.tables.schema import microseconds
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.numbers import NumberColumn, is_whole
from triflow.tables.schema.times import DAY, TimeColumn
from triflow.tables.summary import summarise


def add_ranges(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, ranges: Mapping[Any, Interval]
) -> None:
    """In place. A range that holds no possible value is refused."""
    for name in codec.schema.check_names(ranges, "given"):
        column, part = codec.schema.columns[name], codec.schema.parts[name][0]
        ends = _ends(column, ranges[name])
        if isinstance(column, TimeColumn):
            possible = _limit_time(wanted, codec, flow, column, ends)
        elif isinstance(column, CategoryColumn):
            codes = [code for code, own in enumerate(column.levels) if ends[0] <= own <= ends[1]]
            possible = _limit_codes(wanted, part, codes)
        else:
            possible = _limit_part(wanted, codec, flow, part, ends)
        if not possible:
            raise ValueError(f"given has {ranges[name]!r} for column {name!r}, outside its support")
    _check_room(wanted, codec, flow)


def _ends(column: Any, interval: Interval) -> np.ndarray:
    """In the units of the column's part, or in microseconds."""
    argument, ends = f"given[{column.name!r}]", (interval.low, interval.high)
    if microseconds.holds_times(column):
        low, high = (
            end
            if isinstance(end, float) and math.isinf(end)
            else microseconds.from_cells(column, pd.Series([end]))[0]
            for end in ends
        )
        if not low < high:
            raise ValueError(f"{argument} needs a low end before its high end, not {interval!r}")
        ends = low, high
    elif isinstance(column, NumberColumn) or getattr(column, "is_numeric", False):
        checks.check_numeric_ends(interval, argument)
    else:
        raise TypeError(
            f"{argument} is a range, which needs a column of numbers or times; use a set"
        )
    if getattr(column, "decimals", None) is None:
        return np.array(ends)
    scaled = np.array(ends) * 10**column.decimals
    return np.where(is_whole(scaled, False), scaled.round(), scaled)


def _limit_codes(wanted: Wanted, part: int, codes: Any) -> bool:
    """Whether any is left."""
    wanted.sets[part] = np.intersect1d(wanted.sets.get(part, codes), codes).astype(float)
    return len(wanted.sets[part]) > 0


def _limit_part(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, part: int, ends: np.ndarray
) -> bool:
    """Whether any value is left. A limit on a copy is one on its source."""
    if (constant := codec.constant(part)) is not None:
        return bool(ends[0] <= constant <= ends[1])
    for copy in (own for own in codec.carried if own.part == part and own.factor):
        part, ends = copy.source, np.sort((ends - copy.shift) / copy.factor).round(9)
    low, high = wanted.ranges.get(part, ends)
    low, high = wanted.ranges[part] = float(max(low, ends[0])), float(min(high, ends[1]))
    if part in codec.learned:
        low, high = flow.types[codec.learned.index(part)].within(low, high)
    return low <= high


def _limit_time(
    wanted: Wanted, codec: Codec, flow: TriangularFlow, column: TimeColumn, ends: np.ndarray
) -> bool:
    """Whether any value is left.

    Its parts are like digits: each has a range of its own as long as the ends agree in those
    before it. The span sees to the rest.
    """
    parts, behind = codec.schema.parts[column.name], codec.columns_behind(column.name)
    if column.calendar != "moment" or column.sentinels:
        wanted.spans.append(Span(behind, partial(_gaps, codec, column, ends)))
    if column.sentinels:
        if any(ends[0] <= own <= ends[1] for own in column.sentinels):
            return True
        _limit_codes(wanted, parts[0], [0])
        parts = parts[1:]
    period, day, clock = column.split(microseconds.as_times(np.where(np.isinf(ends), 0, ends)))
    if not _limit_part(wanted, codec, flow, parts[0], np.where(np.isinf(ends), ends, period)):
        return False
    if np.isinf(ends).any() or period[0] < period[1] or column.calendar == "moment":
        return True
    if codec.constant(parts[1]) is None:
        _limit_codes(wanted, parts[1], range(day[0], day[1] + 1))
    elif not _limit_part(wanted, codec, flow, parts[1], day):
        return False
    return day[0] < day[1] or _limit_part(wanted, codec, flow, parts[2], clock)


def _gaps(codec: Codec, column: TimeColumn, ends: np.ndarray, rows: Tensor) -> Tensor:
    parts = codec.parts_of(rows.cpu().numpy())[codec.schema.parts[column.name]]
    times = microseconds.from_times(column.joined(parts))
    gaps = abs(times - times.clip(*ends))
    return torch.from_numpy(np.nan_to_num(gaps / (gaps + DAY), nan=1)).to(rows)


def _check_room(wanted: Wanted, codec: Codec, flow: TriangularFlow) -> None:
    """Refuse ranges that the rules leave no room for, which particles would take long to find."""
    ends = np.empty((2, len(codec.learned), wanted.fixed.shape[1]))
    for column, (part, own) in enumerate(zip(codec.learned, flow.types, strict=True)):
        span = own.within(*wanted.ranges.get(part, (-np.inf, np.inf)))
        may_miss = own.missing_share and part not in wanted.ranges
        free = np.array(span)[:, None] * (np.nan if may_miss else 1)
        ends[:, column] = np.where(wanted.fixed[part], wanted.values[part], free)
    for own in flow.coordinates.mixed.values():
        ruled = own.relations if codec.learned[own.column] not in wanted.forced else None
        if ruled and ruled.excludes(own.column, *torch.from_numpy(ends)).any():
            name = codec.schema.owner_of(codec.learned[own.column])
            rules = summarise(codec, flow).rules[name]
            raise ValueError(f"given is impossible: its ranges break a rule of {name!r}: {rules}")
