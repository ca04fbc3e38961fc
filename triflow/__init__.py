"""Triangular flows: exact densities, conditional CDFs and fast samples, trained adversarially."""

from triflow import adversarial, cdfs, diagnostics, supports, theory
from triflow.flow import TriangularFlow, load
from triflow.flow.history import History
from triflow.training import Joint, fit, train

__version__ = "0.1.0"

__all__ = [
    "History",
    "Joint",
    "TriangularFlow",
    "adversarial",
    "cdfs",
    "diagnostics",
    "fit",
    "load",
    "supports",
    "theory",
    "train",
]
