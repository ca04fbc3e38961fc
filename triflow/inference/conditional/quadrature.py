"""Adaptive quadrature over a layer's normal score, with a weight that later columns give.

In that score the layer's own law is standard normal, whatever its modes, heaps and tails. Tensors
are ``(nodes, rows)``, in float64.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from triflow.cdfs.functions import log_mass_between
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.flow.column_law import ColumnLaw

# (values (n,), the row of each (n,)) -> log weights (n,)
Likelihood = Callable[[Tensor, Tensor], Tensor]

_FIRST_NODES, _NEW_NODES = 80, 32
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10
_PLAIN_ROUNDS = 2  # without a weight, there are only the jumps between modes to find
_TOLERANCE = 5e-4  # by which a round may still move the CDF
_LARGEST_SHARE = 0.04  # of one gap
_LEFT_OUT = 1e-9  # of each tail, in the moments
_FARTHEST = 37.0  # a normal score whose tail still fits in float64
_NOTHING = -1e9  # a log weight


class Quadrature:
    """*Pieces* alternate: a node's cell, which is empty for a continuous value, and a gap.

    Across a gap the log density is taken to be linear.

    Attributes:
        log_total: The log of each row's mean weight; -inf where no node has any.
    """

    def __init__(self, law: ColumnLaw, likelihood: Likelihood | None) -> None:
        self.law, self.likelihood = law, likelihood
        rows, like = torch.arange(len(law.open), device=law.open.device), law.prediction
        first = 1.2 * torch.linspace(-3.9, 3.9, _FIRST_NODES).to(like).sinh()
        nodes = self._nodes(first[:, None].expand(-1, len(rows)), rows)
        probes = before = nodes[2]
        for done in range(_MOST_ROUNDS if likelihood else _PLAIN_ROUNDS):
            self._assemble(nodes[..., rows])
            rough = torch.ones_like(rows, dtype=torch.bool)
            if done >= _FEWEST_ROUNDS:
                moved = (self.cdf(probes) - before).abs().amax(0)
                rough = (self.shares[1::2].amax(0) > _LARGEST_SHARE) | (moved > _TOLERANCE)
            if not len(rows := rows[rough]):
                break
            probes, before = self.log_odds[:, rough], self.totals[::2, rough]
            new = nodes[:, :1].repeat(1, _NEW_NODES, 1)  # a repeated node changes nothing
            new[..., rows] = self._nodes(self._refinement()[:, rough], rows)
            nodes = torch.cat([nodes, new], 1)
        self._assemble(nodes)

    def cdf(self, log_odds: Tensor) -> Tensor:
        """At the places ``(m, rows)`` where the layer's own CDF has these log-odds."""
        z = log_odds_to_normal(log_odds).clamp(self.scores[0], self.scores[-1])
        piece = _search(self.scores, z, len(self.shares))
        start, width, rise, share, before = self._at(piece)
        part = ((z - start) / width).nan_to_num(1, 1).clamp(0, 1)
        falling = (-part * rise.abs()).expm1() / (-rise.abs()).expm1()
        inside = falling * ((part - 1) * rise.clamp(min=0)).exp()
        return (before + share * inside).clamp(max=1).where(log_odds < math.inf, 1)

    def log_odds_at(self, q: Tensor) -> Tensor:
        """The inverse of ``cdf``."""
        q = q.clamp(1e-300, 1 - 1e-13)
        start, width, rise, share, before = self._at(_search(self.totals, q, len(self.shares)))
        inside = ((q - before) / share).nan_to_num(0).clamp(1e-6, 1 - 1e-6)
        part = ((1 - inside).where(rise > 0, inside) * (-rise.abs()).expm1()).log1p() / -rise.abs()
        return normal_to_log_odds(start + width * (1 - part).where(rise > 0, part))

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        rise, steps = self.rises, self.values.diff(dim=0)
        centre = (1 / -(-rise).expm1() - 1 / rise).where(rise.abs() > 1e-3, 0.5)
        # Far out, a value may be astronomic where its share has long been nothing.
        kept = (self.totals[1:] > _LEFT_OUT) & (self.totals[:-1] < 1 - _LEFT_OUT)
        middles = (self.values[:-1] + steps * centre).where(kept, 0)
        mean = (self.shares * middles).sum(0)
        squares = (middles - mean).square() + steps.square() / (12 + rise.square())
        return mean, (self.shares * squares.where(kept, 0)).sum(0)

    def _nodes(self, scores: Tensor, rows: Tensor) -> Tensor:
        """The values at these scores, the scores of their cells' ends, and their log weights."""
        each = rows.repeat(len(scores))
        law = self.law.take(each)
        values = law.quantile(normal_to_log_odds(scores.flatten()))
        ends = [scores.flatten()] * 2
        if law.type.stepped:
            ends = [log_odds_to_normal(law.log_odds(values, own)) for own in (False, True)]
        log_weights = self.likelihood(values, each) if self.likelihood else 0 * ends[0].sign()
        ends = [own.clamp(-_FARTHEST, _FARTHEST) for own in ends]
        log_weights = log_weights.nan_to_num(_NOTHING, None, _NOTHING)
        # They are sorted by their middles, since rounding can make far values equal.
        return torch.stack([ends[0] + ends[1], values, *ends, log_weights]).view(5, *scores.shape)

    def _assemble(self, nodes: Tensor) -> None:
        _, values, lower, upper, log_weights = nodes.gather(1, nodes[0].argsort(0).expand_as(nodes))
        self.scores = torch.stack([lower, upper], 1).flatten(0, 1).cummax(0).values
        self.values, each = (own.repeat_interleave(2, 0) for own in (values, log_weights))
        self.heights = each - 0.5 * (self.scores.square() + math.log(math.tau))
        rises = self.heights.diff(dim=0)
        self.rises = rises.where(rises.abs() > 1e-9, 1e-9)
        highest = self.heights[1:].maximum(self.heights[:-1])
        shape = -(-self.rises.abs()).expm1() / self.rises.abs()
        log_masses = highest + (self.scores.diff(dim=0) * shape).log()
        self.log_odds = lows = normal_to_log_odds(self.scores[::2])
        if self.law.type.stepped:
            highs = normal_to_log_odds(self.scores[1::2])
            log_masses[::2] = log_mass_between(lows, highs) + log_weights
        total = log_masses.logsumexp(0)
        self.shares = (log_masses - total).exp().nan_to_num(0)
        self.totals = torch.cat([torch.zeros_like(total[None]), self.shares.cumsum(0)])
        self.log_total = total.masked_fill(~(total > _NOTHING / 2), -math.inf)

    def _refinement(self) -> Tensor:
        """New scores, spread over the gaps by the cube root of each one's likely error."""
        starts, widths = self.scores[1:-1:2], self.scores.diff(dim=0)[1::2]
        left, right, top = self.heights[1:-1:2], self.heights[2::2], self.heights.amax(0)
        # A narrow mode may hide in a gap, as high as the lines from both sides reach.
        slopes = ((right - left) / widths).nan_to_num(0, 0, 0)
        hidden = (left + slopes.roll(1, 0) * widths).minimum(right - slopes.roll(-1, 0) * widths)
        bounds = widths * (left.maximum(right).maximum(hidden).minimum(top) - top).exp()
        bounds = bounds / bounds.sum(0).clamp(min=1e-300)
        jumps = (self.values.diff(dim=0)[1::2] / self.moments()[1].sqrt()).nan_to_num(0).abs()
        errors = (right - left).abs().clamp(max=3).square() + (4 * bounds).square()
        priorities = (bounds * (errors + jumps.clamp(max=30))) ** (1 / 3) + 1e-300
        totals = torch.cat([0 * priorities[:1], priorities.cumsum(0)])
        ticks = (torch.arange(_NEW_NODES).to(top)[:, None] + 0.5) / _NEW_NODES * totals[-1]
        gap = _search(totals, ticks, len(widths))
        # The ticks that fall in one gap are moved to lie evenly in it.
        ranks = torch.arange(_NEW_NODES, device=gap.device)[:, None]
        first, after = (_search(gap, gap + own, _NEW_NODES, -1) + 1 for own in (-1, 0))
        part = (ranks - first + 1) / (after - first + 1).to(top)
        return starts.gather(0, gap) + part * widths.gather(0, gap)

    def _at(self, piece: Tensor) -> list[Tensor]:
        parts = self.scores, self.scores.diff(dim=0), self.rises, self.shares, self.totals
        return [own.gather(0, piece) for own in parts]


def _search(ascending: Tensor, values: Tensor, count: int, least: int = 0) -> Tensor:
    """In each row's column, the place of the last entry that is at most each value."""
    places = torch.searchsorted(ascending.T.contiguous(), values.T.contiguous(), right=True)
    return (places.T - 1).clamp(least, count - 1)
