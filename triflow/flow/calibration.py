"""Set a flow's coordinates and its starting point from quantiles and moments of the data."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from triflow.conditioners import bound
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.parts import copy_leading
from triflow.flow.regression import fit_regression
from triflow.flow.rows import Rows
from triflow.flow.scaling import LINEAR_KNEE, Scaling
from triflow.flow.ties import TieSpreader

_LEVELS = torch.linspace(0.002, 0.998, 249, dtype=torch.float64, device="cpu")
_CENTRE_LEVELS = (0.5, 0.001, 0.02, 0.1, 0.3, 0.7, 0.9, 0.98, 0.999)
_KNEES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
# With fewer rows, training cannot learn the tails, so the extremes help to choose the knee.
_FEW_ROWS = 3000
_STRAIGHT_KNEE = 30.0
# Straight scaling gives up power-law tails, so it must gain this many nats a column.
_STRAIGHT_MARGIN = 0.1
# It is only for strong linear relations: those that explain this many nats a column.
_STRONG_RELATIONS = 0.5


@torch.no_grad()
def calibrate(
    coordinates: Coordinates, layers: Layers, rows: Rows, kept: Coordinates | None = None
) -> None:
    """Fit the coordinates to the rows, and start the layers at their residuals' quantiles.

    ``kept`` has the coordinates of leading columns that are to stay as they are.
    """
    dtype = coordinates.spread.dtype
    for part in (rows.x, rows.context, *([kept.spread] if kept else [])):
        dtype = torch.promote_types(dtype, part.dtype)
    fitted = copy.deepcopy(coordinates).cpu().double()
    if isinstance(fitted.scaling, Scaling):
        _fit_margins(fitted.scaling, rows.x)
    x = TieSpreader(rows.x, fitted.scaling.supports)(rows.x, torch.Generator().manual_seed(0))
    rows = Rows(x, rows.context.double(), rows.weights / rows.weights.sum())

    if isinstance(fitted.scaling, Scaling):
        # Bending each column towards a normal law helps most tables, but it also bends linear
        # relations. Keep whichever scaling leaves the tighter residuals.
        trials = [_try_scaling(fitted, rows, straight, kept) for straight in (False, True)]
        _, fitted, start = min(trials, key=lambda trial: trial[0])
        layers.start_from(start.T)
    elif fitted.context:  # the cube's own coordinates are fixed
        _fit_scaling(fitted.context_scaling, rows.context.T, rows.weights, straight=False)
    if kept:
        copy_leading(kept, fitted)
    fitted.calibrated.fill_(True)
    coordinates.load_state_dict(fitted.to(dtype).state_dict())


def starting_quantiles(residuals: Tensor, weights: Tensor, angles: Sequence[int]) -> Tensor:
    """The quantiles ``(d, m)`` that layers start from."""
    weights = weights / weights.sum()
    # New rows leave residuals of size 1. Those that the regression was fitted to leave less.
    size = (residuals.double().square() @ weights).sqrt().clamp(0.1, 1)
    size[list(angles)] = 1
    return _quantiles(residuals / size[:, None], weights, (torch.arange(256) + 0.5) / 256)


def _try_scaling(
    blank: Coordinates, rows: Rows, straight: bool, kept: Coordinates | None
) -> tuple[float, Coordinates, Tensor]:
    """How loose the residuals are, the fitted coordinates, and the residuals' quantiles."""
    trial, weights = copy.deepcopy(blank), rows.weights
    for scaling, columns in ((trial.scaling, rows.x.T), (trial.context_scaling, rows.context.T)):
        if isinstance(scaling, Scaling) and len(columns):
            _fit_scaling(scaling, columns, weights, straight)
    if kept:
        copy_leading(kept, trial)
    levels, log_slopes = trial.levels(rows.x, rows.context)
    trial.regression, trial.spread = fit_regression(levels, weights, trial.wiring)
    residuals = ((levels - trial.predict(bound(levels))) / trial.spread[:, None])[trial.context :]
    own = slice(kept.wiring.stages if kept else 0, None)
    sizes = _log_size(residuals, weights) + trial.spread[trial.context :, None].log()
    looseness = float(((sizes - log_slopes) @ weights)[own].mean())
    explained = float(((_log_size(levels[trial.context :], weights) - sizes) @ weights)[own].mean())
    if straight:
        looseness += _STRAIGHT_MARGIN if explained > _STRONG_RELATIONS else math.inf
    start = starting_quantiles(residuals, weights, trial.wiring.angles)
    return looseness, trial, start


