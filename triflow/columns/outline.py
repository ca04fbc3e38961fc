"""The *outline* of one column: its sorted values, its clusters, and its tails beyond the data.

A *cluster* is a run of neighbouring sorted values that lie far closer together than those around
it, such as a sentinel of -999. Every margin is fitted from an outline: a continuous column's in
``fitting.py``, and a mixed column's in ``tables/margins/cutting.py``. So both kinds find the same
clusters, and use the estimate of ``tails.py`` in place of the same outermost rows.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from triflow.columns.tails import OUTER_ROWS, Ranked, Tails, upper_quantiles

MOST_CLUSTERS = 6  # A saved margin has slots for this many.
_FEWEST_CLUSTER_ROWS = 5  # The centre of fewer would all but give away one row's value.
_NEIGHBOURS = 3  # So many rows on each side of a run show how dense its surroundings are.
_LEAST_ISOLATION = 0.4  # The distance to those rows must be this many of the run's widths.
_FALSE_DISCOVERY = 0.01  # This is about how often a column without clusters may seem to have one.
_RUNS_PER_ROW = 10  # The correction for the many runs that are tested counts so many for each row.
# A run is a broad lump if it has over this share of the rows, and of the interquartile range.
_LUMP_SHARE, _LUMP_WIDTH = 0.02, 0.02

ONE_SIGMA = np.array([0.16, 0.84])  # A normal law has these quantiles a standard deviation out.
_FEWEST_TAIL_ROWS = 40  # Fewer rows say too little of a tail.
# A bootstrap's weights halve the effective count, and its refits must still draw their tails.
_FEWEST_RESAMPLED_ROWS = 10
_LARGEST_TAIL = 0.1  # The tail estimate replaces at most this share of the rows.


@dataclass(frozen=True)
class Outline:
    """A column's sorted values with their clusters. Its methods concern the upper tail.

    Attributes:
        values: ``(n,)``, ascending.
        weights: ``(n,)``, positive and with a sum of 1.
        clusters: The runs of the values that are clusters, ascending.
        declared: What the user has declared of the lower and of the upper tail.
        rng: If given, each tail is drawn from its posterior, and is not the posterior mean. The
            bootstrap needs this, as reweighting rows cannot show the uncertainty beyond them.

    Examples:
        >>> values = np.r_[np.linspace(-1, 1, 95), np.full(5, -999)]
        >>> outline = Outline.of(values, np.ones(100))
        >>> outline.outer_cluster, outline.mirrored().outer_cluster
        (None, slice(95, 100, None))
    """

    values: np.ndarray
    weights: np.ndarray
    clusters: list[slice]
    declared: Tails
    rng: np.random.Generator | None

    @classmethod
    def of(
        cls,
        values: np.ndarray,
        weights: np.ndarray,
        declared: Tails = (None, None),
        rng: np.random.Generator | None = None,
        most_clusters: int = MOST_CLUSTERS,
    ) -> "Outline":
        """Outline values ``(n,)`` in any order. Those of weight zero are left out."""
        order = values.argsort()
        order = order[weights[order] > 0]
        values = values[order]
        clusters = find_clusters(values, most_clusters)
        return cls(values, weights[order] / weights.sum(), clusters, declared, rng)

    def mirrored(self) -> "Outline":
        """Return the outline of the negated values, whose upper tail is this one's lower tail."""
        count = len(self.values)
        return replace(
            self,
            values=-self.values[::-1],
            weights=self.weights[::-1],
            clusters=[slice(count - run.stop, count - run.start) for run in self.clusters[::-1]],
            declared=self.declared[::-1],
        )

    @cached_property
    def ranked(self) -> Ranked:
        """The values from the greatest down, ranked among Kish's effective number of rows."""
        ranks = self.weights[::-1].cumsum() / np.square(self.weights).sum()
        return Ranked(self.values[::-1], ranks)

    def quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the first values at which the weights add up to these probabilities."""
        return self.values[self.weights[:-1].cumsum().searchsorted(probabilities)]

    @property
    def spread(self) -> float:
        """A robust scale, which is the standard deviation if the values are normal."""
        low, high = self.quantiles(ONE_SIGMA)
        return high / 2 - low / 2

    def bulk(self) -> "Outline":
        """Return the outline of the values that lie in no cluster."""
        weights = self.weights.copy()
        for run in self.clusters:
            weights[run] = 0
        return Outline.of(self.values, weights, most_clusters=0)

    @property
    def outer_cluster(self) -> slice | None:
        """The last cluster, if fewer than five values lie above it, and else None."""
        if self.clusters and len(self.values) - self.clusters[-1].stop < _FEWEST_CLUSTER_ROWS:
            return self.clusters[-1]
        return None

    @property
    def tail_share(self) -> float:
        """The share of the rows that the tail estimate replaces, or 0 if there are too few rows."""
        rows = self.ranked.rows
        fewest = _FEWEST_RESAMPLED_ROWS if self.rng else _FEWEST_TAIL_ROWS
        return min(OUTER_ROWS / rows, _LARGEST_TAIL) if round(rows) >= fewest else 0.0

    def upper_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Estimate the values that are exceeded with these descending probabilities.

        The first quantile must lie within the data. If the values end in a cluster, the estimate is
        that cluster's logistic tail, since the gap before it says nothing of what lies beyond.
        """
        if cluster := self.outer_cluster:
            location, scale = fit_logistic(self.values[cluster.start :])
            within = (probabilities / self.weights[cluster].sum()).clip(max=0.5)
            with np.errstate(over="ignore"):  # The cluster may be a sentinel at the largest float.
                return location - scale * scipy.special.logit(within)
        _, declared = self.declared
        return upper_quantiles(self.ranked, probabilities, declared, self.rng)


