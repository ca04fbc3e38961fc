"""Flows of signals and images, from coarse to fine, as pixels or in a linear basis.

A basis (``bases``) splits an item into a coarser item and details, level by level. The details
become rows with contexts (``layouts``), which one ``TriangularFlow`` a split models. ``module``
joins the levels into one density, and ``api`` fits them.
"""

from triflow.multiscale.api import fit_multiscale
from triflow.multiscale.bases import Linear, Pixels, Wavelet
from triflow.multiscale.module import MultiscaleFlow

__all__ = ["Linear", "MultiscaleFlow", "Pixels", "Wavelet", "fit_multiscale"]
