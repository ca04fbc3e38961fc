"""Fit a margin: the grid, the bounds, the point masses and the shape of one part's values."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, xlogy

from triflow.tables.margins import Margin
from triflow.tables.parts import Part

_END = 1000.0  # of the line
_KNOTS = ndtr(np.arange(-4.0, 4.1, 0.4))
_HEAP = 5  # the fewest rows of a point mass
_FEW_VALUES, _FEW_LEVELS = 64, 20  # that can all be point masses: on a grid, and off one
_MOST_SEGMENTS = 1500
_TAIL_SEGMENTS = 28


class _Segment(NamedTuple):
    first: float
    last: float


def fit_margin(values: np.ndarray, part: Part) -> Margin:
    """``values`` has no NaN."""
    x, counts = np.unique(values, return_counts=True)
    if len(x) == 1:
        return Margin(x, x, [1], [-_END, _END])
    step, inner = _find_grid(x, counts, part)
    high = _find_bound(x, counts, step, part.high, part.limits[1], part.unit)
    declared = None if part.low is None else -part.low
    low = -_find_bound(-x[::-1], counts[::-1], step, declared, -part.limits[0], part.unit)

    segments = _Cutter(x[inner], counts[inner], step).cut()
    if inner.start:  # an extreme off the grid is a cap, and the grid runs up to it
        gap = _run(x[1] - (x[1] - x[0]) // step * step, x[1] - step) if step else []
        segments, low = [_Segment(x[0], x[0]), *gap, *segments], x[0]
    if inner.stop < len(x):
        gap = _run(x[-2] + step, x[-2] + (x[-1] - x[-2]) // step * step) if step else []
        segments, high = [*segments, *gap, _Segment(x[-1], x[-1])], x[-1]
    first, last = np.array(segments).T
    totals = np.r_[0, counts.cumsum()]
    rows = totals[np.searchsorted(x, last, "right")] - totals[np.searchsorted(x, first)]
    # Values seen once estimate the share of those not yet seen. A short list of codes has none.
    unseen = 0 if len(x) <= _FEW_VALUES and counts.min() >= _HEAP else (counts == 1).sum() + 0.2
    masses = np.where(rows > 0, rows, min(0.5, unseen / max((rows == 0).sum(), 1)))
    first, last, masses = (column[masses > 0] for column in (first, last, masses))

    above, rises = _tail(x, step, high)
    below, falls = _tail(-x[::-1], step, -low)
    shares = np.r_[0.5 * bool(below), masses, 0.5 * bool(above)].cumsum()
    edges = ndtri(shares[:-1] / shares[-1])
    edges = np.r_[edges[0] - falls[::-1], edges, edges[-1] + rises]
    edges[[0, -1]] = -_END, _END
    first = np.r_[[-s.last for s in below[::-1]], first, [s.first for s in above]]
    last = np.r_[[-s.first for s in below[::-1]], last, [s.last for s in above]]
    cells = (last - first) // step + 1 if step else first == last
    return Margin(first, last, cells, edges)


def _run(first: float, last: float) -> list[_Segment]:
    return [_Segment(first, last)] if first <= last else []


def _find_grid(x: np.ndarray, counts: np.ndarray, part: Part) -> tuple[float, slice]:
    """The step, or 0, and the values that lie on its grid."""
    if part.step is not None:
        return part.step, slice(0, len(x))
    whole, inner = x.astype(np.int64), slice(0, len(x))
    if len(x) > 20:
        inner = slice(int(counts[0] > 1), len(x) - int(counts[-1] > 1))
    step = int(np.gcd.reduce(np.diff(whole[inner])))
    off = (whole[[0, -1]] - whole[1]) % step != 0
    return step, slice(int(off[0]), len(x) - int(off[1]))


def _find_bound(
    x: np.ndarray,
    counts: np.ndarray,
    step: float,
    declared: float | None,
    limit: float,
    unit: float,
) -> float:
    """The upper bound of ascending values: where they stop short, or would change sign."""
    if declared is not None:
        return min(declared, limit)
    if not step and counts[-1] >= 3 * (np.median(counts) if len(x) > _FEW_LEVELS else 1):
        return x[-1]
    # Among many values, a few rows at the end may be only a round number.
    least = _HEAP if len(x) <= 32 or counts[-1] > counts[:-1].max() else 4 * _HEAP
    for cells in () if not step else (1, 3) if len(x) <= _FEW_VALUES else (1,):
        top = counts[x > x[-1] - cells * step].sum()
        before = counts[x > x[-1] - 2 * cells * step].sum() - top
        # Had the counts gone on falling at this rate, three more rows would lie beyond.
        if top >= least and counts[-1] > 1 and top**2 >= 3 * (before - top):
            return x[-1]
    if x[-1] <= 0:
        return 0.0 if x[-1] == 0 else max(-(step / 2 or 1e-37), x[-1])
    for whole in (unit, 100 * unit):  # a share or a percentage
        if x[0] >= 0 and len(x) > 20 and 0 <= whole - x[-1] < min(x[-1] - x[-4], whole / 10):
            return min(whole, limit)
    return limit


def _tail(x: np.ndarray, step: float, bound: float) -> tuple[list[_Segment], np.ndarray]:
    """Segments beyond the largest value, and how far along the line each one ends."""
    reference = x[-min(10, len(x) // 2 + 1)]
    scale, start = max((x[-1] - reference) / 2, step), x[-1]
    segments, rises = [], []
    # Even at first, where samples can land; then growing, so that any outlier has a fair score.
    for rise in range(1, _TAIL_SEGMENTS + 1):
        reach = scale * 8.0 ** max(rise - 8, 0)
        stop = start + min(reach, (bound - start) * (1 if rise == _TAIL_SEGMENTS else 0.9))
        if step:
            first, stop = start + step, start + max((stop - start) // step, 1) * step
        else:
            first, stop = math.nextafter(start, math.inf), min(stop, bound)
        if stop <= bound and (first < stop or step):
            segments.append(_Segment(first, stop))
            rises.append(rise)
            start = stop
    return segments, np.array(rises)


class _Cutter:
    """Cuts the range of the values at quantiles, and further where they are clearly not even."""

    def __init__(self, x: np.ndarray, counts: np.ndarray, step: float) -> None:
        self.x, self.counts, self.step = x, counts, step

    def cut(self) -> list[_Segment]:
        x, counts = self.x, self.counts
        heaps = counts >= _HEAP
        if not self.step and len(x) > _FEW_LEVELS:
            # Relative to the usual count, so that repeated rows are not learned as point masses.
            usual = np.median(counts)
            heaps = counts >= max(_HEAP * usual, 0.001 * counts.sum())
            heaps[[0, -1]] |= counts[[0, -1]] >= 3 * usual
        elif len(x) > _FEW_VALUES:
            heaps[:] = False  # on a grid, _refine finds them
        places = np.unique(np.searchsorted(counts.cumsum(), _KNOTS * counts.sum()))
        knots = [k for k in places if min(counts[: k + 1].sum(), counts[k + 1 :].sum()) >= _HEAP]
        pieces = [_Segment(x[0], x[-1])]
        for place in sorted({*knots, *np.flatnonzero(heaps)}):
            if heaps[place]:
                pieces += self._around(pieces.pop(), x[place])
            else:
                pieces += self._after(pieces.pop(), self._between(x[place], x[place + 1]))
        waiting = deque(pieces)
        done: list[_Segment] = []
        while waiting:
            piece = waiting.popleft()
            parts = self._refine(piece) if len(waiting) + len(done) < _MOST_SEGMENTS else [piece]
            if len(parts) > 1:
                waiting.extend(parts)
            else:
                done.append(piece)
        return sorted(done)

    def _refine(self, piece: _Segment) -> list[_Segment]:
        own = slice(
            np.searchsorted(self.x, piece.first), np.searchsorted(self.x, piece.last, "right")
        )
        x, counts, length = self.x[own], self.counts[own], piece.last - piece.first + self.step
        if piece.first == piece.last or counts.sum() < _HEAP:
            return [piece]

        def gain(rows: np.ndarray, share: np.ndarray | float) -> np.ndarray:
            total, share = counts.sum(), np.clip(share, 1e-15, 1 - 1e-15)
            inside = xlogy(rows, rows / (total * share))
            return inside + xlogy(total - rows, (total - rows) / (total * (1 - share)))

        # A cut comes after a value: on a grid, after its cell or after the empty cells beyond it.
        if self.step:
            cuts, rows = np.r_[x, x - self.step], np.r_[counts.cumsum(), counts.cumsum() - counts]
        else:
            cuts, rows = (x[:-1] + x[1:]) / 2, counts.cumsum()[:-1]
        # A piece with very few rows would be a bump at their values.
        fewest = np.minimum(rows, counts.sum() - rows)
        usable = (cuts >= piece.first) & (cuts < piece.last) & ((fewest == 0) | (fewest >= _HEAP))
        by_cut = np.r_[gain(rows, (cuts - piece.first + self.step) / length) * usable, 0]
        by_heap = gain(counts, self.step / length) * (counts >= _HEAP) * bool(self.step)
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
        if not self.step and not piece.first < cut < self._next(piece.last, -1):
            return [piece]
        return _run(piece.first, cut) + _run(self._next(cut), piece.last)

    def _around(self, piece: _Segment, value: float) -> list[_Segment]:
        before, after = (
            _run(piece.first, self._next(value, -1)),
            _run(self._next(value), piece.last),
        )
        return [*before, _Segment(value, value), *after]
