"""Triangular flows: exact densities, conditional CDFs and fast samples, trained adversarially."""

from triflow import cdfs, supports
from triflow.flow import TriangularFlow, load
from triflow.flow.history import History
from triflow.training import fit, train

__version__ = "0.1.0"

__all__ = ["History", "TriangularFlow", "cdfs", "fit", "load", "supports", "train"]
