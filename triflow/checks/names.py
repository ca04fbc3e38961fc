"""Column names: a data frame is matched by them, and options may use them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

Name = str | int
Names = tuple[Name, ...] | None


def as_name(label: Any) -> Name:
    """A column's label as a model file can hold it."""
    return int(label) if isinstance(label, numbers.Integral) else str(label)


def column_labels(value: Any) -> list[Any]:
    """The labels of a pandas, Polars or Arrow frame's columns; empty for other input."""
    for attribute in ("column_names", "columns"):
        if hasattr(type(value), attribute):
            return list(getattr(value, attribute))
    return []


def names_of(value: Any, argument: str) -> Names:
    """The names of a frame's columns, or the one name of a series; None if there are none."""
    labels = column_labels(value)
    if isinstance(value, pd.Series) and isinstance(value.name, str):
        labels = [value.name]
    return check_names(labels or None, argument, len(labels))


def check_names(names: Sequence[Any] | None, argument: str, count: int) -> Names:
    """A distinct name for each of ``count`` columns."""
    if names is None:
        return None
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"{argument} must list {count} names, one a column, not {names!r}")
    listed = pd.Index([as_name(name) for name in names], dtype=object)
    for name in listed[listed.duplicated()]:
        raise ValueError(f"{argument} has two columns named {name!r}; rename one")
    return tuple(listed)


def by_name(value: Any, argument: str, names: Names) -> Any:
    """A frame, or one row of it, with its columns in the order of ``names``.

    Input without names, and any input for a model without names, is taken by position.
    """
    if names is None or not (column_labels(value) or isinstance(value, pd.Series)):
        return value
    found = names_of(value, argument)
    row = isinstance(value, pd.Series) and (len(names) > 1 or [*value.index] == [*names])
    if row:
        unnamed = value.index.equals(pd.RangeIndex(len(value))) and {*value.index} != {*names}
        found = None if unnamed else check_names(value.index, argument, len(value))
    if found in (None, names):
        return value
    places = {name: place for place, name in enumerate(found)}
    missing, unknown = [n for n in names if n not in places], [n for n in found if n not in names]
    if missing or unknown:
        faults = [f"lacks the columns {missing}"] * bool(missing)
        faults += [f"has the unknown columns {unknown}"] * bool(unknown)
        raise ValueError(
            f"{argument} {' and '.join(faults)}; the flow has {[*names]}. Select or rename the "
            "columns, or pass an array, which is matched by position"
        )
    return _take(value, [places[name] for name in names])


def with_leading(frame: Any, argument: str, names: Names) -> Any:
    """A frame with the columns ``names`` first, and then its others."""
    found = names_of(frame, argument)
    if names is None or found is None:
        return frame
    return by_name(frame, argument, (*names, *(name for name in found if name not in names)))


def index_of(column: Any, argument: str, names: Names) -> Any:
    """The index that a column's name stands for. An index stays as it is."""
    if names is None:
        if isinstance(column, str):
            raise TypeError(
                f"{argument} names {column!r}, but these columns have no names; give an index, or "
                "fit on a data frame"
            )
        return column
    whole = hasattr(column, "__index__")
    name = column.__index__() if whole else as_name(column)
    if name in names:
        return names.index(name)
    # Where some names look like indices, an index could be taken for another column.
    if whole and not any(own in range(len(names)) for own in names if isinstance(own, int)):
        return column
    raise ValueError(f"{argument} names {column!r}, which is not among {[*names]}")


def with_indices(option: Any, argument: str, names: Names) -> Any:
    """A list of columns, or a graph of them, with indices in place of names."""

    def indices(columns: Any) -> Any:
        if isinstance(columns, str) or not isinstance(columns, Sequence | pd.Index | Mapping | set):
            return columns
        return [
            indices(own) if _is_list(own, names) else index_of(own, argument, names)
            for own in columns
        ]

    option = getattr(option, "pred", option)
    if isinstance(option, Mapping):
        return {column: indices(own) for column, own in keyed(option, argument, names).items()}
    return indices(option)


def keyed(option: Any, argument: str, names: Names) -> dict[Any, Any]:
    """A mapping from columns, with indices as its keys."""
    entries = {index_of(column, argument, names): own for column, own in option.items()}
    if len(entries) < len(option.keys()):
        raise ValueError(f"{argument} has one column twice, by its name and by its index")
    return entries


def _take(value: Any, places: list[int]) -> Any:
    if isinstance(value, pd.Series | pd.DataFrame):
        return value.take(places, axis=value.ndim - 1)
    labels = column_labels(value)
    return value.select([labels[place] for place in places])


def _is_list(value: Any, names: Names) -> bool:
    """A tuple is a list of columns, unless it is one column's label."""
    return isinstance(value, list | tuple | set | range) and as_name(value) not in (names or ())
