"""The law of one column, given any others."""

from triflow.flow.conditional.law import Conditional

__all__ = ["Conditional"]
