"""Data frames and files with mixed columns."""

from triflow.tables.kinds import Category, Number, Time
from triflow.tables.model import TableModel, fit_table
from triflow.tables.reading import read_table

__all__ = ["Category", "Number", "TableModel", "Time", "fit_table", "read_table"]
