"""Which values a part can take: its grid and its bounds."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from triflow.tables.schema.parts import Part
from triflow.tables.schema.text import FEWEST_PERSONS as HEAP

FEW_VALUES, FEW_OFF_GRID = 64, 20  # that can all be point masses: on a grid, and off one


class Range(NamedTuple):
    """What is possible.

    Attributes:
        step: That of the grid, or 0.
        origin: A value of the grid.
        caps: The bounds that are values, but off the grid.
        atoms: Values that must have a probability of their own.
        closed: Whether there are no others.
    """

    step: float
    low: float
    high: float
    origin: float
    caps: list[float]
    atoms: np.ndarray
    closed: bool


def find_range(values: np.ndarray, part: Part) -> Range:
    """``values`` has no NaN."""
    x, counts = np.unique(values, return_counts=True)
    step, inner = _find_grid(x, counts, part)
    high = _find_bound(x, counts, step, part.high, part.limits[1], part.unit)
    declared = None if part.low is None else -part.low
    low = -_find_bound(-x[::-1], counts[::-1], step, declared, -part.limits[0], part.unit)
    low = 0.0 if part.from_zero and low < x[0] else low
    caps = [*x[: inner.start], *x[inner.stop :]]
    low, high = x[0] if inner.start else low, x[-1] if inner.stop < len(x) else high
    # A short list of codes, each of which is common, has no others between them.
    closed = len(x) <= (FEW_VALUES if step else FEW_OFF_GRID) and counts.min() >= HEAP
    atoms = x[closed | (np.isin(x, [low, high]) & (counts >= HEAP))]
    if step:  # float64 holds no finer grid
        low, high = max(low, -(2.0**52)), min(high, 2.0**52)
    return Range(step, low, high, x[inner][0] % step if step else 0.0, caps, atoms, bool(closed))


def few_enough(odd: np.ndarray, counts: np.ndarray) -> bool:
    """Whether these values are slips, which are rounded and do not make a column's grid finer."""
    rows, spare = counts[odd].sum(), max(min(HEAP - 1, 0.02 * counts.sum()), 0.002 * counts.sum())
    return bool(not rows or (rows <= spare and counts[odd].max() < HEAP))


def without_caps(counts: np.ndarray) -> slice:
    """Of many distinct values, all but a common first or last one, which may be off their grid."""
    many = len(counts) > 20
    return slice(int(many and counts[0] >= HEAP), len(counts) - int(many and counts[-1] >= HEAP))


def coarse_grid(whole: np.ndarray, counts: np.ndarray) -> tuple[int, int] | None:
    """The step and offset of a grid that only a few slips among the distinct values miss."""
    whole, counts = whole[without_caps(counts)].astype(np.int64), counts[without_caps(counts)]
    trials = (
        [whole[start::7][:8] for start in range(7)] if len(whole) >= 28 else [whole[counts >= HEAP]]
    )
    grids = [(step, int(own[0] % step)) for own in trials if (step := math.gcd(*np.diff(own))) > 1]
    for (step, offset), _ in Counter(grids).most_common():
        odd = whole % step != offset
        if odd.any() and few_enough(odd, counts) and (~odd).sum() >= 8:
            return step, offset
    return None


def _find_grid(x: np.ndarray, counts: np.ndarray, part: Part) -> tuple[float, slice]:
    """The step, or 0, and the values that lie on its grid."""
    if part.step is None and (len(x) == 1 or counts.sum() < HEAP):
        return 1, slice(0, len(x))
    if part.step is not None and (len(x) == 1 or not part.step):
        return part.step, slice(0, len(x))
    step = part.step or int(np.gcd.reduce(np.diff(x[without_caps(counts)].astype(np.int64))))
    off = (x[[0, -1]] - x[1]) % step != 0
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
    if not step and counts[-1] >= max(HEAP, 3 * np.median(counts) * (len(x) > FEW_OFF_GRID)):
        return x[-1]
    # Among many values, a few rows at the end may be only a round number.
    least = HEAP if len(x) <= 32 or counts[-1] > counts[:-1].max(initial=0) else 4 * HEAP
    for cells in () if not step else (1, 3) if len(x) <= FEW_VALUES else (1,):
        top = counts[x > x[-1] - cells * step].sum()
        before = counts[x > x[-1] - 2 * cells * step].sum() - top
        # Had the counts gone on falling at this rate, three more rows would lie beyond.
        if top >= least and counts[-1] > 1 and top**2 >= 3 * (before - top):
            return x[-1]
    if x[-1] <= 0:
        return 0.0 if x[-1] == 0 else -(step / 2 or 1e-37) if -x[-1] >= (step / 2 or 1e-37) else 0.0
    for whole in (unit, 100 * unit):  # a share or a percentage
        if x[0] >= 0 and len(x) > 20 and 0 <= whole - x[-1] < min(x[-1] - x[-4], whole / 10):
            return min(whole, limit)
    return limit
