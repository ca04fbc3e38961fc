"""Fit margins to training rows: each column's clusters, its bend, and the knots of its tails.

Values and their weights are ``(d, n)``. A value of weight zero is not counted.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.special import logit, ndtr, ndtri

from triflow.columns.bend import Bend
from triflow.columns.clusters import MOST_CLUSTERS, find_clusters
from triflow.columns.margins import LINEAR_KNEE, Margins
from triflow.columns.mixed import Mixed
from triflow.columns.stretch import KNOTS
from triflow.columns.tails import Ranked, Tail, Tails, first_chance, upper_quantiles
from triflow.rows import unit_share

_CHANCES = torch.linspace(0.002, 0.998, 249, dtype=torch.float64, device="cpu")
_CENTRE_CHANCES = (0.5, 0.001, 0.02, 0.1, 0.3, 0.7, 0.9, 0.98, 0.999)
_KNEES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
# With fewer rows, training cannot learn the tails, so the extremes help to choose the knee.
_FEW_ROWS = 3000
_STRAIGHT_KNEE = 30.0
# The tail chances between which a stretch has its knots. If it began further out, a layer's tail
# could be off by more than a gradual stretch can make up for.
_FIRST_CHANCE, _LAST_CHANCE = 1e-3, 1e-9
_GENTLEST_TAIL = 0.15  # spreads for each factor e in the chance; a normal tail has about 0.25
_LEAST_SHARE = 1e-30  # of a cluster; in float32 a smaller one could become 0, which means unused
_LARGEST_PINNED_SHARE = 0.05  # the layers get the share of a larger outer cluster right unaided


def quantiles(columns: Tensor, weights: Tensor, chances: Tensor) -> Tensor:
    """Quantiles ``(d, chances)`` of ``(d, n)``, for weights ``(n,)`` or ``(d, n)``."""
    ordered, rows = columns.contiguous().sort(dim=1)
    totals = weights.expand_as(columns).gather(1, rows).cumsum(1)
    places = torch.searchsorted(totals, chances.to(totals.dtype) * totals[:, -1:])
    return ordered.gather(1, places.clamp(max=columns.shape[1] - 1))


def fit_insets(margins: Margins, x: Tensor) -> None:
    """A value on a bound is read about a quarter of the way to the nearest value inside."""
    for column in margins.special:
        support, values = margins.types[column].support, x[column]
        gaps = torch.stack([values - support.low, support.high - values])
        nearest = gaps.where(gaps > 0, torch.inf).amin(1).nan_to_num(posinf=1.0)
        margins.insets[:, column] = (nearest / 4).log2().round().exp2()  # which hides that value


def label_clusters(margins: Margins, x: Tensor, weights: Tensor) -> Tensor:
    """For each value ``(d, n)``, the number of its cluster from 1 on, or 0 for the bulk."""
    labels = torch.zeros(x.shape, dtype=torch.int8)
    for column, y in enumerate(margins.to_line(x)[0]):
        if margins.types[column].fitted:
            rows = y.argsort()
            rows = rows[weights[column, rows] > 0]
            for label, run in enumerate(find_clusters(y[rows].numpy()), 1):
                labels[column, rows[run]] = label
    return labels


def fit_bends(margins: Margins, x: Tensor, weights: Tensor, labels: Tensor, straight: bool) -> None:
    """``straight`` leaves a column linear where its tails allow that."""
    for column, y in enumerate(margins.to_line(x)[0]):
        if not margins.types[column].fitted:
            continue
        one_row = unit_share(weights[column], None)
        bulk = (labels[column] == 0) & (weights[column] > 0)
        values, own = y[bulk], weights[column, bulk] / weights[column, bulk].sum()
        centre, knee = _choose_bend(values, own, straight, column in margins.special)
        coarse = _to_single_precision(centre)
        margins.centre[:, column] = torch.stack([coarse, _to_single_precision(centre - coarse)])
        y = y - margins.centre[0, column] - margins.centre[1, column]
        bent = Bend(knee, knee.new_ones(()), knee.new_zeros(())).curve(y[bulk])[0]
        # Moments of the quantiles, which a rare outlier cannot move.
        typical = quantiles(bent[None], own, _CHANCES)[0]
        mean, deviation = typical.mean(), typical.std(correction=0)
        if typical[0] == typical[-1]:
            deviation = ((bent - mean).square() @ own).sqrt()
        gain = 1 / deviation if deviation > 1e-12 else 1.0
        margins.knee[column], margins.gain[column], margins.shift[column] = knee, gain, mean * gain
        for label in range(int(labels[column].max())):
            members = labels[column] == label + 1
            # The bulk gets one row more, so that it has a share however little its rows weigh.
            share = (weights[column, members].sum() / (1 + one_row)).clamp(min=_LEAST_SHARE)
            cluster = y.new_tensor([*_fit_logistic(y[members]), share])
            margins.clusters[label::MOST_CLUSTERS, column] = cluster
    margins.note_clusters()


def estimate_tails(
    margins: Margins,
    x: Tensor,
    weights: Tensor,
    labels: Tensor,
    declared: Mapping[int, Tails],
    alone: bool,
    rng: np.random.Generator | None,
) -> None:
    """Give the ``Stretch`` each tail's estimated quantiles. It stays the identity.

    A column that is ``alone``, without others or a context, has no relations to keep.
    """
    counts = (weights.sum(1) ** 2 / weights.square().sum(1)).tolist()
    stretch = margins.stretch
    y, levels = margins.to_line(x)[0], margins(x)[0]
    early = alone or rng is not None
    for side, sign in enumerate((-1, 1)):
        chances, values = x.new_zeros(len(x), KNOTS), x[:, :1].repeat(1, 2 * KNOTS)
        # Where a margin gives normal scores, a knot needs no value.
        scored = torch.zeros(values.shape, dtype=torch.bool)
        for column, own in enumerate(margins.types):
            if isinstance(own, Mixed) and own.segments:
                share, first = own.segments.clusters[side], own.segments.tails[side]
                chances[column], scored[column] = _chances(first, share, False), True
            elif own.fitted and first_chance(counts[column], rng):
                # Towards a bound, the tail is that of the distance's logarithm.
                bounded = math.isfinite((own.support.low, own.support.high)[side])
                counted = weights[column] > 0
                line = sign * (y if bounded else x)[column, counted]
                shares, clusters = weights[column, counted], labels[column, counted]
                label = clusters[line.topk(5).indices].max()
                members = (clusters == label) & (label > 0)
                share = _outermost_share(levels[column, counted][members] * sign, shares[members])
                chances[column] = _chances(first_chance(counts[column], rng), share, early)
                tail = declared.get(column, (None, None))[side]
                found = sign * _band(line, shares, members, chances[column], tail, rng)
                values[column] = own.from_line(found) if bounded else found
                scored[column] = (chances[column] >= 0.999 * share).repeat(2) & (share > 0)
        knots = (-ndtri(chances).repeat(1, 2)).where(scored, sign * margins(values)[0])
        used = (chances[:, 0] > 0) & knots.isfinite().all(1) & (knots[:, 0] > 0)
        stretch.chances[:, side, used] = chances[used].T
        stretch.least[:, side, used], stretch.most[:, side, used] = knots[used].T.chunk(2)


def _outermost_share(levels: Tensor, weights: Tensor) -> float:
    """A cluster's share, or 0 if the margin's bulk reaches past it, as past a heap at a cap."""
    share = float(weights.sum())
    # Half of its own share lies beyond its middle.
    return share if share and ndtr(-levels.median()) < 0.75 * share else 0.0


def _band(
    line: Tensor,
    weights: Tensor,
    cluster: Tensor,
    chances: Tensor,
    declared: Tail | None,
    rng: np.random.Generator | None,
) -> Tensor:
    """The estimated upper quantiles, and then the farthest out that a flow's own may be left.

    ``cluster`` marks the rows of a cluster at that end. Real tails that seem to end often have
    stragglers, so no tail is cut very short.
    """
    data = Ranked.of(line.numpy(), weights.numpy())
    asked = np.r_[first_chance(data.rows, rng), chances.numpy()]
    if cluster.any():
        within = (asked / float(weights[cluster].sum())).clip(max=0.5)
        centre, scale = _fit_logistic(line[cluster])
        least = (centre - scale * logit(torch.from_numpy(within))).numpy()  # which may overflow
    else:
        least = upper_quantiles(data, asked, declared, rng)
    spread = -np.diff(data.at(np.array([0.16, 0.84]) * data.rows)) / 2
    gentlest = least[0] + _GENTLEST_TAIL * spread * np.log(asked[0] / asked) * (not declared)
    return torch.from_numpy(np.r_[least[1:], np.maximum(least, gentlest)[1:]])


def _fit_logistic(values: Tensor) -> tuple[float, float]:
    """The centre and the scale, by moments. The spread is at least the values' rounding error."""
    limits = torch.finfo(values.dtype)
    # Sums would overflow for a sentinel such as the largest float.
    unit = values.abs().max().clamp(min=limits.tiny)
    deviation = (values / unit).std().clamp(min=limits.eps)
    return float((values / unit).mean() * unit), float(deviation * unit) * 3**0.5 / math.pi


