"""The module, its sampler and its model file."""

from triflow.flow.cycle import Cycle
from triflow.flow.module import TriangularFlow

__all__ = ["Cycle", "TriangularFlow"]
