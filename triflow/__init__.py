"""Triangular flows: exact densities, conditional CDFs and fast samples, trained adversarially."""

from triflow import (
    adversarial,
    cdfs,
    diagnostics,
    multiscale,
    reliability,
    supports,
    tables,
    theory,
)
from triflow.bootstrapping import bootstrap
from triflow.columns import Tail
from triflow.diagnostics import diagnose
from triflow.flow import ConditioningError, Cycle, TriangularFlow
from triflow.history import History
from triflow.loading import load
from triflow.multiscale import fit_multiscale
from triflow.tables import fit_table
from triflow.training import Checkpoint, Joint, Stages, fit, fit_density, grow, train

__version__ = "0.3.0"

__all__ = [
    "Checkpoint",
    "ConditioningError",
    "Cycle",
    "History",
    "Joint",
    "Stages",
    "Tail",
    "TriangularFlow",
    "adversarial",
    "bootstrap",
    "cdfs",
    "diagnose",
    "diagnostics",
    "fit",
    "fit_density",
    "fit_multiscale",
    "fit_table",
    "grow",
    "load",
    "multiscale",
    "reliability",
    "supports",
    "tables",
    "theory",
    "train",
]
