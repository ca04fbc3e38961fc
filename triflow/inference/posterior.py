"""A flow given evidence: its draws, and the probability of the evidence.

A row is a function of normal noise, with one score for each column. Evidence gives that noise a
weight: the probability of what is known of each cell, given the cells before it. Where no noise
bears on the weight, one sweep is exact. Elsewhere the ``sampler`` draws the noise that does, and
its mean weight is the probability of the evidence. All queries are built on this class.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.inference.evidence import Evidence
from triflow.inference.proposals import Draft, FromRange, FromSet, Proposal, Solution
from triflow.inference.protocols import Sweep, Swept
from triflow.inference.sampler import (
    DISTINCT,
    ROUGH,
    ConditioningError,
    Effort,
    Sample,
    Weights,
    draw_noise,
)

_DRAWS_AT_ONCE = 16_384  # More draws come from several independent runs of the sampler.
_FEW_DRAWS = 64  # Fewer draws of a condition cost the sampler no less than so many.


class Draws(NamedTuple):
    """Rows ``(..., d)``, and whether each meets its condition. Those that do not are all NaN."""

    rows: Tensor
    met: Tensor


@dataclass(frozen=True)
class Posterior:
    """A flow under a batch of B conditions. A condition is a row of evidence with its context.

    Attributes:
        sweep: The flow.
        evidence: B rows.
        contexts: ``(B, c)``, on the CPU.
        generator: The source of all its random numbers, on the CPU.
    """

    sweep: Sweep
    evidence: Evidence
    contexts: Tensor
    generator: torch.Generator

    def __len__(self) -> int:
        return len(self.contexts)

    def given(self, evidence: Evidence) -> "Posterior":
        """Take other evidence, with the same contexts."""
        return replace(self, evidence=evidence)

    def take(self, conditions: Tensor) -> "Posterior":
        """Select conditions by their indices."""
        evidence = self.evidence.take(conditions)
        return replace(self, evidence=evidence, contexts=self.contexts[conditions])

    def observing(self, column: int, values: Tensor) -> "Posterior":
        """Add that a column has this value, or these ``(B,)``. NaN says that it is missing."""
        return self.given(self.evidence.observing(column, values))

    def with_present(self, column: int) -> "Posterior":
        """Add that a column is not missing."""
        return self.given(self.evidence.within(column))

    def draw(self, conditions: Tensor, effort: Effort = DISTINCT) -> Draws:
        """Draw a row for each of the indices ``(n,)``. A strict effort raises for one unmet."""
        scores = torch.randn(len(conditions), len(self.sweep.order), generator=self.generator)
        if len(weighted := indices(self.needs_particles[conditions])):
            # Conditions that are alike share their particles.
            alike, places = self.first_alike[conditions[weighted]].sort(stable=True)
            runs = math.ceil(len(alike) / _DRAWS_AT_ONCE)
            for run in torch.arange(len(alike)).tensor_split(runs):
                self._resample(scores, weighted[places[run]], alike[run], effort)
        return self._rows(scores, conditions, self.needed, effort.strict)

    def draw_each(self, count: int, effort: Effort) -> Draws:
        """Draw ``count`` rows under each condition, as ``(count, B, d)`` on the CPU."""
        rows, met = self.draw(torch.arange(len(self)).repeat(count), effort)
        shape = count, len(self)
        return Draws(rows.cpu().unflatten(0, shape), met.cpu().view(shape))

    def transform(self, scores: Tensor, conditions: Tensor) -> Tensor:
        """Give the rows ``(n, d)`` with these normal scores. No condition may need particles."""
        everything = torch.ones_like(self.needed)
        return self._rows(scores, conditions, everything, strict=True).rows

    def log_marginals(self, effort: Effort = ROUGH) -> Tensor:
        """Give the log density or log-probability ``(B,)`` of the evidence, in float64."""
        totals = torch.full((len(self),), -math.inf, dtype=torch.float64)
        if len(exact := indices(~self.needs_particles & ~self.evidence.contradictory)):
            unused = torch.zeros(()).expand(len(exact), len(self.sweep.order))
            log_weight, violation = self._weigh(unused, exact)
            totals[exact] = log_weight.masked_fill(violation > 0, -math.inf).cpu()

        estimated = indices(self.needs_particles)
        for group, _, sample in self._sample(estimated, torch.ones_like(estimated), effort):
            conditions, estimates = estimated[group], sample.log_mean_weight
            # The estimate of a probability must not exceed 1.
            totals[conditions] = estimates.clamp(max=0).where(self._is_event(conditions), estimates)
        return totals

    @cached_property
    def missing_shares(self) -> Tensor:
        """The share ``(d,)`` of training rows in which each column was missing."""
        return torch.tensor([column.missing_share for column in self.sweep.columns])

    @cached_property
    def tied(self) -> Tensor:
        """The columns ``(d,)`` that restrict others, or that others restrict."""
        tied = torch.zeros(len(self.sweep.order), dtype=torch.bool)
        for index, column in enumerate(self.sweep.columns):
            if column.reads:
                tied[[index, *column.reads]] = True
        return tied

    @cached_property
    def first_alike(self) -> Tensor:
        """For each condition, the index ``(B,)`` of the first that is the same in all ways."""
        allowed = [choices.allowed for choices in self.evidence.sets.values()]
        return first_equal_rows(*self.evidence.tables, *allowed, self.contexts)

    @cached_property
    def limited(self) -> Tensor:
        """The cells ``(B, d)`` that a range, a set or a factor bears on."""
        return self.evidence.bounded | self._filtered

    @cached_property
    def solutions(self) -> list[Solution]:
        """The proposals that the columns' own solvers make."""
        columns = self.sweep.columns
        solvers = {column.solver for column in columns if column.solver}
        picked = torch.zeros_like(self.limited)
        for pick in self._picks:
            picked[:, pick.column] = pick.conditions
        return [
            proposal
            for solver in solvers
            for proposal in solver(columns).proposals(self.evidence, picked)
        ]

    @cached_property
    def bearing(self) -> Tensor:
        """The cells ``(B, d)`` whose noise bears on the weight, whatever the known values are."""
        free = ~self.evidence.fixed
        bearing = _free_ancestors(self.sweep, self._weighted, free) | (self._filtered & free)
        for solution in self.solutions:
            bearing[:, solution.noisy] |= solution.conditions[:, None]
        return bearing

    @cached_property
    def needed(self) -> Tensor:
        """The cells ``(B, d)`` whose noise the sampler draws. It skips an impossible condition."""
        needed = self.bearing.clone()
        if len(conditions := indices(needed.any(1))):
            needed[conditions] &= self._is_possible(conditions)[:, None]
        return needed

    @cached_property
    def needs_particles(self) -> Tensor:
        """The conditions ``(B,)`` that one sweep does not answer."""
        return self.needed.any(1)

    @cached_property
    def _present(self) -> Tensor:
        """The cells ``(B, d)`` that must have a value, although their column could be missing."""
        return ~self.evidence.may_be_missing & ~self.evidence.fixed & (self.missing_shares > 0)

    @cached_property
    def _weighted(self) -> Tensor:
        """The cells ``(B, d)`` that add to the weight."""
        return (self.evidence.fixed | self._present) & ~self.evidence.forced | self.limited

    @cached_property
    def _checked(self) -> list[int]:
        """The columns in which a sweep can give a value that the evidence does not allow."""
        may_be_left_missing = self._present & self.tied & ~self.evidence.forced
        return indices((self.limited | may_be_left_missing).any(0)).tolist()

    @cached_property
    def _filtered(self) -> Tensor:
        """The cells ``(B, d)`` with a limit that is more than a range to cut their law to."""
        filtered = self.evidence.bounded & self.evidence.may_be_missing
        for column, choices in self.evidence.sets.items():
            filtered[:, column] |= ~choices.allowed.all(1) if choices.exhaustive else True
        for factor in self.evidence.factors:
            filtered[:, factor.columns] = True
        return filtered

    @cached_property
    def _picks(self) -> list[FromSet]:
        picks = []
        for column, choices in self.evidence.sets.items():
            conditions = ~self.evidence.fixed[:, column] & ~self.evidence.contradictory
            if choices.exhaustive:  # If most values are allowed, the layer's own draws do better.
                conditions &= choices.allowed.float().mean(1) <= 0.5
            picks.append(FromSet(column, conditions, self.evidence))
        return picks

    @cached_property
    def _proposals(self) -> list[Proposal]:
        """All proposals, in the order in which they run. A pick needs no earlier column."""
        ranged = self.evidence.bounded & ~self.evidence.may_be_missing
        ranged &= ~self.evidence.contradictory[:, None]
        columns = indices(ranged.any(0)).tolist()
        cuts = [FromRange(column, ranged[:, column], self.evidence) for column in columns]
        later: list[Proposal] = [*self.solutions, *cuts]
        later.sort(key=lambda proposal: self.sweep.order.index(proposal.column))
        return [*self._picks, *later]

    def _is_possible(self, conditions: Tensor) -> Tensor:
        """Tell which of these conditions hold no contradiction, and no value outside a support."""
        values = self.evidence.values[conditions].double().T.contiguous()
        possible = [
            column.is_possible(x) for column, x in zip(self.sweep.columns, values, strict=True)
        ]
        observed = self.evidence.fixed[conditions] & ~self.evidence.forced[conditions]
        outside = (observed & ~torch.stack(possible, 1)).any(1)
        return ~outside & ~self.evidence.contradictory[conditions]

    def _is_event(self, conditions: Tensor) -> Tensor:
        """Tell which of these conditions have a probability, and no density and no factor."""
        values = self.evidence.values[conditions].T
        masses = [column.has_mass(x) for column, x in zip(self.sweep.columns, values, strict=True)]
        densities = self.evidence.fixed[conditions] & ~torch.stack(masses, 1)
        return ~densities.any(1) & (not self.evidence.factors)

    def _resample(self, scores: Tensor, rows: Tensor, conditions: Tensor, effort: Effort) -> None:
        """Replace the needed scores of these rows, whose conditions are in ascending order."""
        distinct, owners, counts = conditions.unique(return_inverse=True, return_counts=True)
        for group, columns, sample in self._sample(distinct, counts, effort):
            wanted = torch.arange(sample.noise.shape[1]) < counts[group, None]
            cells = rows[group[owners], None], columns.repeat_interleave(counts[group], dim=0)
            scores[cells] = sample.noise[wanted].to(scores)

    def _sample(
        self, conditions: Tensor, draws: Tensor, effort: Effort
    ) -> Iterator[tuple[Tensor, Tensor, Sample]]:
        """Run the sampler on each group of conditions that need as many scores and similar draws.

        Yields:
            The group's mask, the needed columns ``(group, width)`` of each, and its sample.
        """
        needed = self.needed[conditions]
        sizes = (draws / _FEW_DRAWS).log2().floor().clamp(min=-1)
        keys = first_equal_rows(needed.sum(1, keepdim=True), sizes[:, None])
        rivals = int(self.needs_particles.sum())
        for key in keys.unique():
            group = keys == key
            members = conditions[group]
            columns = needed[group].nonzero()[:, 1].view(len(members), -1)
            weigh = partial(self._weigh_needed, members, columns)
            most = int(draws[group].max())
            sample = draw_noise(weigh, *columns.shape, most, self.generator, effort, rivals)
            yield group, columns, sample

    def _weigh_needed(
        self, conditions: Tensor, columns: Tensor, noise: Tensor, members: Tensor
    ) -> Weights:
        """Weigh the scores ``(n, width)`` of the needed columns, for members of a group."""
        scores = noise.new_zeros(len(noise), len(self.sweep.order))
        return self._weigh(scores.scatter_(1, columns[members], noise), conditions[members])

    def _weigh(self, scores: Tensor, conditions: Tensor) -> Weights:
        """Give the weights of normal scores ``(n, d)``."""
        chunks = self._complete(scores, conditions, self.needed, whole=False)
        log_weights, violations = zip(*(weights for _, weights in chunks), strict=True)
        return Weights(torch.cat(log_weights), torch.cat(violations))

    def _rows(self, scores: Tensor, conditions: Tensor, followed: Tensor, strict: bool) -> Draws:
        """Give the rows of normal scores ``(n, d)``, and check that they meet their conditions."""
        pieces = [
            (swept.values, (log_weight > -math.inf) & (violation == 0))
            for swept, (log_weight, violation) in self._complete(scores, conditions, followed)
        ]
        rows, met = map(torch.cat, zip(*pieces, strict=True))
        if strict and not met.all():
            raise ConditioningError(
                f"the condition is impossible under the model, in row {int(met.byte().argmin())}; "
                "check its ranges and sets against the columns' supports and rules"
            )
        return Draws(rows.masked_fill_(~met[:, None], math.nan), met)

    def _complete(
        self, scores: Tensor, conditions: Tensor, followed: Tensor, whole: bool = True
    ) -> Iterator[tuple[Swept, Weights]]:
        """Turn normal scores ``(n, d)`` into rows and their weights, a chunk at a time.

        The ``followed`` cells ``(B, d)`` are the quantiles at their scores. Others are drawn
        afresh, which needs no root search. Unless the rows are wanted ``whole``, the sweep ends at
        the last stage that adds to the weight.
        """
        order, chunk = list(self.sweep.order), self.sweep.chunk
        for noise, members in zip(scores.split(chunk), conditions.split(chunk), strict=True):
            distinct = members.unique_consecutive()
            inverted = followed[distinct].any(0)[order].tolist()
            if not whole:
                last_weighted = self._weighted[distinct].any(0)[order].cumsum(0).argmax()
                inverted = inverted[: last_weighted + 1]
            draft = self._draft(noise, members, inverted)
            for proposal in self._proposals:
                if len(rows := indices(proposal.conditions[members])):
                    proposal.propose(draft, rows.to(self.sweep.device), members[rows])
            swept = draft.run()
            yield swept, self._weights_of(draft, swept, members)

    def _draft(self, scores: Tensor, conditions: Tensor, inverted: list[bool]) -> Draft:
        sweep, evidence, device = self.sweep, self.evidence, self.sweep.device
        scores = scores.to(device)
        return Draft(
            sweep,
            context=self.contexts[conditions].to(device),
            scores=scores,
            noise=sweep.noise(scores[:, sweep.order], inverted, self.generator),
            inverted=inverted,
            values=evidence.values[conditions].to(device),
            fixed=evidence.fixed[conditions].to(device),
            present=self._present[conditions].to(device),
            scored=~evidence.forced[conditions].to(device),
            log_weight=scores.new_zeros(len(scores), dtype=torch.float64),
        )

    def _weights_of(self, draft: Draft, swept: Swept, conditions: Tensor) -> Weights:
        """Add up the cells' log-probabilities, and count what is violated beside them."""
        log_probs = swept.log_probs.where(draft.scored, 0)
        broken = ~(log_probs > -math.inf)
        log_weight = draft.log_weight + log_probs.masked_fill(broken, 0).sum(1)
        violation = broken.sum(1).to(log_weight)
        if self._checked:
            rows = swept.values.cpu()
            limits = self.evidence.take(conditions).weigh(rows, self._checked)
            log_weight += limits.log_weight.to(log_weight)
            violation += limits.violation.to(violation)
        return Weights(log_weight, violation)


