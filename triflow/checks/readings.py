"""Check the limits, the errors and the events that say what is known of incomplete rows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, name_column, refuse_cells
from triflow.checks.frames import is_pandas
from triflow.checks.graphs import check_columns
from triflow.checks.names import Names, column_labels, keyed


def as_gappy_tensor(value: Data, name: str) -> Tensor:
    """A tensor on the CPU, in which None and pandas' NA have become NaN.

    Examples:
        >>> as_gappy_tensor([[1, None]], "x").tolist()
        [[1.0, nan]]
    """
    try:
        return as_tensor(value, name).detach().cpu()
    except TypeError:
        import pandas as pd  # It is slow to import.

        cells = np.asarray(value)
        if cells.dtype != object or not (is_gap := np.asarray(pd.isna(cells))).any():
            raise
        return as_tensor(np.where(is_gap, math.nan, cells), name)


def as_cells(value: Any, name: str, shape: tuple[int, ...], names: Names) -> Tensor:
    """A float64 number for each cell of rows ``(..., d)``, and NaN where none is given.

    Examples:
        >>> as_cells({"b": 0.5}, "high", (2, 2), ("a", "b")).tolist()
        [[nan, 0.5], [nan, 0.5]]
    """
    cells = torch.full(shape, math.nan, dtype=torch.float64, device="cpu")
    is_by_column = is_pandas(value, "Series") and names and {*value.index} <= {*names}
    if names and column_labels(value):
        value = {label: value[label] for label in column_labels(value)}
    if isinstance(value, Mapping) or is_by_column:
        by_column = keyed(value, name, names)
        for column in check_columns(by_column, name, shape[-1]):
            cells[..., column] = _broadcast(by_column[column], name, shape[:-1])
    elif value is not None:
        is_one_column = shape[-1] == 1 and np.shape(value) == shape[:-1]
        cells[:] = _broadcast(value, name, shape[:-1] if is_one_column else shape).reshape(shape)
    return cells


def _broadcast(value: Data, name: str, shape: tuple[int, ...]) -> Tensor:
    numbers = as_gappy_tensor(value, name).double()
    try:
        return numbers.expand(shape)
    except RuntimeError as error:
        raise ValueError(
            f"{name} has shape {tuple(numbers.shape)}, which does not broadcast to {tuple(shape)}; "
            "give one number, one for each column, or one for each cell"
        ) from error


def check_readings(
    x: Tensor, low: Tensor, high: Tensor, noise: Tensor, labels: Sequence[Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Refuse limits and errors that no value can have. Where they are NaN, give open and 0."""
    low, high = low.where(~low.isnan(), -math.inf), high.where(~high.isnan(), math.inf)
    refuse_cells(low > high, low, "low", "that is above high", labels)
    for limit, name, end in ((low, "low", math.inf), (high, "high", -math.inf)):
        refuse_cells(x.isnan() & (limit == end), limit, name, "no value lies beyond that", labels)
    cure = "a standard deviation must be finite, and not negative"
    refuse_cells((noise < 0) | noise.isinf(), noise, "noise", cure, labels)
    return low, high, noise.nan_to_num(0)


def check_columns_seen(low: Tensor, high: Tensor, labels: Sequence[Any]) -> None:
    """Refuse a column whose readings ``(n, d)`` could all be of one value, however far out."""
    greatest_low, least_high = low.amax(0), high.amin(0)
    for column in (greatest_low <= least_high).nonzero()[:, 0].tolist():
        is_constant = greatest_low[column] == least_high[column]
        fault = f"could be {least_high[column]} in every row" if is_constant else "is never seen"
        raise ValueError(
            f"{name_column(column, labels)} of x {fault}, so its law cannot be learned; leave it "
            "out, or add rows in which it has a value"
        )


def as_events(value: Data, shape: tuple[int, ...]) -> Tensor:
    """A mask of this shape, from truth values or from 0 and 1."""
    events = as_tensor(value, "event").cpu()
    if events.shape != shape:
        raise ValueError(f"event must have the shape of time, {shape}, not {tuple(events.shape)}")
    cure = "it must be 1 or true where the time was seen, and 0 or false where it is censored"
    refuse_cells((events != 0) & (events != 1), events, "event", cure)
    return events == 1


def check_present(is_missing: np.ndarray, name: str) -> None:
    """Refuse an argument with a missing value."""
    if is_missing.any():
        raise ValueError(f"{name} is missing in row {is_missing.nonzero()[0][0]}; drop that row")
