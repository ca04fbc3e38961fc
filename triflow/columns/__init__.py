"""The types of column, behind one protocol.

The flow, its queries and its training see a column only as a ``ColumnType`` (``protocol.py``).
``types.py`` has the types with a density, and ``mixed.py`` the one with categories, missing values
and point masses. ``margins.py`` maps values to levels, and ``laws.py`` and ``outcomes.py`` turn a
network's outputs into a conditional law. The other modules fit the margins to data.
"""

from triflow.columns.margins import Margins
from triflow.columns.protocol import (
    ColumnType,
    Positions,
    Prefix,
    Restriction,
    broad_log_densities,
)
from triflow.columns.tails import Tail
from triflow.columns.types import CONTEXT_COLUMN, column_for

__all__ = [
    "CONTEXT_COLUMN",
    "ColumnType",
    "Margins",
    "Positions",
    "Prefix",
    "Restriction",
    "Tail",
    "broad_log_densities",
    "column_for",
]
