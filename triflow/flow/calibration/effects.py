"""The second half of the linear start: a lasso for what the ridge regression cannot express.

A mixed column's law first picks an *outcome*: missing, a category, a point mass, or the *body*,
which holds its other numbers. Such a column gets linear coefficients, its *effects*, for each
outcome's logit and for the body's location. The regressors, or *causes*, are its parents' levels
and indicators. A column without outcomes has no effects.

On few rows a network overfits before it has learned a weak effect, so early stopping would lose it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from triflow.columns import ColumnType, Positions
from triflow.flow.coordinates import Coordinates
from triflow.rows import Rows, unit_share

_MOST_ROWS = 4000  # With more rows, the networks find what the lasso would miss.
_MOST_STEPS, _TOLERANCE = 150, 1e-3  # A start needs no more precision than this.
# The penalty is this fraction of the largest effect that chance would give among the causes. With
# all of that, only certain effects would be kept, and the many likely ones lost.
_PENALTY_FRACTION = 0.35
_LARGEST_RESIDUAL = 4.0  # Residuals are clipped here, so that no outlier alone makes an effect.
_NEVER = -1e4  # This logit's probability is zero in any precision.
_LEAST_DEVIATION = 1e-6  # A cause with a smaller standard deviation gets no effect.
# Power iteration underestimates the loss's curvature, so its result is multiplied by a factor.
_POWER_STEPS, _SAFETY = 12, 1.1


def fit_effects(coordinates: Coordinates, rows: Rows, groups: Tensor | None, stages: range) -> None:
    """Fit these stages' effects. The regression must be fitted, and the effects still zero."""
    with_outcomes = [stage for stage in stages if coordinates.columns[stage].outcome_shares]
    if not with_outcomes:
        return
    chosen = torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
    x, context, weights = (field[chosen] for field in rows)
    located = coordinates.levels(x, context)
    inputs, predictions = coordinates.describe(located, x)

    for stage in with_outcomes:
        positions = located.positions(stage)
        causes = coordinates.causes_of(stage, inputs)
        # A row whose value is forced by earlier columns says nothing of the law.
        if positions.free.sum() > 1:
            free_weights = weights.where(positions.free, 0)
            free_weights /= free_weights.sum()
            column = coordinates.columns[stage]
            index = coordinates.context + stage
            residuals = (located.levels[index] - predictions[stage]) / coordinates.spread[index]
            loss = _Loss.of(column, positions, residuals, free_weights)
            row_weight = unit_share(free_weights, None if groups is None else groups[chosen])
            coordinates.effects_of(stage).copy_(_lasso(causes.float(), loss, float(row_weight)))


class _Loss(NamedTuple):
    """The squared error of the body's location, plus the cross-entropy of the outcomes.

    The linear predictors are stacked as ``(1 + outcomes, n)``, the location's first.

    Attributes:
        targets: The body's centred residuals, and then the indicators of the outcomes.
        offsets: ``(outcomes, n)``: the logits without any effect.
        in_body: ``(n,)``: the rows that have a location.
        weights: ``(n,)``, with a sum of 1.
        variances: ``(1 + outcomes, 1)``: the variances of the targets.
    """

    targets: Tensor
    offsets: Tensor
    in_body: Tensor
    weights: Tensor
    variances: Tensor

    @classmethod
    def of(
        cls, column: ColumnType, positions: Positions, residuals: Tensor, weights: Tensor
    ) -> "_Loss":
        weights, in_body = weights.float(), positions.in_body
        residuals = residuals.float().clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL)
        # The residuals are centred, since the layer's starting law accounts for their mean.
        mean = residuals[in_body] @ weights[in_body] / weights[in_body].sum().clamp(min=1e-9)
        residuals = (residuals - mean).where(in_body, 0)[None]

        shares = weights.new_tensor(column.outcome_shares)[:, None]
        # A point mass's value can come from its outcome or from the body, and no row says which.
        # So those outcomes count as the body here, and get no effects.
        observed_shares = weights.new_tensor(column.observed_shares)[:, None]
        offsets = observed_shares.log().clamp(min=_NEVER).where(positions.allowed, _NEVER)
        targets = torch.cat([residuals, one_hot(positions.outcome, len(shares)).T])
        variances = torch.cat([residuals.square() @ weights[:, None], shares * (1 - shares)])
        return cls(targets, offsets, in_body, weights, variances)

    def errors(self, predictors: Tensor) -> Tensor:
        """Return the targets less their predictions, which is minus each row's gradient."""
        locations = predictors[:1].where(self.in_body, 0)
        probabilities = (predictors[1:] + self.offsets).softmax(0)
        return self.targets - torch.cat([locations, probabilities])


def _lasso(causes: Tensor, loss: _Loss, row_weight: float) -> Tensor:
    """Return the effects ``(1 + outcomes, 1 + k)`` of a constant and of the causes ``(k, n)``.

    ``row_weight`` is the weight of one independent row, or group of rows.
    """
    means = causes @ loss.weights[:, None]
    centred = causes - means
    deviations = (centred.square() @ loss.weights[:, None]).sqrt()
    deviations = deviations.where(deviations > _LEAST_DEVIATION, math.inf)
    design = pad(centred / deviations, [0, 0, 1, 0], value=1)

    # The penalty covers the noise in a gradient, plus the most that one row can add to it, so that
    # no effect rests on a single row. The constant is not penalised.
    noise = (2 * math.log(len(design)) * row_weight * loss.variances).sqrt()
    penalties = _PENALTY_FRACTION * noise + design.abs().amax(1) * row_weight
    penalties[:, 0] = 0

    effects = _descend(design, loss, penalties)
    slopes = effects[:, 1:] / deviations.T
    return torch.cat([effects[:, :1] - slopes @ means, slopes], 1)


def _descend(design: Tensor, loss: _Loss, penalties: Tensor) -> Tensor:
    """Minimise the penalised loss by FISTA (Beck and Teboulle 2009)."""
    weighted = (design * loss.weights).T
    direction = torch.arange(1, len(design) + 1).sin().to(design)
    for _ in range(_POWER_STEPS):  # The norm tends to the Gram matrix's largest eigenvalue.
        direction = design @ (weighted @ (direction / direction.norm()))
    rate = 1 / (_SAFETY * direction.norm())

    effects = ahead = torch.zeros_like(penalties)
    for step in range(_MOST_STEPS):
        moved = ahead + rate * (loss.errors(ahead @ design) @ weighted)
        # The penalty fades as an effect outgrows it, so that a strong effect keeps its full size.
        # A target's variance is about the curvature of its loss.
        fading = penalties / (penalties + loss.variances * effects.abs()).clamp(min=1e-12)
        thresholds = rate * penalties * fading
        shrunk = moved - moved.clamp(-thresholds, thresholds)  # This is soft thresholding.
        change = shrunk - effects
        effects = effects + change
        if change.abs().max() < _TOLERANCE:
            break
        ahead = effects + step / (step + 3) * change
    return effects
