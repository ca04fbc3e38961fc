"""Set a flow's coordinates and its starting point from quantiles and moments of the data."""

import copy
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from triflow.columns import fitting
from triflow.columns.mixed import HEAP_SHARE
from triflow.columns.outcomes import BODY
from triflow.columns.tails import Tails, drawing
from triflow.columns.ties import TieSpreader
from triflow.flow.calibration.effects import fit_effects
from triflow.flow.calibration.regression import fit_regression
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.flow.parts import copy_leading
from triflow.rows import Rows, first_repeats

# Straight margins give up power-law tails, so they must gain this many nats a column.
_STRAIGHT_MARGIN = 0.1
# They are only for strong linear relations: those that explain this many nats a column.
_STRONG_RELATIONS = 0.5
_LEAST_MIXED_SPREAD = 0.01  # a cell may be wider than what the regression leaves of its middle
_FEWEST_BODY_ROWS = 20


@torch.no_grad()
def calibrate(
    coordinates: Coordinates,
    layers: Layers,
    rows: Rows,
    tails: Mapping[int, Tails],
    kept: Coordinates | None = None,
    groups: Tensor | None = None,
    tail_rng: np.random.Generator | None = None,
) -> None:
    """Fit the coordinates to the rows, and start the layers at their residuals' quantiles.

    ``kept`` has the coordinates of leading columns that are to stay as they are. ``groups`` numbers
    the rows that belong together. With ``tail_rng``, each tail is a draw from its posterior.
    """
    dtype = coordinates.spread.dtype
    for part in (rows.x, rows.context, *([kept.spread] if kept else [])):
        dtype = torch.promote_types(dtype, part.dtype)
    blank = copy.deepcopy(coordinates).cpu().double()
    fitting.fit_insets(blank.margins, rows.x.T.double())
    x = TieSpreader(rows.x, blank.margins.types)(rows.x, torch.Generator().manual_seed(0))
    weights = rows.weights / rows.weights.sum()
    value_weights = _value_weights(rows.x, weights, groups)
    rows = Rows(x, rows.context.double(), weights)
    labels = fitting.label_clusters(blank.margins, x.T, value_weights)

    # Bending each column towards a normal law helps most tables, but it also bends linear
    # relations. Keep whichever margins leave the tighter residuals.
    choices = (False, True) if any(own.fitted for own in blank.margins.types) else (False,)
    trials = [
        _try_margins(blank, rows, groups, value_weights, labels, straight, kept)
        for straight in choices
    ]
    _, fitted = min(trials, key=lambda trial: trial[0])
    if fitted.mixed:
        fit_effects(fitted, rows, groups, kept.wiring.stages if kept else 0)
    layers.start_from(starting_quantiles(fitted, rows).T)
    fitting.estimate_tails(
        fitted.margins,
        x.T,
        value_weights,
        labels,
        tails,
        len(fitted.types) == 1,
        tail_rng or drawing.get(),
    )
    if kept:
        _keep(kept, fitted)
    fitted.calibrated.fill_(True)
    coordinates.load_state_dict(fitted.to(dtype).state_dict())


