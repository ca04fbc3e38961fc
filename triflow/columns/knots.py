"""Decide where the knots of each tail's ``Stretch`` belong, for margins of either kind.

A tail of a margin says two things: its ``TailShares``, from which the probabilities of the knots
follow, and the *band* of levels in which its quantiles of those probabilities should lie.
``flow/calibration/start.py`` stores the bands before training, and ``matching.py`` uses them after.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from triflow.columns.fitting import SmoothMargin
from triflow.columns.margins import Margins
from triflow.columns.stretch import KNOTS
from triflow.columns.tails import TailShares
from triflow.supports import Support

# Among many rows, a stretch has its knots between these probabilities. If it began further out, a
# layer's tail could be off by more than a gradual stretch can make up for.
_FIRST_PROBABILITY, _LAST_PROBABILITY = 1e-3, 1e-9
# Among fewer, it begins where a fifth of a row is expected: this far below the estimate's start.
_BEYOND_THE_ROWS = 60
_LARGEST_PINNED_SHARE = 0.05  # The layers get the share of a larger outer cluster right unaided.
# Real tails that seem to end often have stragglers. So unless it is declared, a tail may go on by
# this many spreads for each factor e in its probability. A normal one goes on by about 0.25.
_GENTLEST_TAIL = 0.15


def place_knots(margins: Margins, fitted: Mapping[int, SmoothMargin], early: bool) -> None:
    """Store each tail's probabilities and band in the stretch, which stays the identity.

    ``fitted`` has the smooth margins by column. An ``early`` stretch takes over from its layer
    about where the estimate takes over from the data.
    """
    stretch = margins.stretch
    for column, column_type in enumerate(margins.types):
        tails: list[_NormalTail | _SmoothTail] = [*map(_NormalTail, column_type.tail_shares or ())]
        if column in fitted:
            tails = [_SmoothTail(fitted[column], column_type.support, sign) for sign in (-1, 1)]
        for side, tail in enumerate(tails):
            probabilities = _knot_probabilities(tail.shares, early)
            if probabilities is None:
                continue
            least, most = band = tail.band(probabilities)
            if np.isfinite(band).all() and least[0] > 0:
                stretch.chances[:, side, column] = torch.from_numpy(probabilities)
                stretch.least[:, side, column] = torch.from_numpy(least)
                stretch.most[:, side, column] = torch.from_numpy(most)


def _knot_probabilities(shares: TailShares, early: bool) -> np.ndarray | None:
    """Return the probability beyond each knot of a tail, or None if it gets no stretch.

    A knot at the edge of a small outer cluster keeps that cluster's share. Any other stretch begins
    far out unless it is ``early``, since it moves one column alone, and so bends its relations.
    """
    if 0 < shares.cluster < _LARGEST_PINNED_SHARE:
        within = np.geomspace(shares.cluster, _LAST_PROBABILITY, KNOTS - 1)
        return np.r_[3 * shares.cluster, within]
    if not shares.start:
        return None
    first = shares.start / 2
    if not early:
        first = min(first, max(shares.start / _BEYOND_THE_ROWS, _FIRST_PROBABILITY))
    return np.geomspace(first, _LAST_PROBABILITY, KNOTS)


@dataclass(frozen=True)
class _NormalTail:
    """A tail of ``Segments``. They have the estimate built in, so levels are normal scores."""

    shares: TailShares

    def band(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the ``least`` and the ``most`` of ``Stretch``, as ``(2, knots)``."""
        return -ndtri([probabilities, probabilities])


class _SmoothTail:
    """A tail of a smooth margin: the upper one, or the mirrored lower one if ``sign`` is -1.

    Towards a bound it is estimated on the line, where it is that of the distance's logarithm.
    Towards an open end it is estimated in the data's units, in which users declare their tails.
    """

    def __init__(self, margin: SmoothMargin, support: Support, sign: int) -> None:
        self.margin = margin
        self.support = support
        self.sign = sign
        self.is_open = math.isinf(support.high if sign > 0 else support.low)
        outline = margin.outline
        if self.is_open:
            values = support.from_line(torch.from_numpy(outline.values))
            outline = replace(outline, values=values.numpy())
        self.outline = outline if sign > 0 else outline.mirrored()

        self.shares = TailShares(self.outline.tail_start, self._cluster_share())

    def band(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the ``least`` and the ``most`` of ``Stretch``, as ``(2, knots)``."""
        outline = self.outline
        from_start = np.r_[outline.tail_start, probabilities]
        estimates = farthest = outline.upper_quantiles(from_start)
        _, declared = outline.declared
        if not declared:
            rises = _GENTLEST_TAIL * outline.spread * np.log(from_start[0] / from_start)
            farthest = np.maximum(estimates, estimates[0] + rises)
        band = np.stack([self._levels(estimates[1:]), self._levels(farthest[1:])])
        if self.shares.cluster:  # Up to the cluster's edge, the margin gives normal scores.
            return np.where(probabilities >= self.shares.cluster, -ndtri(probabilities), band)
        return band

    def _cluster_share(self) -> float:
        """Return the outer cluster's probability, or 0 if the margin does not end in a cluster."""
        cluster = self.outline.outer_cluster
        if not (cluster and self.outline.tail_start):
            return 0.0
        share = self.outline.weights[cluster].sum()
        # Half of a cluster lies beyond its middle. The bulk adds much to that if it reaches past
        # the cluster, as it does past a cap.
        middle = self.outline.values[[(cluster.start + cluster.stop) // 2]]
        return share if ndtr(-self._levels(middle)) < 0.75 * share else 0.0

    def _levels(self, values: np.ndarray) -> np.ndarray:
        """Return the mirrored levels of values that are measured as the outline's are."""
        y = torch.from_numpy(self.sign * values)
        if self.is_open:
            y, _ = self.support.to_line(y)
        return self.sign * self.margin.levels(y).numpy()
