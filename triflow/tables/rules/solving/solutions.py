"""Carry out the steps of ``planning.py`` on a batch of rows, as proposals for inference.

A solved value is fixed, so the sweep scores it, and the row's importance weight is divided by the
probability that the step gave that value. That is less than 1 if the equation has a *distance*, a
random term: a column's distance from its base is drawn from the column's margin, and the error of a
rounded formula is drawn uniformly. Each of the B *conditions* is one row of evidence.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtr

from triflow.cdfs.functions import log_mass_between
from triflow.cdfs.normal import normal_log_density, normal_to_log_odds
from triflow.columns import ColumnType
from triflow.inference.evidence import Evidence, first_equal_rows
from triflow.inference.proposals import Draft
from triflow.tables.rules.applying.relations import Form
from triflow.tables.rules.solving.planning import LotterySpec, Planner, State, Step, counts_as_zero
from triflow.tables.rules.solving.terms import Distance, Lottery, Term

# Rounding is floor(x + offset). The offset is not exactly a half, so that no drawn distance falls
# on the boundary between two rounded values.
_ROUNDING_OFFSET = 0.4871
_FLOAT_ERROR = 1e-6  # A solved value this close to a whole number is meant to be that number.


class Solver:
    """The equations among a flow's columns, whose rules name only columns of lower index."""

    def __init__(self, columns: Sequence[ColumnType]) -> None:
        terms = [Term(column) for column in columns]
        named: set[int] = set()
        for index, term in enumerate(terms):
            if term.expression:
                named.update([index, *term.expression.columns])
        self.terms = {index: terms[index] for index in sorted(named)}

    def proposals(self, evidence: Evidence, picked: Tensor) -> list["SolvedCell"]:
        """Give the proposals for this evidence. The ``picked`` cells ``(B, d)`` count as given."""
        if not self.terms:
            return []
        states = _states_of(evidence, picked)[:, list(self.terms)]
        patterns = first_equal_rows(states)
        proposals: dict[str, SolvedCell] = {}  # Patterns that have the same step share it.
        for row in patterns.unique():
            pattern = dict(zip(self.terms, map(State, states[row].tolist()), strict=True))
            for step in Planner(self.terms, pattern).steps():
                new = SolvedCell(self.terms, step, torch.zeros_like(patterns, dtype=torch.bool))
                proposal = proposals.setdefault(repr(step), new)
                proposal.applies[patterns == row] = True
        return list(proposals.values())


