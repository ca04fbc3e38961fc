"""The rule that a column equals a linear expression in others, as in ``total == fare + tip``.

The result may be rounded to the column's grid, as a tax is. ``regression.py`` proposes the
expressions. This module finds their constants and their rounding, chooses which column is the
result, and checks that against all rows.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from triflow.tables.rules.elimination import between
from triflow.tables.rules.kinds.calendars import calendar_entropies
from triflow.tables.rules.kinds.regression import SPARE_ROWS, proposals
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE, DirectedRule, Findings
from triflow.tables.rules.linear import Linear, simplest
from triflow.tables.rules.statistics import observed
from triflow.tables.rules.survey import Quantity, Survey
from triflow.tables.rules.wording import written

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

_FEW_VALUES = 8  # A rounded sum often matches a column of so few values by accident.
_TIE = 1e-7  # A nudge of this share of a step decides which way a half is rounded.
_LEAST_NUDGE = 1e-14  # As a share of the column's size. A smaller one would be lost in the sum.
_FLOAT32_ERROR, _FLOAT64_ERROR = 1e-6, 1e-13  # These bound the relative error of a short sum.
_ROOM_FOR_NEW_ROWS = 3  # New rows may be larger than those seen, and so have larger errors.
_MOSTLY = 0.75  # In a small table, an exact sum must fail in this share of the shuffled rows.
_LAST_COLUMN_BONUS = 0.1  # In nats. Of columns that would serve equally, the last is the target.


@dataclass(frozen=True, eq=False)
class Formula(DirectedRule):
    """The target equals an expression in other columns, unless it is missing.

    Attributes:
        expression: What it equals.
        slack: How far it may be off. On a grid that is 0, or half a step if it is rounded.
        nudge: An addition that turns rounding to the nearest step into rounding down, or up.
        skip_missing: Whether a missing term counts as 0. Otherwise the rule then says nothing.
    """

    keyword = "=="
    expression: Linear
    slack: float = 0.0
    nudge: float = 0.0
    skip_missing: bool = False

    @property
    def sources(self) -> list[Any]:
        return [*self.expression.terms]

    @property
    def error(self) -> Linear:
        """The target less its value before rounding."""
        return Linear.of(self.target) - self.expression - self.nudge

    @property
    def is_rounded(self) -> bool:
        return bool(self.result.step and self.slack)

    @property
    def calendar(self) -> str | None:
        """A formula yields one number, so a time must be one count, and not week, day and clock."""
        return "moment" if self.result.has_several_parts else None

    @property
    def text(self) -> str:
        left, right = Linear.of(self.target), self.expression
        if right.constant and {*right.terms.values()} == {-1}:  # Such as shares that add up to 1.
            left = Linear({name: Fraction(1) for name in self.survey.spans if name in self.columns})
            right = Linear({}, right.constant)
        return " == ".join(written(side, self.survey, self.target) for side in (left, right))

    def broken(self, values: np.ndarray) -> np.ndarray:
        errors = abs(self.survey.at(self.error, values, self.skip_missing))
        is_off = errors >= self.slack if self.slack else errors > 0
        return is_off & ~np.isnan(self.result.in_parts.at(values))

    def apply(self, restrictions: "Restrictions") -> None:
        part, is_on_grid = self.result.leading_part, bool(self.result.step)
        value = self.survey.in_parts(self.error).solved_for(part)
        leeway = (-0.5, 0.5) if self.is_rounded else (0.0, 0.0)
        restrictions.guaranteed[part] = between(Linear.of(part) - value, leeway)
        restrictions.update(
            part,
            formula=restrictions.form(value, float(is_on_grid), self.skip_missing),
            exact=not self.is_rounded,
            slack=0.0 if is_on_grid else _ROOM_FOR_NEW_ROWS * self.slack,
        )

    @classmethod
    def find(cls, findings: Findings, looked_up: set[Any]) -> list[tuple[Any, Linear]]:
        """Add the formulas that the rows keep, for columns that are not ``looked_up``.

        Returns:
            The near misses, for ``near.py``: columns, each with an expression that is close to it.
        """
        survey = findings.survey
        near_misses = []
        for name, expression in proposals(survey):
            equation = Linear.of(name) - expression
            is_known = any(equation.terms.keys() <= known for known in findings.columns_of(cls))
            if is_known or mixes_clocks(survey, equation.terms):
                continue
            targets = ranked_targets(survey, equation, looked_up | findings.targets_of(cls))
            if formula := cls._fitted(findings, equation, name, targets):
                findings.offer(formula)
            else:
                for target in dict.fromkeys([name, *targets[:1]]):
                    near_misses.append((target, equation.solved_for(target)))
        return near_misses

    @classmethod
    def variants(cls, findings: Findings, equation: Linear, targets: list[Any]) -> list["Formula"]:
        """List the formulas that ``equation == 0`` may stand for, with the exact ones first."""
        exact = [
            formula
            for target in targets
            for formula in cls._unrounded(findings, target, equation.solved_for(target))
        ]
        return exact + [rounded for formula in exact for rounded in formula._roundings()]

    @classmethod
    def _fitted(
        cls, findings: Findings, equation: Linear, name: Any, targets: list[Any]
    ) -> "Formula | None":
        """Give the formula behind a proposal for the column ``name``, if the rows bear one out."""
        survey = findings.survey
        errors = observed(survey.at(equation))
        rows, terms = len(errors), len(equation.terms) - 1
        if rows < terms + SPARE_ROWS:
            return None
        for constant in _constants(errors, survey.quantities[name], _noise(survey, equation)):
            for formula in cls.variants(findings, equation - constant, targets):
                if formula.broken(survey.values).any():
                    continue
                if formula.is_rounded:
                    is_evident = min(formula.evidence, rows - terms) >= LEAST_EVIDENCE
                else:
                    needed = np.clip(_MOSTLY * rows, SPARE_ROWS, LEAST_EVIDENCE)
                    is_evident = formula.evidence >= needed
                return formula if is_evident else None
        return None

    @classmethod
    def _unrounded(cls, findings: Findings, target: Any, expression: Linear) -> list["Formula"]:
        """List the exact formulas for a target, which differ in how they treat missing terms."""
        survey = findings.survey
        result = survey.quantities[target]
        if not (result.in_parts.terms and findings.allows(target, expression.terms)):
            return []
        slack = 0.0 if result.step else _noise(survey, Linear.of(target) - expression)
        formula = cls(survey, target, expression, slack)
        if formula.calendar and "moment" not in calendar_entropies(survey, target, expression):
            return []
        lacks_a_term = np.isnan(survey.at(expression)) & ~np.isnan(result.values)
        has_times = any(survey.quantities[name].is_time for name in expression.terms)
        if lacks_a_term.sum() >= LEAST_EVIDENCE and not has_times:
            return [replace(formula, skip_missing=True), formula]
        return [formula]

    def _roundings(self) -> list["Formula"]:
        """List the ways to round this formula, if its values can fall between the target's."""
        result, quantities = self.result, self.survey.quantities
        steps = [factor * quantities[name].step for name, factor in self.expression.terms.items()]
        if not result.step or all(step and not step % result.unit for step in steps):
            return []
        if len(steps) > 1 and len(np.unique(observed(result.values))) <= _FEW_VALUES:
            return []
        half = float(result.unit / 2)
        tie = max(_TIE * result.unit, _LEAST_NUDGE * result.max_abs)
        # These round to the nearest step (if no half occurs; with halves up; with halves down),
        # always down, and always up.
        nudges = 0.0, tie, -tie, tie - half, half - tie
        return [replace(self, slack=half, nudge=nudge) for nudge in nudges]


