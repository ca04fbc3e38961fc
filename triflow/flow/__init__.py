"""The module, its calibration, its sampler and its conditioning."""

from triflow.flow.cycle import Cycle
from triflow.flow.module import TriangularFlow
from triflow.flow.particles import ConditioningError

__all__ = ["ConditioningError", "Cycle", "TriangularFlow"]
