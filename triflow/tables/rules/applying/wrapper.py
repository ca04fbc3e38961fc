"""Look inside a table's columns."""

from triflow.columns import ColumnType, Mixed
from triflow.columns.relations import Relations


def mixed_of(column: ColumnType) -> Mixed | None:  # TRANSITIONAL bodies
    return column if isinstance(column, Mixed) else None


def relations_of(column: ColumnType) -> Relations | None:
    return column.relations if isinstance(column, Mixed) else None


def timeline_of(column: ColumnType) -> list[tuple[int, float]]:
    return column.timeline if isinstance(column, Mixed) else []
