"""Conditions on columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_finite, refuse_cells
from triflow.checks.graphs import check_columns
from triflow.checks.names import Names, keyed


def as_given(
    given: Mapping[Any, Data],
    features: int,
    names: Names,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> Tensor:
    """Rows ``(..., features)`` that broadcast to ``shape``, with NaN in the free columns."""
    if not isinstance(given, Mapping | pd.DataFrame):
        raise TypeError(f"given must map columns to values, such as {{0: 1.5}}: {given!r}")
    columns = [torch.tensor(math.nan, dtype=dtype, device="cpu")] * features
    indices = check_columns(keyed(given, "given", names), "the columns in given", features)
    for column, (key, value) in zip(indices, given.items(), strict=True):
        values = as_tensor(value, f"given[{key!r}]").detach().cpu()
        check_finite(values, f"given[{key!r}]")
        sizes = zip(reversed(values.shape), reversed(shape), strict=False)
        if values.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise ValueError(
                f"given[{key!r}] has shape {tuple(values.shape)}; pass one value, or one for each "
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
