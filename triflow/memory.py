"""Refuse a model that cannot fit in memory, or in its file, before any of it is built.

Whatever allocates by a size that a user or a file's header gave calls ``check_memory`` first. While
a file is loaded, ``building_from`` also limits those sizes by what the file holds.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch

_MEMBERSHIPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")

# The rest of the memory is left to the data, to Python and to the system.
_USABLE_SHARE = 0.8
# Sizes are estimates, and a model also has tensors that its file does not. So a model is allowed
# several times its file's bytes, plus a fixed amount that matters for small files.
_BYTES_PER_STORED_BYTE = 4
_SPARE_BYTES = 2**26

_largest_model: ContextVar[float] = ContextVar("largest_model", default=math.inf)


def check_memory(size: float, purpose: str, device: torch.device) -> None:
    """Refuse ``size`` bytes on a device that lacks them. ``purpose`` names them in errors."""
    if size > _largest_model.get():
        raise ValueError(f"its header describes {purpose} far larger than the file; it is damaged")
    if device.type == "cuda":
        total: float = torch.cuda.mem_get_info(device)[1]
    else:
        total = min(psutil.virtual_memory().total, _container_limit())
    if size > _USABLE_SHARE * total:
        raise ValueError(
            f"{purpose} needs about {size / 1e9:,.1f} GB, and there are {total / 1e9:,.1f}. Its "
            "size is the columns times the parents of each, so give each column few parents: pass "
            "a graph as parents, or parents='auto' to fit"
        )


@contextmanager
def building_from(stored_bytes: int) -> Iterator[None]:
    """During this block, ``check_memory`` refuses sizes far above the file's ``stored_bytes``."""
    token = _largest_model.set(_BYTES_PER_STORED_BYTE * stored_bytes + _SPARE_BYTES)
    try:
        yield
    finally:
        _largest_model.reset(token)


def _container_limit() -> float:
    """The least memory limit of this process's Linux control groups, version 1 or 2."""
    if not _MEMBERSHIPS.exists():
        return math.inf
    limits = [math.inf]
    for line in _MEMBERSHIPS.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        # Only version 1 lists controllers. In both, the limits of enclosing groups apply too.
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(f".{group_name}")
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # A group without a limit has no file, or "max".
                limits.append(int(Path(_GROUPS, controllers, folder, file_name).read_text()))
    return min(limits)
