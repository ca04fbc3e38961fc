"""Find the installed kernels, and choose the widest vectors that this CPU has."""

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
    """The kernels, or why there are none."""
    if os.environ.get("TRIFLOW_KERNELS") == "off":
        return "TRIFLOW_KERNELS is off"
    found = importlib.util.find_spec("triflow.native._kernels")
    if not found or not found.origin:
        return f"its kernels were not built; with gcc or clang present, {_REINSTALL}"
    try:
        library = ctypes.CDLL(found.origin)
    except OSError as error:
        return f"its kernels cannot be loaded ({error}); {_REINSTALL}"
    return Kernels(library, _VECTORS.get(torch.backends.cpu.get_cpu_capability(), "default"))


def describe_path() -> str:
    """Which path is in use, for people."""
    kernels = find_kernels()
    if isinstance(kernels, str):
        return f"slow path: {kernels}"
    machine = platform.machine().lower()
    default = "NEON" if machine in ("arm64", "aarch64") else "portable"
    return f"{default if kernels.vectors == 'default' else kernels.vectors.upper()} kernels"


@functools.cache
def mention_slow_path() -> None:
    """Say once that the kernels are missing, if they are. Large jobs call it."""
    if isinstance(reason := find_kernels(), str):
        logging.getLogger("triflow").warning(
            "triflow is on its slow path, which takes several times as long: %s", reason
        )
