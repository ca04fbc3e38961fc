"""Count and compare columns of codes, on which the whole search for persons works.

*Codes* ``(n,)`` number a column's distinct values from 0 without a gap, and have -1 for a missing
value, as ``pandas.factorize`` gives them. A *numbering* is codes without any -1.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

FEWEST_MATCHES = 5  # With fewer repeats or values, two columns may agree by chance.
_MOST_EXCEPTIONS = 0.05  # A few typing errors must not hide that one column decides another.


def count_distinct(codes: np.ndarray) -> int:
    return int(codes.max(initial=-1)) + 1


def count_repeats(codes: np.ndarray) -> int:
    """Count the rows whose value an earlier row has too."""
    return int(np.count_nonzero(codes >= 0)) - count_distinct(codes)


def number_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Number the rows, so that two share a number only if they share their codes in all columns.

    Examples:
        >>> number_rows([np.array([0, 0, 1, 0]), np.array([1, -1, 1, 1])]).tolist()
        [0, 1, 2, 0]
    """
    numbers = np.int64(0)
    for codes in columns:
        numbers, _ = pd.factorize(numbers * (codes.max() + 2) + codes + 1)
    return np.asarray(numbers)


def as_numbering(codes: np.ndarray) -> np.ndarray:
    """Number the rows by their codes, and give each row with a missing value a number to itself."""
    numbers, _ = pd.factorize(np.where(codes >= 0, codes, ~np.arange(len(codes))))
    return numbers


def decides(key: np.ndarray, other: np.ndarray) -> bool:
    """Say whether rows with the same ``key`` code nearly always have the same ``other`` code.

    The answer is no if too few rows repeat a key to tell.
    """
    complete = (key >= 0) & (other >= 0)
    key, other = key[complete], other[complete]
    keys = len(np.unique(key))
    repeats = len(key) - keys
    if repeats < FEWEST_MATCHES:
        return False
    exceptions = count_distinct(number_rows([key, other])) - keys
    return exceptions <= _MOST_EXCEPTIONS * min(repeats, keys)
