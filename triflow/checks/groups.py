"""Labels that say which rows belong together, as one person's do."""

from typing import Any

import numpy as np
import pandas as pd

from triflow.checks.names import as_name, names_of


def is_column_name(groups: Any) -> bool:
    """Whether ``groups`` names a column, and is not itself a label for each row."""
    return isinstance(groups, str | int | np.integer) and not isinstance(groups, bool)


def as_group_codes(groups: Any, rows: int, argument: str = "groups") -> np.ndarray:
    """A code from 0 for each row's label, or -1 where it has none."""
    labels = np.asarray(groups)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{argument} must be a column's name, or a label for each of the {rows:,} rows, but "
            f"it has shape {labels.shape}"
        )
    return pd.factorize(labels.ravel())[0]


def as_groups(groups: Any, rows: int) -> np.ndarray:
    """A number from 0 for each row's group. A row without a label is a group by itself."""
    numbers = as_group_codes(groups, rows)
    unlabelled = numbers < 0
    numbers[unlabelled] = numbers.max(initial=-1) + 1 + np.arange(unlabelled.sum())
    return numbers


def as_joint_groups(groups: Any, held_out: int, training: int) -> np.ndarray:
    """The numbers of held-out rows and then of training rows, from a pair of their labels.

    The held-out rows' labels alone say that no training row is in one of their groups.
    """
    if not (isinstance(groups, tuple) and len(groups) == 2):
        numbers = as_groups(groups, held_out)
        return np.r_[numbers, numbers.max() + 1 + np.arange(training)]
    # Each part's length is checked by itself, so that an error names the part.
    as_group_codes(groups[0], held_out, "groups[0]")
    as_group_codes(groups[1], training, "groups[1]")
    labels = np.concatenate([np.asarray(part, dtype=object).ravel() for part in groups])
    return as_groups(labels, held_out + training)


def take_groups(x: Any, groups: Any, argument: str = "x") -> tuple[Any, Any]:
    """The rows without the column that ``groups`` names, and that column's labels.

    If ``groups`` names no column, the rows and ``groups`` come back unchanged.
    """
    if not is_column_name(groups):
        return x, groups
    names = names_of(x, argument) or ()
    if as_name(groups) not in names:
        found = f"whose columns are {[*names]}" if names else "which has no column names"
        raise ValueError(f"groups names {groups!r}, which is not in {argument}, {found}")
    frame = x if isinstance(x, pd.DataFrame) else x.to_pandas()
    column = frame.columns[names.index(as_name(groups))]
    return frame.drop(columns=column), frame[column]
