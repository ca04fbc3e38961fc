"""Flows of signals and images, from coarse to fine, behind a wavelet basis or any linear map.

A basis (``bases``) splits an item into a coarser item and details, level by level. Each level's
details become rows with contexts (``neighbours``), which one ``TriangularFlow`` models. ``module``
joins the levels into one density, and ``api`` fits them.
"""

from triflow.multiscale.api import fit_multiscale
from triflow.multiscale.bases import Linear, Wavelet
from triflow.multiscale.module import MultiscaleFlow

__all__ = ["Linear", "MultiscaleFlow", "Wavelet", "fit_multiscale"]
