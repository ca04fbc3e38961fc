"""Data frames and files, as the rows of a flow."""

from triflow.tables.api import fit_table
from triflow.tables.kinds import Category, Number, Time
from triflow.tables.model import TableModel
from triflow.tables.reading import read_table

__all__ = ["Category", "Number", "TableModel", "Time", "fit_table", "read_table"]
