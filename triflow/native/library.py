"""Compile ``kernels.c``, and call it."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_FLAGS = "-O3 -march=native -fno-math-errno -fno-trapping-math -fopenmp -shared -fPIC"


class Limits(NamedTuple):
    """Where levels, a layer's log scale and its components' log scales level off."""

    level: float
    scale_low: float
    scale_high: float
    component_low: float
    component_high: float
    component_base: float

    def tensor(self) -> Tensor:
        return torch.tensor(self, dtype=torch.float64, device="cpu")


def call(name: str, *arguments: int | Tensor) -> None:
    """A tensor is passed as its address, and 0 stands for none."""
    numbers = (a.data_ptr() if isinstance(a, Tensor) else a for a in arguments)
    getattr(library(), name)(*map(ctypes.c_long, numbers))


@functools.cache
def library() -> ctypes.CDLL | None:
    """None if it cannot be built. It is built for this process, so no stale file can be loaded."""
    if os.name != "posix":
        return None
    compiler, source = (
        shlex.split(os.environ.get("CC", "cc")),
        Path(__file__).with_name("kernels.c"),
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            target = os.path.join(folder, "kernels.so")
            command = [*compiler, *_FLAGS.split(), str(source), "-o", target, "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            return ctypes.CDLL(target)
    except (OSError, subprocess.SubprocessError):
        return None
