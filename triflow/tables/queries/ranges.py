"""Read a range of a table's column as evidence on its *parts*, the numbers that encode it.

A number has one part, which gets the range. Categories that are numbers get the set of those in the
range. A time has several parts (a period, a day and a clock), so its range is a ``Factor`` that
rules out the rows outside it, plus the ranges that follow for single parts. ``given.py`` calls
``with_ranges``.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.inference.evidence import Evidence, Factor, ValueSet
from triflow.inference.sampler import Weights
from triflow.supports import Interval
from triflow.tables.queries.conditions import Translator
from triflow.tables.rules.applying.ruled import ruled_columns
from triflow.tables.schema import microseconds
from triflow.tables.schema.clocks import DAY
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import is_whole
from triflow.tables.schema.times import TimeColumn, as_microseconds
from triflow.tables.summary import summarise


def with_ranges(
    translator: Translator, evidence: Evidence, ranges: Mapping[Any, Interval]
) -> Evidence:
    """Add ranges by column name. Refuse any that lie outside a support, or break a rule."""
    schema = translator.codec.schema
    for name in schema.check_names(ranges, "given"):
        column = schema.columns[name]
        ends = _ends(column, ranges[name])
        alone = _with_range(translator, Evidence.unknown(1, schema.size), column, *ends)
        if not _holds_a_value(translator, alone):
            raise ValueError(f"given has {ranges[name]!r} for column {name!r}, outside its support")
        evidence = _with_range(translator, evidence, column, *ends)
    _check_rules(translator, translator.for_flow(evidence))
    return evidence


def _ends(column: Column, interval: Interval) -> list[float]:
    """Give a range's ends in the units of the column's part, or in microseconds."""
    argument = f"given[{column.name!r}]"
    ends = [interval.low, interval.high]
    if column.holds_times:
        ends = [_microseconds(column, end) for end in ends]
        if not ends[0] < ends[1]:
            raise ValueError(f"{argument} needs a low end before its high end, not {interval!r}")
    elif column.is_numeric:
        checks.check_numeric_ends(interval, argument)
    else:
        raise TypeError(
            f"{argument} is a range, which needs a column of numbers or times; use a set"
        )
    if column.unit == 1:
        return ends
    # The part counts in whole units, such as cents. 0.07 * 100 must not miss 7 by rounding.
    scaled = np.array(ends) * column.unit
    return np.where(is_whole(scaled, is_float32=False), scaled.round(), scaled).tolist()


def _microseconds(column: Column, end: Any) -> float:
    if isinstance(end, float) and math.isinf(end):
        return end
    return microseconds.from_cells(column, pd.Series([end])).item()


def _with_range(
    translator: Translator, evidence: Evidence, column: Column, low: float, high: float
) -> Evidence:
    if isinstance(column, TimeColumn):
        return _with_time_range(translator, evidence, column, np.array([low, high]))
    (part,) = translator.codec.schema.parts[column.name]
    if column.is_categorical:
        codes = [code for code, level in enumerate(column.levels) if low <= level <= high]
        return _with_codes(evidence, part, codes)
    return evidence.within(part, low, high)


def _with_codes(evidence: Evidence, part: int, codes: Sequence[int]) -> Evidence:
    """Allow a part only these codes of categories, in ascending order."""
    if not codes:
        return evidence.within(part, math.inf, -math.inf)
    values = torch.tensor(codes, dtype=torch.float64)
    everywhere = torch.ones(len(evidence), len(codes), dtype=torch.bool)
    return evidence.among(part, ValueSet(values, everywhere))


def _with_time_range(
    translator: Translator, evidence: Evidence, column: TimeColumn, ends: np.ndarray
) -> Evidence:
    """Add a range of times, whose ends ``(2,)`` are in microseconds.

    A time's parts are like digits: each has a range of its own, as long as the two ends agree in
    the parts before it. Those ranges only guide the draws; the factor is what keeps them inside.
    """
    parts = translator.codec.schema.parts[column.name]
    single_part = column.calendar == "moment"
    if column.sentinels or not single_part:
        factor = Factor(parts, partial(_weigh_times, column, parts, ends))
        evidence = replace(evidence, factors=(*evidence.factors, factor))
    # A sentinel is a marker date, such as an open end in 9999. Its calendar parts are missing, so
    # they can get no ranges if the range holds one. Otherwise the first part must be 0, for none.
    if column.sentinels:
        if any(ends[0] <= sentinel <= ends[1] for sentinel in column.sentinels):
            return evidence
        evidence = _with_codes(evidence, parts[0], [0])

    period_part, day_part, clock_part = parts[column.calendar_parts]
    open_ends = np.isinf(ends)
    periods, days, clocks = column.split(microseconds.as_times(np.where(open_ends, 0, ends)))
    periods = np.where(open_ends, ends, periods)
    evidence = evidence.within(period_part, *periods)
    if single_part or periods[0] < periods[1]:
        return evidence
    # A day that varies is a category, which takes a set.
    if translator.codec.constant(day_part) is None:
        evidence = _with_codes(evidence, day_part, range(days[0], days[1] + 1))
    else:
        evidence = evidence.within(day_part, *days)
    return evidence if days[0] < days[1] else evidence.within(clock_part, *clocks)


def _weigh_times(column: TimeColumn, parts: range, ends: np.ndarray, rows: Tensor) -> Weights:
    """Give rows ``(n, parts)`` a violation by how far their time lies outside the range.

    It is 0 inside the range, grows towards 1 with the distance, and is 1 for a missing time.
    """
    times = as_microseconds(column.joined(rows.numpy().T[parts]))
    gaps = torch.from_numpy(abs(times - times.clip(*ends)))
    return Weights(torch.zeros_like(gaps), (gaps / (gaps + DAY)).nan_to_num(1))


def _holds_a_value(translator: Translator, evidence: Evidence) -> bool:
    """Tell whether each range in one row of evidence reaches into its column's support."""
    if translator.with_sources(evidence).contradictory.item():
        return False
    evidence = translator.for_flow(evidence)
    ranges = zip(
        translator.flow.types, evidence.low[0].tolist(), evidence.high[0].tolist(), strict=True
    )
    supported = (column.within(low, high) for column, low, high in ranges if low <= high)
    return all(least <= most for least, most in supported)


def _check_rules(translator: Translator, evidence: Evidence) -> None:
    """Refuse ranges on the flow's columns that break a rule. The sampler would search long."""
    codec, types = translator.codec, translator.flow.types
    supports = [column.within(-math.inf, math.inf) for column in types]
    least, most = torch.tensor(supports, dtype=torch.float64).T
    ends = torch.stack([evidence.low.clamp(least, most), evidence.high.clamp(least, most)])
    # A rule says nothing where a column that it reads may be missing.
    can_be_missing = torch.tensor([column.missing_share > 0 for column in types])
    ends = ends.masked_fill(evidence.may_be_missing & can_be_missing, math.nan)
    for column in ruled_columns(types):
        broken = column.relations.excludes(column.column, *ends.mT)
        if (broken & ~evidence.forced[:, column.column]).any():
            name = codec.schema.owners[codec.learned[column.column]]
            rules = summarise(codec, translator.flow).rules[name]
            raise ValueError(f"given is impossible: its ranges break a rule of {name!r}: {rules}")
