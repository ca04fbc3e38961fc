"""A column with rules: a wrapper that restricts a mixed column in each row.

The flow asks every column for its ``restriction``, and hands that back to the column's other
methods. Here it comes from the column's ``Relations``. A value that breaks a rule then has
probability 0, a forced value has probability 1, and no draw breaks a rule.

A mixed column first picks an *outcome*: missing, the *body* (its numbers), a category, or a *spike*
(a very common number). Its margin maps the body to the *line*, on which its law is defined. With a
*base*, the margin takes the value minus the base. ``ColumnType`` documents the methods.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs import CDF
from triflow.columns import ColumnType, Positions, Prefix, Restriction
from triflow.columns.laws import NEVER
from triflow.columns.mixed import Mixed, as_constant, outcomes_of, stretch_cells
from triflow.columns.outcomes import BODY, MISSING, Anchors, OutcomeLaw
from triflow.tables.rules.applying.relations import Limits, Relations
from triflow.tables.rules.applying.wrapper import Wrapper, relations_of
from triflow.tables.rules.solving import Solver


@dataclass(frozen=True, eq=False)
class Ruled(Wrapper):
    """A mixed column with its relations. With a base, the inner column is that of its distance."""

    inner: Mixed
    relations: Relations

    is_restricted = True
    solver = Solver

    @property
    def reads(self) -> frozenset[int]:
        return frozenset(self.relations.sources)

    @property
    def hidden_share(self) -> float:
        return self.relations.hidden_share

    # What the rules leave in each row.

    def limits(self, x: Tensor) -> Limits:
        return self.relations.limits(x, len(self.inner.shares))

    def restriction(self, x: Tensor) -> Restriction:
        """Give the outcomes and the range of the body that the rules allow in rows ``(d, n)``."""
        lookup = self.relations.sole_lookup
        # The stored restrictions are plain float64 tensors, and must not be made under a tracer.
        is_plain = x.dtype == torch.float64 and modes.is_eager(x) and not modes.is_intercepted()
        if not (lookup and is_plain):
            return self._restriction_under(self.limits(x))
        index = lookup.index(x)
        *fields, slack = self._restriction_by_case
        return Restriction._make([*(field.index_select(-1, index) for field in fields), slack])

    @cached_property
    def _restriction_by_case(self) -> Restriction:
        """The restriction in each case of a lookup that is its only rule."""
        return self._restriction_under(self.relations.limits_by_case(len(self.inner.shares)))

    def _restriction_under(self, limits: Limits) -> Restriction:
        """Work out what these limits leave. Where they leave no outcome, they are ignored."""
        inner = self.inner
        low, high, value, barred, base, slack = limits
        pinned = ~value.isnan()
        low, high = value.where(pinned, low), value.where(pinned, high)
        categories = _between(range(inner.categories), low, high)

        # `first` and `last` are the ends of the range, less the base. They move inwards to the
        # nearest values that the margin has, unless a rule pins the column to one value.
        first, last = low - base, high - base
        if self.relations.has_range:
            above, below = inner.snap(first, last)
            first, last = first.where(pinned, above), last.where(pinned, below)
            low = value.where(pinned, low.maximum(base + first))
            high = value.where(pinned, high.minimum(base + last))

        # A spike must lie in a range of more than one value. A pinned category excludes the body.
        spikes = _between(inner.heaps, first, last) & ((low < high) & ~barred[BODY])
        body = (low <= high) & ~(pinned & categories.any(0))
        missing = torch.ones_like(body)
        possible = as_constant(inner.shares, low)[:, None] > 0
        allowed = torch.cat([missing[None], body[None], categories, spikes]) & possible & ~barred

        outside = ~allowed[BODY]
        lower, upper = self._on_line(*_opened(first, last, outside))
        low, high = _opened(low, high, outside)
        allowed = allowed.where(allowed.any(0), possible)
        is_free = (allowed[BODY] & (low < high)) | (allowed.sum(0) > 1)
        return Restriction(allowed, is_free, low, high, base, lower, upper, slack)

    def _on_line(self, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        """Map the ends of a range to the line. A law that is never truncated gets placeholders."""
        segments = self.inner.segments
        if not (segments and self.relations.has_range):
            return torch.zeros_like(first), torch.ones_like(last)
        cells, rows = segments.encode(torch.cat([first, last])), first.shape[0]
        return cells.lower[:rows], cells.upper[rows:]

    def breaks_relations(self, x: Tensor) -> Tensor:
        """Tell in which rows of ``x`` ``(d, n)`` its value breaks a rule, given the known cells."""
        relations, values = self.relations, x[self.inner.column]
        low, high, value, barred, base, slack = self.limits(x)
        positions = self.inner.locate(values - base)
        out_of_range = (values < low) | (values > high)
        broken = out_of_range.where(value.isnan(), (values - value).abs() > slack)
        if relations.has_base:  # The distance from a known base must be one that the margin has.
            base_is_known = ~x[[*relations.sources]].isinf().any(0)
            broken |= positions.log_size.isinf() & base_is_known
        return broken | _of_outcome(barred, positions.outcome)

    def absences(self, x: Tensor) -> Iterator[tuple[int, Tensor]]:
        index, formula = self.inner.column, self.relations.formula
        values = x[index]
        outcomes = outcomes_of(values, self.inner.categories).long()
        for lookup in self.relations.cases:
            case = lookup.at(x)
            yield index, case.low > case.high
            lacks_key = lookup.needs_a_missing_key(values, outcomes)
            yield from ((column, lacks_key) for column in lookup.key.columns)
        if formula and formula.skip_missing:
            # If the known terms make up the total, the others add nothing.
            known_terms = formula(x.nan_to_num(0, 0, 0))
            holds = (values - known_terms).abs() <= self.relations.slack
            yield from ((column, holds) for column in formula.columns)

    # The inner column's law, under a restriction.

    def law(self, cdf: CDF) -> OutcomeLaw:
        return replace(self.inner.law(cdf), truncated=self.relations.has_range)

    def anchors(self, prefix: Prefix) -> Tensor:
        """Add the allowed range and outcomes to the inputs of the law that bypass the network."""
        assert prefix.restriction
        restriction = prefix.restriction
        anchors = Anchors.unpack(self.inner.anchors(prefix))
        width = restriction.width
        lower, upper, growth = stretch_cells(
            restriction.lower[None], restriction.upper[None], width, prefix
        )
        restricted = anchors._replace(
            free=restriction.is_free,
            lower=lower,
            upper=upper,
            width=width * growth,
            logits=anchors.logits + torch.where(restriction.allowed[:, None], 0, NEVER),
        )
        return restricted.pack().to(prefix.spread)

    def locate(self, values: Tensor, restriction: Restriction | None) -> Positions:
        assert restriction
        positions = self.inner.locate(values - restriction.base)
        is_allowed = _of_outcome(restriction.allowed, positions.outcome)
        narrowed = restriction.narrow(positions, values, positions.in_body, is_allowed)
        return narrowed._replace(free=restriction.is_free, allowed=restriction.allowed)

    def values_at(self, points: Tensor, prefix: Prefix) -> tuple[Tensor, Tensor]:
        assert prefix.restriction
        distances, line = self.inner.values_at(points, prefix)
        values, line = prefix.restriction.add_base(distances, line)
        return values.to(distances), line

    def snap(
        self, low: Tensor, high: Tensor, restriction: Restriction | None = None
    ) -> tuple[Tensor, Tensor]:
        base = restriction.base if restriction else 0
        first, last = self.inner.snap(low - base, high - base)
        return base + first, base + last

    def broad_log_density(self, values: Tensor, typical: Tensor, x: Tensor) -> Tensor:
        return self.inner.broad_log_density(values - self.relations.base_at(x), typical, x)

    # Its values, whatever the row. A base or a formula takes them beyond the inner column's.

    def is_possible(self, values: Tensor) -> Tensor:
        if self.relations.is_derived:
            return values.isfinite() | (values.isnan() & (self.inner.shares[MISSING] > 0))
        return self.inner.is_possible(values)

    def has_mass(self, values: Tensor) -> Tensor:
        if self.relations.has_base:  # Only the base could tell which cell a value lies in.
            step, _ = self.inner.grid
            return torch.full_like(values, step > 0, dtype=torch.bool)
        return self.inner.has_mass(values)

    def listed_values(self) -> Tensor | None:
        return None if self.relations.is_derived else self.inner.listed_values()

    def within(self, low: float, high: float) -> tuple[float, float]:
        return (low, high) if self.relations.is_derived else self.inner.within(low, high)

    def centre(self, draws: Tensor) -> Tensor:
        return self.inner.centre(draws, on_margin=not self.relations.is_derived)

    # Its entry in a model file.

    def to_config(self) -> dict[str, Any]:
        return self.inner.to_config() | {"relations": self.relations.to_config()}

    def is_consistent(self, index: int) -> bool:
        lookups = self.relations.cases
        # There is a case below the first edge, one from each edge on, and one for a missing key.
        are_complete = all(len(lookup.cases) == len(lookup.edges) + 2 for lookup in lookups)
        return are_complete and self.inner.is_consistent(index)


def ruled_columns(columns: Iterable[ColumnType]) -> list[Ruled]:
    """Give the columns that have rules. One inside a further wrapper still acts as ``Ruled``."""
    return [cast(Ruled, column) for column in columns if relations_of(column)]


def _between(values: Sequence[float], low: Tensor, high: Tensor) -> Tensor:
    """Mark ``(k, n)`` which of k values lie between the ends ``(n,)`` of each row."""
    if not values:
        return low.new_empty(0, *low.shape, dtype=torch.bool)
    column = as_constant(values, low)[:, None]
    return (column >= low) & (column <= high)


def _opened(low: Tensor, high: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Make the ends of the ranges infinite in the marked rows."""
    return low.masked_fill(rows, -math.inf), high.masked_fill(rows, math.inf)


def _of_outcome(marks: Tensor, outcome: Tensor) -> Tensor:
    """Pick each row's entry of ``marks`` ``(outcomes, n)`` by its outcome."""
    return marks.gather(0, outcome.reshape(1, -1)).view_as(outcome)
