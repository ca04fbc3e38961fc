"""The model file, and the migration of older formats."""

from triflow.storage.migration import upgrade_margins
from triflow.storage.model_file import read_model, write_model

__all__ = ["read_model", "upgrade_margins", "write_model"]
