"""Check lists, orders and graphs of columns, as a flow's constructor and its queries take them.

Columns are indices here. ``names`` turns a user's column names into indices first.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from triflow.checks.names import as_mapping_of_parents
from triflow.checks.options import check_count

# {column: its parents}, a list of each column's parents, a boolean matrix [column, parent], or a
# networkx DiGraph with edges from parents to children.
Parents = Any


def check_columns(columns: Any, name: str, features: float) -> list[int]:
    """A list of distinct column indices, all below ``features``."""
    listed = _as_list(columns, f"{name} must list column indices, such as [0, 2]")
    indices = [
        check_count(entry, f"each entry of {name}", maximum=features - 1) for entry in listed
    ]
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name} must list a column only once, not {indices}")
    return indices


def check_members(columns: Any, name: str, known: Sequence[Any]) -> list[Any]:
    """A list of some of the known columns, which are indices or a table's names."""
    listed = _as_list(columns, f"{name} must be a list, such as [{known[0]!r}]")
    for column in listed:
        if column not in known:
            raise ValueError(f"{name} must be among {sorted(known, key=str)}, not {column!r}")
    return listed


def check_order(order: Sequence[int], features: int) -> list[int]:
    """A permutation of the column indices."""
    _refuse_text(order, "order")
    columns = [check_count(column, "each entry of order") for column in order]
    if sorted(columns) != list(range(features)):
        raise ValueError(f"order must list each column from 0 to {features - 1} once: {columns}")
    return columns


def check_parents(parents: Parents, features: int) -> list[list[int]]:
    """The parents of each column. A column that a mapping leaves out has none.

    Examples:
        >>> check_parents({2: [0]}, features=3)
        [[], [], [0]]
    """
    _refuse_text(parents, "parents")
    parents = as_mapping_of_parents(parents)
    if isinstance(parents, Mapping):
        check_columns(parents, "the keys of parents", features)
        parents = [parents.get(column, ()) for column in range(features)]
    elif isinstance(parents, (np.ndarray, torch.Tensor)):
        matrix = torch.as_tensor(parents)
        if matrix.dtype != torch.bool or matrix.shape != (features, features):
            raise ValueError(
                f"parents, as a matrix [column, parent], must be boolean and {features} x "
                f"{features}, not {parents.dtype} of shape {tuple(matrix.shape)}"
            )
        parents = [np.flatnonzero(row) for row in matrix.cpu()]
    if not isinstance(parents, Sequence) or len(parents) != features:
        raise ValueError(
            f"parents must map columns to their parents, such as {{1: [0]}}, or be {features} "
            f"lists, one a column: {parents!r}"
        )
    return [
        check_columns(listed, f"parents[{column}]", features)
        for column, listed in enumerate(parents)
    ]


def _as_list(columns: Any, demand: str) -> list[Any]:
    """The columns as a list. A single one is refused: ``list`` would split a name into letters."""
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise TypeError(f"{demand}, not {columns!r}")
    return list(columns)


def _refuse_text(value: Any, name: str) -> None:
    """Refuse "auto" and the like, which need training rows."""
    if isinstance(value, str):
        raise ValueError(
            f"{name} cannot be {value!r} here: give column indices, or find them from rows with "
            f"fit(x, {name}='auto')"
        )
