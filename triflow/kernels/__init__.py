"""Fused CPU kernels, which Numba compiles once for a machine.

Torch's operations define every result, and the tests hold the kernels to them. The kernels import
their constants from there, and its formulas too wherever one function can serve both.

``simd/`` has the vectors and pointers that they are written in. ``sweep.py`` draws and scores, and
``backward.py`` gives its gradient; ``flow/fused.py`` calls both. The kernel for training is in
``adversarial/kernels/``. Numba is slow to import, so this module itself does without it.
"""

import os

# Each network serves so many rows in turn, so that its weights are fetched once for all.
GROUP = 256


def applies() -> bool:
    """Tell whether the kernels are switched on."""
    return os.environ.get("TRIFLOW_KERNELS") != "off"


def describe_path() -> str:
    """Say which path is in use, as ``triflow --version`` prints it."""
    if not applies():
        return "slow path: TRIFLOW_KERNELS is off"
    from triflow.kernels.simd.machine import REGISTER_LANES

    return f"{32 * REGISTER_LANES}-bit kernels"
