"""Lay out the segments of a mixed column's tail, from its last few rows to its bound.

The outer rows are too few to cut by, so their segments follow the tail estimate of the column's
``Outline``. The *bulk* is what lies between the two tails, and the *line* is the scale of normal
scores that the margin maps to. Everything here is about the upper end: ``cutting.py`` mirrors the
lower one.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp

from triflow.columns.outline import Outline
from triflow.tables.margins.bulk import firsts_of
from triflow.tables.margins.grids import Range
from triflow.tables.margins.histogram import UNSEEN_ROWS, Histogram
from triflow.tables.margins.preferences import Preference

_FEWEST_ROWS = 2  # A tail takes at least so many rows, so that no segment ends at the last of them.
_LARGEST_SHARE = 0.25  # But it takes no more than this share, so that the two tails leave a bulk.
_LEAST_SCALE = 1e-6  # Off a grid, a tail's scale is at least this share of the value it starts at.

# Up to a normal score of 6, beyond which no draw lands, each segment is 0.25 wide on the line.
_RISE, _LAST_SCORE = 0.25, 6.0
# Beyond it, each is 1 wide and covers 8 times the range of the one before, so that even an extreme
# outlier has a moderate normal score.
_OUTER_RISES = np.arange(1.0, 25)
_OUTER_REACHES = 1 + 8**_OUTER_RISES / 16
# Towards a bound, each segment covers nine tenths of what is left, down to the bound's sixth digit.
_APPROACH, _BOUND_DIGITS = 0.1**_OUTER_RISES, 1e-6
_LEAST_RISE = 1e-3  # Even in float32, a segment's ends must differ on the line.


class End(NamedTuple):
    """The upper end of a margin.

    Attributes:
        stop: The last value of the bulk.
        firsts: The first value of each segment beyond it. There may be none.
        lasts: Their last values.
        rises: How far beyond the bulk each of them starts on the line.
        mass: The weight of the rows beyond the bulk, and of the values not yet seen.
        cluster_mass: If the values end in a cluster, the weight from its start on, and else 0.
    """

    stop: float
    firsts: np.ndarray
    lasts: np.ndarray
    rises: np.ndarray
    mass: float
    cluster_mass: float


def fit_end(
    histogram: Histogram, outline: Outline, span: Range, preference: Preference, sign: int
) -> End:
    """Fit the upper end. If ``sign`` is -1, all arguments but the preference are mirrored."""
    last = _last_in_bulk(histogram, outline)
    bound = max(span.floor(span.high), histogram.values[-1])  # A cap lies off the grid.
    if last and histogram.values[last] == bound and not histogram.is_point_mass[last]:
        last -= 1  # The outermost segment must be a single value, so this one is left to the tail.
    stop = min(
        histogram.cuts_after(span.step)[last], _short_of(bound, histogram.values[last], span)
    )
    cluster_mass = 0.0
    if cluster := outline.outer_cluster:
        cluster_mass = histogram.masses[histogram.index_at(cluster.start) :].sum()
    if stop == bound:  # The bulk reaches the bound, so there is no tail.
        nothing = np.zeros(0)
        return End(stop, nothing, nothing, nothing, 0.0, cluster_mass)

    outer = slice(last + 1, None)
    least_scale = span.step / 2 or _LEAST_SCALE * (abs(stop) or 1)
    scores, reaches = _estimate(outline, histogram.counts[outer].sum(), least_scale)
    lasts = _tail_cuts(stop, stop + reaches, bound, span)
    firsts = firsts_of(span.above(stop), lasts, span)

    # A segment with more than its share of round numbers, or of a busy season, gets more mass.
    mean_preferences: np.ndarray | float = 1.0
    if span.step:
        lows, highs = np.sort([sign * firsts, sign * lasts], axis=0)
        mean_preferences = preference.weight(lows, highs) / (lasts - firsts + span.step)
    rises = _rises(np.interp(np.r_[stop, lasts] - stop, reaches, scores), mean_preferences)
    mass = histogram.masses[outer].sum() + UNSEEN_ROWS
    return End(stop, firsts, lasts, rises, mass, cluster_mass and cluster_mass + UNSEEN_ROWS)


def _short_of(bound: float, value: float, span: Range) -> float:
    """Return a cut between a value and its bound, which leaves room for a tail if they differ.

    Its distance from the bound is a power of two, so as not to reveal the value.
    """
    if not 0 < bound - value < np.inf:
        return bound
    return max(span.floor(bound - 2 ** np.floor(np.log2((bound - value) / 2))), value)


def _estimate(
    outline: Outline, outer_rows: int, least_scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return ascending normal scores, and how far beyond the bulk the tail reaches at each.

    If the outer rows are all equal, the estimated tail has no length. So the result reaches at
    least as far as an exponential tail with the scale ``least_scale``.
    """
    start = (outer_rows + 0.5) / (len(outline.values) + 1)
    scores = np.arange(-ndtri(start), _LAST_SCORE, _RISE)
    probabilities = ndtr(-scores)
    quantiles = outline.upper_quantiles(probabilities)
    exponential = least_scale * np.log(probabilities[0] / probabilities)
    reaches = np.maximum(quantiles - quantiles[0], exponential)
    return np.r_[scores, scores[-1] + _OUTER_RISES], np.r_[reaches, reaches[-1] * _OUTER_REACHES]


def _last_in_bulk(histogram: Histogram, outline: Outline) -> int:
    """Return the index of the bulk's last value. No point mass or cluster is left to the tail."""
    rows = len(outline.values)
    outer_rows = min(max(outline.tail_share * rows, _FEWEST_ROWS), _LARGEST_SHARE * rows)
    ranks = [rows - 1 - int(round(outer_rows, 6))] + [run.stop - 1 for run in outline.clusters]
    return np.flatnonzero(histogram.is_point_mass).max(initial=histogram.index_at(max(ranks)))


def _tail_cuts(stop: float, proposed: np.ndarray, bound: float, span: Range) -> np.ndarray:
    """Return the ascending cuts beyond ``stop``: the proposed ones that fit, then the bound.

    The outermost segment takes all the rest of the line, which puts its draws at its first value.
    So the segments shrink towards a bound, until the last one is very short, or a single value.
    """
    room = bound - stop
    cuts = np.unique(span.floor(np.r_[proposed, bound - room * _APPROACH]))
    farthest = min(proposed[-1], bound - _BOUND_DIGITS * min(room, abs(bound)), span.below(bound))
    cuts = cuts[cuts <= farthest]
    # Off a grid, a segment of one value would be a point mass.
    has_length = span.above(np.r_[stop, cuts][:-1]) < cuts + span.step
    return np.r_[cuts[has_length], bound]


def _rises(scores: np.ndarray, mean_preferences: np.ndarray | float) -> np.ndarray:
    """Return where k segments start on the line, from the estimate's scores at their k + 1 ends.

    The estimate knows neither the column's bound nor its preference. So each segment's probability
    is multiplied by its mean preference, and then all are scaled to the tail's probability.
    """
    log_beyond = log_ndtr(-scores)
    falls = np.diff(log_beyond).clip(max=-1e-12)
    log_masses = log_beyond[:-1] + np.log(-np.expm1(falls) * mean_preferences)
    log_totals = np.logaddexp.accumulate(log_masses[::-1])[::-1]
    starts = -ndtri_exp(log_totals - log_totals[0] + log_beyond[0])
    return np.r_[0, np.diff(starts).clip(min=_LEAST_RISE).cumsum()]
