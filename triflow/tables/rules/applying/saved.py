"""Read a table's columns from a model file, with their wrappers.

A file has one kind of entry for a mixed column, whether or not it is wrapped. Whoever loads a flow
passes ``COLUMN_KINDS`` to ``flow.building.from_config``, which by itself reads only supports.
"""

from typing import Any

from triflow.columns import ColumnType
from triflow.columns.mixed import Mixed
from triflow.columns.segments import Segments
from triflow.tables.rules.applying.relations import Relations
from triflow.tables.rules.applying.ruled import Ruled
from triflow.tables.rules.applying.timed import Timed


def _read_mixed(
    segments: Any, relations: Any, timeline: Any, periods: Any, **fields: Any
) -> ColumnType:
    column: Any = Mixed(segments=segments and Segments(**segments), **fields)
    if relations:
        column = Ruled(column, Relations.from_config(**relations))
    return Timed(column, timeline, periods) if periods else column


COLUMN_KINDS = {"Mixed": _read_mixed}
