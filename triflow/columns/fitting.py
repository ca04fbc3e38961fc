"""Fit the smooth margins of continuous columns: each one's centre, bend and clusters.

A margin maps a column's support onto the whole real *line*, and then maps that to about standard
normal *levels*. The *bulk* is the values in no cluster, and a *spread* is a robust standard
deviation. ``flow/calibration/start.py`` calls the public functions in the order in which they stand
here. They write into the buffers of a float64 ``Margins`` on the CPU. A mixed column needs none of
this: its margin is its ``Segments``, which the table model has fitted.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from triflow.columns.bend import Bend
from triflow.columns.clusters import with_clusters
from triflow.columns.margins import LINEAR_KNEE, Margins
from triflow.columns.outline import MOST_CLUSTERS, ONE_SIGMA, Outline, fit_logistic
from triflow.columns.tails import Tails

# A bend is fitted to these quantiles, which a rare outlier cannot move.
_TYPICAL = np.linspace(0.002, 0.998, 249)
# The search for a bend tries each of these quantiles as its centre, with each knee, in spreads.
_CENTRES = np.array([0.5, 0.001, 0.02, 0.1, 0.3, 0.7, 0.9, 0.98, 0.999])
_KNEES = np.array([0.25, 0.5, 1, 1.5, 2, 3, 5, 8])
_STRAIGHT_KNEE = 30.0  # A knee this many standard deviations out leaves the data all but unbent.
# Such a knee suits only light tails: a standard deviation below 4 spreads, and no value beyond 15
# standard deviations.
_LIGHT_DEVIATION, _LIGHT_EXTREME = 4, 15
_LEAST_SHARE = 1e-30  # In float32 a cluster's smaller share could become 0, which means unused.


@dataclass(frozen=True)
class SmoothMargin:
    """A continuous column's fitted map from the line to its levels.

    Attributes:
        outline: The sorted values on this line, with their clusters.
        centre: ``(2,)``: two numbers that each fit in float32, and whose sum is the centre.
        bend: The map of the centred bulk.
        clusters: ``(3, k)``: the clusters' distances from the centre, scales and probabilities.
    """

    outline: Outline
    centre: Tensor
    bend: Bend
    clusters: Tensor

    def levels(self, y: Tensor) -> Tensor:
        """Return the levels of values ``(n,)`` on the line."""
        coarse, fine = self.centre
        centred = y - coarse - fine
        if not self.clusters.numel():
            return self.bend.curve(centred)[0]
        parameters = torch.cat([torch.stack(self.bend), self.clusters.flatten()])
        levels, _ = with_clusters(centred[None], parameters[:, None])
        return levels[0]


def fit_insets(margins: Margins, x: Tensor) -> None:
    """Set how far a value on a bound is moved into the support, from the values ``(d, n)``.

    A 0 in a positive column, say, has no logarithm. It is moved about a quarter of the way to the
    nearest other value. The distance is rounded to a power of two, so as not to reveal that value.
    """
    for column in margins.special:
        support = margins.types[column].support
        gaps = torch.stack([x[column] - support.low, support.high - x[column]])
        nearest = gaps.where(gaps > 0, torch.inf).amin(1).nan_to_num(posinf=1.0)
        margins.insets[:, column] = (nearest / 4).log2().round().exp2()


def outline_columns(
    margins: Margins,
    x: Tensor,
    weights: Tensor,
    declared: Mapping[int, Tails],
    rng: np.random.Generator | None = None,
    most_clusters: int = MOST_CLUSTERS,
) -> dict[int, Outline]:
    """Outline each column whose margin is to be fitted. Values and weights are ``(d, n)``."""
    lines, _ = margins.to_line(x)
    outlines = {}
    for column, (y, row_weights) in enumerate(zip(lines.numpy(), weights.numpy(), strict=True)):
        if margins.types[column].fitted:
            tails = declared.get(column, (None, None))
            outlines[column] = Outline.of(y, row_weights, tails, rng, most_clusters)
    return outlines


def fit_margins(
    margins: Margins, outlines: Mapping[int, Outline], straight: bool
) -> dict[int, SmoothMargin]:
    """Fit the outlined columns' margins, store them in ``margins``, and return them by column.

    If ``straight``, a column with light tails gets an almost linear margin.
    """
    fitted = {}
    for column, outline in outlines.items():
        with np.errstate(all="ignore"):  # An outlier such as 1e300 overflows harmlessly.
            margin = _fit_margin(outline, straight, is_bounded=column in margins.special)
        margins.centre[:, column] = margin.centre
        margins.knee[column], margins.gain[column], margins.shift[column] = margin.bend
        slots = margins.clusters[:, column].view(3, MOST_CLUSTERS)
        slots[:, : len(outline.clusters)] = margin.clusters
        fitted[column] = margin
    margins.note_clusters()
    return fitted


def _fit_margin(outline: Outline, straight: bool, is_bounded: bool) -> SmoothMargin:
    """Fit a bend to the bulk, and a logistic law to each cluster."""
    bulk = outline.bulk()
    centre, knee = _choose_bend(bulk, straight, is_bounded)
    # The centre is stored as the sum of two float32 numbers, so that a cast cannot move it.
    coarse = _to_single_precision(centre)
    fine = _to_single_precision(centre - coarse)

    # The gain and the shift standardise the bent quantiles.
    typical = np.arcsinh((bulk.quantiles(_TYPICAL) - coarse - fine) / knee)
    deviation = typical.std()
    gain = 1 / deviation if deviation > 1e-12 else 1.0
    bend = Bend(*torch.from_numpy(np.r_[knee, gain, typical.mean() * gain]))

    clusters = np.empty((3, len(outline.clusters)))
    for index, run in enumerate(outline.clusters):
        location, scale = fit_logistic(outline.values[run] - coarse - fine)
        # The bulk is credited with one extra row, so that its probability is never zero.
        share = outline.weights[run].sum() / (1 + 1 / outline.ranked.rows)
        clusters[:, index] = location, scale, max(share, _LEAST_SHARE)
    return SmoothMargin(
        outline, torch.from_numpy(np.r_[coarse, fine]), bend, torch.from_numpy(clusters)
    )


def _choose_bend(bulk: Outline, straight: bool, is_bounded: bool) -> tuple[float, float]:
    """Return the centre and the knee of a column's bend."""
    middle = bulk.quantiles(ONE_SIGMA).mean()
    spread = bulk.spread or abs(bulk.values - middle) @ bulk.weights
    if not spread:  # A context may be constant.
        return middle, max(abs(middle), 1.0)

    # The centres are rounded and shifted a little, so that a stored one is no row's value.
    ticks = np.round(32 * (bulk.quantiles(_CENTRES) - middle) / spread)
    centres = middle + spread * (ticks / 32 + 1 / 99)
    median = centres[0]
    if is_bounded:  # The support's map is a logarithm, which has shortened the tails already.
        return median, LINEAR_KNEE * spread

    distances = abs(bulk.values - median) / spread
    deviation = math.sqrt(distances**2 @ bulk.weights)
    if straight and deviation < _LIGHT_DEVIATION and distances.max() < _LIGHT_EXTREME * deviation:
        return median, _STRAIGHT_KNEE * deviation * spread
    return _most_normal(bulk, centres, spread * _KNEES)


def _most_normal(bulk: Outline, centres: np.ndarray, knees: np.ndarray) -> tuple[float, float]:
    """Return the centre and the knee whose bent quantiles correlate best with a normal law's."""
    bent = np.arcsinh((bulk.quantiles(_TYPICAL) - centres[:, None, None]) / knees[:, None])
    normal = scipy.special.ndtri(_TYPICAL)
    correlations = np.nan_to_num(bent @ normal / (len(normal) * normal.std() * bent.std(-1)))
    # Small knees, which bend sharply, are penalised, or a few rows would choose one by chance.
    scores = correlations + np.log(_KNEES) / (2 * bulk.ranked.rows)
    centre, knee = np.unravel_index(scores.argmax(), scores.shape)
    return centres[centre], knees[knee]


def _to_single_precision(value: float) -> float:
    """Round to the digits of float32, but keep the range of float64."""
    mantissa, exponent = math.frexp(value)
    return math.ldexp(np.float32(mantissa), exponent)
