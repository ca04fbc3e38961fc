"""Integrate a layer's law times a likelihood, by adaptive quadrature over the layer's normal score.

In that score the layer's own law is standard normal, whatever its modes, point masses and tails. So
one set of first nodes suits every row, and later nodes go where the likelihood needs them.
``methods.py`` reads a column's CDF, quantiles and moments from the result. Tensors are ``(nodes,
B)``, in float64, on the CPU.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from triflow.cdfs.functions import log_mass_between
from triflow.cdfs.moments import LEFT_OUT
from triflow.cdfs.normal import log_odds_to_normal, normal_log_density, normal_to_log_odds
from triflow.inference.protocols import ColumnLaw

# It maps values (n,), and the index (n,) of each one's row, to log weights (n,).
Likelihood = Callable[[Tensor, Tensor], Tensor]

# Refinement finds only the modes that the first nodes come near. So the first nodes lie just 0.04
# apart up to a score of about 3, and from there ever wider apart, out to 30.
_EVEN = torch.linspace(-1, 1, 200, dtype=torch.float64, device="cpu")
_FIRST_SCORES = 4 * _EVEN + 26 * _EVEN**15
_NEW_NODES = 32  # Each round of refinement adds this many nodes to a row.
_FEWEST_ROUNDS = 2  # Earlier rounds can agree only because all have missed a narrow mode.
_MOST_ROUNDS = 10
# A row is done when a round moves its CDF by less than _TOLERANCE, and no gap between two nodes has
# a probability above _HEAVIEST_GAP.
_TOLERANCE = 5e-4
_HEAVIEST_GAP = 0.04
_FARTHEST = 37.0  # The tail beyond this normal score still fits in float64.
_NO_WEIGHT = -1e9  # It stands in for a log weight of -inf, whose differences would be NaN.
_FLAT = 1e-9  # It stands in for a rise of 0, by which the formulas would divide.
_TINY = 1e-300
# These caps keep one gap from taking all new nodes. They apply to the change across the gap of the
# log density, and of the column's value in standard deviations.
_STEEPEST_RISE = 3
_LONGEST_JUMP = 30


class Nodes(NamedTuple):
    """Values of the column, the scores at the ends of their cells, and their log-likelihoods.

    A value with a probability of its own takes up a *cell*: the interval of scores whose quantile
    it is. For a value with a density, ``lower`` and ``upper`` are equal.
    """

    values: Tensor
    lower: Tensor
    upper: Tensor
    log_weights: Tensor

    def take(self, rows: Tensor) -> "Nodes":
        return Nodes(*(field[:, rows] for field in self))

    def joined(self, new: "Nodes", rows: Tensor) -> "Nodes":
        """Add nodes to some rows. The others repeat their first node, which changes nothing."""
        fields = []
        for old, added in zip(self, new, strict=True):
            padded = old[:1].repeat(len(added), 1)
            padded[:, rows] = added
            fields.append(torch.cat([old, padded]))
        return Nodes(*fields)


class Pieces:
    """The weighted law of the normal score, in pieces: a node's cell, a gap, the next cell, ...

    So the even pieces are cells, and the odd ones are the gaps between neighbouring nodes. A cell
    has its exact mass. Across a gap, the log density is taken to be linear.

    Attributes:
        edges: The scores ``(pieces + 1, B)`` at which the pieces meet.
        values: The column's values there.
        heights: The log densities there, before they are normalised.
        rises: By how much the log density rises over each piece, ``(pieces, B)``.
        masses: Each piece's probability.
        below: The probability below each edge.
        log_total: The log ``(B,)`` of the mean likelihood; -inf where no node has any.
    """

    def __init__(self, nodes: Nodes) -> None:
        # The nodes are sorted by their scores, since rounding can make far values equal.
        ascending = (nodes.lower + nodes.upper).argsort(0)
        values, lower, upper, log_weights = (field.gather(0, ascending) for field in nodes)
        self.edges = torch.stack([lower, upper], 1).flatten(0, 1).cummax(0).values
        self.widths = self.edges.diff(dim=0)
        self.values = values.repeat_interleave(2, 0)
        log_normal = normal_log_density(self.edges)
        self.heights = log_weights.repeat_interleave(2, 0) + log_normal
        rises = self.heights.diff(dim=0)
        self.rises = rises.where(rises.abs() > _FLAT, _FLAT)

        # Each integral is taken from the piece's higher end, so that it cannot overflow.
        highest = self.heights[1:].maximum(self.heights[:-1])
        log_masses = highest + (self.widths * _decayed(self.rises) / self.rises.abs()).log()
        self.log_odds = normal_to_log_odds(self.edges)
        log_masses[::2] = log_mass_between(self.log_odds[::2], self.log_odds[1::2]) + log_weights
        log_total = log_masses.logsumexp(0)
        self.masses = (log_masses - log_total).exp().nan_to_num(0)
        self.below = pad(self.masses.cumsum(0), (0, 0, 1, 0))
        self.log_total = log_total.where(log_total > _NO_WEIGHT / 2, -math.inf)

    def cdf(self, log_odds: Tensor) -> Tensor:
        """Give the weighted CDF where the layer's own CDF has these log-odds ``(m, B)``."""
        scores = log_odds_to_normal(log_odds).clamp(self.edges[0], self.edges[-1])
        start, width, rise, mass, below = self._pieces(last_up_to(self.edges[:-1], scores))
        along = ((scores - start) / width).nan_to_num(1, 1).clamp(0, 1)
        # This is (exp(rise * along) - 1) / (exp(rise) - 1), in a form that cannot overflow.
        inside = _decayed(along * rise) / _decayed(rise) * ((along - 1) * rise.clamp(min=0)).exp()
        return (below + mass * inside).clamp(max=1).where(log_odds < math.inf, 1)

    def log_odds_at(self, q: Tensor) -> Tensor:
        """Invert ``cdf``."""
        q = q.clamp(_TINY, 1 - 1e-13)
        start, width, rise, mass, below = self._pieces(last_up_to(self.below[:-1], q))
        # The clamp keeps the result off the piece's edges, which belong to the neighbouring values.
        inside = ((q - below) / mass).nan_to_num(0).clamp(1e-6, 1 - 1e-6)
        # The exponential is inverted from the piece's higher end, so that it cannot overflow.
        rising = rise > 0
        mass_from_top = (1 - inside).where(rising, inside)
        way_from_top = (-mass_from_top * _decayed(rise)).log1p() / -rise.abs()
        along = (1 - way_from_top).where(rising, way_from_top)
        return normal_to_log_odds(start + width * along)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Give the mean and the variance ``(B,)`` of the column, which is linear within a gap."""
        rises, lengths = self.rises, self.values.diff(dim=0)
        # A piece's mean lies at this fraction of its length. The formula is unstable if it is flat.
        centres = (-1 / (-rises).expm1() - 1 / rises).where(rises.abs() > 1e-3, 0.5)
        # Far in a tail, a huge value with a negligible probability could dominate the sums.
        counted = (self.below[1:] > LEFT_OUT) & (self.below[:-1] < 1 - LEFT_OUT)
        means = (self.values[:-1] + lengths * centres).where(counted, 0)
        mean = (self.masses * means).sum(0)
        # This is exact for a flat piece and for a steep one, and near enough between.
        variances = lengths.square() / (12 + rises.square())
        squares = ((means - mean).square() + variances).where(counted, 0)
        return mean, (self.masses * squares).sum(0)

    def refinement(self) -> Tensor:
        """Give the scores of new nodes. Each gap gets them in proportion to its priority."""
        totals = pad(self._priorities().cumsum(0), (0, 0, 1, 0))
        ranks = torch.arange(_NEW_NODES)[:, None]
        gaps = last_up_to(totals[:-1], (ranks + 0.5) / _NEW_NODES * totals[-1])
        # The nodes that fall to one gap lie evenly in it.
        first = count_up_to(gaps, gaps - 1)
        after = count_up_to(gaps, gaps)
        along = (ranks - first + 1).double() / (after - first + 1)
        start, width, *_ = self._pieces(2 * gaps + 1)
        return start + along * width

    def _priorities(self) -> Tensor:
        """Give each gap the cube root of a rough estimate of its error.

        With k nodes, a gap's error falls as 1 / k². The total is then least if k goes by that root.
        """
        widths, top = self.widths[1::2], self.heights.amax(0)
        left, right = self.heights[1:-1:2], self.heights[2::2]
        rises = right - left
        # A narrow mode may hide in a gap, as high as the neighbouring gaps' slopes reach.
        slopes = (rises / widths).nan_to_num(0, 0, 0)
        hidden = (left + slopes.roll(1, 0) * widths).minimum(right - slopes.roll(-1, 0) * widths)
        peaks = left.maximum(right).maximum(hidden).minimum(top)
        mass_bounds = widths * (peaks - top).exp()
        mass_bounds = mass_bounds / mass_bounds.sum(0).clamp(min=_TINY)

        _, variance = self.moments()
        jumps = (self.values.diff(dim=0)[1::2] / variance.sqrt()).nan_to_num(0).abs()
        steepness = rises.abs().clamp(max=_STEEPEST_RISE).square()
        heaviness = (4 * mass_bounds).square()
        errors = mass_bounds * (steepness + heaviness + jumps.clamp(max=_LONGEST_JUMP))
        return errors ** (1 / 3) + _TINY

    def _pieces(self, index: Tensor) -> list[Tensor]:
        """Give the start, width, rise and mass of these pieces, and the mass below them."""
        fields = self.edges, self.widths, self.rises, self.masses, self.below
        return [field.gather(0, index) for field in fields]


def integrate(law: ColumnLaw, likelihood: Likelihood) -> Pieces:
    """Add nodes to each of the law's B rows until its weighted CDF has settled."""
    rows = torch.arange(len(law.free))
    nodes = _nodes_at(_FIRST_SCORES[:, None].expand(-1, len(rows)), rows, law, likelihood)
    # Each round compares its CDF at the last round's nodes with the last round's CDF there.
    last_log_odds = last_cdf = nodes.lower  # These first values are not read.
    for done in range(_MOST_ROUNDS):
        pieces = Pieces(nodes.take(rows))
        unsettled = torch.ones_like(rows, dtype=torch.bool)
        if done >= _FEWEST_ROUNDS:
            moved = (pieces.cdf(last_log_odds) - last_cdf).abs().amax(0)
            unsettled = (moved > _TOLERANCE) | (pieces.masses[1::2].amax(0) > _HEAVIEST_GAP)
        if not len(rows := rows[unsettled]):
            break
        last_log_odds, last_cdf = pieces.log_odds[::2, unsettled], pieces.below[::2, unsettled]
        new = _nodes_at(pieces.refinement()[:, unsettled], rows, law, likelihood)
        nodes = nodes.joined(new, rows)
    return Pieces(nodes)


