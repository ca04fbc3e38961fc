"""Ways to draw the cells that evidence all but fixes, which a layer would seldom hit by luck.

Before the sweep that completes a batch of rows, each proposal fixes one column's cells at values
that fit the evidence, and corrects the rows' weights for having done so. Sets and ranges have
theirs here. A column type can bring more through its ``solver``, as a table's rules do.
``weighting.py`` chooses the proposals and runs them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs.functions import Noise
from triflow.cdfs.normal import normal_to_log_odds
from triflow.inference.evidence import Evidence
from triflow.inference.protocols import Sweep, Swept


@dataclass(frozen=True)
class Draft:
    """A batch of n rows in the making, whose tensors the proposals write to.

    Attributes:
        sweep: The flow.
        context: The rows' contexts ``(n, c)``.
        scores: The normal noise ``(n, d)`` of which each row is a function.
        noise: The same, as the sweep takes it.
        inverted: For each stage that is swept, whether its draw must follow its score.
        values: The cells ``(n, d)``, where ``fixed`` is set.
        fixed: The cells that the sweep will not draw.
        present: The cells that it will draw given that they are not missing.
        scored: The cells whose probability counts in the weight, if they are fixed or present.
        log_weight: The proposals' corrections ``(n,)``.
    """

    sweep: Sweep
    context: Tensor
    scores: Tensor
    noise: Noise
    inverted: list[bool]
    values: Tensor
    fixed: Tensor
    present: Tensor
    scored: Tensor
    log_weight: Tensor

    def run(self, stages: int | None = None, rows: Tensor | slice = slice(None)) -> Swept:
        """Sweep these rows through so many leading stages, by default all."""
        picks, log_odds, generator = self.noise
        noise = Noise(picks[:stages, rows], log_odds[:stages, rows], generator)
        cells = self.values[rows], self.fixed[rows], self.present[rows]
        return self.sweep.run(self.context[rows], noise, self.inverted[:stages], *cells)

    def before(self, column: int, rows: Tensor) -> Tensor:
        """Give a copy ``(len(rows), d)`` of these rows, drawn up to the stage before the column."""
        stage = self.sweep.order.index(column)
        return self.run(stage, rows).values if stage else self.values[rows]

    def fix(
        self, column: int, rows: Tensor, values: Tensor, log_weight: Tensor, scored: bool = True
    ) -> None:
        """Fix a column's cells in these rows, and multiply the rows' weights.

        For a value drawn with probability q, the weight is 1 / q, and the sweep then scores it.
        """
        self.values[rows, column] = values.to(self.values)
        self.fixed[rows, column] = True
        self.scored[rows, column] = scored
        self.log_weight[rows] += log_weight


class Proposal(Protocol):
    """A way to draw one column."""

    @property
    def column(self) -> int: ...

    @property
    def conditions(self) -> Tensor:
        """A mask of the rows of the evidence that it serves."""

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        """Fix the column in these rows of the draft, each of which has one of its conditions."""


class Solution(Proposal, Protocol):
    """A proposal from a column type's ``solver(columns).proposals(evidence, picked)``.

    ``picked`` marks the cells ``(B, d)`` that will have been fixed at a member of their set.
    """

    @property
    def noisy(self) -> Sequence[int]:
        """The columns whose scores it reads, although the sweep has no use for them."""


@dataclass(frozen=True)
class FromSet:
    """Pick among the allowed values, and being missing if that is allowed, with even odds."""

    column: int
    conditions: Tensor
    evidence: Evidence

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        choices = self.evidence.sets[self.column]
        missing = self.evidence.may_be_missing[conditions, self.column, None]
        ranks = torch.cat([choices.allowed[conditions], missing], dim=1).cumsum(1)
        counts = ranks[:, -1]
        uniform = torch.special.ndtr(draft.scores[rows, self.column].cpu().double())
        wanted_rank = (uniform * counts).ceil().clamp(min=1)
        places = (ranks < wanted_rank[:, None]).sum(1)
        values = pad(choices.values, (0, 1), value=math.nan)[places]
        draft.fix(self.column, rows, values, counts.to(draft.log_weight).log())


@dataclass(frozen=True)
class FromRange:
    """Draw from the column's own law, cut to its range. The weight is the range's probability."""

    column: int
    conditions: Tensor
    evidence: Evidence

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        law = draft.sweep.law(self.column, draft.before(self.column, rows), draft.context[rows])
        low = self.evidence.low[conditions, self.column].to(law.log_present)
        high = self.evidence.high[conditions, self.column].to(law.log_present)
        log_odds = normal_to_log_odds(draft.scores[rows, self.column].double())
        values, log_mass = law.within(low, high, log_odds)
        # Other cells are left to the sweep. How far they miss the range then guides the sampler.
        cut = law.free & (log_mass > -math.inf) & ~draft.fixed[rows, self.column]
        draft.fix(self.column, rows[cut], values[cut], log_mass[cut], scored=False)
