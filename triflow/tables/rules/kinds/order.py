"""The rule that a linear expression is never negative, as in ``age >= years_worked + 18``.

Such an inequality is called an *order*. Orders are sought between two columns, between a column and
a sum that it is near, and among flags (0 or 1) of which at most one is set. ``edges.py`` finds the
constant. An order may hold by accident, and would then exclude some real new rows. Their expected
number is its *risk*, for which the search has a budget.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from triflow.tables.rules.kinds.edge_screen import may_be_bounded
from triflow.tables.rules.kinds.edges import lower_bound
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.lookup import Lookup, lookup_families
from triflow.tables.rules.kinds.near import NearExpression
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE, Findings, Rule
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import Survey
from triflow.tables.rules.wording import written

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

_MOST_PAIRS = 2000  # In a wide table, only the most correlated pairs of columns are tried.
_FEWEST_FLAGS = 3  # Two flags that exclude each other are a barred pair.
_RISK_OF_FLAGS = 0.1  # Neighbouring flags that are exclusive are nearly always so by design.
_STRICT_GAP = Fraction(1, 10**12)  # For continuous columns, ">" is ">=" with this relative gap.


@dataclass(frozen=True, eq=False)
class Order(Rule):
    """An expression in columns is at least 0, unless one of them is missing.

    Attributes:
        risk: How many rows of a new table of the same size are expected to break it.
    """

    keyword = ">="
    expression: Linear
    risk: float = 0.0

    @property
    def columns(self) -> list[Any]:
        return [*self.expression.terms]

    @property
    def text(self) -> str:
        """The order with no negative term on either side."""
        terms, constant = self.expression.terms, self.expression.constant
        greater = Linear({name: factor for name, factor in terms.items() if factor > 0})
        lesser = greater - Linear(terms)
        if lesser.terms and (constant > 0 or not greater.terms):
            left, sign, right = lesser, "<=", greater + constant
        else:
            left, sign, right = greater, ">=", lesser - constant
        first, *_ = left.terms
        return f"{written(left, self.survey, first)} {sign} {written(right, self.survey, first)}"

    def broken(self, values: np.ndarray) -> np.ndarray:
        return self.survey.at(self.expression, values) < 0

    def apply(self, restrictions: "Restrictions") -> None:
        restrictions.inequalities.append(self.survey.in_parts(self.expression))

    def is_named_by(self, statement: Statement) -> bool:
        """Two orders of the same columns are told apart by their direction."""
        terms = self.expression.terms
        return super().is_named_by(statement) and all(
            factor * terms[name] > 0 for name, factor in statement.expression.terms.items()
        )

    @classmethod
    def find(cls, findings: Findings) -> list["Order"]:
        """List the orders that the rows keep, that chance would not, and that are not yet known."""
        survey = findings.survey
        orders = [
            cls(survey, expression - bound.value, bound.risk)
            for expression in _differences(findings)
            if not survey.new_columns.isdisjoint(expression.terms)
            if (bound := lower_bound(survey, expression))
        ]
        orders = [
            order
            for order in orders
            if order.evidence >= LEAST_EVIDENCE and not order.broken(survey.values).any()
        ]
        orders += cls.among_flags(survey, _one_hot_flags(findings))
        declared = [order.expression.terms for order in findings.of_kind(cls)]
        return [
            order
            for order in orders
            if order.expression.terms not in declared and findings.wants(order)
        ]

    @classmethod
    def among_flags(cls, survey: Survey, skipped: Collection[Any] = ()) -> Iterator["Order"]:
        """Yield the orders that allow at most one of some flags to be set.

        Only neighbouring columns are tried, since some of many rare flags are exclusive by chance.
        """
        runs: list[list[Any]] = [[]]
        is_taken = none_taken = np.zeros(survey.row_count, dtype=bool)
        for name, quantity in survey.usable.items():
            is_member = quantity.is_flag and name not in skipped
            is_set = quantity.values == 1
            if not is_member or (is_taken & is_set).any():
                runs.append([])
                is_taken = none_taken
            if is_member:
                runs[-1].append(name)
                is_taken = is_taken | is_set
        for run in runs:
            if len(run) >= _FEWEST_FLAGS and not survey.new_columns.isdisjoint(run):
                at_most_one = Linear(dict.fromkeys(run, Fraction(-1)), Fraction(1))
                order = cls(survey, at_most_one, _RISK_OF_FLAGS)
                if order.evidence >= LEAST_EVIDENCE:
                    yield order

    @classmethod
    def declared(cls, findings: Findings, statement: Statement) -> list[list["Order"]]:
        """Give the one way to keep a declared order. ``a > b`` becomes ``a >= b`` + one step."""
        survey, expression = findings.survey, statement.expression
        if not statement.is_strict:
            gap = Fraction(0)
        elif all(survey.quantities[name].step for name in statement.columns):
            in_parts = survey.in_parts(expression)
            gap = 1 / (in_parts.scale * (in_parts.constant * in_parts.scale).denominator)
        else:
            gap = _STRICT_GAP * Fraction(np.nanmax(abs(survey.at(expression)), initial=0) or 1)
        return [[cls(survey, expression - gap)]]


def without_implied(orders: list[Order], survey: Survey) -> list[Order]:
    """Drop each order that follows from two others, as ``c >= a`` does from ``c >= b >= a``.

    The middle column must never be missing, since an order says nothing about a missing value.
    """
    pairwise = {order: _lesser_and_greater(order) for order in orders if len(order.columns) == 2}
    # The entry [low][high] says how far high may be below low.
    leeway: dict[Any, dict[Any, Fraction]] = defaultdict(dict)
    for order, (low, high) in pairwise.items():
        leeway[low][high] = order.expression.constant
    complete = {name for name in leeway if not np.isnan(survey.quantities[name].values).any()}
    orders = [*orders]
    for order, (low, high) in pairwise.items():
        from_low = leeway[low]
        detours = (
            from_low[middle] + leeway[middle].get(high, math.inf)
            for middle in complete.intersection(from_low)
        )
        if any(detour <= order.expression.constant for detour in detours):
            del from_low[high]  # A dropped order must not justify dropping another.
            orders.remove(order)
    return orders


def _lesser_and_greater(order: Order) -> list[Any]:
    return sorted(order.columns, key=order.expression.terms.__getitem__)


def _differences(findings: Findings) -> Iterator[Linear]:
    """Yield the differences, such as ``end - start``, that may have a lower bound."""
    survey = findings.survey
    # A total less one term is the other terms, which have their bounds already.
    settled = findings.columns_of(Lookup) + [
        {formula.target, name}
        for formula in findings.of_kind(Formula)
        for name, factor in formula.expression.terms.items()
        if factor == 1
    ]
    is_pair = np.triu(np.isfinite(survey.correlations))
    strongest = np.argsort(-survey.correlations[is_pair], kind="stable")[:_MOST_PAIRS]
    pairs = np.argwhere(is_pair)[np.sort(strongest)]
    for index, end in np.argwhere(may_be_bounded(survey, pairs)):
        first, second = (survey.magnitudes[column] for column in pairs[index])
        if {first, second} not in settled:
            difference = Linear.of(second) - Linear.of(first)
            yield -difference if end else difference
    for near in findings.of_kind(NearExpression):
        if len(near.sources) > 1:
            yield from (near.distance, -near.distance)


def _one_hot_flags(findings: Findings) -> set[Any]:
    """Give the flags that a formula, or lookups from one source, already keep exclusive."""
    flags = {name for name, quantity in findings.survey.quantities.items() if quantity.is_flag}
    sums = (group for group in findings.columns_of(Formula) if group <= flags)
    families = (family for family in lookup_families(findings) if len(family & flags) > 1)
    return set().union(*sums, *families)
