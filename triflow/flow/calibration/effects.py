"""The second half of the linear start: a lasso for what the ridge regression cannot express.

A column that has outcomes, such as categories, gets linear *effects* on each outcome's logit and on
its body's location. Their *causes* are its parents' levels and flags. The column says what its
outcomes are; one without any has no effects.

On few rows a network overfits before it has found a weak effect, and then keeps none of it.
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
_MOST_STEPS, _SETTLED = 150, 1e-3  # A start needs no more precision than this.
# An effect must exceed this share of the largest that chance would give among its causes. A full
# share would keep only effects that are certain, and lose the many that are likely.
_DOUBT = 0.35
_LARGEST_RESIDUAL = 4.0  # A larger one counts as this many spreads, or it would make effects alone.
_NEVER = -1e4  # This logit's probability is zero in any precision.
_CONSTANT = 1e-6  # A cause with a smaller standard deviation gets no effect.
_POWER_STEPS, _SAFETY = 12, 1.1  # The curvature is estimated from below, and so gets a margin.


def fit_effects(coordinates: Coordinates, rows: Rows, groups: Tensor | None, stages: range) -> None:
    """Set the effects of these stages, which must be zero, after the regression has been fitted."""
    with_outcomes = [stage for stage in stages if coordinates.columns[stage].outcome_shares]
    if not with_outcomes:
        return
    chosen = torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
    x, context, weights = (field[chosen] for field in rows)
    placed = coordinates.levels(x, context)
    inputs, predictions = coordinates.describe(placed, x)

    for stage in with_outcomes:
        positions = placed.positions(stage)
        causes = coordinates.causes_of(stage, inputs)
        # A row whose value is forced by earlier columns says nothing of the law.
        if len(causes) and positions.free.sum() > 1:
            shares = weights.where(positions.free, 0)
            shares /= shares.sum()
            column = coordinates.columns[stage]
            index = coordinates.context + stage
            residuals = (placed.levels[index] - predictions[stage]) / coordinates.spread[index]
            loss = _Loss.of(column, positions, residuals, shares)
            one_row = unit_share(shares, None if groups is None else groups[chosen])
            coordinates.effects_of(stage).copy_(_lasso(causes.float(), loss, float(one_row)))


class _Loss(NamedTuple):
    """Squares for the body's location, and cross-entropy for the outcomes.

    Their linear predictors are stacked as ``(1 + outcomes, n)``, the location's first.

    Attributes:
        targets: The body's centred residuals, and then the indicators of the outcomes.
        offsets: ``(outcomes, n)``: the logits without any effect.
        in_body: ``(n,)``: the rows that have a location.
        weights: ``(n,)``, with a sum of 1.
        variances: ``(1 + outcomes, 1)``: those of the targets.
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
        # The layer's starting law takes the mean.
        mean = residuals[in_body] @ weights[in_body] / weights[in_body].sum().clamp(min=1e-9)
        residuals = (residuals - mean).where(in_body, 0)[None]

        shares = weights.new_tensor(column.outcome_shares)[:, None]
        offsets = shares.log().clamp(min=_NEVER).where(positions.allowed, _NEVER)
        # No row says whether it came from a spike or from the body, so spikes get no effects.
        offsets[column.observed_outcomes :] = _NEVER
        targets = torch.cat([residuals, one_hot(positions.outcome, len(shares)).T])
        variances = torch.cat([residuals.square() @ weights[:, None], shares * (1 - shares)])
        return cls(targets, offsets, in_body, weights, variances)

    def errors(self, predictors: Tensor) -> Tensor:
        """Return the targets less their predictions, which is minus each row's gradient."""
        locations = predictors[:1].where(self.in_body, 0)
        probabilities = (predictors[1:] + self.offsets).softmax(0)
        return self.targets - torch.cat([locations, probabilities])


def _lasso(causes: Tensor, loss: _Loss, one_row: float) -> Tensor:
    """Return the effects ``(1 + outcomes, 1 + k)`` of a constant and of the causes ``(k, n)``.

    ``one_row`` is the weight of one independent row, or group of rows.
    """
    means = causes @ loss.weights[:, None]
    centred = causes - means
    deviations = (centred.square() @ loss.weights[:, None]).sqrt()
    deviations = deviations.where(deviations > _CONSTANT, math.inf)
    design = pad(centred / deviations, [0, 0, 1, 0], value=1)

    # The penalty is the noise in a gradient, and one row's part in it, so that no effect rests on
    # a single row. The constant has none.
    noise = (2 * math.log(len(design)) * one_row * loss.variances).sqrt()
    penalties = _DOUBT * noise + design.abs().amax(1) * one_row
    penalties[:, 0] = 0

    effects = _descend(design, loss, penalties)
    slopes = effects[:, 1:] / deviations.T
    return torch.cat([effects[:, :1] - slopes @ means, slopes], 1)


def _descend(design: Tensor, loss: _Loss, penalties: Tensor) -> Tensor:
    """Minimise the penalised loss by FISTA (Beck and Teboulle 2009)."""
    weighted = (design * loss.weights).T
    direction = torch.arange(1, len(design) + 1).sin().to(design)
    for _ in range(_POWER_STEPS):  # Its length tends to the design's largest eigenvalue.
        direction = design @ (weighted @ (direction / direction.norm()))
    rate = 1 / (_SAFETY * direction.norm())
    thresholds = rate * penalties

    effects = ahead = torch.zeros_like(penalties)
    for step in range(_MOST_STEPS):
        moved = ahead + rate * (loss.errors(ahead @ design) @ weighted)
        change = moved - moved.clamp(-thresholds, thresholds) - effects
        effects = effects + change
        if change.abs().max() < _SETTLED:
            break
        ahead = effects + step / (step + 3) * change
    return effects
