"""Reading the density sets and memory use, and printing Markdown tables."""

import platform
import re
from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def load_set(folder: Path, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The arrays ``train``, ``valid`` and ``test`` of ``<name>.npz``."""
    with np.load(folder / f"{name}.npz") as arrays:
        train, valid, test = (torch.from_numpy(arrays[part]) for part in ("train", "valid", "test"))
    return train, valid, test


def status_megabytes(field: str) -> float:
    """This process's resident memory (``VmRSS``) or its peak (``VmHWM``), on Linux."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024 / 1e6


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: object) -> None:
    print(f"\ntorch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads\n")
    print_row(*cells)
    print_row(*["---"] * len(cells))
