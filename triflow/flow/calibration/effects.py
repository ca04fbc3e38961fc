"""The linear start of mixed columns: a lasso for their outcomes' logits and their body's location.

On few rows a network overfits before it has found a weak effect, and then keeps none of it.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from triflow.columns.outcomes import BODY, FIRST_CATEGORY, NEVER
from triflow.flow.coordinates import Coordinates
from triflow.rows import Rows, unit_share

_MOST_ROWS = 4000  # with more, the networks find the rest
_MOST_STEPS, _SETTLED = 150, 1e-3
# An effect must exceed this share of the largest that chance would give among its causes. A full
# share would keep only effects that are certain, and lose the many that are likely.
_DOUBT = 0.35
_LARGEST_RESIDUAL = 4.0


def fit_effects(coordinates: Coordinates, rows: Rows, groups: Tensor | None, first: int) -> None:
    """Set the ``effects`` of the stages from ``first`` on, which must be zero."""
    chosen = torch.randperm(len(rows.x), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]
    x, context, weights = (part[chosen] for part in rows)
    levels, _, cells = coordinates.levels(x, context)
    _, inputs, predictions = coordinates.whiten(levels, x.T)
    residuals = ((levels - predictions) / coordinates.spread[:, None])[coordinates.context :]
    for stage, (points, terms) in cells.items():
        (_, count, block), free = coordinates.blocks[stage], terms[0] > 0
        if stage >= first and count and free.sum() > 1:
            # No row says whether it came from its heap or from the body, so heaps get no effects.
            own, bars = coordinates.mixed[stage], terms[4:, free]
            bars[FIRST_CATEGORY + own.categories :] = NEVER
            row_shares = weights[free] / weights[free].sum()
            coordinates.effects[block, : 1 + count] = _lasso(
                coordinates.causes_of(stage, inputs)[:, free].double(),
                residuals[stage, free].clamp(-_LARGEST_RESIDUAL, _LARGEST_RESIDUAL),
                points[free, 3].long(),
                x.new_tensor(own.shares),
                bars,
                row_shares,
                unit_share(row_shares, None if groups is None else groups[chosen][free]),
            )


def _lasso(
    causes: Tensor,
    residuals: Tensor,
    outcomes: Tensor,
    shares: Tensor,
    bars: Tensor,
    weights: Tensor,
    one_row: Tensor,
) -> Tensor:
    """By FISTA (Beck and Teboulle 2009). The losses are squares and cross-entropy.

    ``one_row`` is the share of one independent row, or group of rows.
    """
    means = causes @ weights
    sizes = ((causes - means[:, None]).square() @ weights).sqrt()
    sizes = sizes.where(sizes > 1e-6, math.inf)
    x = torch.cat([weights.new_ones(1, len(weights)), (causes - means[:, None]) / sizes[:, None]])
    body = (outcomes == BODY).to(x)
    # The layer's own start takes the mean.
    residuals = (residuals - (residuals * body) @ weights / (body @ weights).clamp(min=1e-9)) * body
    targets = torch.cat([residuals[None], one_hot(outcomes, len(shares)).T.to(x)])

    # The noise in a gradient, and one row's part in it, so that no effect rests on a single row.
    variances = torch.cat([(residuals.square() @ weights)[None], shares * (1 - shares)])[:, None]
    noise = _DOUBT * (2 * math.log(len(x)) * variances * one_row).sqrt()
    penalties = noise + x.abs().amax(1) * one_row
    penalties[:, 0] = 0

    weighted, direction = (x * weights).T, torch.ones_like(x[:, 0]).cumsum(0).sin()
    for _ in range(12):  # the largest curvature, by power iteration
        direction = x @ (weighted @ (direction / direction.norm()))
    # A softmax has at most half the curvature of squares.
    rates = torch.cat([x.new_ones(1), torch.full_like(shares, 2)])[:, None] / (
        1.1 * direction.norm()
    )
    log_shares = shares.log().clamp(min=NEVER)[:, None] + bars
    x, weighted, targets, body, log_shares, rates, cuts = (
        part.float() for part in (x, weighted, targets, body, log_shares, rates, rates * penalties)
    )
    curvatures = rates * torch.cat([(body.double() @ weights).view(1, 1), variances[1:]]).float()
    effects = ahead = torch.zeros_like(cuts)
    for step in range(_MOST_STEPS):
        fitted = ahead @ x
        fitted = torch.cat([fitted[:1] * body, (fitted[1:] + log_shares).softmax(0)])
        moved = ahead + rates * ((targets - fitted) @ weighted)
        # The penalty fades as an effect outgrows it, so that clear effects keep their full size.
        own = cuts.square() / (cuts + curvatures * effects.abs()).clamp(min=1e-12)
        effects, before = moved - moved.clamp(-own, own), effects
        if (effects - before).abs().max() < _SETTLED:
            break
        ahead = effects + step / (step + 3) * (effects - before)
    slopes = effects[:, 1:].double() / sizes
    return torch.cat([effects[:, :1] - slopes @ means[:, None], slopes], 1)
