"""The module, its sampler and its model file."""

from triflow.flow.cycle import Cycle
from triflow.flow.module import TriangularFlow
from triflow.flow.particles import ConditioningError

__all__ = ["ConditioningError", "Cycle", "TriangularFlow"]
