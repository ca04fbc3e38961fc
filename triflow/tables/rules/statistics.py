"""Small statistics of columns with missing values, which several kinds of rule share.

All take plain arrays in which NaN is a missing value.
"""

import numpy as np

TINY = 1e-300  # Keeps a divisor, or the argument of a logarithm, above zero.
_LARGEST_INTEGER = 2**62  # Larger floats would overflow when they are cast to int64.
_ENTROPY_ROWS = 4000  # Entropies are compared to a tenth of a nat, which needs no more rows.
# An entropy takes the k-th neighbours, with k = rows / 200 but at least 4.
_NEIGHBOURHOODS, _FEWEST_NEIGHBOURS = 200, 4


def observed(values: np.ndarray) -> np.ndarray:
    """Give the values that are neither missing nor infinite."""
    return values[np.isfinite(values)]


def grid_step(whole_numbers: np.ndarray) -> int:
    """Give the step of the coarsest grid that holds these numbers, or 0 if all are equal.

    Examples:
        >>> grid_step(np.array([25.0, 5.0, np.nan, 15.0]))
        10
    """
    gaps = abs(np.diff(observed(whole_numbers)))
    return int(np.gcd.reduce(gaps.clip(max=_LARGEST_INTEGER).astype(np.int64)))


def entropy(values: np.ndarray, step: float) -> float:
    """Estimate the entropy, in nats, of values ``(n,)`` that are rounded to a step.

    A value's probability is taken to be the share of rows between its k-th neighbours on either
    side, spread evenly over the grid points between those. A value with more than k rows simply
    gets its share of the rows.

    Examples:
        >>> round(entropy(np.arange(4000.0) // 500, step=1) / float(np.log(2)), 1)
        3.0
    """
    values = observed(values)
    points = np.sort((values[:: len(values) // _ENTROPY_ROWS + 1] / step).round())
    rows, grid = len(points), grid_step(points)
    if not grid:
        return 0.0

    def rows_between(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return points.searchsorted(high, "right") - points.searchsorted(low)

    neighbours = max(rows // _NEIGHBOURHOODS, _FEWEST_NEIGHBOURS)
    is_common = rows_between(points, points) > neighbours
    indices = np.arange(rows) + np.array([[-neighbours], [neighbours]])
    low, high = np.where(is_common, points, points.take(indices, mode="clip"))
    others = rows_between(low, high) - 1
    grid_points = (high - low) / grid + 1
    return float(-np.log(others / rows / grid_points).mean())


def correlations(values: np.ndarray) -> np.ndarray:
    """Give the correlations ``(k, k)`` of k columns ``(k, n)``, with missing values at the mean."""
    # Counted from its least value, a constant column is exactly zero, and correlates with nothing.
    shifted = np.ma.masked_invalid(values - np.fmin.reduce(values, axis=1, keepdims=True))
    centred = (shifted - shifted.mean(1, keepdims=True)).filled(0)
    centred /= abs(centred).max(1, keepdims=True).clip(TINY)  # The squares could overflow.
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(TINY)
    return directions @ directions.T
