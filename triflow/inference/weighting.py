"""The importance weight that evidence gives to a flow's normal noise.

A row is a function of normal noise, with one *score* for each column. Its weight is the probability
of what is known of each cell given the cells before it, times the corrections of the ``proposals``
that drew some of them. Beside the weight, a *violation* measures how far the row is from keeping
its rules, ranges and sets. ``posterior.py`` hands both to the sampler.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from triflow.inference.evidence import Evidence, indices
from triflow.inference.proposals import Draft, FromRange, FromReading, FromSet, Proposal, Solution
from triflow.inference.protocols import Sweep, Swept
from triflow.inference.sampler import Weights


@dataclass(frozen=True)
class Weighting:
    """A flow under a batch of B conditions.

    A condition is all that is known of one row: one row of the evidence, with its context.

    Attributes:
        sweep: The flow, of d columns.
        evidence: B rows.
        contexts: ``(B, c)``, on the CPU.
        generator: The source of all random numbers, on the CPU.
    """

    sweep: Sweep
    evidence: Evidence
    contexts: Tensor
    generator: torch.Generator

    @cached_property
    def missing_shares(self) -> Tensor:
        """The share ``(d,)`` of training rows in which each column was missing."""
        return torch.tensor([column.missing_share for column in self.sweep.columns])

    @cached_property
    def in_a_rule(self) -> Tensor:
        """A mask ``(d,)`` of the columns that a rule restricts or reads."""
        in_a_rule = torch.zeros(len(self.sweep.order), dtype=torch.bool)
        for index, column in enumerate(self.sweep.columns):
            if column.reads:
                in_a_rule[[index, *column.reads]] = True
        return in_a_rule

    @cached_property
    def constrained(self) -> Tensor:
        """The cells ``(B, d)`` that a range, a set, a reading or a factor constrains."""
        return self.evidence.bounded | self._not_truncatable

    @cached_property
    def solutions(self) -> list[Solution]:
        """The proposals that the columns' own solvers make."""
        columns = self.sweep.columns
        solvers = {column.solver for column in columns if column.solver}
        return [
            solution
            for solver in solvers
            for solution in solver(columns).proposals(self.evidence, self._picked)
        ]

    @cached_property
    def affects_weight(self) -> Tensor:
        """The cells ``(B, d)`` whose scores can affect the weight. The sampler draws these."""
        free = ~self.evidence.fixed
        affects = _ancestors(self.sweep, self._weighted, free) | (self._not_truncatable & free)
        for solution in self.solutions:
            affects[:, solution.score_columns] |= solution.applies[:, None]
        return affects

    def complete(
        self, scores: Tensor, conditions: Tensor, from_scores: Tensor, all_stages: bool
    ) -> Iterator[tuple[Swept, Weights]]:
        """Turn normal scores into rows and their weights, a chunk at a time.

        Args:
            scores: ``(n, d)``.
            conditions: The index ``(n,)`` of each row's condition.
            from_scores: The cells ``(B, d)`` that must be the quantiles at their scores. The others
                may be drawn afresh, which needs no root search.
            all_stages: Whether to go on after the last stage that adds to the weight.
        """
        order, chunk = list(self.sweep.order), self.sweep.chunk
        for noise, members in zip(scores.split(chunk), conditions.split(chunk), strict=True):
            distinct = members.unique_consecutive()
            inverted = from_scores[distinct].any(0)[order].tolist()
            if not all_stages:
                # The running count of weighted stages first reaches its top at the last of them.
                last_weighted = self._weighted[distinct].any(0)[order].cumsum(0).argmax()
                inverted = inverted[: last_weighted + 1]
            draft = self._draft(noise, members, inverted)
            for proposal in self._proposals:
                if len(rows := indices(proposal.applies[members])):
                    proposal.propose(draft, rows.to(self.sweep.device), members[rows])
            swept = draft.run()
            yield swept, self._weights_of(draft, swept, members)

    @cached_property
    def _present(self) -> Tensor:
        """The cells ``(B, d)`` that must have a value, although their column could be missing."""
        return ~self.evidence.may_be_missing & ~self.evidence.fixed & (self.missing_shares > 0)

    @cached_property
    def _weighted(self) -> Tensor:
        """The cells ``(B, d)`` that add to the weight."""
        observed = (self.evidence.fixed | self._present) & ~self.evidence.forced
        return observed | self.constrained | (self._log_hidden < 0)

    @cached_property
    def _log_hidden(self) -> Tensor:
        """What each requested cell ``(B, d)`` adds to the log weight if it gets a value."""
        shares = torch.tensor([column.hidden_share for column in self.sweep.columns])
        return shares.log().where(self._present & self.evidence.forced & ~self.evidence.bounded, 0)

    @cached_property
    def _telling_holes(self) -> list[int]:
        """The columns in which a hole bears on whether its value exists."""
        return indices((self._log_hidden < 0).any(0)).tolist()

    @cached_property
    def _not_truncatable(self) -> Tensor:
        """The cells ``(B, d)`` with a constraint that truncating their law cannot meet.

        These are sets, readings, factors, and ranges that also allow a missing value.
        """
        marked = self.evidence.bounded & self.evidence.may_be_missing | self.evidence.noisy
        for column, choices in self.evidence.sets.items():
            marked[:, column] |= ~choices.allowed.all(1) if choices.exhaustive else True
        for factor in self.evidence.factors:
            marked[:, factor.columns] = True
        return marked

    @cached_property
    def _checked(self) -> list[int]:
        """The columns in which a sweep can give a value that the evidence does not allow."""
        # A rule can leave a cell missing although the evidence says that it is present.
        may_be_left_missing = self._present & self.in_a_rule & ~self.evidence.forced
        evidence = self.evidence
        limited = self.constrained & (evidence.bounded | ~evidence.noisy)
        return indices((limited | may_be_left_missing).any(0)).tolist()

    @cached_property
    def _picked(self) -> Tensor:
        """The cells ``(B, d)`` that ``FromSet`` draws."""
        picked = torch.zeros_like(self.evidence.fixed)
        for column, choices in self.evidence.sets.items():
            # If most of a column's values are allowed, its layer's own draws do better.
            picked[:, column] = (
                choices.allowed.float().mean(1) <= 0.5 if choices.exhaustive else True
            )
        return picked & ~self.evidence.fixed & ~self.evidence.contradictory[:, None]

    @cached_property
    def _proposals(self) -> list[Proposal]:
        """All proposals, in the order in which they run.

        Those from sets and readings come first, since they read no other column. The rest follow
        the stages.
        """
        evidence = self.evidence
        picks = [FromSet(column, self._picked[:, column], evidence) for column in evidence.sets]
        ranged = evidence.bounded & ~evidence.may_be_missing & (evidence.low < evidence.high)
        truncations = [
            FromRange(column, ranged[:, column], evidence)
            for column in indices(ranged.any(0)).tolist()
        ]
        later: list[Proposal] = [*self.solutions, *truncations]
        later.sort(key=lambda proposal: self.sweep.order.index(proposal.column))
        return [*picks, *FromReading.all_for(evidence, self.sweep), *later]

    def _draft(self, scores: Tensor, conditions: Tensor, inverted: list[bool]) -> Draft:
        sweep, evidence = self.sweep, self.evidence

        def of_rows(by_condition: Tensor) -> Tensor:
            return by_condition[conditions].to(sweep.device)

        scores = scores.to(sweep.device)
        return Draft(
            sweep,
            context=of_rows(self.contexts),
            scores=scores,
            noise=sweep.noise(scores[:, sweep.order], inverted, self.generator),
            inverted=inverted,
            values=of_rows(evidence.values),
            fixed=of_rows(evidence.fixed),
            present=of_rows(self._present),
            scored=~of_rows(evidence.forced),
            log_weight=scores.new_zeros(len(scores), dtype=torch.float64),
        )

    def _weights_of(self, draft: Draft, swept: Swept, conditions: Tensor) -> Weights:
        """Add up the cells' log-probabilities. Each impossible cell is a violation instead."""
        log_probs = swept.log_probs.where(draft.scored, 0)
        possible = log_probs > -math.inf
        log_weight = (draft.log_weight + log_probs.where(possible, 0).sum(1)).cpu()
        violation = (~possible).sum(1).to(log_weight)
        for column in self._telling_holes:
            has_value = ~swept.values[:, column].isnan().cpu()
            log_weight += self._log_hidden[conditions, column] * has_value
        if self._checked or self.evidence.readings:
            checks = self.evidence.take(conditions).weigh(swept.values.cpu(), self._checked)
            log_weight += checks.log_weight
            violation += checks.violation
        return Weights(log_weight, violation)


def _ancestors(sweep: Sweep, cells: Tensor, free: Tensor) -> Tensor:
    """Mark the free cells ``(B, d)`` on which ``cells`` depend, directly or via free cells."""
    marked, is_free = cells.T.numpy(), free.T.numpy()
    reached = np.zeros(marked.shape, dtype=bool)
    for stage, column in reversed(list(enumerate(sweep.order))):
        reached[column] &= is_free[column]
        parents = [sweep.order[parent] for parent in sweep.parents(stage)]
        reached[parents] |= marked[column] | reached[column]
    return torch.from_numpy(reached).T
