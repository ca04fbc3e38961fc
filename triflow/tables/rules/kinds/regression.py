"""Propose columns that are almost a linear expression in earlier ones.

One pass of Gram-Schmidt regresses each column on all those before it. Where little is left, the
factors that are clearly not zero are rounded to simple numbers. ``formula.py`` then checks each
proposal against all rows, and ``near.py`` tries the inexact ones as ``near`` rules.
"""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from triflow.tables.rules.linear import Linear, simplest
from triflow.tables.rules.statistics import TINY
from triflow.tables.rules.survey import Survey

# Any k rows fit a sum of k terms. This many further ones do not fit it exactly by chance.
SPARE_ROWS = 9
_MOST_ROWS, _MOST_COLUMNS = 5000, 300  # These bound the cost of one regression.
_CLOSE = 0.2  # A rounded formula leaves less than this share of its column's spread.
_FLOAT32_ERROR, _FLOAT64_ERROR = 2e-7, 1e-12  # A smaller relative residual is only rounding.
# A factor counts if it is 6 standard errors from zero, and may be moved by 5 to make it simple.
_SIGNIFICANT, _ROUNDED_WITHIN = 6, 5


def proposals(survey: Survey) -> Iterator[tuple[Any, Linear]]:
    """Yield columns, each with an expression that equals it nearly, up to a constant."""
    names, rows = [*survey.usable], survey.row_count
    width = max(min(rows - SPARE_ROWS, rows * 2 // 3, _MOST_COLUMNS), 2)
    # A wide table is taken in overlapping runs, since the terms of a sum are mostly neighbours.
    stride = width // 2
    for start in range(0, max(len(names) - stride, 1), stride):
        run = names[start : start + width]
        values = np.reshape([survey.usable[name].values for name in run], (-1, rows))
        is_missing = np.isnan(values)
        if is_missing.any():  # Some totals count a missing term as 0.
            yield from _regressions(run, np.nan_to_num(values))
        columns, complete_rows = _complete_block(is_missing)
        yield from _regressions([run[i] for i in columns], values[np.ix_(columns, complete_rows)])


def _complete_block(is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Choose as many columns as leave enough complete rows, from a mask ``(k, n)``.

    Returns:
        The indices of the columns, and the mask ``(n,)`` of the rows in which none is missing.
    """
    fullest_first = is_missing.sum(1).argsort(kind="stable")
    complete_rows = np.logical_and.accumulate(~is_missing[fullest_first]).sum(1)
    has_enough = complete_rows > np.arange(len(is_missing)) + SPARE_ROWS
    columns = np.sort(fullest_first[has_enough])
    return columns, ~is_missing[columns].any(0)


def _regressions(names: list[Any], values: np.ndarray) -> Iterator[tuple[Any, Linear]]:
    """Regress each of the columns ``(k, n)`` on the earlier ones, and yield the close fits.

    This builds the QR decomposition a column at a time. A column that earlier ones give exactly is
    left out of it, so it is no term of a later sum.
    """
    values = values[:, :: values.shape[1] // _MOST_ROWS + 1]
    columns, rows = values.shape
    sizes = abs(values).max(1).clip(TINY)  # Without this scaling, the squares could overflow.
    centred = values / sizes[:, None]
    centred -= centred.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1)
    spreads = lengths * sizes

    basis = np.zeros_like(values)
    triangle = np.zeros((columns, columns))
    regressors: list[int] = []
    for column in np.flatnonzero(lengths > _FLOAT64_ERROR).tolist():
        rank = len(regressors)
        overlaps, residual = _projected(centred[column] / lengths[column], basis[:rank])
        unexplained = np.linalg.norm(residual)
        if unexplained < _CLOSE:
            noise = max(unexplained / max(rows - rank, 1) ** 0.5, _FLOAT64_ERROR)
            units = spreads[column] / spreads[regressors]
            factors = _simple_factors(triangle[:rank, :rank], overlaps, noise, units)
            terms = {names[regressors[i]]: factor for i, factor in factors if factor}
            if terms:
                yield names[column], Linear(terms)
        if unexplained > _FLOAT32_ERROR:
            basis[rank] = residual / unexplained
            triangle[: rank + 1, rank] = [*overlaps, unexplained]
            regressors.append(column)


def _projected(vector: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split a vector ``(n,)`` into its coordinates in orthonormal rows ``(k, n)``, and a rest."""
    overlaps = basis @ vector
    residual = vector - overlaps @ basis
    # One projection is not exact enough for columns that are as alike as two times.
    correction = basis @ residual
    return overlaps + correction, residual - correction @ basis


def _simple_factors(
    triangle: np.ndarray, overlaps: np.ndarray, noise: float, units: np.ndarray
) -> Iterator[tuple[int, Fraction]]:
    """Give the index of each regressor that clearly counts, and the simplest factor it may have.

    Args:
        triangle: R of the regressors' QR decomposition ``(k, k)``.
        overlaps: The column's coordinates in Q ``(k,)``.
        noise: The standard deviation of what the regression leaves.
        units: What turns each factor ``(k,)`` back into the units of the table.
    """
    inverse = solve_triangular(triangle, np.eye(len(triangle)))
    errors = noise * np.linalg.norm(inverse, axis=1)
    (significant,) = np.nonzero(abs(inverse @ overlaps) > _SIGNIFICANT * errors)
    # The significant factors get smaller errors when they are fitted again without the rest.
    inverse = np.linalg.pinv(triangle[:, significant], 1e-15) * units[significant, None]
    tolerances = _ROUNDED_WITHIN * noise * np.linalg.norm(inverse, axis=1)
    return zip(significant, map(simplest, inverse @ overlaps, tolerances), strict=True)
