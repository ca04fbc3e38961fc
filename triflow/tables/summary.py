"""Say what was inferred of each column."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr

from triflow.tables.categories import CategoryColumn
from triflow.tables.columns import Column
from triflow.tables.flow import TableFlow
from triflow.tables.margins import Margin
from triflow.tables.numbers import NumberColumn
from triflow.tables.schema import Schema
from triflow.tables.stages import MISSING, Stage
from triflow.tables.times import TimeColumn

# A bound this many times the size of the values is only that of a dtype, or of the last segment.
_FAR = 1e12


def summarise(schema: Schema, flow: TableFlow) -> pd.DataFrame:
    """A row for each column: its kind, its support, and the share of missing cells."""
    stages, rules = {s.part: s for s in flow.stages}, {rule.part: rule for rule in flow.carried}
    owner = {part: name for name, parts in schema.parts.items() for part in parts}
    rows: dict[Any, tuple[str, str, str]] = {}
    for name, column in schema.columns.items():
        parts = schema.parts[name]
        learned = [stages[part] for part in parts if part in stages]
        if learned:
            missing = learned[0].shares[MISSING]
            kind, support = _describe(column, learned[0])
            if rule := flow.overruling.get(learned[0].part):
                support += f"; follows from {owner[rule.source]!r}, but for its rare values"
            rows[name] = (kind, support, f"{missing:.1%}" if missing else "")
        elif sources := [owner[rules[p].source] for p in parts if rules[p].source != p]:
            rows[name] = ("carried along", f"follows from {sources[0]!r}", "")
        else:
            value = column.decode(np.array([[rules[part].shift] for part in parts])).iloc[0]
            rows[name] = ("constant", str(value), "")
    rows |= {name: ("left out", reason, "") for name, reason in schema.left_out.items()}
    return pd.DataFrame(list(rows.values()), list(rows), ["kind", "support", "missing"])


def as_rows(summary: pd.DataFrame) -> list[list[str]]:
    """The summary as text, below a header."""
    return [["column", *summary.columns], *([str(name), *row] for name, row in summary.iterrows())]


def _describe(column: Column, stage: Stage) -> tuple[str, str]:
    if isinstance(column, CategoryColumn):
        count, joint = len(column.levels), " < " if column.ordered else ", "
        listed = joint.join(str(level)[:20] for level in column.levels[:5])
        boolean = count and all(isinstance(level, bool) for level in column.levels)
        kind = "boolean" if boolean else "ordered category" if column.ordered else "category"
        listed += f"{joint}... ({count:,} in all)" * (count > 5)
        return kind, listed + f"; rare ones are {column.pool}" * bool(column.pool)
    if isinstance(column, NumberColumn) and stage.margin:
        return _describe_number(column, stage.margin)
    if not isinstance(column, TimeColumn):
        return "integer", "too long for float64, and kept exact"
    zones = [column.zone] if column.zone else column.zones
    sentinels = [f"; or {np.datetime64(own, 'us').astype('M8[D]')}" for own in column.sentinels]
    return "time", ", ".join([f"by {column.calendar}", *zones[:5]]) + "".join(sentinels)


def _describe_number(column: NumberColumn, margin: Margin) -> tuple[str, str]:
    unit = 10 ** (column.decimals or 0)
    size = abs(margin.decode(np.array([-2.5, 2.5]))).max() or 1.0

    def show(value: float) -> str:
        far = abs(value) > _FAR * size or abs(value) > max(2**51, 10 * size)
        return f"{np.sign(value) * np.inf if far else value / unit + 0.0:.10g}"

    low, high = margin.first[0], margin.last[-1]
    support = f"{'above 0' if 0 < low < 1e-15 * size else show(low)} to {show(high)}"
    if (steps := margin.steps[margin.cells > 1]).size:
        support += f" by {show(steps[0])}"
    elif margin.discrete.all():
        support += f", {len(margin.cells)} values"
    shares = np.diff(ndtr(margin.edges))
    each = np.pad(shares / np.maximum(margin.cells, 1) * margin.discrete, 1)
    spikes = (margin.cells == 1) & (shares > np.maximum(0.01, 3 * np.maximum(each[:-2], each[2:])))
    heaps = [index for index in np.argsort(-shares) if spikes[index]][:2]
    support += "".join(f"; {shares[i]:.0%} at {show(margin.first[i])}" for i in heaps)
    kind = "continuous" if column.decimals is None else "rounded" if column.decimals else "integer"
    return kind, support
