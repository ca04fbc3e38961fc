"""Fused CPU kernels for large batches, compiled when first needed if a C compiler exists.

Torch's operations define every result, and the tests hold the kernels to them.
"""

from triflow.native.library import Limits
from triflow.native.mixture import mixture_applies, mixture_log_density
from triflow.native.networks import available, run_flow, run_network

__all__ = [
    "Limits",
    "available",
    "mixture_applies",
    "mixture_log_density",
    "run_flow",
    "run_network",
]
