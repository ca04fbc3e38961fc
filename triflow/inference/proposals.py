"""Ways to draw the cells that evidence confines so narrowly that a plain draw would seldom fit.

Before the sweep that completes a batch of rows, each proposal fixes one column's cells at values
that fit the evidence, and corrects the rows' importance weights for that. Sets, ranges and noisy
readings have their proposals here. A column type can bring more through its ``solver``, as a
table's rules do. ``weighting.py`` chooses and runs them. Each row is drawn under one of B
*conditions*, which are the rows of the evidence with their contexts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs.functions import Noise, log_mass_between, log_odds_between
from triflow.cdfs.normal import log_odds_to_normal, normal_log_density, normal_to_log_odds
from triflow.inference.evidence import Evidence, indices
from triflow.inference.protocols import Sweep, Swept
from triflow.observed import Readings

_FAR_SCORE = 1e6  # It stands for the open end of a support.


@dataclass(frozen=True)
class Draft:
    """A batch of n rows in the making, whose tensors the proposals write to.

    Attributes:
        sweep: The flow.
        context: The rows' contexts ``(n, c)``.
        scores: The normal noise ``(n, d)`` of which each row is a function.
        noise: The scores in the form that the sweep takes.
        inverted: For each stage that is swept, whether its draw is the quantile at its score.
        values: The cells ``(n, d)``, where ``fixed`` is set.
        fixed: The cells that the sweep will not draw.
        present: The cells that it will draw given that they are not missing.
        scored: Whether the probability of a fixed or present cell counts in the weight.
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
        """Sweep these rows through the first ``stages`` stages, by default all."""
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

        For a value drawn with probability q, pass log(1 / q). The sweep then multiplies the weight
        by the value's probability under the flow, unless ``scored`` is False.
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
    def applies(self) -> Tensor:
        """A mask ``(B,)`` of the conditions under which it is used."""

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        """Fix the column in these rows of the draft. ``conditions`` has each row's condition."""


class Solution(Proposal, Protocol):
    """A proposal from a column type's ``solver(columns).proposals(evidence, picked)``.

    ``picked`` marks the cells ``(B, d)`` that will have been fixed at a member of their set.
    """

    @property
    def score_columns(self) -> Sequence[int]:
        """The columns whose scores it reads, and which therefore affect the weight."""


@dataclass(frozen=True)
class FromSet:
    """Pick uniformly among a set's allowed values, of which missing may be one."""

    column: int
    applies: Tensor
    evidence: Evidence

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        choices = self.evidence.sets[self.column]
        missing = self.evidence.may_be_missing[conditions, self.column, None]
        ranks = torch.cat([choices.allowed[conditions], missing], dim=1).cumsum(1)
        counts = ranks[:, -1]
        uniform = torch.special.ndtr(draft.scores[rows, self.column].cpu().double())
        wanted_rank = (uniform * counts).ceil().clamp(min=1)
        chosen = (ranks < wanted_rank[:, None]).sum(1)
        values = pad(choices.values, (0, 1), value=math.nan)[chosen]
        draft.fix(self.column, rows, values, counts.to(draft.log_weight).log())


@dataclass(frozen=True)
class FromReading:
    """Draw a true value from the normal law around its noisy reading, within the support."""

    column: int
    applies: Tensor
    readings: Readings

    @classmethod
    def all_for(cls, evidence: Evidence, sweep: Sweep) -> list["FromReading"]:
        """Give each column's proposal. It serves the readings that say more than the margin."""
        readings = evidence.readings
        if not readings:
            return []
        has_density = torch.tensor([column.has_density for column in sweep.columns])
        applies = evidence.noisy & has_density & ~evidence.fixed & ~evidence.bounded
        applies &= (readings.low == readings.high) & (readings.noise < sweep.spreads)
        columns = indices(applies.any(0)).tolist()
        return [cls(column, applies[:, column], readings) for column in columns]

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        scores = draft.scores[rows, self.column].double()
        reading, _, noise = (cells[conditions, self.column].to(scores) for cells in self.readings)
        log_weight = noise.log()
        column = draft.sweep.columns[self.column]
        if not column.is_plain:
            low, high = (
                normal_to_log_odds(((end - reading) / noise).clamp(-_FAR_SCORE, _FAR_SCORE))
                for end in (column.support.low, column.support.high)
            )
            scores = log_odds_to_normal(log_odds_between(low, high, normal_to_log_odds(scores)))
            log_weight += log_mass_between(low, high)
        values = (reading + noise * scores).clamp(*column.support.interior(draft.values.dtype))
        draft.fix(self.column, rows, values, log_weight - normal_log_density(scores))


@dataclass(frozen=True)
class FromRange:
    """Draw from the column's law truncated to its range. The weight is the range's probability."""

    column: int
    applies: Tensor
    evidence: Evidence

    def propose(self, draft: Draft, rows: Tensor, conditions: Tensor) -> None:
        law = draft.sweep.law(self.column, draft.before(self.column, rows), draft.context[rows])
        low = self.evidence.low[conditions, self.column].to(law.log_present)
        high = self.evidence.high[conditions, self.column].to(law.log_present)
        log_odds = normal_to_log_odds(draft.scores[rows, self.column].double())
        values, log_mass = law.within(low, high, log_odds)
        # Where a rule leaves no choice or the range has no mass, the sweep draws the cell as usual,
        # and its distance from the range guides the sampler. A cell that is already fixed stays so.
        drawn = law.free & (log_mass > -math.inf) & ~draft.fixed[rows, self.column]
        draft.fix(self.column, rows[drawn], values[drawn], log_mass[drawn], scored=False)
