# ruff: noqa: ANN001
"""Build flows."""

from triflow.flow.growth import widened as widened  # TRANSITIONAL bodies
from triflow.flow.module import TriangularFlow


def from_arguments(arguments, seed) -> TriangularFlow:
    return TriangularFlow.from_arguments(arguments, seed)


def from_config(saved, cdf, kinds=None) -> TriangularFlow:
    return TriangularFlow.from_config(saved, cdf)
