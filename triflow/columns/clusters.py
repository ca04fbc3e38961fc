"""Isolated clusters: find them, and give each its share of a column's line.

A margin with clusters is the normal score of a mixture. One component is the bent bulk, and each
cluster is a logistic one. A gap then takes up none of the line, so no layer has to learn it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import betainc
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import modes
from triflow.cdfs import CDF
from triflow.cdfs.functions import logistic_log_density
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.cdfs.roots import find_roots
from triflow.columns.bend import Bend

MOST_CLUSTERS = 6
_FEWEST_ROWS = 5
_NEIGHBOURS = 3  # the rows on each side that show how dense the surroundings are
_LEAST_ISOLATION = 0.4  # the distance to those, over the cluster's own width
_FALSE_FIND = 0.01
_APART = 37.0  # scales, beyond which a cluster's tail is below the rounding of float64
_LUMP_SHARE, _LUMP_WIDTH = 0.02, 0.02  # of the rows, and of the range of their middle half


def find_clusters(values: np.ndarray, most: int = MOST_CLUSTERS) -> list[slice]:
    """Runs of ascending values that lie far closer together than their surroundings do.

    Candidates are the runs that no inner gap is wider than their outer ones. With a density that is
    even nearby, a run's share of the stretch that also holds its neighbours is beta distributed.
    """
    count, gaps = len(values), np.diff(values)
    if count < 3 * _FEWEST_ROWS:
        return []
    starts = _wider_before(gaps) + 1
    stops = count - 1 - _wider_before(gaps[::-1], or_equal=True)[::-1]
    padded = np.pad(values, _NEIGHBOURS, constant_values=(-np.inf, np.inf))
    before, after = (
        values[starts] - padded[starts],
        padded[stops + 2 * _NEIGHBOURS - 1] - values[stops - 1],
    )
    sizes, widths, room = (
        stops - starts,
        values[stops - 1] - values[starts],
        np.minimum(before, after),
    )
    kept = (sizes >= _FEWEST_ROWS) & (2 * sizes <= count) & (room > _LEAST_ISOLATION * widths)
    starts, stops, sizes, widths, room = (
        part[kept] for part in (starts, stops, sizes, widths, room)
    )
    chances = betainc(sizes - 1, _NEIGHBOURS, widths / (widths + room))
    # A run could have arisen by chance anywhere, but far out in a tail there are few places.
    middle = values[3 * count // 4] - values[count // 4]
    far = room > middle / 4
    outer = np.where(far, (np.minimum(starts, count - stops) + 1.0) ** 2, np.inf)
    chances *= np.minimum(outer, 10 * count)
    # Layers learn a large, broad lump unaided, and a margin around it would bend the relations.
    chances[~far & (sizes > _LUMP_SHARE * count) & (widths > _LUMP_WIDTH * middle)] = 1
    found: list[slice] = []
    for place in np.lexsort((-sizes, chances)):
        run = slice(int(starts[place]), int(stops[place]))
        apart = all(run.stop <= other.start or other.stop <= run.start for other in found)
        if chances[place] < _FALSE_FIND and apart and len(found) < most:
            found.append(run)
        elif len(found) == most:
            break
    # The largest stays as the bulk if little else is left.
    if found and count - sum(run.stop - run.start for run in found) < _FEWEST_ROWS:
        found.remove(max(found, key=lambda run: run.stop - run.start))
    return sorted(found, key=lambda run: run.start)


def _wider_before(gaps: np.ndarray, or_equal: bool = False) -> np.ndarray:
    """For each gap, the index of the nearest wider one before it, or -1."""
    nearest, padded = np.arange(-1, len(gaps) - 1), np.append(gaps, np.inf)
    open_, narrower = np.arange(len(gaps)), np.less if or_equal else np.less_equal
    while len(open_ := open_[narrower(padded[nearest[open_]], gaps[open_])]):
        nearest[open_] = nearest[nearest[open_]]
    return nearest


@dataclass
class _Mixture(CDF):
    """The parameters are a ``Bend``, and then the clusters' centres, scales and shares."""

    size: int = 0

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        t, log_slope, z, log_shares = _standardised(y, parameters)
        bulk = log_slope - 0.5 * (t.square() + math.log(math.tau))
        clusters = logistic_log_density(z) - parameters[3:].chunk(3)[1].log()
        return (log_shares + torch.cat([bulk[None], clusters])).logsumexp(0)

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        t, _, z, log_shares = _standardised(y, parameters)
        each = torch.cat([normal_to_log_odds(t)[None], z])
        return (log_shares + logsigmoid(each)).logsumexp(0) - (
            log_shares + logsigmoid(-each)
        ).logsumexp(0)

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        if not len(log_odds):
            return log_odds
        shared = parameters[:, :1]  # all columns are the same
        bend, (centres, scales, shares) = Bend(*shared[:3]), shared[3:].chunk(3)
        # Start as if the components did not overlap, which is exact far from every cluster.
        u = log_odds.sigmoid()
        within = (u - self.log_odds(centres.T, shared[:, None]).T.sigmoid()) / shares + 0.5
        below = u - (shares * (within > 0.5)).sum(0)
        above = (-log_odds).sigmoid() - (shares * (within <= 0.5)).sum(0)
        rest = below.clamp(min=1e-300).log() - above.clamp(min=1e-300).log()
        y = bend.inverse(log_odds_to_normal(rest))
        for centre, scale, place in zip(centres, scales, within, strict=True):
            y = (centre + scale * place.logit()).where((place > 0) & (place < 1), y)
        apart = ((y - centres).abs() / scales).amin(0) > _APART + rest.abs()
        near = ~apart | (rest.abs() > _APART) | ((y > centres) != (within > 0.5)).any(0)
        rows = near if modes.on_host(y) else slice(None)
        if len(target := log_odds[rows]):  # the quantile lies among those of the components
            quantiles = torch.cat(
                [bend.inverse(log_odds_to_normal(target))[None], centres + scales * target]
            )
            largest = torch.finfo(y.dtype).max / 2  # so that a bisection cannot overflow
            low, high = quantiles.clamp(-largest, largest).aminmax(dim=0)
            start = y[rows].clamp(low, high)
            y[rows] = find_roots(lambda y: self._curve(y, shared), (), target, low, high, start)
        return y


def _standardised(y: Tensor, parameters: Tensor) -> tuple[Tensor, ...]:
    centres, scales, shares = parameters[3:].chunk(3)
    log_shares = torch.cat([1 - shares.sum(0, keepdim=True), shares]).log().clamp(min=-1e300)
    return (
        *Bend(*parameters[:3]).curve(y),
        ((y - centres) / scales).clamp(-1e150, 1e150),
        log_shares,
    )


def with_clusters(y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """The normal scores of centred values ``(k, n)``, and their log-slopes."""
    wide, parameters = y.double(), parameters.double()[..., None]
    mixture = _Mixture(len(parameters))
    t = log_odds_to_normal(mixture.log_odds(wide, parameters))
    log_slope = mixture.log_density(wide, parameters) + 0.5 * (t.square() + math.log(math.tau))
    return t.to(y.dtype), log_slope.to(y.dtype)


def from_clusters(t: Tensor, parameters: Tensor) -> Tensor:
    """The inverse of ``with_clusters``, with gradients."""
    log_odds = normal_to_log_odds(t.double().clamp(-1e4, 1e4))
    return _Mixture(len(parameters)).quantile(log_odds, parameters.double()[:, None]).to(t.dtype)
