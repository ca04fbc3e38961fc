"""Refuse training columns that have no density: constants, and copies of another column.

A flow's likelihood is unbounded on such a column. ``triflow.rows`` calls this before any training.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.checks.arrays import name_column

# A change of units takes a few operations, each of which rounds once.
_ROUNDINGS = 4
# Rounding may explain a misfit only up to this share of the column's spread. Otherwise two columns
# that vary in their last digits alone would pass for copies.
_LARGEST_MISFIT = 1e-3


def check_columns_differ(x: Tensor, labels: Sequence[Any]) -> None:
    """Refuse a constant column of ``x``, ``(n, d)``, and one that is affine in an earlier one."""
    columns = x.unbind(1)
    extreme_rows = zip(x.argmin(0).tolist(), x.argmax(0).tolist(), strict=True)
    # Copies, also in other units, have their extremes in the same rows. Only those are compared.
    columns_by_extremes: dict[frozenset[int], list[int]] = defaultdict(list)
    for index, (lowest, highest) in enumerate(extreme_rows):
        column = columns[index]
        if lowest == highest:  # argmin and argmax agree only if all values are equal.
            raise ValueError(
                f"{name_column(index, labels)} of x is constant ({column[0].item()}), so it has "
                "no density; leave it out"
            )
        candidates = columns_by_extremes[frozenset((lowest, highest))]
        for other in candidates:
            if _is_affine_copy(column, columns[other], lowest, highest):
                raise ValueError(
                    f"{name_column(index, labels)} of x copies {name_column(other, labels)}, up "
                    "to a shift and a factor, so the two have no joint density; leave one out"
                )
        candidates.append(index)


def _is_affine_copy(copy: Tensor, source: Tensor, lowest: int, highest: int) -> bool:
    """Whether the line through the two extreme rows explains ``copy``, up to rounding."""
    precision = torch.finfo(copy.dtype).eps
    copy, source = copy.double(), source.double()
    factor = (copy[highest] - copy[lowest]) / (source[highest] - source[lowest])
    predicted = factor * source
    # The line's intercept is taken at the median row, since a huge extreme has a huge rounding
    # error.
    middle = source.median(0).indices
    deviations = copy - copy[middle]
    misfits = deviations - factor * (source - source[middle])
    sizes = copy.abs() + predicted.abs()
    rounding = _ROUNDINGS * precision * (sizes + sizes[middle])
    tolerance = rounding.minimum(_LARGEST_MISFIT * deviations.abs().mean())
    return bool((misfits.abs() <= tolerance).all())
