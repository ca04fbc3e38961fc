"""Conditions on columns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_finite, name_column, refuse_cells
from triflow.checks.graphs import check_columns
from triflow.checks.names import Names, keyed


def as_given(
    given: Mapping[Any, Data],
    argument: str,
    features: int,
    names: Names,
    shape: tuple[int, ...] | None,
    dtype: torch.dtype,
    holes: bool,
) -> Tensor:
    """Rows ``(..., features)`` with NaN in the free columns, and in any ``holes``.

    They broadcast to ``shape``, which by default is that of the largest value.
    """
    columns = [torch.tensor(math.nan, dtype=dtype, device="cpu")] * features
    indices = check_columns(keyed(given, argument, names), f"the columns in {argument}", features)
    tensors = {key: as_tensor(own, f"{argument}[{key!r}]") for key, own in given.items()}
    if shape is None:
        shape = tuple(max(tensors.values(), key=torch.numel, default=columns[0]).shape)
    for column, (key, values) in zip(indices, tensors.items(), strict=True):
        if not holes:
            check_finite(values, f"{argument}[{key!r}]")
        sizes = zip(reversed(values.shape), reversed(shape), strict=False)
        if values.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise ValueError(
                f"{argument}[{key!r}] has shape {tuple(values.shape)}; pass one value, or one for "
                f"each row, {shape}"
            )
        columns[column] = values.detach().cpu().to(dtype)
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


def as_ranges(
    ranges: Mapping[Any, Any], names: Names, supports: Sequence[Any]
) -> dict[int, tuple[float, float]]:
    """The ends of each column's range, which must reach into its support."""
    listed = keyed(ranges, "given", names)
    for column in check_columns(listed, "the columns in given", len(supports)):
        check_numeric_ends(listed[column], "given")
        if (
            listed[column].high <= supports[column].low
            or listed[column].low >= supports[column].high
        ):
            raise ValueError(
                f"given has {listed[column]!r} for {name_column(column, names or ())}, which is "
                f"outside its support, {supports[column]!r}"
            )
    return {column: (own.low, own.high) for column, own in listed.items()}


def check_numeric_ends(interval: Any, argument: str) -> None:
    """Refuse a range of times or of text where numbers are meant."""
    if not getattr(interval, "is_numeric", True):
        raise TypeError(f"{argument} has {interval!r}, whose ends must be numbers there")


def check_supported(values: Tensor, name: str, supports: Sequence[Any]) -> None:
    """Refuse an infinity, or a value outside its column's support. NaN passes."""
    for column, (own, support) in enumerate(zip(values.unbind(-1), supports, strict=True)):
        outside = (own < support.low) | (own > support.high) | own.isinf()
        cure = f"that is outside its support, {support!r}"
        refuse_cells(outside, own, f"column {column} of {name}", cure)
