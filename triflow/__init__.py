"""Triangular flows: exact densities, conditional CDFs and fast samples, trained adversarially.

Each name is imported when it is first used. So a program that needs only a flow does not wait for
the tables, and the command's help does not wait for torch.
"""

import importlib
import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

__all__ = [
    "Checkpoint",
    "ConditioningError",
    "Cycle",
    "History",
    "Joint",
    "Observed",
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
    "fit_series",
    "fit_table",
    "grow",
    "load",
    "multiscale",
    "reliability",
    "series",
    "supports",
    "tables",
    "theory",
    "train",
]

# Type checkers and the manual read the first branch, and Python runs the second.
if TYPE_CHECKING:
    from triflow import (
        adversarial,
        cdfs,
        diagnostics,
        multiscale,
        reliability,
        series,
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
    from triflow.observed import Observed
    from triflow.series import fit_series
    from triflow.tables import fit_table
    from triflow.training import Checkpoint, Joint, Stages, fit, fit_density, grow, train
else:
    _NAMES_BY_MODULE = {
        "bootstrapping": ["bootstrap"],
        "columns": ["Tail"],
        "diagnostics": ["diagnose"],
        "flow": ["ConditioningError", "Cycle", "TriangularFlow"],
        "history": ["History"],
        "loading": ["load"],
        "multiscale": ["fit_multiscale"],
        "observed": ["Observed"],
        "series": ["fit_series"],
        "tables": ["fit_table"],
        "training": ["Checkpoint", "Joint", "Stages", "fit", "fit_density", "grow", "train"],
    }

    def __getattr__(name: str) -> Any:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(_import(module), name)
                return globals()[name]
        if name.isalpha() and importlib.util.find_spec(f"triflow.{name}"):
            return _import(name)
        raise AttributeError(f"module 'triflow' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    def _import(module: str) -> ModuleType:
        import torch

        # The first use may be under inference_mode, whose tensors could not serve as constants.
        with torch.inference_mode(False):
            return importlib.import_module(f"triflow.{module}")
