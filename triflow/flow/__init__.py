"""The module, its sampler and its model file."""

from triflow.flow.module import TriangularFlow, load

__all__ = ["TriangularFlow", "load"]
