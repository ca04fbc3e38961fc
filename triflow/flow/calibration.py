"""Set a flow's coordinates and its starting point from quantiles and moments of the data."""

import copy

import torch
from torch import Tensor

from triflow.conditioners import bound
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.rows import Rows
from triflow.flow.scaling import LINEAR_KNEE, Scaling
from triflow.flow.ties import TieSpreader

_MOST_ROWS = 200_000
_LEVELS = torch.linspace(0.002, 0.998, 249, dtype=torch.float64, device="cpu")
_CENTRE_LEVELS = (0.5, 0.001, 0.02, 0.1, 0.3, 0.7, 0.9, 0.98, 0.999)
_KNEES = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 8.0)
_RIDGES = (1e3, 1.0, 0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-12)
_STRAIGHT_KNEE = 30.0
# Straight scaling gives up power-law tails, so it must gain this many nats a column.
_STRAIGHT_MARGIN = 0.1


@torch.no_grad()
def calibrate(coordinates: Coordinates, layers: Layers, rows: Rows) -> None:
    """Fit the coordinates to the rows, and start the layers at their residuals' quantiles."""
    dtype = torch.promote_types(coordinates.spread.dtype, rows.dtype)
    fitted = copy.deepcopy(coordinates).cpu().double()
    if isinstance(fitted.scaling, Scaling):
        _fit_margins(fitted.scaling, rows.x)
    generator = torch.Generator().manual_seed(0)
    if len(rows) > _MOST_ROWS:
        rows = rows[torch.randperm(len(rows), generator=generator)[:_MOST_ROWS]]
    x = TieSpreader(rows.x, fitted.scaling.supports)(rows.x, generator)
    rows = Rows(x, rows.context.double(), rows.weights / rows.weights.sum())

    if isinstance(fitted.scaling, Scaling):
        # Bending each column towards a normal law helps most tables, but it also bends linear
        # relations. Keep whichever scaling leaves the tighter residuals.
        trials = [_try_scaling(fitted, rows, straight) for straight in (False, True)]
        _, fitted, start = min(trials, key=lambda trial: trial[0])
        layers.start_from(start.T)
    elif fitted.context:  # the cube's own coordinates are fixed
        _fit_scaling(fitted.context_scaling, rows.context.T, rows.weights, straight=False)
    fitted.calibrated.fill_(True)
    coordinates.load_state_dict(fitted.to(dtype).state_dict())


def _try_scaling(
    blank: Coordinates, rows: Rows, straight: bool
) -> tuple[float, Coordinates, Tensor]:
    """How loose the residuals are, the fitted coordinates, and the residuals' quantiles."""
    trial, weights = copy.deepcopy(blank), rows.weights
    for scaling, columns in ((trial.scaling, rows.x.T), (trial.context_scaling, rows.context.T)):
        if isinstance(scaling, Scaling) and len(columns):
            _fit_scaling(scaling, columns, weights, straight)
    levels, log_slopes = trial.levels(rows.x, rows.context)
    trial.regression, trial.spread = _fit_regression(levels, weights)
    residuals = (levels - trial.regression @ bound(levels)) / trial.spread[:, None]
    residuals = residuals[trial.context :]
    log_slopes = log_slopes - trial.spread[trial.context :, None].log()
    looseness = float(((_log_size(residuals, weights) - log_slopes) @ weights).mean())
    start = _quantiles(residuals, weights, (torch.arange(256) + 0.5) / 256)
    return looseness + straight * _STRAIGHT_MARGIN, trial, start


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
    matched = _LEVELS.clamp(0.5 / rows, 1 - 0.5 / rows)
    levels = torch.cat([matched, _LEVELS.new_tensor([*_CENTRE_LEVELS, 0.16, 0.84])])
    quantiles, centres, (low, high) = _quantiles(values[None], weights, levels)[0].split(
        [len(_LEVELS), len(_CENTRE_LEVELS), 2]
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


def _fit_regression(levels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Each level's ridge regression on the earlier ones, and the spread of what is left.

    Each level takes the ridge that cross-validates best, so that few rows or many columns do not
    overfit before training has begun.
    """
    # Rows with an outlier count for less.
    weights = weights / (levels.abs().amax(0) / 8).clamp(min=1) ** 4
    rows = (bound(levels) * (weights / weights.sum()).sqrt()).T
    folds = [rows[fold::4].T @ rows[fold::4] for fold in range(4)]
    moments = sum(folds[1:], folds[0])

    inverse_rows = (weights / weights.sum()).square().sum()
    chance = (-(4 + 0.25 * torch.arange(len(moments))) * inverse_rows).exp()
    least = torch.full_like(moments[0], torch.inf)
    best = torch.eye(len(moments), dtype=moments.dtype)
    for ridge in _RIDGES:
        error = torch.zeros_like(least)
        for fold in folds:
            matrix = _residual_matrix((moments - fold) * (4 / 3), ridge)
            error += (matrix @ fold * matrix).sum(1)
        # A weaker ridge must win by more than chance would.
        better = error < least * chance
        best[better], least[better] = _residual_matrix(moments, ridge)[better], error[better]
    spread = least.clamp(min=1e-10).sqrt()
    # A constant context has no spread, and should not be magnified.
    return -best.tril(-1), spread.where(moments.diagonal() > 1e-9, 1.0)


def _residual_matrix(moments: Tensor, ridge: float) -> Tensor:
    """The unit lower-triangular matrix that maps levels to their regression residuals."""
    identity = torch.eye(len(moments), dtype=moments.dtype)
    factor, failed = torch.linalg.cholesky_ex(moments + ridge * identity)
    if failed:
        return identity
    return torch.linalg.solve_triangular(factor / factor.diagonal(), identity, upper=False)
