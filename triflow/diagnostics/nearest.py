"""Find each row's nearest training row, for the check that samples do not copy them.

With few columns, a k-d tree looks at only a few training rows for each. With many, a tree can rule
out almost none, and matrix products that compare all pairs are far faster.
"""

import numpy as np
import pandas as pd
import torch
from scipy.spatial import KDTree

# Beyond this width, a tree is slower than products if the columns are nearly independent.
_MOST_COLUMNS_IN_TREE = 10
_LEAF_SIZE = 32
_MORE_NEIGHBOURS = 4  # If a row's neighbours are all of its group, so many times more are sought.
_NEIGHBOURS_AT_ONCE = 2**22
_ROWS_AT_ONCE, _TRAINING_ROWS_AT_ONCE = 512, 1024  # Their products stay in the processor's cache.
_NONE = -1  # This stands for no row, and for no group.


def nearest_distances(
    rows: np.ndarray, training: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None = None
) -> np.ndarray:
    """Return the distance ``(n,)`` from each row ``(n, d)`` to the nearest training row ``(m, d)``.

    Args:
        rows: They should be about centred, as should the training rows.
        training: The rows among which to search.
        groups: The group numbers of both, from 0. A row's group is not among its neighbours, and
            its distance is infinite if there is no other.

    Examples:
        >>> rows, training = np.array([[0.0, 0.0]]), np.array([[0.0, 1.0], [3.0, 4.0]])
        >>> nearest_distances(rows, training, (np.array([7]), np.array([7, 8])))
        array([5.])
    """
    is_narrow = training.shape[1] <= _MOST_COLUMNS_IN_TREE
    nearest = (_by_tree if is_narrow else _by_products)(rows, training, groups)
    distances = np.linalg.norm(rows - training[nearest], axis=1)
    return np.where(nearest == _NONE, np.inf, distances)


def _by_tree(
    rows: np.ndarray, training: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None
) -> np.ndarray:
    """Return the index of each row's nearest training row of another group."""
    # A tree cannot divide equal rows, of which a table of categories has thousands. One stands for
    # them all, and belongs to a group only if they all do.
    hashes = pd.util.hash_pandas_object(pd.DataFrame(training), index=False)
    _, distinct, copy_of = np.unique(hashes, return_index=True, return_inverse=True)
    row_groups, owners = np.zeros(len(rows), int), np.full(len(distinct), _NONE)
    if groups:
        row_groups, training_groups = groups
        owners = training_groups[distinct]
        owners[copy_of[training_groups != owners[copy_of]]] = _NONE

    # A tree cuts along axes, so it does best on the principal ones. Turning changes no distance.
    points = training[distinct]
    _, axes = np.linalg.eigh(points.T @ points)
    tree = KDTree(points @ axes, _LEAF_SIZE, balanced_tree=False)
    turned = rows @ axes

    nearest = np.full(len(rows), _NONE)
    tried = 0
    while tried < len(points) and len(waiting := np.flatnonzero(nearest == _NONE)):
        tried = min(max(_MORE_NEIGHBOURS * tried, 1), len(points))
        for batch in np.array_split(waiting, len(waiting) * tried // _NEIGHBOURS_AT_ONCE + 1):
            _, found = tree.query(turned[batch], tried, workers=torch.get_num_threads())
            found = found.reshape(len(batch), tried)
            is_other = owners[found] != row_groups[batch, None]
            first_other = found[np.arange(len(batch)), is_other.argmax(1)]
            nearest[batch] = np.where(is_other.any(1), distinct[first_other], _NONE)
    return nearest


def _by_products(
    rows: np.ndarray, training: np.ndarray, groups: tuple[np.ndarray, np.ndarray] | None
) -> np.ndarray:
    """Do the same as ``_by_tree``. Single precision suffices to choose a row, if not to measure."""
    # The nearest y to x has the least |y|^2 - 2 x.y, which is the product of these two.
    left = np.column_stack([-2 * rows, np.ones(len(rows))]).astype(np.float32)
    right = np.column_stack([training, np.square(training).sum(1)]).astype(np.float32)
    nearest = np.full(len(rows), _NONE)
    least = np.full(len(rows), np.inf, np.float32)
    for among in _slices(len(training), _TRAINING_ROWS_AT_ONCE):
        for batch in _slices(len(rows), _ROWS_AT_ONCE):
            scores = left[batch] @ right[among].T
            if groups:
                row_groups, training_groups = groups
                scores[row_groups[batch, None] == training_groups[among]] = np.inf
            best = scores.argmin(1)
            best_scores = scores[np.arange(len(best)), best]
            np.copyto(nearest[batch], among.start + best, where=best_scores < least[batch])
            least[batch] = np.minimum(least[batch], best_scores)
    return nearest


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
