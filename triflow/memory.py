"""Refuse a model that cannot fit in memory, or its own file, before any of it is built."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_largest_model: ContextVar[float] = ContextVar("largest_model", default=math.inf)


def check_memory(size: float, purpose: str, device: torch.device) -> None:
    """``size`` is in bytes."""
    if size > _largest_model.get():
        raise ValueError(f"its header describes {purpose} far larger than the file; it is damaged")
    if device.type == "cuda":
        total: float = torch.cuda.mem_get_info(device)[1]
    else:
        total = min(psutil.virtual_memory().total, _container_limit())
    if size > 0.8 * total:
        raise ValueError(
            f"{purpose} needs about {size / 1e9:,.1f} GB, and there are {total / 1e9:,.1f}. Its "
            "size is the columns times the parents of each, so give each column few parents: pass "
            "a graph as parents, or parents='auto' to fit"
        )


@contextmanager
def building_from(stored: int) -> Iterator[None]:
    """Meanwhile, refuse a model that tensors of this many bytes could not fill."""
    token = _largest_model.set(4 * stored + 2**26)
    try:
        yield
    finally:
        _largest_model.reset(token)


def _container_limit() -> float:
    """The least memory limit of this process's Linux control groups, version 1 or 2."""
    limits = [math.inf]
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = _GROUPS / controllers / folder / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                limits.append(int(limit))
    return min(limits)
