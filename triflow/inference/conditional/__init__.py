"""The law of one column, given any others."""

from triflow.inference.conditional.law import Conditional

__all__ = ["Conditional"]
