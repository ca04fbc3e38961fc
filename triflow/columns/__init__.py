"""Column types. Each supplies a margin, the features that later layers see, and a law."""

from triflow.columns.margins import Margins
from triflow.columns.mixed import Mixed
from triflow.columns.tails import Tail
from triflow.columns.types import Angle, ColumnType, Continuous, Cube

__all__ = ["Angle", "ColumnType", "Continuous", "Cube", "Margins", "Mixed", "Tail"]
