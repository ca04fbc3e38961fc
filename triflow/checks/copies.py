"""Columns that have no density."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.checks.arrays import name_column


def check_columns_differ(x: Tensor, labels: Sequence[Any]) -> None:
    """Refuse a constant column, and one that copies another: neither has a density."""
    (low, lowest), (high, highest) = x.min(0), x.max(0)
    for column in (low == high).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"{name_column(column, labels)} of x is constant ({low[column].item()}), so it has no "
            "density; leave it out"
        )
    # Copies, also in other units, have their extremes in the same rows. Only those are compared.
    candidates: dict[frozenset[int], list[int]] = {}
    for column, ends in enumerate(zip(lowest.tolist(), highest.tolist(), strict=True)):
        earlier = candidates.setdefault(frozenset(ends), [])
        for other in earlier:
            if _is_affine_copy(x[:, column], x[:, other], ends):
                raise ValueError(
                    f"{name_column(column, labels)} of x copies {name_column(other, labels)}, up "
                    "to a shift and a factor, so the two have no joint density; leave one out"
                )
        earlier.append(column)


def _is_affine_copy(copy: Tensor, source: Tensor, ends: tuple[int, int]) -> bool:
    eps = torch.finfo(copy.dtype).eps
    copy, source = copy.double(), source.double()
    factor = (copy[ends[1]] - copy[ends[0]]) / (source[ends[1]] - source[ends[0]])
    anchor = source.argsort()[len(source) // 2]
    misfit = (copy - copy[anchor]) - factor * (source - source[anchor])
    size = copy.abs() + (factor * source).abs()
    rounding = 4 * eps * (size + size[anchor])
    # Where rounding is not small beside the spread, only an exact match proves a copy.
    spread = (copy - copy[anchor]).abs().mean()
    return bool((misfit.abs() <= torch.minimum(rounding, 1e-3 * spread)).all())
