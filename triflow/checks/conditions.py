"""Conditions on columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_finite, refuse_cells
from triflow.checks.graphs import check_columns


def as_given(
    given: Mapping[int, Data], features: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Rows ``(..., features)`` that broadcast to ``shape``, with NaN in the free columns."""
    if not isinstance(given, Mapping):
        raise TypeError(f"given must map column indices to values, such as {{0: 1.5}}: {given!r}")
    columns = [torch.tensor(math.nan, dtype=dtype, device="cpu")] * features
    for column, value in zip(
        check_columns(given, "the columns in given", features), given.values(), strict=True
    ):
        values = as_tensor(value, f"given[{column}]").detach().cpu()
        check_finite(values, f"given[{column}]")
        sizes = zip(reversed(values.shape), reversed(shape), strict=False)
        if values.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise ValueError(
                f"given[{column}] has shape {tuple(values.shape)}; pass one value, or one for each "
                f"row of the sample, {shape}"
            )
        columns[column] = values.to(dtype)
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


def check_supported(values: Tensor, name: str, supports: Sequence[Any]) -> None:
    """Refuse an infinity, or a value outside its column's support. NaN passes."""
    for column, (own, support) in enumerate(zip(values.unbind(-1), supports, strict=True)):
        outside = (own < support.low) | (own > support.high) | own.isinf()
        cure = f"that is outside its support, {support!r}"
        refuse_cells(outside, own, f"column {column} of {name}", cure)