def starting_quantiles(coordinates: Coordinates, rows: Rows) -> Tensor:
    """The quantiles ``(stages, m)`` of the residuals, which the layers start from."""
    levels, _, cells = coordinates.levels(rows.x, rows.context)
    context, moved = coordinates.context, []
    if cells:
        _, inputs, predictions = coordinates.whiten(levels, rows.x.T)
    else:  # only effects need the features, which are large
        predictions = coordinates.predict(coordinates.bounded(levels))
    levels, weights = levels[context:], rows.weights.repeat(len(levels) - context, 1)
    # Golden steps cover a cell evenly.
    within = (torch.arange(1, len(rows.x) + 1, dtype=torch.float64) * (5**0.5 - 1) / 2) % 1
    for stage, (points, terms) in cells.items():
        # A value is spread over its cell as a normal law would be, or the start would be spikes.
        lower, upper, _, outcomes = points.T
        levels[stage] = ndtri(torch.lerp(ndtr(lower), ndtr(upper), within)).clamp(-6, 6)
        if (body := (outcomes == BODY) & (terms[0] > 0)).sum() >= _FEWEST_BODY_ROWS:
            own = coordinates.mixed[stage]
            heaped = torch.isin(own.distance(rows.x.T), rows.x.new_tensor(own.heaps))
            weights[stage] *= body * (1 - HEAP_SHARE * heaped)
            moved.append(stage)
        else:
            levels[stage] = predictions[context + stage] + coordinates.spread[context + stage] * (
                4 * within - 2
            )
    residuals = (levels - predictions[context:]) / coordinates.spread[context:, None]
    # New rows leave residuals of size 1. Those that the regression was fitted to leave less.
    size = ((residuals.square() * weights).sum(1) / weights.sum(1)).sqrt().clamp(0.1, 1)
    size[[not own.regressed for own in coordinates.types[context:]]] = 1
    for stage in moved:  # by what the effects add to the prediction
        place, terms = context + stage, cells[stage][1]
        located = coordinates.anchor(stage, inputs, predictions[place], terms)[:, 0]
        residuals[stage] = (levels[stage] - located) / coordinates.spread[place]
    return fitting.quantiles(residuals / size[:, None], weights, (torch.arange(256) + 0.5) / 256)


def _value_weights(x: Tensor, weights: Tensor, groups: Tensor | None) -> Tensor:
    """``(d, n)``. A value that repeats within a group counts once, or it would be a cluster."""
    if groups is None:
        return weights.expand(x.shape[1], -1)
    takers = (torch.from_numpy(first_repeats(values, groups.numpy())) for values in x.T.numpy())
    return torch.stack([rows.bincount(weights, len(x)) for rows in takers])


def _try_margins(
    blank: Coordinates,
    rows: Rows,
    groups: Tensor | None,
    value_weights: Tensor,
    labels: Tensor,
    straight: bool,
    kept: Coordinates | None,
) -> tuple[float, Coordinates]:
    """How loose the residuals are, and the fitted coordinates."""
    trial, weights, context = copy.deepcopy(blank), rows.weights, rows.context.T
    fitting.fit_bends(trial.margins, rows.x.T, value_weights, labels, straight)
    unclustered = torch.zeros_like(context)
    fitting.fit_bends(
        trial.context_margins, context, weights.expand_as(context), unclustered, straight
    )
    if kept:
        _keep(kept, trial)
    levels, log_sizes, _ = trial.levels(rows.x, rows.context)
    regressed = torch.tensor([own.regressed for own in trial.types])
    if regressed[trial.context :].any():
        trial.regression, trial.spread = fit_regression(
            levels * regressed[:, None], weights, trial.wiring, groups
        )
    for stage in trial.mixed:
        trial.spread[trial.context + stage].clamp_(min=_LEAST_MIXED_SPREAD)
    first = kept.wiring.stages if kept else 0
    own = [s for s in range(first, trial.wiring.stages) if trial.types[trial.context + s].fitted]
    residuals = (levels - trial.predict(trial.bounded(levels))) / trial.spread[:, None]
    levels, residuals, spread = (p[trial.context :][own] for p in (levels, residuals, trial.spread))
    sizes = _log_distance(residuals, weights) + spread[:, None].log()
    looseness = float(((sizes - log_sizes[own]) @ weights).mean().nan_to_num(0))
    explained = float(((_log_distance(levels, weights) - sizes) @ weights).mean())
    if straight:
        looseness += _STRAIGHT_MARGIN if explained > _STRONG_RELATIONS else math.inf
    return looseness, trial


def _keep(kept: Coordinates, coordinates: Coordinates) -> None:
    copy_leading(kept, coordinates)
    coordinates.margins.note_clusters()


def _log_distance(values: Tensor, weights: Tensor) -> Tensor:
    """From the median, with a floor, so that its mean is a robust log scale."""
    half = torch.tensor([0.5])
    distance = (values - fitting.quantiles(values, weights, half)).abs()
    return (distance + 0.1 * fitting.quantiles(distance, weights, half) + 1e-6).log()
