"""Check the values and ranges that a query is given for some of a flow's columns.

``flow/queries.py`` calls these on ``given`` and ``do``, and builds its evidence from their results.
"""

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
    allow_missing: bool,
) -> Tensor:
    """Rows ``(..., features)`` on the CPU with the given values, and NaN in the other columns.

    Args:
        given: For some columns, one value or one for each row.
        argument: The argument's name, for errors.
        features: The flow's number of columns.
        names: The flow's column names.
        shape: The batch shape that the values must broadcast to. None takes the largest value's.
        dtype: The result's dtype.
        allow_missing: Whether a value may be NaN.

    Examples:
        >>> as_given({1: [5, 6]}, "given", 2, None, None, torch.float32, False)
        tensor([[nan, 5.],
                [nan, 6.]])
    """
    indices = check_columns(keyed(given, argument, names), f"the columns in {argument}", features)
    entries = {f"{argument}[{column!r}]": values for column, values in given.items()}
    tensors = {entry: as_tensor(values, entry) for entry, values in entries.items()}
    unknown = torch.tensor(math.nan, dtype=dtype, device="cpu")
    if shape is None:
        shape = tuple(max(tensors.values(), key=torch.numel, default=unknown).shape)
    columns = [unknown] * features
    for index, (entry, values) in zip(indices, tensors.items(), strict=True):
        if not allow_missing:
            check_finite(values, entry)
        try:
            values.expand(shape)
        except RuntimeError as error:
            raise ValueError(
                f"{entry} has shape {tuple(values.shape)}; pass one value, or one for each row, "
                f"{shape}"
            ) from error
        columns[index] = values.detach().to(unknown)
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


def as_ranges(
    ranges: Mapping[Any, Any], names: Names, supports: Sequence[Any]
) -> dict[int, tuple[float, float]]:
    """The ends of the ranges in ``given`` by column index. Each must overlap its support."""
    by_index = keyed(ranges, "given", names)
    ends = {}
    for column in check_columns(by_index, "the columns in given", len(supports)):
        interval, support = by_index[column], supports[column]
        check_numeric_ends(interval, "given")
        if interval.high <= support.low or interval.low >= support.high:
            raise ValueError(
                f"given has {interval!r} for {name_column(column, names or ())}, which is "
                f"outside its support, {support!r}"
            )
        ends[column] = interval.low, interval.high
    return ends


def check_numeric_ends(interval: Any, argument: str) -> None:
    """Refuse an ``Interval`` of times or of text where numbers are meant. Other supports pass."""
    if not getattr(interval, "is_numeric", True):
        raise TypeError(f"{argument} has {interval!r}, whose ends must be numbers there")


def check_supported(rows: Tensor, name: str, supports: Sequence[Any]) -> None:
    """Refuse an infinity in rows ``(..., d)``, or a value outside its support. NaN passes."""
    for column, (values, support) in enumerate(zip(rows.unbind(-1), supports, strict=True)):
        is_outside = (values < support.low) | (values > support.high) | values.isinf()
        cure = f"that is outside its support, {support!r}"
        refuse_cells(is_outside, values, f"column {column} of {name}", cure)