def mixes_clocks(survey: Survey, names: Collection[Any]) -> bool:
    """Say whether these columns have times that cannot be compared, as those of two zones."""
    quantities = (survey.quantities[name] for name in names)
    return len({quantity.family for quantity in quantities if quantity.is_time}) > 1


def ranked_targets(survey: Survey, equation: Linear, taken: set[Any]) -> list[Any]:
    """List the columns of an equation that are not ``taken``, with the best target first.

    That is the one with the most entropy, such as a total. The other columns then keep their point
    masses, and none has to come out as the small difference of large numbers.
    """

    def merit(name: Any) -> float:
        position = survey.spans[name].start / survey.schema.size
        return survey.quantities[name].entropy + _LAST_COLUMN_BONUS * position

    return sorted((name for name in equation.terms if name not in taken), key=merit, reverse=True)


def _constants(errors: np.ndarray, result: Quantity, noise: float) -> list[Fraction]:
    """Give the constant terms to try for a formula, if its errors ``(n,)`` are nearly constant."""
    low, high = errors.min(), errors.max()
    width, middle = high - low, float(low + high) / 2
    constants = []
    if result.step and width <= max(result.unit, 2 * noise):
        constants.append(round(middle / result.unit) * result.unit)
    if width <= 2 * noise:
        constants.append(simplest(middle, noise / 2))
    return constants


def _noise(survey: Survey, equation: Linear) -> float:
    """Bound the error with which floats would have computed an equation's sum."""
    terms = equation.terms
    size = sum(abs(factor) * survey.quantities[name].max_abs for name, factor in terms.items())
    is_float32 = any("float32" in survey.schema.columns[name].dtype.lower() for name in terms)
    return size * (_FLOAT32_ERROR if is_float32 else _FLOAT64_ERROR)
