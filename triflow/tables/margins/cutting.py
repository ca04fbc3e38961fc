"""Fit a mixed column's segments: its point masses, its clusters, its bulk and its tails.

No segment ends at a value that few rows hold, and none is narrow because of so few.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtr, ndtri, ndtri_exp, xlogy

from triflow.columns.clusters import find_clusters
from triflow.columns.segments import Segments
from triflow.columns.tails import Ranked, Tail, Tails, first_chance, upper_quantiles
from triflow.tables.margins.grids import FEW_OFF_GRID, FEW_VALUES, HEAP, Range
from triflow.tables.margins.preferences import Preference
from triflow.training.recipe import MOST_COPIES

_END = 1000.0  # of the line
_KNOTS = ndtr(np.arange(-4.0, 4.1, 0.4))
_MOST_SEGMENTS = 1500
_TAIL_RISE, _TAIL_END = 0.25, 6.0  # of an estimated tail's segments, on the line
_OUTER_SEGMENTS = 24
_LEAST_RISE = 1e-3  # of a tail's segment, so that float32 can tell its ends apart
_FARTHEST_DRAW = 7.0  # on the line
_WELL_COUNTED = 30  # rows a value; with fewer, a share for each would be mostly noise
_SPIKE = 8  # times the rows of the next value


class _Segment(NamedTuple):
    first: float
    last: float


class _Side(NamedTuple):
    """The upper end of ascending values, or the mirrored lower one.

    Attributes:
        stop: Where the bulk's segments end.
        segments: Those beyond.
        rises: How far along the line each of them ends.
        weight: That of the rows there.
    """

    stop: float
    segments: list[_Segment]
    rises: np.ndarray
    weight: float


def has_point_masses(values: np.ndarray) -> bool:
    """For values that lie on no grid."""
    return bool(_heaps(np.unique(values, return_counts=True)[1], 0).any())


def fit_segments(
    values: np.ndarray,
    weights: np.ndarray,
    span: Range,
    preference: Preference,
    tails: Tails = (None, None),
    rng: np.random.Generator | None = None,
) -> Segments:
    """``values`` has no NaN, and ``weights`` have a mean of about 1."""
    if span.closed and len(span.atoms) == 1:
        return Segments(span.atoms, span.atoms, [1], [-_END, _END])
    if len(values) < HEAP and not span.closed:
        values, weights = _stand_ins(values, span), np.ones(2 * HEAP)
    step, required = span.step, span.atoms
    x, places = np.unique(np.r_[values, np.setdiff1d(required, values)], return_inverse=True)
    counts, masses = (
        np.bincount(places),
        np.bincount(places, np.r_[weights, np.full(len(places) - len(values), 0.5)]),
    )
    heaps = _heaps(counts, step) | np.isin(x, required)
    # Spread over their cells, so that rounding does not pass for clusters, or for a bound.
    golden_steps = (np.arange(len(values)) * (5**0.5 - 1) / 2) % 1 - 0.5
    spread = np.sort(values + preference.spacings(values) * golden_steps)
    ordered = np.sort(values)
    clusters = [ordered[[run.start, run.stop - 1]] for run in find_clusters(spread)]
    common = np.r_[x[heaps | (counts >= HEAP) & bool(step)], np.ravel(clusters)]
    upper = _side(x, counts, masses, spread, common, span.high, preference, 1, tails[1], rng)
    mirrored = -x[::-1], counts[::-1], masses[::-1], -spread[::-1], -common, -span.low
    lower = _side(*mirrored, preference, -1, tails[0], rng)

    inner = (x >= -lower.stop) & (x <= upper.stop) & ~np.isin(x, span.caps)
    whole = _Segment(-lower.stop, upper.stop)
    if step:  # a cap is off the grid, which runs up to it
        whole = _Segment(
            whole.first + (span.origin - whole.first) % step,
            whole.last - (whole.last - span.origin) % step,
        )
    cutter = _Cutter(x[inner], counts[inner], heaps[inner], preference)
    segments = sorted([*cutter.cut(whole, clusters), *(_Segment(cap, cap) for cap in span.caps)])
    first, last = np.array(segments).T
    totals = np.r_[0, masses.cumsum()]
    own = totals[np.searchsorted(x, last, "right")] - totals[np.searchsorted(x, first)]
    # Values seen once estimate the share of those not yet seen.
    unseen = 0 if span.closed else (counts == 1).sum() + 0.2
    own = np.where(
        own > 0,
        own,
        min(0.5, unseen / max((own == 0).sum(), 1)) / max((own == 0).sum() / 2, 1) ** 0.5,
    )
    first, last, own = (column[own > 0] for column in (first, last, own))

    shares = np.r_[lower.weight, own, upper.weight].cumsum()
    edges = ndtri(shares[:-1] / shares[-1])
    edges = np.r_[edges[0] - lower.rises[::-1], edges, edges[-1] + upper.rises]
    edges[[0, -1]] = -_END, _END
    first = np.r_[[-s.last for s in lower.segments[::-1]], first, [s.first for s in upper.segments]]
    last = np.r_[[-s.first for s in lower.segments[::-1]], last, [s.last for s in upper.segments]]
    first, last, edges = _cut_at_changes(first, last, edges, preference)
    cells = (last - first) // step + 1 if step else first == last
    estimated = [side.weight / shares[-1] * (len(side.segments) > 2) for side in (lower, upper)]
    outer = [0.0, 0.0]
    if clusters and (ordered < clusters[0][0]).sum() < HEAP:
        outer[0] = ndtr(edges[np.searchsorted(first, clusters[0][1], "right")])
    if clusters and (ordered > clusters[-1][1]).sum() < HEAP:
        outer[1] = ndtr(-edges[np.searchsorted(last, clusters[-1][0])])
    rounding = preference.grids, preference.bonuses(first), preference.origin
    return Segments(first, last, cells, edges, np.minimum(estimated, 0.25), outer, *rounding)


def _cut_at_changes(
    first: np.ndarray, last: np.ndarray, edges: np.ndarray, preference: Preference
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A segment within which the preference changes is cut there, and its parts share its line."""
    changes, step = preference.changes, preference.step
    segment = (first.searchsorted(changes) - 1).clip(0)
    inside = (changes > first[segment]) & (changes <= last[segment])
    changes, segment = changes[inside], segment[inside]
    whole = preference.weight(first[segment], last[segment])
    share_before = preference.weight(first[segment], changes - step) / whole
    places = edges[segment] + share_before * np.diff(edges)[segment]
    kept = abs(places) < _FARTHEST_DRAW
    return (
        np.sort(np.r_[first, changes[kept]]),
        np.sort(np.r_[last, changes[kept] - step]),
        np.sort(np.r_[edges, places[kept]]),
    )


