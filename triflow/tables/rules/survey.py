"""A table's rows, as the search for rules sees them.

Rules are written in columns, but the rows and the flow hold *parts*: a number or a category is one
part, and a time has a week, a day and a clock. A ``Survey`` translates between the two, and caches
what several kinds of rule need to know of the rows. It is never changed: a table with another
schema gets another survey. When a trained model is grown by more columns, only those are *new*.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from triflow.columns import ColumnType
from triflow.tables.margins.column_types import Sample
from triflow.tables.privacy.persons import Persons
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import correlations, entropy, grid_step, observed
from triflow.tables.schema.columns import DURATION, FLAG, NUMBER, Measure
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema

SECONDS = {"week": 604_800, "day": 86_400, "hour": 3600, "minute": 60, "second": 1}
DAY = SECONDS["day"]
_FINE_STEP = 1e-9  # For an entropy, a continuous column is rounded to this share of its size.
_CORRELATION_ROWS = 2000  # Correlations only rank the columns, so they need few rows.


@dataclass(frozen=True, eq=False)
class Quantity:
    """A column that can enter arithmetic. Times and durations are in seconds, or else in months.

    Attributes:
        in_parts: Its value, as an expression in those of its parts that vary.
        family: Number, duration, flag (0 or 1), or a tuple that describes a time's clock. Only
            columns of one family are compared.
        step: The step of its grid, or 0 if it is continuous.
        values: Its value in each row ``(n,)``.
    """

    in_parts: Linear
    family: Any
    step: Fraction
    values: np.ndarray

    @property
    def is_flag(self) -> bool:
        return self.family == FLAG

    @property
    def is_time(self) -> bool:
        return isinstance(self.family, tuple)

    @property
    def is_monthly(self) -> bool:
        return self.is_time and self.family[0]

    @property
    def in_seconds(self) -> bool:
        return self.family == DURATION or (self.is_time and not self.is_monthly)

    @property
    def leading_part(self) -> int:
        """The only part of a number, or the coarsest part of a time that varies."""
        return next(iter(self.in_parts.terms))

    @property
    def has_several_parts(self) -> bool:
        return len(self.in_parts.terms) > 1

    @property
    def unit(self) -> Fraction:
        """What one step of its finest part is worth, such as 0.01 for a price."""
        return 1 / self.in_parts.scale

    @property
    def max_abs(self) -> float:
        """Its largest absolute value."""
        return float(np.nanmax(abs(self.values)))

    @cached_property
    def resolution(self) -> float:
        """The step to which it is rounded for an entropy."""
        return float(self.step) or _FINE_STEP * self.max_abs

    @cached_property
    def entropy(self) -> float:
        return entropy(self.values, self.resolution)


@dataclass(frozen=True, eq=False)
class Survey:
    """A table's columns and rows.

    Attributes:
        schema: The columns.
        parts: What is known of each part beforehand.
        sample: The rows.
        first_new: The first new part. Earlier ones belong to a trained model that is being grown.
        trained: The types of the parts that this model has learned, in its flow's order.
        new_carried: The new parts that are computed from another, and are no columns of the flow.
    """

    schema: Schema
    parts: Sequence[Part]
    sample: Sample
    first_new: int = 0
    trained: Mapping[int, ColumnType] = field(default_factory=dict)
    new_carried: frozenset[int] = frozenset()

    @property
    def values(self) -> np.ndarray:
        """The parts of all rows ``(parts, n)``."""
        return self.sample.values

    @property
    def persons(self) -> Persons:
        return self.sample.persons

    @property
    def row_count(self) -> int:
        return len(self.sample.training)

    @property
    def spans(self) -> Mapping[Any, range]:
        """The indices of each column's parts."""
        return self.schema.parts

    @property
    def owner(self) -> Sequence[Any]:
        """The name of each part's column."""
        return self.schema.owners

    @cached_property
    def category_counts(self) -> list[int]:
        """How many categories each part has, or 0 if it is a number."""
        return [part.levels or 0 for part in self.parts]

    @property
    def new_parts(self) -> range:
        return range(self.first_new, self.schema.size)

    @cached_property
    def new_columns(self) -> set[Any]:
        return set(self.owner[self.first_new :])

    @cached_property
    def carried(self) -> set[int]:
        """The parts, trained or new, that are computed from another and are not in the flow."""
        return set(range(self.first_new)).difference(self.trained) | self.new_carried

    @cached_property
    def hidden(self) -> set[int]:
        """The parts whose values no rule is about: the unreadable ones, and those with guesses."""
        return self.unreadable.union(self.sample.inexact)

    @cached_property
    def unreadable(self) -> set[int]:
        """The parts of which no rule can read even whether they are missing.

        Carried parts are not in the flow. A trained part with a density reaches later layers only
        after its margin, and not as its exact value. Private parts, which identify people, must
        leave no trace in other columns.
        """
        smooth = (part for part, column in self.trained.items() if column.has_density)
        private = (index for index, part in enumerate(self.parts) if part.private)
        return self.carried.union(smooth, private)

    @cached_property
    def quantities(self) -> dict[Any, Quantity]:
        """The columns that can enter arithmetic."""
        return {
            name: self._quantity(name, column.measure, column.is_continuous)
            for name, column in self.schema.columns.items()
            if column.measure
        }

    @cached_property
    def usable(self) -> dict[Any, Quantity]:
        """The quantities among which rules are sought: those that vary and are not hidden."""
        return {
            name: quantity
            for name, quantity in self.quantities.items()
            if quantity.in_parts.terms and self.hidden.isdisjoint(quantity.in_parts.terms)
        }

    @cached_property
    def magnitudes(self) -> list[Any]:
        """The usable columns that are no flags: numbers, durations and times."""
        return [name for name, quantity in self.usable.items() if not quantity.is_flag]

    @cached_property
    def correlations(self) -> np.ndarray:
        """The k magnitudes' correlations ``(k, k)``; NaN on the diagonal and between families."""
        quantities = [self.usable[name] for name in self.magnitudes]
        if not quantities:
            return np.zeros((0, 0))
        families = np.array([str(quantity.family) for quantity in quantities])
        values = np.array([quantity.values[:_CORRELATION_ROWS] for quantity in quantities])
        result = np.where(families[:, None] == families, correlations(values), np.nan)
        np.fill_diagonal(result, np.nan)
        return result

    @cached_property
    def shuffled(self) -> np.ndarray:
        """The parts ``(parts, n)`` with each column shuffled, as if all were independent."""
        rng = np.random.default_rng(0)
        return np.concatenate(
            [rng.permutation(self.values[span], axis=1) for span in self.spans.values()]
        )

    def in_parts(self, expression: Linear) -> Linear:
        """Rewrite an expression in columns as one in parts."""
        return expression.expanded(lambda name: self.quantities[name].in_parts)

    def at(
        self, expression: Linear, values: np.ndarray | None = None, skip_missing: bool = False
    ) -> np.ndarray:
        """Evaluate an expression in columns ``(n,)``, in these rows or in other ``values``."""
        return self.in_parts(expression).at(self.values if values is None else values, skip_missing)

    def _quantity(self, name: Any, measure: Measure, is_continuous: bool) -> Quantity:
        span = self.spans[name]
        in_parts = Linear(measure.factors, measure.offset).expanded(
            lambda index: self._term_or_constant(span[index])
        )
        values = in_parts.at(self.values)
        distinct = np.unique(observed(values))
        step = Fraction(0)
        if not is_continuous:
            units = (distinct - distinct[:1]) * float(in_parts.scale)
            step = grid_step(units.round()) / in_parts.scale
        is_binary = measure.family == NUMBER and distinct.tolist() == [0, 1]
        return Quantity(in_parts, FLAG if is_binary else measure.family, step, values)

    def _term_or_constant(self, part: int) -> Linear:
        """Give a part as a term, or as its value if it has only one, like a date's time of day."""
        values = observed(self.values[part])
        if (values != values[:1]).any():
            return Linear.of(part)
        return Linear() + values[:1].sum()
