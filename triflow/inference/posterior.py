"""A flow given evidence: its draws, and the probability of the evidence.

A *condition* is one row of evidence together with its context, and a ``Posterior`` holds B of them.
An argument ``conditions`` has indices into those B. ``weighting.py`` gives the flow's noise (a
normal *score* for each column) a weight under each condition. If that weight does not depend on the
noise, one sweep over the columns is exact. Otherwise the ``sampler`` draws the scores that affect
the weight, and the mean weight is the probability of the evidence. All queries build on this class.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.chunks import map_rows
from triflow.columns import ColumnType
from triflow.inference.evidence import Evidence, first_equal_rows, indices
from triflow.inference.sampler import (
    DISTINCT,
    ROUGH,
    ConditioningError,
    Effort,
    Sample,
    Weights,
    draw_noise,
)
from triflow.inference.weighting import Weighting

_DRAWS_AT_ONCE = 16_384  # More draws come from several independent runs of the sampler.
_FEW_DRAWS = 64  # Below this many draws of a condition, the cost of the sampler is the same.


class Draws(NamedTuple):
    """Rows ``(..., d)``, and whether each meets its condition. Those that do not are all NaN."""

    rows: Tensor
    met: Tensor


@dataclass(frozen=True)
class Posterior(Weighting):
    """A flow under B conditions, from which rows can be drawn. Its fields are ``Weighting``'s.

    Examples:
        >>> from triflow import TriangularFlow
        >>> from triflow.flow.sweep import Sweep
        >>> flow = TriangularFlow(2).requires_grad_(False)
        >>> above_zero = Evidence.unknown(1, 2, torch.float32).within(0, low=0.0)
        >>> sweep, contexts = Sweep(flow.coordinates, flow.layers), torch.zeros(1, 0)
        >>> posterior = Posterior(sweep, above_zero, contexts, torch.Generator())
        >>> posterior.log_marginals().exp().round(decimals=2)
        tensor([0.5000], dtype=torch.float64)
    """

    def __len__(self) -> int:
        return len(self.contexts)

    def given(self, evidence: Evidence) -> "Posterior":
        """Replace the evidence, and keep the contexts."""
        return replace(self, evidence=evidence)

    def take(self, conditions: Tensor) -> "Posterior":
        """Select conditions by their indices."""
        evidence = self.evidence.take(conditions)
        return replace(self, evidence=evidence, contexts=self.contexts[conditions])

    def observing(self, column: int, values: Tensor) -> "Posterior":
        """Add that a column has this value, or these ``(B,)``. NaN says that it is missing."""
        return self.given(self.evidence.observing(column, values))

    def with_value(self, column: int, values: Tensor, forced: bool = False) -> "Posterior":
        """Fix a column at one value, or at values ``(B,)``, in place of its range."""
        cells = torch.arange(len(self.sweep.order)) == column
        return self.given(self.evidence.with_values(cells, values[..., None], forced))

    def with_present(self, column: int) -> "Posterior":
        """Add that a column is not missing."""
        return self.given(self.evidence.within(column))

    def draw(self, conditions: Tensor, effort: Effort = DISTINCT) -> Draws:
        """Draw one row under each of the conditions ``(n,)``, whose indices may repeat.

        If some row does not meet its condition, a strict ``effort`` raises ``ConditioningError``.
        """
        scores = torch.randn(len(conditions), len(self.sweep.order), generator=self.generator)
        if len(weighted := indices(self.needs_particles[conditions])):
            # Equal conditions share their particles, so the first of them stands for all.
            firsts, order = self.first_equal[conditions[weighted]].sort(stable=True)
            runs = math.ceil(len(firsts) / _DRAWS_AT_ONCE)
            for run in torch.arange(len(firsts)).tensor_split(runs):
                self._resample(scores, weighted[order[run]], firsts[run], effort)
        return self._rows(scores, conditions, self.affects_weight, effort.strict)

    def draw_each(self, count: int, effort: Effort) -> Draws:
        """Draw ``count`` rows under each condition, as ``(count, B, d)`` on the CPU."""
        rows, met = self.draw(torch.arange(len(self)).repeat(count), effort)
        shape = count, len(self)
        return Draws(rows.cpu().unflatten(0, shape), met.view(shape))

    def transform(self, scores: Tensor, conditions: Tensor) -> Tensor:
        """Give the rows ``(n, d)`` with these normal scores. No condition may need particles."""
        everything = torch.ones_like(self.evidence.fixed)
        return self._rows(scores, conditions, everything, strict=True).rows

    def rows_at(self, scores: Tensor, conditions: Tensor) -> Draws:
        """Give the rows whose scores ``(n, d)`` a sampler has drawn. Free cells are drawn anew."""
        return self._rows(scores, conditions, self.affects_weight, strict=False)

    def scores_of(self, rows: Tensor, contexts: Tensor) -> Tensor:
        """Give the flow's normal scores ``(n, d)`` of complete rows, by column and on the CPU."""

        def by_stage(rows: Tensor, contexts: Tensor) -> Tensor:
            rows, contexts = rows.to(self.sweep.device), contexts.to(self.sweep.device)
            return self.sweep.normal_scores(rows, contexts, self.generator).cpu()

        return self.by_column(map_rows(by_stage, (len(rows),), (rows, contexts), self.sweep.chunk))

    def by_column(self, by_stage: Tensor) -> Tensor:
        """Put ``(n, stages)`` into the order of the columns."""
        return by_stage[:, torch.tensor(self.sweep.order).argsort()]

    def log_marginals(self, effort: Effort = ROUGH) -> Tensor:
        """Give the log density or log-probability ``(B,)`` of the evidence, in float64."""
        totals = torch.full((len(self),), -math.inf, dtype=torch.float64)
        if len(exact := indices(~self.needs_particles & ~self.evidence.contradictory)):
            any_scores = torch.zeros(()).expand(len(exact), len(self.sweep.order))
            totals[exact] = _valid_log_weight(self.weigh(any_scores, exact))

        estimated = indices(self.needs_particles)
        for group, _, sample in self._sample(estimated, torch.ones_like(estimated), effort):
            conditions, estimates = estimated[group], sample.log_mean_weight
            # The estimate of a probability is capped at 1. A density or a factor may exceed 1.
            if not (self.evidence.factors or self.evidence.readings):
                is_event = self._all_observed(conditions, lambda column, x: column.has_mass(x))
                estimates = estimates.clamp(max=0).where(is_event, estimates)
            totals[conditions] = estimates
        return totals

    @cached_property
    def first_equal(self) -> Tensor:
        """For each condition, the index ``(B,)`` of the first with equal evidence and context."""
        allowed = [choices.allowed for choices in self.evidence.sets.values()]
        readings = self.evidence.readings or ()
        return first_equal_rows(*self.evidence.tensors, *allowed, *readings, self.contexts)

    @cached_property
    def needs_particles(self) -> Tensor:
        """A mask ``(B,)`` of the conditions whose weight depends on the noise.

        It leaves out those that contradict themselves, or observe a value outside its support.
        Their weight is 0 whatever the noise, so they need no search.
        """
        needs = self.affects_weight.any(1) & ~self.evidence.contradictory
        if len(doubtful := indices(needs)):
            needs[doubtful] = self._all_observed(doubtful, lambda column, x: column.is_possible(x))
        return needs

    def _all_observed(
        self, conditions: Tensor, test: Callable[[ColumnType, Tensor], Tensor]
    ) -> Tensor:
        """Tell in which of these conditions ``test(column, value)`` holds for all observations."""
        evidence = self.evidence.take(conditions)
        by_column = evidence.values.double().T.contiguous()
        passed = torch.stack(list(map(test, self.sweep.columns, by_column)), dim=1)
        return (passed | ~evidence.fixed | evidence.forced).all(1)

    def _resample(self, scores: Tensor, rows: Tensor, conditions: Tensor, effort: Effort) -> None:
        """In these rows of ``scores``, overwrite those that affect the weight with posterior draws.

        ``conditions`` has the index of each row's condition, in ascending order.
        """
        distinct, inverse, counts = conditions.unique(return_inverse=True, return_counts=True)
        for group, columns, sample in self._sample(distinct, counts, effort):
            # All conditions of a group get equally many draws, and each uses its first ones.
            used = torch.arange(sample.noise.shape[1]) < counts[group, None]
            cells = rows[group[inverse], None], columns.repeat_interleave(counts[group], dim=0)
            scores[cells] = sample.noise[used].to(scores)

    def _sample(
        self, conditions: Tensor, draws: Tensor, effort: Effort
    ) -> Iterator[tuple[Tensor, Tensor, Sample]]:
        """Run the sampler on these conditions, for at least ``draws[i]`` draws of the i-th.

        A run needs tensors of one shape. So the conditions are grouped by how many scores affect
        their weight (the width), and by their number of draws, to within a factor of 2.

        Yields:
            For each group: its mask over ``conditions``, the columns ``(members, width)`` whose
            scores were drawn, and the sample.
        """
        needed = self.affects_weight[conditions]
        size_classes = (draws / _FEW_DRAWS).log2().floor().clamp(min=-1)
        keys = first_equal_rows(needed.sum(1, keepdim=True), size_classes[:, None])
        rivals = int(self.needs_particles.sum())
        for key in keys.unique():
            group = keys == key
            members = conditions[group]
            columns = needed[group].nonzero()[:, 1].view(len(members), -1)
            weigh = partial(self._weigh_particles, members, columns)
            count, width = columns.shape
            most = int(draws[group].max())
            sample = draw_noise(weigh, count, width, most, self.generator, effort, rivals)
            yield group, columns, sample

    def _weigh_particles(
        self, conditions: Tensor, columns: Tensor, noise: Tensor, members: Tensor
    ) -> Weights:
        """Weigh the sampler's noise ``(n, width)``, which has the scores of only some columns.

        ``members`` ``(n,)`` gives each row's index into the group's ``conditions`` and ``columns``.
        """
        scores = noise.new_zeros(len(noise), len(self.sweep.order))
        return self.weigh(scores.scatter_(1, columns[members], noise), conditions[members])

    def weigh(self, scores: Tensor, conditions: Tensor) -> Weights:
        """Give the weights of normal scores ``(n, d)`` under these conditions ``(n,)``."""
        chunks = self.complete(scores, conditions, self.affects_weight, all_stages=False)
        log_weights, violations = zip(*(weights for _, weights in chunks), strict=True)
        return Weights(torch.cat(log_weights), torch.cat(violations))

    def _rows(self, scores: Tensor, conditions: Tensor, from_scores: Tensor, strict: bool) -> Draws:
        """Give the rows of normal scores ``(n, d)``, and check that they meet their conditions."""
        chunks = self.complete(scores, conditions, from_scores, all_stages=True)
        pieces = [
            (swept.values, _valid_log_weight(weights) > -math.inf) for swept, weights in chunks
        ]
        rows, met = map(torch.cat, zip(*pieces, strict=True))
        if strict and not met.all():
            raise ConditioningError(
                f"the condition is impossible under the model, in row {int(met.byte().argmin())}; "
                "check its ranges and sets against the columns' supports and rules"
            )
        return Draws(rows.masked_fill_(~met[:, None].to(rows.device), math.nan), met)


def _valid_log_weight(weights: Weights) -> Tensor:
    """Give the log weights, with -inf for a row that has any violation."""
    return weights.log_weight.where(weights.violation == 0, -math.inf)
