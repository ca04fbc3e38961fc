"""Forward selection of the predictors in a linear regression, from the columns' correlations."""

from collections.abc import Iterator

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-13  # Rounding leaves about this much of a column that others explain exactly.


def strongest_predictors(correlations: Tensor) -> Iterator[tuple[int, float]]:
    """Yield the columns that most reduce the last one's variance, each with the share then left.

    Each step adds one column to a pivoted Cholesky factor of the correlations.

    Examples:
        >>> correlations = torch.tensor([[1.0, 0.0, 0.5], [0.0, 1.0, 0.75], [0.5, 0.75, 1.0]])
        >>> list(strongest_predictors(correlations))
        [(1, 0.4375), (0, 0.1875)]
    """
    variances, covariances = correlations.diagonal().clone(), correlations[-1].clone()
    factor = correlations[:0]
    for _ in range(len(correlations) - 1):
        gains = (covariances.square() / variances).where(variances > _LEAST_VARIANCE, -1)[:-1]
        best = int(gains.argmax())
        if gains[best] < 0:
            return
        loadings = (correlations[best] - factor[:, best] @ factor) / variances[best].sqrt()
        factor = torch.cat([factor, loadings[None]])
        variances -= loadings.square()
        variances[best] = 0
        covariances -= loadings[-1] * loadings
        yield best, max(float(variances[-1]), _LEAST_VARIANCE)
