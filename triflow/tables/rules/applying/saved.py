"""Read a table's columns from a model file."""

from triflow.columns import Mixed

COLUMN_KINDS = {"Mixed": Mixed.from_config}  # TRANSITIONAL body
