"""Say what a table model has inferred of each column, for ``model.summary`` and ``print(model)``.

A column of the schema names its kind, and mostly its support too. Only a number's support has to be
read from its *margin*, the flow's fixed map from values to roughly standard normal *levels*.
"""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtr

from triflow.columns import ColumnType
from triflow.columns.mixed import Mixed
from triflow.columns.outcomes import BODY, FIRST_CATEGORY
from triflow.columns.segments import Segments
from triflow.diagnostics.diagnosis import aligned
from triflow.flow import TriangularFlow
from triflow.tables.codec import Codec
from triflow.tables.rules.applying.wrapper import mixed_of, relations_of
from triflow.tables.rules.wording import duration
from triflow.tables.schema.columns import Column
from triflow.tables.schema.parts import LARGEST_WHOLE

_TYPICAL_LEVELS = [-2.5, 2.5]  # The values at these levels give a column's typical size.
_FAR = 1e12  # A bound this many times that size is only that of a dtype.
_NEARLY_ZERO = 1e-15  # A positive lower bound below this share of that size is shown as "above 0".
_SHOWN_SPIKES, _LEAST_SHOWN_SHARE = 2, 0.01
_MICROSECONDS_A_SECOND = 1_000_000


def describe(codec: Codec, flow: TriangularFlow) -> str:
    """Write the summary as aligned text, with the rules below it."""
    lines = [aligned(as_rows(summarise(codec, flow).drop(columns="rules")))]
    if codec.rules:
        lines += ["", "Rules:", *(f"  {text}" for _, text in codec.rules)]
    return "\n".join(lines)


CARRIED = "carried along"  # This is the kind of a column that is computed from another.


def summarise(codec: Codec, flow: TriangularFlow) -> pd.DataFrame:
    """Give a row for each column: its kind, its support, its share of missing cells, its rules."""
    schema = codec.schema
    types = dict(zip(codec.learned, flow.types, strict=True))
    rows: dict[Any, tuple[str, str, str]] = {}
    for name, column in schema.columns.items():
        if learned := next((types[part] for part in schema.parts[name] if part in types), None):
            kind, support = column.describe()
            missing = f"{learned.missing_share:.1%}" if learned.missing_share else ""
            support = support or _support_of_number(learned, column)
            for word, share in ("censored", column.censored), ("noisy", column.noisy):
                support += f"; {share:.1%} were {word}" if share else ""
            rows[name] = kind, support, missing
        else:
            rows[name] = *_describe_carried(codec, name), ""
    rows |= {name: ("left out", reason, "") for name, reason in schema.left_out.items()}
    summary = pd.DataFrame([*rows.values()], [*rows], ["kind", "support", "missing"])
    rules = ["; ".join(text for keeper, text in codec.rules if keeper == name) for name in rows]
    return summary.assign(rules=rules)


def as_rows(summary: pd.DataFrame) -> list[list[str]]:
    """Give the cells of a summary as text, below a header."""
    return [["column", *summary.columns], *([str(name), *row] for name, row in summary.iterrows())]


def _describe_carried(codec: Codec, name: Any) -> tuple[str, str]:
    """Give the kind and the support of a constant, or of a column computed from another."""
    schema = codec.schema
    parts = schema.parts[name]
    copies = {copy.part: copy for copy in codec.carried if copy.part in parts}
    for copy in copies.values():
        if copy.source not in parts:
            return CARRIED, f"follows from {schema.owners[copy.source]!r}"
    (value,) = schema.columns[name].decode(np.array([[copies[part].shift] for part in parts]))
    return "constant", str(value)


def _support_of_number(learned: ColumnType, column: Column) -> str:
    """Describe a number's range, grid and point masses. A duration counts as a number."""
    mixed = mixed_of(learned)
    if not mixed:
        support = learned.support
        return f"{_written(support.low, column)} to {_written(support.high, column)}"
    margin = mixed.segments
    if not margin:  # All its values are missing.
        return ""
    typical = margin.decode(torch.tensor(_TYPICAL_LEVELS, dtype=torch.float64, device="cpu"))
    size = float(typical.abs().max()) or 1.0

    def shown(value: float) -> str:
        # An end that comes only from the dtype, or from float64's whole numbers, is no real bound.
        if abs(value) > _FAR * size or np.isclose(abs(value), LARGEST_WHOLE, rtol=1e-3):
            return "inf" if value > 0 else "-inf"
        return _written(value, column)

    low, high = mixed.ends
    text = f"{'above 0' if 0 < low < _NEARLY_ZERO * size else shown(low)} to {shown(high)}"
    # A segment of the margin with several cells is a grid, and one with a single cell is a value.
    if steps := margin.steps[margin.cells > 1].tolist():
        text += f" by {' or '.join(map(shown, [steps[0], *margin.grids]))}"
    elif margin.discrete.all():
        text += f", {len(margin.cells)} values"
    for value, share in _largest_spikes(mixed, margin).items():
        text += f"; {share:.0%} at {shown(value)}"
    relations = relations_of(learned)
    return f"from its base: {text}" if relations and relations.has_base else text


def _largest_spikes(mixed: Mixed, margin: Segments) -> pd.Series:
    """Give the shares of the largest point masses among the present values, indexed by value."""
    shares = np.diff(ndtr(margin.edges)) * mixed.shares[BODY]
    # A large point mass has an outcome to itself, whose share is added to that of its segment.
    np.add.at(shares, margin.last.searchsorted(mixed.heaps), mixed.shares[FIRST_CATEGORY:])
    shares /= shares.sum()
    is_shown = margin.spikes(shares) & (shares > _LEAST_SHOWN_SHARE)
    return pd.Series(shares, margin.first)[is_shown].nlargest(_SHOWN_SPIKES)


def _written(part_value: float, column: Column) -> str:
    """Write a value of a column's part in the user's units: 1999 cents as 19.99, or a duration."""
    if column.holds_times and np.isfinite(part_value):
        return duration(Fraction(part_value) / (column.unit * _MICROSECONDS_A_SECOND))
    return f"{part_value / column.unit + 0.0:.10g}"  # Adding zero turns -0 into 0.
