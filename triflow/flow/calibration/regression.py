"""Each level's ridge regression on its parents, with the ridge that cross-validates best.

A ridge for each level keeps few rows or many columns from overfitting before training has begun.
"""

import torch
from torch import Tensor

from triflow.conditioners import Wiring, bound
from triflow.rows import unit_share

_FOLDS = 4
_RIDGES = (1e3, 1.0, 0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-12)


def fit_regression(
    levels: Tensor, weights: Tensor, wiring: Wiring, groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The coefficients ``(levels, slots)``, and the spread of what they leave.

    The rows of one of the ``groups`` stay in one fold.
    """
    folds = (torch.arange(len(weights)) if groups is None else groups) % _FOLDS
    # Rows with an outlier count for less.
    weights = weights / (levels.abs().amax(0) / 8).clamp(min=1) ** 4
    weights = weights / weights.sum()
    weighted = bound(levels) * weights.sqrt()
    counts, sources = wiring.counts(), wiring.sources()
    # A weaker ridge must cut the error by this factor. Noise alone would cut it by about one part
    # in the row count for each coefficient, so the bar rises with the number of parents.
    chance = (-(4 + 0.25 * counts) * unit_share(weights, groups)).exp()
    if sources is None:
        matrix, variance = _cross_validate(weighted, folds, chance)
        coefficients = -matrix.tril(-1)
    else:  # one small problem a level: its parents, then itself
        used = (torch.arange(wiring.slots) < counts[:, None])[..., None]
        parts = []
        for own in torch.arange(len(levels)).split(32):
            problems = torch.cat([weighted[sources[own]] * used[own], weighted[own, None]], dim=1)
            solved = _cross_validate(problems, folds, chance[own, None])
            parts.append([part[:, -1] for part in solved])
        matrix, variance = map(torch.cat, zip(*parts, strict=True))
        coefficients = -matrix[:, :-1]
    # A constant context has no spread, and should not be magnified.
    varies = weighted.square().sum(1) > 1e-9
    return coefficients, variance.clamp(min=1e-10).sqrt().where(varies, 1.0)


def _cross_validate(columns: Tensor, fold_of_row: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    """The residual matrix ``(..., k, k)`` of columns ``(..., k, n)``, and its held-out errors."""
    pieces = (columns[..., fold_of_row == fold] for fold in range(_FOLDS))
    folds = [piece @ piece.mT for piece in pieces]
    moments = sum(folds[1:], folds[0])
    least = torch.full_like(moments[..., 0], torch.inf)
    best = torch.eye(moments.shape[-1], dtype=moments.dtype).expand_as(moments).clone()
    for ridge in _RIDGES:
        error = torch.zeros_like(least)
        for fold in folds:
            matrix = _residual_matrix((moments - fold) * (_FOLDS / (_FOLDS - 1)), ridge)
            error += (matrix @ fold * matrix).sum(-1)
        better = error < least * chance
        best[better], least[better] = _residual_matrix(moments, ridge)[better], error[better]
    return best, least


def _residual_matrix(moments: Tensor, ridge: float) -> Tensor:
    """The unit lower-triangular matrix that maps columns to their regression residuals."""
    identity = torch.eye(moments.shape[-1], dtype=moments.dtype)
    factor, failed = torch.linalg.cholesky_ex(moments + ridge * identity)
    factor = factor.where(failed[..., None, None] == 0, identity)
    unit = factor / factor.diagonal(dim1=-2, dim2=-1)[..., None, :]
    return torch.linalg.solve_triangular(unit, identity.expand_as(unit), upper=False)
