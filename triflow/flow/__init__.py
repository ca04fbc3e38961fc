"""The module, its calibration, its sampler and its conditioning."""

from triflow.flow.cycle import Cycle
from triflow.flow.module import TriangularFlow
from triflow.inference.conditional import Conditional
from triflow.inference.particles import ConditioningError

__all__ = ["Conditional", "ConditioningError", "Cycle", "TriangularFlow"]
