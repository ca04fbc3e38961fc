"""The first half of the linear start: a ridge regression of each level on its parents' levels.

A *level* is a column's value after its margin. Every column whose type is ``regressed`` takes part,
and ``effects.py`` then fits the residuals. Each column's ridge is chosen by cross-validation, so
that a flow with few rows or many columns does not overfit before training has begun.
"""

import torch
from torch import Tensor

from triflow.conditioners import Wiring, bound
from triflow.rows import unit_share

_FOLDS = 4
_RIDGES = (1e3, 1.0, 0.3, 0.1, 0.03, 1e-2, 1e-3, 1e-12)  # The last is plain least squares.
# Among n rows, noise alone changes the held-out error by about 1 / n of itself per coefficient.
# So a weaker ridge must lower the log of that error by (4 + 0.25 parents) / n.
_LEAST_GAIN, _GAIN_PER_PARENT = 4, 0.25
_LEVELS_AT_A_TIME = 32  # This bounds the memory that a sparse flow's problems take.
_CONSTANT = 1e-9  # A level with a smaller mean square counts as constant.
_LEAST_VARIANCE = 1e-10  # A residual's variance is at least this.


def fit_regression(
    levels: Tensor, weights: Tensor, wiring: Wiring, groups: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Regress the levels ``(k, n)`` of the context and the stages, with row weights that sum to 1.

    The rows of one of the ``groups`` stay in one fold.

    Returns:
        The coefficients ``(k, slots)``, with a slot for each possible parent, and the root mean
        squares ``(k,)`` of the held-out residuals.
    """
    folds = (torch.arange(len(weights)) if groups is None else groups) % _FOLDS
    weighted = bound(levels) * weights.sqrt()
    parents = wiring.counts()
    hurdles = torch.exp((_LEAST_GAIN + _GAIN_PER_PARENT * parents) * unit_share(weights, groups))

    sources = wiring.sources()
    if sources is None:  # Each level has all earlier ones as parents, so one factorisation serves.
        matrix, variances = _cross_validate(weighted, folds, hurdles)
        coefficients = -matrix.tril(-1)
    else:  # Each level has a small problem, made of its parents and then itself.
        coefficients = levels.new_empty(sources.shape)
        variances = levels.new_empty(len(levels))
        is_parent = torch.arange(wiring.slots) < parents[:, None]
        for batch in torch.arange(len(levels)).split(_LEVELS_AT_A_TIME):
            regressors = weighted[sources[batch]].where(is_parent[batch, :, None], 0)
            problems = torch.cat([regressors, weighted[batch, None]], dim=1)
            matrices, errors = _cross_validate(problems, folds, hurdles[batch, None])
            coefficients[batch] = -matrices[:, -1, :-1]
            variances[batch] = errors[:, -1]

    # A constant context has no spread, and must not be magnified.
    varies = weighted.square().sum(1) > _CONSTANT
    return coefficients, variances.clamp(min=_LEAST_VARIANCE).sqrt().where(varies, 1.0)


def _cross_validate(columns: Tensor, folds: Tensor, hurdles: Tensor) -> tuple[Tensor, Tensor]:
    """Regress each of the columns ``(..., k, n)`` on those before it, with its best ridge.

    A weaker ridge wins only if it divides the column's held-out error by more than its hurdle.
    Return the residual matrix ``(..., k, k)``, and the held-out errors ``(..., k)``.
    """
    pieces = (columns[..., folds == fold] for fold in range(_FOLDS))
    fold_moments = torch.stack([piece @ piece.mT for piece in pieces])
    moments = fold_moments.sum(0)
    training_moments = (moments - fold_moments) * (_FOLDS / (_FOLDS - 1))

    best = torch.zeros_like(moments)
    least_errors = moments.new_full(moments.shape[:-1], torch.inf)
    for ridge in _RIDGES:
        matrices = _residual_matrix(training_moments, ridge)
        errors = (matrices @ fold_moments * matrices).sum((0, -1))
        is_better = errors * hurdles < least_errors
        best = _residual_matrix(moments, ridge).where(is_better[..., None], best)
        least_errors = errors.where(is_better, least_errors)
    return best, least_errors


def _residual_matrix(moments: Tensor, ridge: float) -> Tensor:
    """Return the unit lower-triangular matrix that maps columns to their regression residuals.

    It is the inverse of L in the factorisation L D L' of the columns' second moments.
    """
    identity = torch.eye(moments.shape[-1], dtype=moments.dtype)
    factor, failures = torch.linalg.cholesky_ex(moments + ridge * identity)
    # Where the moments are singular, the identity stands for no regression.
    factor = factor.where(failures[..., None, None] == 0, identity)
    unit = factor / factor.diagonal(dim1=-2, dim2=-1)[..., None, :]
    return torch.linalg.solve_triangular(unit, identity, upper=False)
