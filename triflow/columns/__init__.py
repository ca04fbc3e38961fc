# ruff: noqa: ANN001, ANN201
"""Column types. Each supplies a margin, the features that later layers see, and a law."""

from triflow.columns.margins import Margins
from triflow.columns.mixed import Mixed
from triflow.columns.tails import Tail
from triflow.columns.types import Angle, ColumnType, Continuous, Cube, Positions

__all__ = [
    "Angle",
    "ColumnType",
    "Continuous",
    "Cube",
    "Margins",
    "Mixed",
    "Positions",
    "Tail",
    "broad_log_densities",
]


def broad_log_densities(columns, x, typical):
    return Margins(columns).broad_log_densities(x, typical)
