"""Data frames and files, as the rows of a flow.

``fit_table`` runs the subpackages in this order (see ``building.py``): ``privacy`` finds the
people, ``schema`` turns cells into numbers, and ``rules`` and ``margins`` design the flow. For the
fitted ``TableModel``, ``queries`` answers questions and ``report`` describes it. ``io`` reads and
writes files.
"""

from triflow.tables.api import fit_table
from triflow.tables.kinds import Category, Number, Time
from triflow.tables.model import TableModel
from triflow.tables.reading import read_table

__all__ = ["Category", "Number", "TableModel", "Time", "fit_table", "read_table"]
