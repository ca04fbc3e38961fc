"""Carry out the steps of ``planning.py`` on a batch of particles, as proposals for inference.

A solved value is fixed, so the sweep scores it, and the particle's weight is divided by the
probability that the step gave that value. Distances make that less than 1. The distance from a base
is drawn from its margin, and the one that rounding made is drawn evenly.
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
from triflow.tables.rules.solving.planning import Planner, State, Step, Toss, counts_as_zero
from triflow.tables.rules.solving.terms import Distance, Lottery, Term

# Rounding adds about a half. This one is uneven, so that no distance falls on the edge of a cell.
_HALF = 0.4871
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
                unused = SolvedCell(self.terms, step, torch.zeros_like(patterns, dtype=torch.bool))
                proposals.setdefault(repr(step), unused).conditions[patterns == row] = True
        return list(proposals.values())


@dataclass(frozen=True)
class SolvedCell:
    """The proposal that takes one step, under the conditions ``(B,)`` whose plans have it."""

    terms: Mapping[int, Term]
    step: Step
    conditions: Tensor

    @property
    def column(self) -> int:
        return self.step.toss.column

    @property
    def score_columns(self) -> list[int]:
        """The columns whose scores draw the equation's distances."""
        return [key.column for key in self.step.equation.terms if isinstance(key, Distance)]

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        for toss in self.step.later:
            outcome, _ = self._draw(toss, draft.scores[rows])
            rows = rows[~outcome.isinf()]
        if not len(rows):
            return
        values, scores = draft.before(self.column, rows).double(), draft.scores[rows].double()
        for toss in self.step.later:
            values[:, toss.column], _ = self._draw(toss, scores)

        exact = self._solve(values, scores)
        # A missing term makes the equation void. The sweep then draws the column as usual.
        stands = ~exact.isnan()
        rows, exact, scores = rows[stands], exact[stands], scores[stands]
        if self.step.is_last and self.terms[self.step.target].relations.has_base:
            solved, log_prob = self._from_base(exact, scores[:, self.step.target])
        else:
            solved, log_prob = self._from_formula(exact)

        # A point mass gets its weight where the lottery falls on it, and must not get it twice.
        point_masses = self._lotteries[self.step.toss].outcomes.to(solved)
        log_weight = (-log_prob).masked_fill(torch.isin(solved, point_masses), -math.inf)
        outcome, outcome_log_prob = self._draw(self.step.toss, scores)
        solving = outcome.isinf()
        log_weight = log_weight.where(solving, 0) - outcome_log_prob
        draft.fix(self.column, rows, solved.where(solving, outcome), log_weight)

    def _draw(self, toss: Toss, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Draw a column's lottery by its score among ``(n, d)``, so that all steps agree."""
        return self._lotteries[toss].draw(scores[:, toss.column].double())

    @cached_property
    def _lotteries(self) -> dict[Toss, Lottery]:
        return {
            toss: Lottery.of(self.terms[toss.column], toss.common, toss.missing)
            for toss in (self.step.toss, *self.step.later)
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
        if not self.step.is_last:
            return exact.floor(), torch.zeros_like(exact)
        step, origin = self.terms[self.column].column.grid
        widths = [
            abs(self.step.equation.terms[Distance(column)]) * self._rounding_width(column)
            for column in self.score_columns
            if self.terms[column].is_rounded
        ]
        # The widest rounding spreads the solutions evenly. With none, only the units change.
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
        """Do the same where the target has a base, from which ``scores`` drew its distance."""
        margin = self.terms[self.step.target].margin
        distance = margin.decode(scores)
        slope = -self.step.equation.terms[Distance(self.step.target)] / self._factor
        step, origin = self.terms[self.column].finest_grid
        if not step:
            log_normal = normal_log_density(scores)
            return exact, margin.encode(distance).log_size + log_normal - math.log(abs(slope))

        # The last of several digits is rounded down, as those before it were.
        below = _HALF if self.step.is_first else _FLOAT_ERROR
        solved = ((exact - origin) / step + below).floor() * step + origin
        # Its probability is that of all the distances that lead to the same value.
        start = distance + (solved - step * below - exact) / slope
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
