"""Data frames and files, as the rows of a flow."""

from triflow.tables.api import fit_table
from triflow.tables.io.reading import read_table
from triflow.tables.kinds import Category, Number, Time
from triflow.tables.model import TableModel

__all__ = ["Category", "Number", "TableModel", "Time", "fit_table", "read_table"]
