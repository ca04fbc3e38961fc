"""The margin of a continuous column that has clusters, such as a sentinel or a far second mode.

A value's *level*, which is what the margin maps it to, is its normal score under a mixture. One
component is the *bulk*, the values outside all clusters, which are taken to be normal after their
``Bend``. Each cluster is a logistic component. So a cluster has the right probability before
training, and the empty gap beside it shrinks to almost nothing: no layer has to learn either.
``outline.py`` finds the clusters, ``fitting.py`` fits them, and ``margins.py`` calls this module.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs import CDF
from triflow.cdfs.functions import logistic_log_density, mixture_log_odds
from triflow.cdfs.normal import log_odds_to_normal, normal_log_density, normal_to_log_odds
from triflow.cdfs.roots import find_by_digits, find_roots
from triflow.columns.bend import Bend

_NEGLIGIBLE = 37.0  # This many scales out, a logistic tail is below the rounding of float64.
# Probabilities, standardised values and levels are clamped to these, so that no sum gives NaN.
_TINY, _FARTHEST_SCALES, _FARTHEST_LEVEL = 1e-300, 1e150, 1e4


def with_clusters(y: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Return the levels of centred values ``(k, n)``, and the log-slopes there.

    ``parameters`` is ``(3 + 3 * clusters, k)``: each column's ``Bend``, then the centres of its
    clusters, then their scales, and then their probabilities.

    Examples:
        >>> tenth_at_50 = torch.tensor([[9.0], [9.0], [0.0], [50.0], [0.1], [0.1]])
        >>> levels, _ = with_clusters(torch.tensor([[10.0, 40.0, 50.0]]), tenth_at_50)
        >>> torch.special.ndtr(levels)
        tensor([[0.9000, 0.9000, 0.9500]])
    """
    values = _in_float64(y)
    parameters = _in_float64(parameters)[..., None]
    mixture = _Mixture(len(parameters))
    levels = log_odds_to_normal(mixture.log_odds(values, parameters))
    log_slopes = mixture.log_density(values, parameters) - normal_log_density(levels)
    return levels.to(y.dtype).to(y.device), log_slopes.to(y.dtype).to(y.device)


def from_clusters(t: Tensor, parameters: Tensor) -> Tensor:
    """Invert ``with_clusters`` for one column's levels ``(n,)`` and parameters, with gradients."""
    log_odds = normal_to_log_odds(_in_float64(t).clamp(-_FARTHEST_LEVEL, _FARTHEST_LEVEL))
    y = _Mixture(len(parameters)).quantile(log_odds, _in_float64(parameters)[:, None])
    return y.to(t.dtype).to(t.device)


def _in_float64(tensor: Tensor) -> Tensor:
    """Cast a tensor, on the CPU if its own device has no float64."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


class _Components(NamedTuple):
    """A mixture's parameters by name. The first axis of the last three runs over its clusters."""

    bend: Bend
    centres: Tensor
    scales: Tensor
    shares: Tensor

    @classmethod
    def of(cls, parameters: Tensor) -> "_Components":
        return cls(Bend(*parameters[:3]), *parameters[3:].chunk(3))

    def log_shares(self) -> Tensor:
        """Return the log-probabilities of the bulk and then of each cluster."""
        bulk = 1 - self.shares.sum(0, keepdim=True)
        return torch.cat([bulk, self.shares]).log().clamp(min=-1 / _TINY)

    def standardise(self, y: Tensor) -> Tensor:
        """Return how many scales the values lie above each cluster's centre."""
        return ((y - self.centres) / self.scales).clamp(-_FARTHEST_SCALES, _FARTHEST_SCALES)

    def bulk_quantile(self, log_odds: Tensor) -> Tensor:
        return self.bend.inverse(log_odds_to_normal(log_odds))

    def bracket(self, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest component's quantile, which enclose the mixture's."""
        of_clusters = self.centres + self.scales * log_odds
        quantiles = torch.cat([self.bulk_quantile(log_odds)[None], of_clusters])
        largest = torch.finfo(log_odds.dtype).max / 2  # A bisection must not overflow.
        quantiles = quantiles.clamp(-largest, largest)
        return quantiles.amin(0), quantiles.amax(0)


@dataclass
class _Mixture(CDF):
    """The mixture as a family, from which it inherits a quantile function with gradients."""

    size: int = 0

    def log_density(self, y: Tensor, parameters: Tensor) -> Tensor:
        components = _Components.of(parameters)
        bent, log_slope = components.bend.curve(y)
        bulk = normal_log_density(bent) + log_slope
        clusters = logistic_log_density(components.standardise(y)) - components.scales.log()
        return (components.log_shares() + torch.cat([bulk[None], clusters])).logsumexp(0)

    def log_odds(self, y: Tensor, parameters: Tensor) -> Tensor:
        components = _Components.of(parameters)
        bent, _ = components.bend.curve(y)
        log_odds = torch.cat([normal_to_log_odds(bent)[None], components.standardise(y)])
        return mixture_log_odds(components.log_shares(), log_odds)

    def solve(self, log_odds: Tensor, parameters: Tensor) -> Tensor:
        """Guess each quantile, and search only for those where the guess may be inexact."""
        parameters = parameters[:, :1]  # All values share their column's parameters.
        if not modes.is_eager(log_odds, parameters):  # Fixed steps have no use for a guess.
            low, high = _Components.of(parameters).bracket(log_odds)
            return find_by_digits(self.log_odds, (parameters,), log_odds, low, high)
        if not len(log_odds):
            return log_odds
        y, is_exact = self._guess(log_odds, parameters)
        rows = ~is_exact
        targets = log_odds[rows]
        if not len(targets):
            return y
        low, high = _Components.of(parameters).bracket(targets)
        start = y[rows].clamp(low, high)
        y[rows] = find_roots(lambda y: self._curve(y, parameters), (), targets, low, high, start)
        return y

    def _guess(self, log_odds: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Guess the quantiles ``(n,)`` as if no components overlapped. Say which are exact too."""
        components = _Components.of(parameters)
        _, centres, scales, shares = components
        below = log_odds.sigmoid()
        below_centres = self.log_odds(centres.T, parameters[:, None]).T.sigmoid()
        # Each cluster's CDF at the quantile is in (0, 1) only if the quantile lies in that cluster.
        cluster_cdfs = (below - below_centres) / shares + 0.5
        is_past_centre = cluster_cdfs > 0.5

        # The bulk's mass below and above the quantile are found apart, for precision in both tails.
        bulk_below = below - shares.where(is_past_centre, 0).sum(0)
        bulk_above = (-log_odds).sigmoid() - shares.where(~is_past_centre, 0).sum(0)
        bulk_log_odds = bulk_below.clamp(min=_TINY).log() - bulk_above.clamp(min=_TINY).log()
        y = components.bulk_quantile(bulk_log_odds)
        for centre, scale, cdf in zip(centres, scales, cluster_cdfs, strict=True):
            y = (centre + scale * cdf.logit()).where((cdf > 0) & (cdf < 1), y)

        # A guess is exact if no cluster has any mass near it, and it lies on the assumed side of
        # each. Too far out in the bulk's tail, the subtractions above lose their precision.
        depth = bulk_log_odds.abs()
        is_far = components.standardise(y).abs().amin(0) > _NEGLIGIBLE + depth
        is_consistent = ((y > centres) == is_past_centre).all(0)
        return y, is_far & is_consistent & (depth <= _NEGLIGIBLE)