def count_up_to(ascending: Tensor, x: Tensor) -> Tensor:
    """Count the entries of ``ascending`` ``(k, B)`` that are at most x ``(m, B)``, by column."""
    return torch.searchsorted(ascending.T.contiguous(), x.T.contiguous(), right=True).T


def last_up_to(ascending: Tensor, x: Tensor) -> Tensor:
    """Give the index of the last entry ``(k, B)`` that is at most x ``(m, B)``, or 0 if none is."""
    return (count_up_to(ascending, x) - 1).clamp(min=0)


def _nodes_at(scores: Tensor, rows: Tensor, law: ColumnLaw, likelihood: Likelihood) -> Nodes:
    """Evaluate the law and the likelihood at scores ``(m, len(rows))``."""
    node_rows = rows.repeat(len(scores))
    log_odds = normal_to_log_odds(scores.flatten()).to(law.log_present)
    values, *ends = (result.cpu() for result in law.take(node_rows).quantile_cell(log_odds))
    lower, upper = (log_odds_to_normal(end).clamp(-_FARTHEST, _FARTHEST) for end in ends)
    log_weights = likelihood(values, node_rows).nan_to_num(nan=_NO_WEIGHT, neginf=_NO_WEIGHT)
    return Nodes(*(field.view(scores.shape) for field in (values, lower, upper, log_weights)))


def _decayed(rise: Tensor) -> Tensor:
    """Give 1 - exp(-|rise|): the share of an exponential tail that a piece with this rise holds."""
    return -(-rise.abs()).expm1()
