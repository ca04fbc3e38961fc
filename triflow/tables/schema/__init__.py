"""What each column of a frame is, and its cells as numbers."""

from triflow.tables import dtypes as dtypes  # TRANSITIONAL
