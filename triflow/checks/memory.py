"""Refuse a model that cannot fit in memory, before any of it is built."""

import psutil
import torch


def check_memory(size: float, purpose: str, device: torch.device) -> None:
    """``size`` is in bytes."""
    cuda = device.type == "cuda"
    total = torch.cuda.mem_get_info(device)[1] if cuda else psutil.virtual_memory().total
    if size > 0.8 * total:
        raise ValueError(
            f"{purpose} needs about {size / 1e9:,.0f} GB, and there are {total / 1e9:,.0f}. Its "
            "size is the columns times the parents of each, so give each column few parents: pass "
            "a graph as parents, or parents='auto' to fit"
        )