def fit_logistic(values: np.ndarray) -> tuple[float, float]:
    """Return a cluster's location and scale by moments. The scale is at least a rounding error."""
    limits = np.finfo(values.dtype)
    # Without this scaling, the sums would overflow for a sentinel such as the largest float.
    unit = abs(values).max(initial=limits.tiny)
    scaled = values / unit
    deviation = max(scaled.std(ddof=1), limits.eps)
    return scaled.mean() * unit, deviation * math.sqrt(3) / math.pi * unit


def find_clusters(values: np.ndarray, most: int = MOST_CLUSTERS) -> list[slice]:
    """Find the runs of ascending values ``(n,)`` that lie far closer together than those around.

    Examples:
        >>> find_clusters(np.r_[np.linspace(0, 1, 90), np.linspace(7, 7.1, 10)])
        [slice(90, 100, None)]
    """
    if not most or len(values) < 3 * _FEWEST_CLUSTER_ROWS:
        return []
    clusters: list[slice] = []
    is_taken = np.zeros(len(values), dtype=bool)
    for run in _significant_runs(values):
        if len(clusters) < most and not is_taken[run].any():
            clusters.append(run)
            is_taken[run] = True
    # A margin needs values outside all clusters. If too few are left, the largest one is dropped.
    if (~is_taken).sum() < _FEWEST_CLUSTER_ROWS:
        clusters.remove(max(clusters, key=lambda run: run.stop - run.start))
    return sorted(clusters, key=lambda run: run.start)


def _significant_runs(values: np.ndarray) -> list[slice]:
    """Return the runs that are too tight to be chance, the clearest first. They may overlap.

    Each gap proposes the longest run in which it is the widest gap. Were the density even near a
    run, the run's width over the distance to its third neighbour outside would be beta distributed,
    as any sum of uniform spacings is. That gives each run a p-value.
    """
    count = len(values)
    gaps = np.diff(values)
    starts = _nearest_wider_before(gaps, np.less_equal) + 1
    stops = count - 1 - _nearest_wider_before(gaps[::-1], np.less)[::-1]
    sizes = stops - starts
    is_eligible = (sizes >= _FEWEST_CLUSTER_ROWS) & (2 * sizes <= count)
    starts, stops, sizes = starts[is_eligible], stops[is_eligible], sizes[is_eligible]

    lowest, highest = values[starts], values[stops - 1]
    widths = highest - lowest
    padded = np.pad(values, _NEIGHBOURS, constant_values=(-np.inf, np.inf))
    clearances = np.minimum(lowest - padded[starts], padded[stops + 2 * _NEIGHBOURS - 1] - highest)
    is_isolated = clearances > _LEAST_ISOLATION * widths
    tightness = np.divide(widths, widths + clearances, out=np.ones(len(sizes)), where=is_isolated)
    p_values = scipy.special.betainc(sizes - 1, _NEIGHBOURS, tightness)

    # Each p-value is multiplied by the number of runs tested (Bonferroni). For a run far from its
    # neighbours, only the runs at least as near to an end of the data count.
    interquartile = values[3 * count // 4] - values[count // 4]
    is_far = clearances > interquartile / 4
    outer_runs = (np.minimum(starts, count - stops) + 1.0) ** 2
    p_values *= np.where(is_far, outer_runs, np.inf).clip(max=_RUNS_PER_ROW * count)

    # Layers learn a broad lump unaided, and a cluster there would distort the column's relations.
    is_lump = ~is_far & (sizes > _LUMP_SHARE * count) & (widths > _LUMP_WIDTH * interquartile)
    is_significant = (p_values < _FALSE_DISCOVERY) & ~is_lump
    order = np.lexsort((-sizes, p_values))
    order = order[is_significant[order]]
    return list(map(slice, starts[order].tolist(), stops[order].tolist()))


def _nearest_wider_before(gaps: np.ndarray, is_narrower: np.ufunc) -> np.ndarray:
    """Return for each gap the index of the nearest one before it that is not narrower, or -1."""
    padded = np.append(gaps, np.inf)  # The index -1 finds a gap that is wider than all.
    searching = np.arange(len(gaps))
    nearest = searching - 1
    before_equal_gaps = np.maximum.accumulate(searching * (padded[nearest] != gaps)) - 1
    while len(searching):
        searching = searching[is_narrower(padded[nearest[searching]], gaps[searching])]
        # The gaps that a narrower gap has skipped, or that equal it, are narrower too.
        narrower = nearest[searching]
        nearest[searching] = np.minimum(nearest[narrower], before_equal_gaps[narrower])
    return nearest
