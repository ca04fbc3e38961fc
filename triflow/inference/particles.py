"""TRANSITIONAL: import ``ConditioningError`` from ``triflow.inference.sampler``."""

from triflow.inference.sampler import ConditioningError

__all__ = ["ConditioningError"]
