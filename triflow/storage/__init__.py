"""The model file, and the migration of older formats.

This package knows tensors and JSON, and no model. Each model's ``save`` calls ``write_model``, and
``triflow.load`` calls ``read_model``. docs/format.md describes the file.
"""

from triflow.storage.migration import upgrade_margins
from triflow.storage.model_file import read_model, write_model

__all__ = ["read_model", "upgrade_margins", "write_model"]
