"""Data frames and files, as the rows of a flow.

``fit_table`` takes a frame through the rooms of this package once, in order (see ``building.py``).
``io`` reads files, ``privacy`` finds the people, ``schema`` turns cells into numbers, and ``rules``
and ``margins`` design the flow. On the fitted ``TableModel``, ``queries`` answers questions and
``report`` describes it.
"""

from triflow.tables.api import fit_table
from triflow.tables.kinds import Category, Number, Time
from triflow.tables.model import TableModel
from triflow.tables.reading import read_table

__all__ = ["Category", "Number", "TableModel", "Time", "fit_table", "read_table"]
