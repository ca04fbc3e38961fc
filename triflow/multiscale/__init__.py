"""Flows of signals and images, from coarse to fine, behind a wavelet basis or any linear map."""

from triflow.multiscale.api import fit_multiscale
from triflow.multiscale.bases import Linear, Wavelet
from triflow.multiscale.module import MultiscaleFlow

__all__ = ["Linear", "MultiscaleFlow", "Wavelet", "fit_multiscale"]