@dataclass(frozen=True)
class SolvedCell:
    """The proposal for one step. ``applies`` marks the conditions ``(B,)`` whose plans have it."""

    terms: Mapping[int, Term]
    step: Step
    applies: Tensor

    @property
    def column(self) -> int:
        return self.step.lottery.column

    @property
    def score_columns(self) -> list[int]:
        """The columns whose scores draw the equation's distances."""
        return [key.column for key in self.step.equation.terms if isinstance(key, Distance)]

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        # Keep the rows in which all later lotteries chose a point mass; inf means "solve for it".
        for spec in self.step.later_lotteries:
            outcome, _ = self._draw(spec, draft.scores[rows])
            rows = rows[~outcome.isinf()]
        if not len(rows):
            return
        values, scores = draft.before(self.column, rows).double(), draft.scores[rows].double()
        for spec in self.step.later_lotteries:
            values[:, spec.column], _ = self._draw(spec, scores)

        exact = self._solve(values, scores)
        # A missing term makes the equation void. The sweep then draws the column as usual.
        is_defined = ~exact.isnan()
        rows, exact, scores = rows[is_defined], exact[is_defined], scores[is_defined]
        if self.step.is_last and self.terms[self.step.target].relations.has_base:
            solved, log_prob = self._from_base(exact, scores[:, self.step.target])
        else:
            solved, log_prob = self._from_formula(exact)

        # The lottery accounts for the point masses, so a solution that lands on one gets weight 0.
        point_masses = self._lotteries[self.step.lottery].outcomes.to(solved)
        log_weight = (-log_prob).masked_fill(torch.isin(solved, point_masses), -math.inf)
        outcome, outcome_log_prob = self._draw(self.step.lottery, scores)
        solving = outcome.isinf()
        log_weight = log_weight.where(solving, 0) - outcome_log_prob
        draft.fix(self.column, rows, solved.where(solving, outcome), log_weight)

    def _draw(self, spec: LotterySpec, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a lottery by its column's entry of ``scores`` ``(n, d)``, so all steps agree."""
        return self._lotteries[spec].draw(scores[:, spec.column].double())

    @cached_property
    def _lotteries(self) -> dict[LotterySpec, Lottery]:
        return {
            spec: Lottery.of(self.terms[spec.column], spec.with_point_masses, spec.with_missing)
            for spec in (self.step.lottery, *self.step.later_lotteries)
        }

    @property
    def _factor(self) -> float:
        """The solved column's factor in the equation."""
        return float(self.step.equation.terms[self.column])

    def _solve(self, values: Tensor, scores: Tensor) -> Tensor:
        """Give the exact solution ``(n,)``, from the rows so far and their scores ``(n, d)``."""
        # A Form has whole factors and one divisor, so a whole result comes out exactly.
        solution = Form.of(self.step.equation.solved_for(self.column))
        total: Any = solution.constant
        for key, factor in zip(solution.columns, solution.factors, strict=True):
            total = total + factor * self._term_at(key, values, scores)
        return total / solution.divisor

    def _term_at(self, key: int | Distance, values: Tensor, scores: Tensor) -> Tensor:
        """Give the value ``(n,)`` of one term of the equation: a column, or a column's distance."""
        if not isinstance(key, Distance):
            cells = values[:, key]
            return cells.nan_to_num(0) if counts_as_zero(self.terms, key) else cells
        term, score = self.terms[key.column], scores[:, key.column]
        if term.is_rounded:
            return (ndtr(score) - 0.5) * self._rounding_width(key.column)
        return term.margin.decode(score)

    def _rounding_width(self, column: int) -> float:
        """Give the width of the range that a formula's rounding is drawn from.

        It is wider than 1 by one step of the sources, so that all values that fit are as likely.
        """
        formula = self.terms[column].expression
        assert formula
        digits = {
            digit for source in formula.columns for digit in self.terms[source].leading_digits
        }
        return 1 + max(
            abs(factor) * self.terms[source].step
            for source, factor in formula.linear.terms.items()
            if source not in digits
        )

    def _from_formula(self, exact: Tensor) -> tuple[Tensor, Tensor]:
        """Put a solution on its column's grid, and give its log-probability or log density."""
        if not self.step.is_last:  # The later digits make up the remainder.
            return exact.floor(), torch.zeros_like(exact)
        step, origin = self.terms[self.column].column.grid
        widths = [
            abs(self.step.equation.terms[Distance(column)]) * self._rounding_width(column)
            for column in self.score_columns
            if self.terms[column].is_rounded
        ]
        # The widest rounding error spreads the solutions uniformly over this width. Without any
        # rounding, the width is the Jacobian from the target's units to this column's.
        width = max(widths, default=1) / abs(self._factor)
        if not step:
            solved, log_prob = exact, -math.log(width)
        elif widths:
            solved = ((exact - origin) / step).round() * step + origin
            log_prob = min(math.log(step / width), 0)
        else:
            whole = exact.round()
            solved, log_prob = whole.where((exact - whole).abs() < _FLOAT_ERROR, exact), 0
        return solved, torch.full_like(exact, log_prob)

    def _from_base(self, exact: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Act as ``_from_formula``, for a target with a base.

        The normal ``scores`` ``(n,)`` are those that drew the target's distance from its base.
        """
        margin = self.terms[self.step.target].margin
        distance = margin.decode(scores)
        # The solution changes by this much for each unit of the distance.
        slope = -self.step.equation.terms[Distance(self.step.target)] / self._factor
        step, origin = self.terms[self.column].finest_grid
        if not step:
            log_normal = normal_log_density(scores)
            return exact, margin.encode(distance).log_size + log_normal - math.log(abs(slope))

        # The last of several digits is rounded down, as those before it were.
        offset = _ROUNDING_OFFSET if self.step.is_first else _FLOAT_ERROR
        solved = ((exact - origin) / step + offset).floor() * step + origin
        # Its probability is that of all the distances that lead to the same value.
        start = distance + (solved - step * offset - exact) / slope
        first, last = margin.snap(*torch.stack([start, start + step / slope]).aminmax(dim=0))
        ends = margin.encode(first).lower, margin.encode(last).upper
        return solved, log_mass_between(*map(normal_to_log_odds, ends))


def _states_of(evidence: Evidence, picked: Tensor) -> Tensor:
    """Give the ``State`` of each cell, as integers ``(B, d)``."""
    fixed = evidence.fixed
    states = torch.where(evidence.may_be_missing, State.UNKNOWN, State.PRESENT)
    states[fixed | picked] = State.GIVEN
    states[fixed & evidence.forced] = State.FORCED
    states[fixed & evidence.may_be_missing] = State.MISSING
    return states
