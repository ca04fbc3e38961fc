"""Measures of how far a fit is from the truth."""

from triflow.diagnostics.divergences import Estimate, js_divergence, kl_divergence
from triflow.diagnostics.held_out import js_lower_bound

__all__ = ["Estimate", "js_divergence", "js_lower_bound", "kl_divergence"]