def _heaps(counts: np.ndarray, step: float) -> np.ndarray:
    """Which distinct values are point masses. On a fine grid, that is left to the cutting."""
    well_counted = step and len(counts) <= FEW_VALUES and counts.mean() >= _WELL_COUNTED
    if well_counted or len(counts) <= FEW_OFF_GRID:
        return counts >= HEAP
    # Relative to the usual count, so that repeated rows are not learned as point masses.
    usual = np.median(counts)
    # Where most rows share their value more widely than copies would, the column is a list.
    listed = counts[counts > MOST_COPIES].sum() >= counts.sum() / 2
    heaps = counts >= max(HEAP * (1 if listed else usual), 0.001 * counts.sum())
    heaps[[0, -1]] |= counts[[0, -1]] >= max(HEAP, 3 * usual)
    return heaps & (not step)


def _stand_ins(values: np.ndarray, span: Range) -> np.ndarray:
    """Too few values to hide among give way to some of their order of magnitude."""
    size = 10.0 ** math.ceil(math.log10(max(abs(values).max(initial=0), span.step) or 1) + 0.1)
    low, high = (
        max(span.low, min(-size, span.high - size)),
        min(span.high, max(size, span.low + size)),
    )
    spaced = low + (high - low) * (np.arange(2 * HEAP) + 0.5) / (2 * HEAP)
    if not span.step:
        return spaced
    lowest = low + (span.origin - low) % span.step
    return lowest + ((spaced - lowest) // span.step).clip(0) * span.step


def _side(
    x: np.ndarray,
    counts: np.ndarray,
    masses: np.ndarray,
    spread: np.ndarray,
    common: np.ndarray,
    bound: float,
    preference: Preference,
    sign: int,
    declared: Tail | None,
    rng: np.random.Generator | None,
) -> _Side:
    """The outer rows are left to an estimated tail, as far as no heap or cluster is among them.

    ``sign`` is -1 where the values are mirrored.
    """
    rows, step = counts.sum(), preference.step
    beyond = rows - counts.cumsum()
    last = int(np.argmax(beyond <= min(max(first_chance(rows, rng) * rows, 2), rows / 4)))
    last = max(last, int(np.searchsorted(x, common.max(initial=-np.inf))))
    stop = min(x[last] + _leeways(x, counts, step)[last], bound)
    if step:  # the outermost segment takes all the rest of the line, so it must be one value
        stop, bound = (x[last] + (end - x[last]) // step * step for end in (stop, bound))
    chance = (beyond[last] + 0.5) / (rows + 1)
    rises = np.arange(_TAIL_RISE, _TAIL_END + ndtri(chance), _TAIL_RISE)
    chances = np.r_[chance, ndtr(ndtri(chance) - rises)]
    # What lies within the last spike, such as the zeros of an amount, says nothing of the tail.
    spikes = (counts >= HEAP) & (counts > _SPIKE * np.r_[counts[1:], 0])
    tail = spread[len(spread) - min(beyond[spikes].min(initial=rows), len(spread)) :]
    if beyond[last] >= 2 and first_chance(len(tail), rng) and len(tail) > 3 * beyond[last]:
        found = upper_quantiles(
            Ranked.of(tail, np.ones(len(tail))), chances * rows / len(tail), declared, rng
        )
        reaches = found[1:] - found[0]
    else:  # an exponential tail, as wide as the last few values suggest
        outer = spread[-beyond[last] :] - stop if beyond[last] else np.diff(spread[-HEAP:])
        spacing = preference.spacings(sign * x[-1:])[0]
        scale = max(outer.mean() if len(outer) else 0, spacing / 2) or abs(stop) / 100 or 1.0
        reaches = scale * np.log(chance / chances[1:])
    # Beyond where samples land, segments grow quickly, so that any outlier has a fair score.
    outer = np.arange(1.0, _OUTER_SEGMENTS + 1)
    rises, reaches = (
        np.r_[0, rises, rises[-1] + outer],
        np.r_[0, reaches, reaches[-1] * (1 + 8**outer / 16)],
    )
    segments, ends = [], [stop]
    for place, reach in enumerate(reaches[1:], 2):
        start = ends[-1]
        end = min(stop + reach, start + 0.9 * (bound - start))
        if place == len(reaches) or bound - end < 1e-6 * min(bound - stop, abs(bound)):
            end = bound
        first = start + step if step else math.nextafter(start, math.inf)
        if step:
            end = start + max((end - start) // step, end < stop + reach) * step
        if end <= bound and (first <= end if step else first < end):
            segments.append(_Segment(first, end))
            ends.append(end)
    if not segments:
        return _Side(stop, segments, np.zeros(0), 0.0)
    first, final = np.sort(sign * np.array(segments), axis=1).T
    favours = preference.weight(first, final) / (final - first + step)
    estimated = np.interp(np.array(ends) - stop, reaches, rises)
    found = _possible_rises(estimated, chance, favours)
    return _Side(stop, segments, found, masses[last + 1 :].sum() + 0.5)


def _possible_rises(rises: np.ndarray, chance: float, favours: np.ndarray) -> np.ndarray:
    """How far along the line each segment of a tail ends, from the estimate's ``rises`` there.

    The estimate knows neither the column's bound nor its preference. So the mass that it puts
    beyond the last segment is shared among all, and each segment's is scaled by its ``favours``.
    """
    start = ndtri(chance)
    log_beyond = log_ndtr(start - rises)
    falls = np.diff(log_beyond).clip(max=-1e-12)
    log_masses = log_beyond[:-1] + np.log(-np.expm1(falls)) + np.log(favours)
    log_masses += math.log(chance) - logsumexp(log_masses)
    log_beyond = np.logaddexp.accumulate(log_masses[::-1])[::-1]
    inner = start - ndtri_exp(log_beyond)
    return np.r_[np.diff(inner).clip(_LEAST_RISE).cumsum(), _END]


def _leeways(x: np.ndarray, counts: np.ndarray, step: float) -> np.ndarray:
    """How far above each value a segment ends: for a rare one, part of the way to the next."""
    places = np.arange(len(x))
    reach = np.minimum(places, HEAP - 1)
    usual = np.where(reach > 0, 0.7 * (x - x[places - reach]) / reach.clip(1), np.inf)
    leeways = np.nan_to_num(np.minimum(np.diff(x, append=np.inf) / 2, usual), posinf=0) * (
        counts < HEAP
    )
    return leeways // step * step if step else leeways


def _run(first: float, last: float) -> list[_Segment]:
    return [_Segment(first, last)] if first <= last else []


class _Cutter:
    """Cuts a range at clusters, heaps and quantiles, and further where it is clearly not even."""

    def __init__(
        self, x: np.ndarray, counts: np.ndarray, heaps: np.ndarray, preference: Preference
    ) -> None:
        self.x, self.counts, self.heaps = x, counts, heaps
        self.preference = preference
        self.step = step = preference.step
        # A cut comes just after a value, or else just before the next, which leaves a gap empty.
        self.after = x + _leeways(x, counts, step)
        self.before = x - _leeways(-x[::-1], counts[::-1], step)[::-1] - step

    def cut(self, whole: _Segment, clusters: list[np.ndarray]) -> list[_Segment]:
        x, pieces = self.x, [whole]
        for first, last in np.searchsorted(x, clusters).reshape(-1, 2):
            cuts = [self.after[first - 1], self.before[first]] if 0 < first < len(x) else []
            cuts += [self.after[last], self.before[last + 1]] if last + 1 < len(x) else []
            for cut in cuts:
                pieces += self._after(pieces.pop(), cut)
        for value in x[self.heaps]:
            pieces = [part for piece in pieces for part in self._around(piece, value)]
        totals = self.counts.cumsum()
        for place in np.unique(np.searchsorted(totals, _KNOTS * self.counts.sum())):
            index = next(
                (i for i, own in enumerate(pieces) if own.first <= x[place] <= own.last), 0
            )
            counts = self.counts[self._within(pieces[index])]
            above = counts[place + 1 - self._within(pieces[index]).start :].sum()
            if min(above, counts.sum() - above) >= HEAP:
                pieces[index : index + 1] = self._after(
                    pieces[index], self._between(*x[place : place + 2])
                )
        waiting = deque(pieces)
        done: list[_Segment] = []
        while waiting:
            piece = waiting.popleft()
            parts = self._refine(piece) if len(waiting) + len(done) < _MOST_SEGMENTS else [piece]
            if len(parts) > 1:
                waiting.extend(parts)
            else:
                done.append(piece)
        return done

    def _within(self, piece: _Segment) -> slice:
        return slice(
            np.searchsorted(self.x, piece.first), np.searchsorted(self.x, piece.last, "right")
        )

    def _refine(self, piece: _Segment) -> list[_Segment]:
        own = self._within(piece)
        x, counts, length = self.x[own], self.counts[own], piece.last - piece.first + self.step
        if piece.first == piece.last or counts.sum() < HEAP:
            return [piece]

        def gain(rows: np.ndarray, share: np.ndarray | float) -> np.ndarray:
            """The log-likelihood that is won if this share of the piece gets these rows' share."""
            total, share = counts.sum(), np.clip(share, 1e-15, 1 - 1e-15)
            inside = xlogy(rows, rows / (total * share))
            return inside + xlogy(total - rows, (total - rows) / (total * (1 - share)))

        cuts = np.r_[self.after[own], self.before[own]]
        rows = np.r_[counts.cumsum(), counts.cumsum() - counts]
        # A piece with very few rows would be a bump at their values.
        fewest = np.minimum(rows, counts.sum() - rows)
        usable = (cuts >= piece.first) & (cuts < piece.last) & ((fewest == 0) | (fewest >= HEAP))
        weight = self.preference.weight
        by_cut = np.r_[gain(rows, weight(piece.first, cuts) / weight(*piece)) * usable, 0]
        by_heap = gain(counts, weight(x, x) / weight(*piece)) * (counts >= HEAP) * bool(self.step)
        # The best of many trials must win more, the more there were.
        if by_heap.max() > max(by_cut.max(), 4 + math.log(length / (self.step or length))):
            return self._around(piece, x[by_heap.argmax()])
        if by_cut.max() > 5 + math.log(len(x)) / 2:
            return self._after(piece, cuts[by_cut.argmax()])
        return [piece]

    def _between(self, low: float, high: float) -> float:
        half = (high - low) / 2
        return low + (half // self.step * self.step if self.step else half)

    def _next(self, value: float, direction: int = 1) -> float:
        return (
            value + direction * self.step
            if self.step
            else math.nextafter(value, direction * math.inf)
        )

    def _after(self, piece: _Segment, cut: float) -> list[_Segment]:
        if not (
            piece.first <= cut < piece.last
            if self.step
            else piece.first < cut < self._next(piece.last, -1)
        ):
            return [piece]
        return [_Segment(piece.first, cut), _Segment(self._next(cut), piece.last)]

    def _around(self, piece: _Segment, value: float) -> list[_Segment]:
        if not piece.first <= value <= piece.last:
            return [piece]
        before, after = (
            _run(piece.first, self._next(value, -1)),
            _run(self._next(value), piece.last),
        )
        return [*before, _Segment(value, value), *after]
