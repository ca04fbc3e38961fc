"""Say what was inferred of each column."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr

from triflow.columns import ColumnType, Mixed
from triflow.columns.outcomes import BODY, FIRST_CATEGORY
from triflow.columns.segments import Segments
from triflow.diagnostics.diagnosis import aligned
from triflow.flow import TriangularFlow
from triflow.tables.codec import Codec
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.columns import Column
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.times import TimeColumn

# A bound this many times the size of the values is only that of a dtype, or of the last segment.
_FAR = 1e12


def describe(codec: Codec, flow: TriangularFlow) -> str:
    """The summary as lines of text."""
    lines = ["", "Rules:", *(f"  {text}" for _, text in codec.rules)] * bool(codec.rules)
    return "\n".join([aligned(as_rows(summarise(codec, flow).drop(columns="rules"))), *lines])


def summarise(codec: Codec, flow: TriangularFlow) -> pd.DataFrame:
    """A row for each column: its kind, its support, the share of missing cells, and its rules."""
    schema, carried = codec.schema, {own.part: own for own in codec.carried}
    types = dict(zip(codec.learned, flow.types, strict=True))
    owner = {part: name for name, parts in schema.parts.items() for part in parts}
    rows: dict[Any, tuple[str, str, str]] = {}
    for name, column in schema.columns.items():
        parts = schema.parts[name]
        if own := next((types[part] for part in parts if part in types), None):
            (kind, support), missing = _describe(column, own), 0.0
            if isinstance(own, Mixed):
                missing = own.missing_share
            rows[name] = (kind, support, f"{missing:.1%}" if missing else "")
        elif sources := [owner[carried[p].source] for p in parts if carried[p].source not in parts]:
            rows[name] = ("carried along", f"follows from {sources[0]!r}", "")
        else:
            value = column.decode(np.array([[carried[part].shift] for part in parts])).iloc[0]
            rows[name] = ("constant", str(value), "")
    rows |= {name: ("left out", reason, "") for name, reason in schema.left_out.items()}
    summary = pd.DataFrame(list(rows.values()), list(rows), ["kind", "support", "missing"])
    texts = ["; ".join(text for own, text in codec.rules if own == name) for name in rows]
    return summary.assign(rules=texts)


def as_rows(summary: pd.DataFrame) -> list[list[str]]:
    """The summary as text, below a header."""
    return [["column", *summary.columns], *([str(name), *row] for name, row in summary.iterrows())]


def _describe(column: Column, own: ColumnType) -> tuple[str, str]:
    if isinstance(column, CategoryColumn):
        count, joint = len(column.levels), " < " if column.ordered else ", "
        listed = joint.join(str(level)[:20] for level in column.levels[:5])
        kind = (
            "boolean" if column.is_boolean else "ordered category" if column.ordered else "category"
        )
        listed += f"{joint}... ({count:,} in all)" * (count > 5)
        return kind, listed + f"; rare ones are {column.pool}" * bool(column.pool)
    if not isinstance(own, Mixed):
        return "continuous", f"{own.support.low + 0.0:.10g} to {own.support.high + 0.0:.10g}"
    if isinstance(column, NumberColumn) and own.segments:
        kind, support = _describe_number(column, own, own.segments)
        return kind, "from its base: " * own.has_base + support
    if not isinstance(column, TimeColumn):
        return "integer", "too long for float64, and kept exact"
    zones = [column.zone] if column.zone else column.zones
    sentinels = [f"; or {np.datetime64(own, 'us').astype('M8[D]')}" for own in column.sentinels]
    return "time", ", ".join([f"by {column.calendar}", *zones[:5]]) + "".join(sentinels)


def _describe_number(column: NumberColumn, own: Mixed, margin: Segments) -> tuple[str, str]:
    unit = 10 ** (column.decimals or 0)
    size = (
        float(
            margin.decode(torch.tensor([-2.5, 2.5], dtype=torch.float64, device="cpu")).abs().max()
        )
        or 1.0
    )

    def show(value: float) -> str:
        far = abs(value) > _FAR * size or abs(abs(value) / 2**52 - 1) < 1e-3
        return f"{np.sign(value) * np.inf if far else value / unit + 0.0:.10g}"

    low, high = margin.first[0], margin.last[-1]
    support = f"{'above 0' if 0 < low < 1e-15 * size else show(low)} to {show(high)}"
    if (steps := margin.steps[margin.cells > 1]).size:
        support += f" by {' or '.join(map(show, [steps[0], *margin.grids]))}"
    elif margin.discrete.all():
        support += f", {len(margin.cells)} values"
    shares = np.diff(ndtr(margin.edges)) * own.shares[BODY]
    np.add.at(shares, margin.last.searchsorted(own.heaps), own.shares[FIRST_CATEGORY:])
    shares /= shares.sum()
    spikes = margin.spikes(shares) & (shares > 0.01)
    heaps = [index for index in np.argsort(-shares) if spikes[index]][:2]
    support += "".join(f"; {shares[i]:.0%} at {show(margin.first[i])}" for i in heaps)
    kind = "continuous" if column.decimals is None else "rounded" if column.decimals else "integer"
    return kind, support
