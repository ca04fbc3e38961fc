"""Match a user's column names with a flow's columns.

A flow that was fitted to a data frame keeps its names. Later frames are then put in that order, and
options may list columns by name. Below this module, a column is always an index.
"""

import numbers
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from triflow.checks.frames import is_pandas

Name = str | int
# The names of a flow's columns, or None if it was fitted to an array.
Names = tuple[Name, ...] | None


def as_name(label: Any) -> Name:
    """A column's label as a model file can hold it."""
    return int(label) if isinstance(label, numbers.Integral) else str(label)


def column_labels(value: Any) -> list[Any]:
    """The labels of a pandas, Polars or Arrow frame's columns. Other input has none."""
    # Look at the type, since a frame also exposes a column called "column_names" as an attribute.
    for attribute in ("column_names", "columns"):
        if hasattr(type(value), attribute):
            return list(getattr(value, attribute))
    return []


def names_of(value: Any, argument: str) -> Names:
    """The names of a frame's columns, or the one name of a series. None if there are none."""
    if is_pandas(value, "Series") and isinstance(value.name, str):
        return (value.name,)
    return _distinct_names(column_labels(value), argument) or None


def check_names(names: Sequence[Any] | None, argument: str, count: int) -> Names:
    """A distinct name for each of ``count`` columns, or None."""
    if names is None:
        return None
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"{argument} must list {count} names, one a column, not {names!r}")
    return _distinct_names(names, argument)


def _distinct_names(labels: Sequence[Any], argument: str) -> tuple[Name, ...]:
    counts = Counter(map(as_name, labels))
    for name, count in counts.items():
        if count > 1:
            raise ValueError(f"{argument} has two columns named {name!r}; rename one")
    return tuple(counts)


def by_name(value: Any, argument: str, names: Names) -> Any:
    """A frame, or one row of it, with its columns in the order of ``names``.

    Input without names, and any input for a model without names, is taken by position.

    Examples:
        >>> import pandas as pd
        >>> by_name(pd.Series({"b": 2, "a": 1}), "x", ("a", "b")).tolist()
        [1, 2]
    """
    if names is None:
        return value
    if is_pandas(value, "Series") and _is_a_row(value, names):
        has_default_index = [*value.index] == [*range(value.size)]
        is_unnamed = has_default_index and {*value.index} != {*names}
        given_names = None if is_unnamed else _distinct_names(value.index, argument)
    else:
        given_names = names_of(value, argument)
    if given_names is None or given_names == names:
        return value

    positions = {name: position for position, name in enumerate(given_names)}
    faults = []
    if lacking := [name for name in names if name not in positions]:
        faults.append(f"lacks the columns {lacking}")
    if unknown := [name for name in given_names if name not in names]:
        faults.append(f"has the unknown columns {unknown}")
    if faults:
        raise ValueError(
            f"{argument} {' and '.join(faults)}; the flow has {[*names]}. Select or rename the "
            "columns, or pass an array, which is matched by position"
        )
    order = [positions[name] for name in names]
    if is_pandas(value, "Series", "DataFrame"):
        return value.take(order, axis=value.ndim - 1)
    return value.select(list(names))  # Polars and Arrow have only text as names.


def _is_a_row(series: Any, names: tuple[Name, ...]) -> bool:
    """Whether a series is one row. For a flow with one column, it may also be that column."""
    return len(names) > 1 or (*series.index,) == names


def index_of(column: Any, argument: str, names: Names) -> Any:
    """The index that a column's name stands for. An index stays as it is."""
    if names is None:
        if isinstance(column, str):
            raise TypeError(
                f"{argument} names {column!r}, but these columns have no names; give an index, or "
                "fit on a data frame"
            )
        return column
    is_whole_number = hasattr(column, "__index__")
    name = column.__index__() if is_whole_number else as_name(column)
    if name in names:
        return names.index(name)
    # An index is accepted only if no name could be mistaken for one, as the name 0 could.
    if is_whole_number and set(names).isdisjoint(range(len(names))):
        return column
    raise ValueError(f"{argument} names {column!r}, which is not among {[*names]}")


def keyed(option: Any, argument: str, names: Names) -> dict[Any, Any]:
    """A mapping whose keys are columns, with each name replaced by its index."""
    entries = {index_of(column, argument, names): value for column, value in option.items()}
    if len(entries) < len(option.keys()):
        raise ValueError(f"{argument} has one column twice, by its name and by its index")
    return entries


def with_indices(option: Any, argument: str, names: Names) -> Any:
    """A list of columns, or a graph of them, with indices in place of names.

    Anything else, such as "auto" or a matrix, comes back unchanged.

    Examples:
        >>> with_indices({"b": ["a"]}, "parents", ("a", "b"))
        {1: [0]}
    """

    def in_list(columns: Any) -> Any:
        is_collection = isinstance(columns, (Sequence, Mapping, set)) or is_pandas(columns, "Index")
        if isinstance(columns, str) or not is_collection:
            return columns
        return [
            in_list(entry) if _is_a_list(entry, names) else index_of(entry, argument, names)
            for entry in columns
        ]

    option = as_mapping_of_parents(option)
    if isinstance(option, Mapping):
        by_index = keyed(option, argument, names)
        return {column: in_list(parents) for column, parents in by_index.items()}
    return in_list(option)


def as_mapping_of_parents(graph: Any) -> Any:
    """A networkx graph as ``{column: its parents}``. Anything else comes back unchanged."""
    return getattr(graph, "pred", graph)


def _is_a_list(entry: Any, names: Names) -> bool:
    """Whether an entry lists columns. A tuple may instead be one column's label."""
    return isinstance(entry, (list, tuple, set, range)) and as_name(entry) not in (names or ())
