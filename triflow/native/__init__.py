"""Fused CPU kernels for large batches, compiled when first needed if a C compiler exists.

Torch's operations define every result, and the tests hold the kernels to them.
"""

from triflow.native.kernels import Limits, available, run_flow, run_network

__all__ = ["Limits", "available", "run_flow", "run_network"]
