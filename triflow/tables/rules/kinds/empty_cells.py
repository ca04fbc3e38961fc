"""Weigh the empty cells in the cross tables of all pairs of columns, without making those tables.

``pairs.py`` looks closely only at the pairs that stand out here. A row is held as bits, one for
each state of each column. An "or" over the rows that share one state then shows all states that
occur with it, 64 at a time.
"""

from collections.abc import Sequence

import numpy as np

_WORD = 64
_BITS_AT_ONCE = 2**28  # The rows' bits take up to 32 MB, or else one word a row.
_CELLS_AT_ONCE = 2**23


def weight_of_empty_cells(
    states: Sequence[np.ndarray], weights: Sequence[np.ndarray]
) -> np.ndarray:
    """Sum the weights of the cells that no row has, for each pair ``(k, k)`` of k columns.

    Args:
        states: For each column, the state of each row ``(n,)``.
        weights: For each column, the weight of each state. It must be 0 for one without rows. A
            cell's weight is the product of its two states' weights.

    Examples:
        >>> states = [np.array([0, 1, 1]), np.array([0, 0, 1])]
        >>> weight_of_empty_cells(states, [np.array([2, 3]), np.array([5, 7])]).tolist()
        [[0.0, 14.0], [14.0, 0.0]]
    """
    # Each column is compared with the bits of those before it. So the one with the most states,
    # which may be thousands, comes last and needs no bits.
    order = np.argsort([*map(len, weights)], kind="stable")
    sizes = [len(weights[column]) for column in order]
    starts = np.cumsum([0, *sizes])
    column_of_bit = order.repeat(sizes)
    weight_of_bit = np.concatenate([weights[column] for column in order])
    rows = len(states[0])
    span = _WORD * max(min(_BITS_AT_ONCE // rows, _CELLS_AT_ONCE // sizes[-1]) // _WORD, 1)

    sums = np.zeros((len(order), len(order)))
    for first in range(0, starts[-2], span):
        words = np.zeros((rows, min(span, starts[-2] - first) // _WORD + 1), "<u8")
        for column, start, stop in zip(order, starts, starts[1:], strict=False):
            if start > first:
                earlier = slice(first, min(start, first + span))
                is_empty = _never_with(states[column], stop - start, words, earlier.stop - first)
                by_bit = weights[column].astype(float) @ is_empty * weight_of_bit[earlier]
                sums[column] += np.bincount(column_of_bit[earlier], by_bit, len(order))
            if stop > first and start < first + span:
                _set_bits(words, states[column] + start - first)
    return sums + sums.T


def _set_bits(words: np.ndarray, bits: np.ndarray) -> None:
    """Set one bit ``(n,)`` in each row of ``words`` ``(n, w)``, unless it lies outside them."""
    (rows,) = np.nonzero((bits >= 0) & (bits < _WORD * words.shape[1]))
    word, place = np.divmod(bits[rows], _WORD)
    words[rows, word] |= np.uint64(1) << place.astype(np.uint64)


def _never_with(states: np.ndarray, size: int, words: np.ndarray, bits: int) -> np.ndarray:
    """Mark which of the first bits are set in none of each state's rows, as ``(size, bits)``."""
    counts = np.bincount(states, minlength=size)
    firsts = counts.cumsum() - counts
    # numpy sorts small integers in linear time.
    by_state = states.astype(np.min_scalar_type(size)).argsort(kind="stable")
    used = words[by_state, : bits // _WORD + 1]
    seen = np.zeros((size, used.shape[1]), words.dtype)
    seen[counts > 0] = np.bitwise_or.reduceat(used, firsts[counts > 0])
    return np.unpackbits((~seen).view(np.uint8), axis=1, count=bits, bitorder="little")
