"""What earlier columns say about a column."""

from triflow.columns.relations import ABSENT, PRESENT, Case, Cases, Form, Relations  # TRANSITIONAL

__all__ = ["ABSENT", "PRESENT", "Case", "Cases", "Form", "Relations"]