def indices(mask: Tensor) -> Tensor:
    """Give the places ``(k,)`` where a mask ``(n,)`` is set."""
    return mask.nonzero()[:, 0]


def first_equal_rows(*tables: Tensor) -> Tensor:
    """For each row of tables ``(n, ...)`` side by side, give the index of the first equal one.

    Examples:
        >>> first_equal_rows(torch.tensor([[5.0], [7.0], [5.0]]))
        tensor([0, 1, 0])
    """
    # One string of bytes for each row sorts far faster than torch's unique does along an axis.
    octets = np.hstack([table.contiguous().numpy().view(np.uint8) for table in tables])
    keys = octets.view(f"V{octets.shape[1]}")[:, 0]
    _, firsts, kinds = np.unique(keys, return_index=True, return_inverse=True)
    return torch.from_numpy(firsts[kinds])


def _free_ancestors(sweep: Sweep, cells: Tensor, free: Tensor) -> Tensor:
    """Mark the free cells ``(B, d)`` on which these depend, directly or through other free ones."""
    marked, is_free = cells.T.numpy(), free.T.numpy()
    ancestors = np.zeros(marked.shape, dtype=bool)
    for stage, column in reversed(list(enumerate(sweep.order))):
        ancestors[column] &= is_free[column]
        parents = [sweep.order[parent] for parent in sweep.parents(stage)]
        ancestors[parents] |= marked[column] | ancestors[column]
    return torch.from_numpy(ancestors).T.contiguous()
