"""Markov chains that keep completing the same rows while their flow changes.

The sampler starts afresh for each query, which takes hundreds of sweeps a row. In training, the
flow changes little from one call to the next. So a chain goes on from its last row, and a few moves
suffice. Like the sampler, it moves the flow's normal noise, with one *score* for each column.
"""

import math

import torch
from torch import Tensor

from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Posterior
from triflow.inference.protocols import Sweep
from triflow.inference.sampler import ROUGH

# A move tries several places at once. Few chains get more tries, as a sweep has a fixed cost.
_TRIES = (2, 12)
_PARTICLES_A_MOVE = 4096
# Strides are log-uniform within these limits. From 1 on, a stride draws the scores afresh.
_STRIDES = (0.03, 4.0)
_PENALTY = 1e4  # A unit of violation lowers a log weight by this much, so a chain seeks the rules.
_FARTHEST_SCORE = 7.0


class Chains:
    """Some chains for each of B rows of evidence, with their contexts ``(B, c)``.

    Attributes:
        rows: ``(chains, B, d)``: where each chain stands.
        met: ``(chains, B)``: whether it has yet found a row that meets its evidence.
    """

    state_attributes = ("rows", "met", "scores", "generator")

    def __init__(
        self, evidence: Evidence, contexts: Tensor, start: Tensor, generator: torch.Generator
    ) -> None:
        self.evidence = evidence
        self.contexts = contexts
        self.generator = generator
        self.rows = start.clone()
        self.met = torch.zeros(start.shape[:2], dtype=torch.bool)
        self.scores = torch.randn(start.shape, generator=generator)

    @torch.no_grad()
    def advance(self, sweep: Sweep, chosen: Tensor, moves: int) -> None:
        """Move the chains of the rows with these indices, under the flow as it is now."""
        evidence = self.evidence.take(chosen)
        posterior = Posterior(sweep, evidence, self.contexts[chosen], self.generator)
        conditions = torch.arange(len(chosen)).repeat(len(self.rows))
        rows, scores = (tensor[:, chosen].flatten(0, 1) for tensor in (self.rows, self.scores))
        is_moved = posterior.affects_weight[conditions]

        # The flow has changed, so the same values now have other scores. Proposals read the scores
        # of constrained cells in ways of their own, and those are left as they are.
        is_special = posterior.constrained.clone()
        for solution in posterior.solutions:
            is_special |= solution.applies[:, None] & posterior.in_a_rule
        is_plain = is_moved & ~is_special[conditions]
        if len(plain := indices(is_plain.any(1))):
            current = posterior.scores_of(rows[plain], posterior.contexts[conditions[plain]])
            current = current.float().clamp(-_FARTHEST_SCORE, _FARTHEST_SCORE)
            scores[plain] = current.where(is_plain[plain] & ~current.isnan(), scores[plain])
        scores = scores.where(is_moved, self._normal(scores.shape))

        if len(moving := indices(is_moved.any(1))):
            scores[moving] = self._move(posterior, scores[moving], conditions[moving], moves)
        drawn, met = posterior.rows_at(scores, conditions)
        shape = len(self.rows), len(chosen)
        self.rows[:, chosen] = drawn.cpu().where(met[:, None], rows).unflatten(0, shape)
        self.scores[:, chosen] = scores.unflatten(0, shape)
        self.met[:, chosen] |= met.view(shape)

    @torch.no_grad()
    def rescue(self, sweep: Sweep) -> None:
        """Let the sampler draw the rows of chains that have not met their evidence yet."""
        chains, lost = (~self.met).nonzero().T
        if len(lost):
            posterior = Posterior(sweep, self.evidence, self.contexts, self.generator)
            rows, met = posterior.draw(lost, ROUGH)
            self.rows[chains[met], lost[met]] = rows.cpu()[met].to(self.rows)
            self.met[chains, lost] = met

    def move_to(self, rows: Tensor) -> None:
        """Put these values ``(chains, B, d)`` into their cells. A NaN leaves its cell as it is."""
        cells = ~rows.isnan()
        self.rows = rows.where(cells, self.rows)
        if readings := self.evidence.readings:
            errors = ((rows - readings.low) / readings.noise).to(self.scores)
            self.scores = errors.where(cells & self.evidence.noisy, self.scores)

    def _move(self, posterior: Posterior, scores: Tensor, conditions: Tensor, moves: int) -> Tensor:
        """Take multiple-try Crank-Nicolson steps (Glatt-Holtz et al. 2024) from scores ``(n, d)``.

        The tries scatter around a point that is one step away. So they and the old scores are
        exchangeable, and picking one of all by its weight leaves the posterior unchanged.
        """

        def log_weights(particles: Tensor) -> Tensor:
            weights = posterior.weigh(particles.flatten(0, 1), conditions.repeat(len(particles)))
            penalised = weights.log_weight - _PENALTY * weights.violation
            return penalised.nan_to_num(-math.inf).view(len(particles), -1)

        fewest, most = _TRIES
        tries = min(max(_PARTICLES_A_MOVE // len(scores), fewest), most)
        is_moved = posterior.affects_weight[conditions]
        current, chains = log_weights(scores[None]), torch.arange(len(scores))
        for _ in range(moves):
            strides = self._strides(is_moved)
            centres = self._step(scores, strides)
            tried = self._step(centres.expand(tries, -1, -1), strides)
            candidates = torch.cat([current, log_weights(tried)])
            # Adding Gumbel noise and taking the greatest picks in proportion to the weights.
            gumbel = -torch.empty(candidates.shape).exponential_(generator=self.generator).log()
            picked = (candidates + gumbel).max(0).indices
            scores = torch.cat([scores[None], tried])[picked, chains]
            current = candidates[picked, chains][None]
        return scores

    def _strides(self, is_moved: Tensor) -> Tensor:
        """Give each chain a random stride ``(n, d)``, in a random subset of the scores that move.

        No one stride suits all rows, and within a row one cell may be pinned and another free.
        """
        sparsity, length = torch.rand(2, len(is_moved), 1, generator=self.generator)
        lots = torch.rand(is_moved.shape, generator=self.generator).masked_fill(~is_moved, 1)
        share = is_moved.sum(1, keepdim=True) ** -sparsity
        is_included = (lots < share) | (lots == lots.amin(1, keepdim=True))
        shortest, longest = _STRIDES
        return (shortest * (longest / shortest) ** length).clamp(max=1) * is_included

    def _step(self, scores: Tensor, strides: Tensor) -> Tensor:
        return (1 - strides.square()).sqrt() * scores + strides * self._normal(scores.shape)

    def _normal(self, shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=self.generator)