def _chances(start: float, cluster: float, early: bool) -> Tensor:
    """At the knots of a tail whose estimate starts at this chance, with a cluster of this share.

    A knot at a small cluster's edge keeps its share. Otherwise the stretch begins far out, as each
    column is stretched alone, which bends its relations: beyond the rows, or at 1e-3 among many.
    An ``early`` one takes over from the layer where the estimate does.
    """
    if 0 < cluster < _LARGEST_PINNED_SHARE:
        return torch.tensor(
            [3 * cluster, *np.geomspace(cluster, _LAST_CHANCE, KNOTS - 1)], dtype=torch.float64
        )
    if not start:
        return torch.zeros(KNOTS, dtype=torch.float64)
    first = start / 2 if early else min(max(start / 60, _FIRST_CHANCE), start / 2)
    return torch.from_numpy(np.geomspace(first, _LAST_CHANCE, KNOTS))


def _choose_bend(
    values: Tensor, weights: Tensor, straight: bool, bounded: bool
) -> tuple[Tensor, Tensor]:
    """The centre and knee under which a column's quantiles best match a normal law's."""
    rows = 1 / float(unit_share(weights, None))
    matched = _CHANCES
    if rows < _FEW_ROWS:
        matched = (torch.arange(round(rows), dtype=torch.float64) + 0.5) / round(rows)
    chances = torch.cat([matched, _CHANCES.new_tensor([*_CENTRE_CHANCES, 0.16, 0.84])])
    ordered, centres, (low, high) = quantiles(values[None], weights, chances)[0].split(
        [len(matched), len(_CENTRE_CHANCES), 2]
    )
    spread = (high - low) / 2 if high > low else (values - centres[0]).abs() @ weights
    if spread == 0:  # a constant context
        return centres[0], centres[0].abs().clamp(min=1.0)
    # Rounded, so that a stored centre is no row's value.
    centres = (
        (low + high) / 2
        + spread / 32 * ((centres - (low + high) / 2) * 32 / spread).round()
        + spread / 99
    )
    if bounded:
        return centres[0], LINEAR_KNEE * spread
    standard = (values - centres[0]) / spread
    deviation = (standard.square() @ weights).sqrt()
    if straight and deviation < 4 and standard.abs().max() < 15 * deviation:
        return centres[0], _STRAIGHT_KNEE * deviation * spread

    knees = spread * spread.new_tensor(_KNEES)
    bent = torch.asinh((ordered - centres[:, None, None]) / knees[:, None])
    bent = bent - bent.mean(-1, keepdim=True)
    match = torch.cosine_similarity(bent, torch.special.ndtri(matched), dim=-1)
    # A sharper bend has to earn its place, or a few rows would choose one by chance.
    match = match + (knees / knees[-1]).log() * (0.5 / rows)
    centre, knee = divmod(int(match.argmax()), len(knees))
    return centres[centre], knees[knee]


def _to_single_precision(value: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(value)
    return mantissa.float().double() * exponent.double().exp2()