def _quantiles(columns: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """Weighted quantiles ``(d, levels)`` of ``(d, n)``, for weights that sum to one."""
    ordered, rows = columns.contiguous().sort(dim=1)
    wanted = levels.to(weights.dtype).repeat(len(columns), 1)
    places = torch.searchsorted(weights[rows].cumsum(1), wanted)
    return ordered.gather(1, places.clamp(max=len(weights) - 1))


def _log_size(residuals: Tensor, weights: Tensor) -> Tensor:
    half = torch.tensor([0.5])
    distance = (residuals - _quantiles(residuals, weights, half)).abs()
    return (distance + 0.1 * _quantiles(distance, weights, half) + 1e-6).log()


def _fit_margins(scaling: Scaling, x: Tensor) -> None:
    """A value on a bound is read a quarter of the way to the nearest value inside."""
    for column in scaling.bounded:
        support, values = scaling.supports[column], x[:, column]
        gaps = torch.stack([values - support.low, support.high - values])
        nearest = gaps.where(gaps > 0, torch.inf).amin(1)
        scaling.margins[:, column] = nearest.nan_to_num(posinf=1.0) / 4


def _fit_scaling(scaling: Scaling, x: Tensor, weights: Tensor, straight: bool) -> None:
    y, _ = scaling.to_line(x)
    for column, values in enumerate(y):
        centre, knee = _choose_bend(values, weights, straight, column in scaling.bounded)
        coarse = _to_single_precision(centre)
        scaling.centre[:, column] = torch.stack([coarse, _to_single_precision(centre - coarse)])
        scaling.knee[column] = knee

    scaling.gain.fill_(1.0)
    scaling.shift.zero_()
    bent, _ = scaling(x)
    # Moments of the quantiles, which a rare outlier cannot move.
    typical = _quantiles(bent, weights, _LEVELS)
    mean = typical.mean(1)
    deviation = (typical - mean[:, None]).square().mean(1).sqrt()
    fallback = ((bent - mean[:, None]).square() @ weights).sqrt()
    deviation = deviation.where(typical[:, 0] < typical[:, -1], fallback)
    scaling.gain = 1 / deviation.where(deviation > 1e-12, 1.0)
    scaling.shift = mean * scaling.gain


def _choose_bend(
    values: Tensor, weights: Tensor, straight: bool, bounded: bool
) -> tuple[Tensor, Tensor]:
    """The centre and knee under which a column's quantiles best match a normal law's."""
    rows = 1 / float(weights.square().sum())
    matched = _LEVELS
    if rows < _FEW_ROWS:
        matched = (torch.arange(round(rows), dtype=torch.float64) + 0.5) / round(rows)
    levels = torch.cat([matched, _LEVELS.new_tensor([*_CENTRE_LEVELS, 0.16, 0.84])])
    quantiles, centres, (low, high) = _quantiles(values[None], weights, levels)[0].split(
        [len(matched), len(_CENTRE_LEVELS), 2]
    )
    median = centres[0]
    spread = (high - low) / 2 if high > low else (values - median).abs() @ weights
    if spread == 0:  # a constant context
        return median, median.abs().clamp(min=1.0)
    if bounded:
        return median, LINEAR_KNEE * spread
    standard = (values - median) / spread
    deviation = (standard.square() @ weights).sqrt()
    if straight and deviation < 4 and standard.abs().max() < 15 * deviation:
        return median, _STRAIGHT_KNEE * deviation * spread

    knees = spread * spread.new_tensor(_KNEES)
    bent = torch.asinh((quantiles - centres[:, None, None]) / knees[:, None])
    bent = bent - bent.mean(-1, keepdim=True)
    match = torch.cosine_similarity(bent, torch.special.ndtri(matched), dim=-1)
    # A sharper bend has to earn its place, or a few rows would choose one by chance.
    match = match + (knees / knees[-1]).log() * (0.5 / rows)
    centre, knee = divmod(int(match.argmax()), len(knees))
    return centres[centre], knees[knee]


def _to_single_precision(value: Tensor) -> Tensor:
    mantissa, exponent = torch.frexp(value)
    return mantissa.float().double() * exponent.double().exp2()
