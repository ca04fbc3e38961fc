"""The base of the wrappers that a table puts around a mixed column, and ways to look inside them.

To the flow a wrapper is a ``ColumnType`` like any other. The table's own code, such as its summary
and its solver, asks the functions here for what a column holds.
"""

from dataclasses import dataclass
from typing import Any

from triflow.columns import ColumnType
from triflow.columns.mixed import Mixed
from triflow.tables.rules.applying.relations import Relations


@dataclass(frozen=True, eq=False)
class Wrapper:
    """A column that forwards to its ``inner`` one every attribute that a subclass lacks."""

    inner: Any

    def __getattr__(self, name: str) -> Any:
        # A copy is asked for attributes before it has any, so `self.inner` could recurse here.
        return getattr(object.__getattribute__(self, "inner"), name)


def mixed_of(column: ColumnType) -> Mixed | None:
    """Give the mixed column inside any wrappers, or None for a column with a density."""
    while isinstance(column, Wrapper):
        column = column.inner
    return column if isinstance(column, Mixed) else None


def relations_of(column: ColumnType) -> Relations | None:
    """Give a column's relations, if one of its wrappers holds any."""
    return getattr(column, "relations", None)


def timeline_of(column: ColumnType) -> list[tuple[int, float]]:
    """Give the parts of the time that ends in this column, each with its length in days."""
    return getattr(column, "timeline", [])
