"""Check ``groups``: labels that say which rows belong together, as one person's do.

The argument is a column's name or a label for each row. Fits keep a group on one side of the split
into training and validation rows, and ``diagnose`` does the same for its folds.
"""

from typing import Any

import numpy as np

from triflow.checks.frames import is_pandas
from triflow.checks.names import as_name, names_of


def is_column_name(groups: Any) -> bool:
    """Whether ``groups`` names a column, and is not itself a label for each row."""
    return isinstance(groups, str | int | np.integer) and not isinstance(groups, bool)


def as_group_codes(groups: Any, rows: int, argument: str = "groups") -> np.ndarray:
    """Do the same as ``as_groups``, but give every unlabelled row the code -1."""
    import pandas as pd  # It is slow to import.

    codes, _ = pd.factorize(_as_labels(groups, rows, argument))
    return codes


def as_groups(groups: Any, rows: int) -> np.ndarray:
    """Turn a label for each row into group numbers from 0. Each unlabelled row gets its own.

    Examples:
        >>> as_groups(["a", None, "b", "a", None], rows=5).tolist()
        [0, 2, 1, 0, 3]
    """
    codes = as_group_codes(groups, rows)
    is_unlabelled = codes < 0
    return np.where(is_unlabelled, codes.max(initial=-1) + is_unlabelled.cumsum(), codes)


def as_joint_groups(groups: Any, held_out: int, training: int) -> np.ndarray:
    """Number the groups ``(held_out + training,)`` of the held-out rows, then the training rows.

    ``groups`` is a pair of label arrays, one for each set. If it has only the held-out rows'
    labels, each training row is a group alone.
    """
    if isinstance(groups, tuple) and len(groups) == 2:
        held_out_labels = _as_labels(groups[0], held_out, "groups[0]", object)
        training_labels = _as_labels(groups[1], training, "groups[1]", object)
    else:
        held_out_labels = _as_labels(groups, held_out, "groups")
        training_labels = np.full(training, None)
    labels = np.concatenate([held_out_labels, training_labels], dtype=object)
    return as_groups(labels, held_out + training)


def take_groups(x: Any, groups: Any, argument: str = "x") -> tuple[Any, Any]:
    """The rows without the column that ``groups`` names, and that column's labels.

    If ``groups`` names no column, the rows and ``groups`` come back unchanged.
    """
    if not is_column_name(groups):
        return x, groups
    names = names_of(x, argument) or ()
    name = as_name(groups)
    if name not in names:
        columns = f"whose columns are {[*names]}" if names else "which has no column names"
        raise ValueError(f"groups names {groups!r}, which is not in {argument}, {columns}")
    frame = x if is_pandas(x, "DataFrame") else x.to_pandas()
    label = frame.columns[names.index(name)]
    return frame.drop(columns=label), frame[label]


def _as_labels(groups: Any, rows: int, argument: str, dtype: Any = None) -> np.ndarray:
    labels = np.asarray(groups, dtype)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{argument} must be a column's name, or a label for each of the {rows:,} rows, but "
            f"it has shape {labels.shape}"
        )
    return labels.ravel()
