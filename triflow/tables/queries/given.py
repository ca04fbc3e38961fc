"""Read the mappings ``given`` and ``do`` as evidence on a table's parts.

The *parts* are the numbers that encode the table's columns. The mappings hold values, sets and
ranges that the caller has asked for, so one that the model cannot give is an error. ``methods.py``
calls ``evidence_of``, and ``ranges.py`` reads the ranges.
"""

import math
from collections.abc import Mapping, Set
from typing import Any

import pandas as pd

from triflow.inference.arguments import Given
from triflow.inference.evidence import Evidence, ValueSet
from triflow.tables.queries.conditions import Translator
from triflow.tables.queries.ranges import with_ranges
from triflow.tables.schema.inexact import Seen


def evidence_of(translator: Translator, asked: Given, n: int | None) -> Evidence:
    """Give one row of evidence if every entry is a single value, and otherwise n rows.

    If n is None, it is the length of the longest list of values.
    """
    values, ranges, sets, interventions = asked
    lengths = [len(_as_cells(entry)) for entry in (values | interventions).values()]
    longest = max((length for length in lengths if length != 1), default=1)
    count = longest if n is None or longest == 1 else n

    stated = _as_frame(values, "given", count)
    evidence = _observe_exactly(translator, stated, "given", reads_limits=True)
    settings = _observe_exactly(translator, _as_frame(interventions, "do", count), "do")
    _refuse_lookups(translator, settings)
    evidence = evidence.with_values(settings.fixed, settings.values, forced=True)
    for name in translator.codec.schema.check_names(sets, "given"):
        evidence = _with_set(translator, evidence, name, sets[name])
    if ranges:
        evidence = with_ranges(translator, evidence, ranges)
    if (sets or ranges) and translator.with_sources(evidence).contradictory.any():
        raise ValueError("given is impossible: no value or category meets all of it")
    return evidence


def _as_cells(entry: Any) -> pd.Series:
    return pd.Series(entry if pd.api.types.is_list_like(entry) else [entry])


def _as_frame(entries: Mapping[Any, Any], argument: str, count: int) -> pd.DataFrame:
    columns = {}
    for name, entry in entries.items():
        cells = _as_cells(entry)
        if len(cells) not in (1, count):
            raise ValueError(
                f"{argument}[{name!r}] has {len(cells)} values; pass one, or one a row: {count}"
            )
        columns[name] = cells.array.repeat(count if len(cells) == 1 else 1)
    return pd.DataFrame(columns, index=range(count))


def _observe_exactly(
    translator: Translator, frame: pd.DataFrame, argument: str, reads_limits: bool = False
) -> Evidence:
    """Observe all cells of a frame, and refuse any that the model cannot give.

    A cell that is a linear copy of another column also fixes that column. With ``reads_limits``,
    text such as "<0.5" is a range.
    """
    schema = translator.codec.schema
    names = schema.check_names(frame, argument)
    for name in names:
        holds_intervals = schema.columns[name].dtype.startswith("interval")
        if frame[name].dtype == "interval" and not holds_intervals:
            raise TypeError(
                f"write the range in {argument}[{name!r}] as a triflow.supports.Interval"
            )
    seen = Seen.of(frame, argument, schema) if reads_limits and names else Seen(frame, frame)
    evidence = translator.observed(seen, dict.fromkeys(names, True), exactly=True)
    if names:
        translator.refuse(translator.impossible(evidence), frame, argument)
    return translator.with_sources(evidence, lookups=False)


def _refuse_lookups(translator: Translator, settings: Evidence) -> None:
    owners = translator.codec.schema.owners
    for carried in translator.codec.carried:
        if carried.table is not None and settings.fixed[:, carried.part].any():
            raise ValueError(
                f"do names {owners[carried.part]!r}, which is looked up from "
                f"{owners[carried.source]!r}, so its own effect cannot be told; set that column "
                "instead"
            )


def _with_set(translator: Translator, evidence: Evidence, name: Any, members: Set) -> Evidence:
    """Add a set of a column's values. A set on a linear copy becomes a set on its source."""
    cells = _observe_exactly(translator, pd.Series([*members], name=name).to_frame(), "given")
    parts = translator.codec.schema.parts[name]
    learned = [part for part in translator.codec.learned if cells.fixed[:, part].all()]
    if len(parts) > 1 or any(translator.type_of(part).has_density for part in learned):
        raise TypeError(f"given[{name!r}] is a set, which needs categories or discrete numbers")
    (part,) = learned or parts
    # A missing member becomes inf, which sorts last and, unlike NaN, equals itself.
    values = cells.values[:, part].nan_to_num(nan=math.inf).unique()
    present = values.isfinite()
    choices = ValueSet(values, present.expand(len(evidence), -1))
    return evidence.among(part, choices, may_be_missing=~present.all())
