"""Fit the segments of a mixed column's margin, which maps its values to about normal scores.

``ends.py`` lays out the two tails, and ``bulk.py`` cuts what lies between. Here each segment gets
the piece of the line whose normal probability is its share of the rows.

A model file holds the segments. So, for privacy, no segment ends at a value that only a few persons
have, and none is narrow because of so few rows.
"""

import math

import numpy as np
from scipy.special import ndtri

from triflow.columns.outline import Outline
from triflow.columns.segments import Segments
from triflow.columns.tails import Tails
from triflow.columns.ties import even_fractions
from triflow.tables.margins.bulk import Bulk, firsts_of
from triflow.tables.margins.ends import fit_end
from triflow.tables.margins.grids import Range
from triflow.tables.margins.histogram import UNSEEN_ROWS, Histogram
from triflow.tables.margins.preferences import Preference
from triflow.tables.privacy.persons import FEWEST_PERSONS

_END = 1000.0  # The line ends here, far beyond any draw.
_FARTHEST_DRAW = 7.0  # On the line beyond this, a change of preference is not worth a cut.
_LARGEST_TAIL = 0.25  # A stretch must begin well outside the middle of the line.


def fit_segments(
    values: np.ndarray,
    weights: np.ndarray,
    span: Range,
    preference: Preference,
    tails: Tails = (None, None),
    rng: np.random.Generator | None = None,
) -> Segments:
    """Fit a margin to training values ``(n,)``, none missing, whose weights have a mean of about 1.

    ``tails`` are the declared tails. With ``rng``, each tail is drawn from its posterior.

    Examples:
        >>> from triflow.tables.margins.grids import Part, find_range
        >>> votes = np.repeat([0.0, 1.0], [84, 16])
        >>> margin = fit_segments(votes, np.ones(100), find_range(votes, Part("x")), Preference(1))
        >>> margin.first, margin.edges.round()
        (array([0., 1.]), array([-1000.,     1.,  1000.]))
    """
    if span.closed and len(span.point_masses) == 1:
        return Segments(span.point_masses, span.point_masses, [1], [-_END, _END])
    values, weights = _values_to_fit(values, weights, span)
    histogram = Histogram.of(values, weights, span)
    # Values are spread over their cells, so that rounding does not pass for clusters or a bound.
    dithered = values + preference.spacings(values) * (even_fractions(len(values)) - 0.5)
    outline = Outline.of(dithered, np.ones(len(values)), tails, rng)

    lower = fit_end(histogram.mirrored(), outline.mirrored(), span.mirrored(), preference, sign=-1)
    upper = fit_end(histogram, outline, span, preference, sign=1)
    lasts = Bulk(histogram, span, preference).cut(-lower.stop, upper.stop, outline.clusters)
    firsts = firsts_of(-lower.stop, lasts, span)
    masses = _masses(firsts, lasts, histogram, span.closed)
    is_possible = masses > 0  # Only the gaps in a closed list of values have no mass.
    firsts, lasts, masses = firsts[is_possible], lasts[is_possible], masses[is_possible]

    totals = np.r_[lower.mass, masses, upper.mass].cumsum()
    total = totals[-1]
    edges = ndtri(totals[:-1] / total)
    edges = np.r_[-_END, edges[0] - lower.rises[::-1], edges[1:-1], edges[-1] + upper.rises, _END]
    # Adding zero turns a mirrored -0.0 into the 0.0 that samples should show.
    firsts = np.r_[-lower.lasts[::-1], firsts, upper.firsts] + 0.0
    lasts = np.r_[-lower.firsts[::-1], lasts, upper.lasts] + 0.0
    firsts, lasts, edges = _cut_at_changes(firsts, lasts, edges, preference)

    # One or two values beyond the bulk are no tail that a stretch could match.
    tail_shares = [end.mass / total if len(end.lasts) > 2 else 0 for end in (lower, upper)]
    return Segments(
        firsts,
        lasts,
        cells=(lasts - firsts) // span.step + 1 if span.step else firsts == lasts,
        edges=edges,
        tails=np.minimum(tail_shares, _LARGEST_TAIL),
        clusters=[lower.cluster_mass / total, upper.cluster_mass / total],
        grids=preference.grids,
        bonuses=preference.bonuses(firsts),
        origin=preference.origin,
    )


def _values_to_fit(
    values: np.ndarray, weights: np.ndarray, span: Range
) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and weights that the margin is fitted to.

    Fewer than five values would be revealed by any margin, so made-up ones replace them. A point
    mass that no training row has is added with a small weight.
    """
    if len(values) < FEWEST_PERSONS and not span.closed:
        values = _stand_ins(values, span)
        weights = np.ones(len(values))
    unseen = np.setdiff1d(span.point_masses, values)
    return np.r_[values, unseen], np.r_[weights, np.full(len(unseen), UNSEEN_ROWS)]


def _stand_ins(values: np.ndarray, span: Range) -> np.ndarray:
    """Return evenly spaced values that show only the order of magnitude of the real ones."""
    largest = abs(values).max(initial=span.step) or 1
    size = 10.0 ** math.ceil(math.log10(largest) + 0.1)  # The shift keeps it off a power of ten.
    low = max(span.low, min(-size, span.high - size))
    high = min(span.high, max(size, span.low + size))
    spaced = np.linspace(low, high, 4 * FEWEST_PERSONS + 1)[1::2]
    return span.floor(spaced).clip(min=span.ceil(low))


def _masses(
    firsts: np.ndarray, lasts: np.ndarray, histogram: Histogram, is_closed: bool
) -> np.ndarray:
    """Return the weight of the rows in each segment.

    An empty segment gets a small weight, unless the column is a closed list of values.
    """
    is_inner = (histogram.values >= firsts[0]) & (histogram.values <= lasts[-1])
    segments = lasts.searchsorted(histogram.values[is_inner])
    masses = np.bincount(segments, histogram.masses[is_inner], len(lasts))
    is_empty = masses == 0
    if is_empty.any() and not is_closed:
        # The values that were seen once estimate the weight of those not yet seen (Good 1953).
        unseen = (histogram.counts == 1).sum() + 0.2
        masses[is_empty] = min(UNSEEN_ROWS, unseen / is_empty.sum())
    return masses


def _cut_at_changes(
    firsts: np.ndarray, lasts: np.ndarray, edges: np.ndarray, preference: Preference
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut each segment where its preference changes, and divide its width among the pieces."""
    changes = preference.changes
    segment = firsts[1:].searchsorted(changes)
    is_inside = (changes > firsts[segment]) & (changes <= lasts[segment])
    changes, segment = changes[is_inside], segment[is_inside]

    first = firsts[segment]
    cuts = changes - preference.step
    shares_before = preference.weight(first, cuts) / preference.weight(first, lasts[segment])
    new_edges = edges[segment] + shares_before * np.diff(edges)[segment]
    is_drawn = abs(new_edges) < _FARTHEST_DRAW
    return (
        np.union1d(firsts, changes[is_drawn]),
        np.union1d(lasts, cuts[is_drawn]),
        np.sort(np.r_[edges, new_edges[is_drawn]]),
    )
