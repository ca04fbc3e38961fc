"""Find the installed kernels, and choose the widest vectors that this CPU has.

The library holds each kernel once for each width of vectors. It is loaded by ``ctypes``, and never
imported, so a missing or broken one only sends the work down the slow path.
"""

import ctypes
import functools
import importlib.util
import logging
import os
import platform
from typing import NamedTuple

import torch

_VECTORS = {"AVX2": "avx2", "AVX512": "avx512"}
_REINSTALL = "install triflow-torch again, with `pip install .` in its clone"


class Kernels(NamedTuple):
    """The library, and the suffix of its kernels for this CPU."""

    library: ctypes.CDLL
    vectors: str


@functools.cache
def find_kernels() -> Kernels | str:
    """Give the kernels, or the reason why there are none."""
    if os.environ.get("TRIFLOW_KERNELS") == "off":
        return "TRIFLOW_KERNELS is off"
    spec = importlib.util.find_spec("triflow.native._kernels")
    if not spec or not spec.origin:
        return f"its kernels were not built; with gcc or clang present, {_REINSTALL}"
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        return f"its kernels cannot be loaded ({error}); {_REINSTALL}"
    return Kernels(library, _VECTORS.get(torch.backends.cpu.get_cpu_capability(), "default"))


def describe_path() -> str:
    """Say which path is in use, as ``triflow --version`` prints it."""
    kernels = find_kernels()
    if isinstance(kernels, str):
        return f"slow path: {kernels}"
    if kernels.vectors != "default":
        return f"{kernels.vectors.upper()} kernels"
    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    return "NEON kernels" if is_arm else "portable kernels"


@functools.cache
def mention_slow_path() -> None:
    """Say once that the kernels are missing, if they are. Large jobs call it."""
    if isinstance(reason := find_kernels(), str):
        logging.getLogger("triflow").warning(
            "triflow is on its slow path, which takes several times as long: %s", reason
        )
