"""Checks of a fit on held-out rows, and measures of how far it is from the truth.

``diagnose`` needs only a model and rows. The divergences need the true density, and
``js_lower_bound`` only two samples.
"""

from triflow.diagnostics.diagnosing import diagnose
from triflow.diagnostics.diagnosis import Diagnosis, StageCheck
from triflow.diagnostics.divergences import Estimate, js_divergence, kl_divergence
from triflow.diagnostics.held_out import js_lower_bound

__all__ = [
    "Diagnosis",
    "Estimate",
    "StageCheck",
    "diagnose",
    "js_divergence",
    "js_lower_bound",
    "kl_divergence",
]
