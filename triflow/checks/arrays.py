"""Turn a user's array-likes into tensors, and refuse values that are out of range.

The other checks on arrays build on these. An error names the argument, the row and the column of
the first bad value, and says what to do about it.
"""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow import modes
from triflow.checks.names import column_labels

# A tensor, or anything that numpy.asarray reads as numbers.
Data = Any


def as_tensor(value: Data, name: str) -> Tensor:
    """A float32 or float64 tensor that shares the input's memory where it can.

    Examples:
        >>> as_tensor([[1, 2]], "x")
        tensor([[1., 2.]], dtype=torch.float64)
    """
    if not isinstance(value, Tensor):
        array = _as_float_array(value, name)
        with warnings.catch_warnings():
            # Inputs are never written to, so read-only arrays need no copy.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array)
    if value.is_complex():
        raise TypeError(f"{name} is complex; pass its real and imaginary parts as columns")
    if value.dtype in (torch.float32, torch.float64):
        return value
    # float64 holds integer timestamps and counts exactly, but Apple's GPUs lack it.
    return value.float() if value.is_floating_point() or value.is_mps else value.double()


def _as_float_array(value: Data, name: str) -> np.ndarray:
    """An array of floats that torch can view. Masked values become NaN."""
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    if array.dtype.kind not in "fiub":
        holds_times = array.dtype.kind in "mM"  # As objects, some times would pass for integers.
        for index, cell in np.ndenumerate(np.asarray(value, dtype=object)):
            if holds_times or not isinstance(cell, numbers.Real | np.bool_):
                raise TypeError(
                    f"{name} holds {cell!r}{_name_place(index, column_labels(value))}, which is "
                    "not a real number; convert it or leave it out"
                )
    is_single_precision = array.dtype.kind == "f" and array.itemsize <= 4
    array = array.astype(np.float32 if is_single_precision else np.float64, copy=False)
    is_viewable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array if is_viewable else array.copy()


def name_column(index: int, labels: Sequence[Any]) -> str:
    """How errors refer to a column: by its index, and by its label if there are labels."""
    if len(labels) == 1:  # A table's columns are checked one at a time, so the index says nothing.
        return f"column {labels[0]!r}"
    return f"column {index} ({labels[index]!r})" if labels else f"column {index}"


def _name_place(index: Sequence[int], labels: Sequence[Any]) -> str:
    """How errors refer to an entry of an array, such as " in row 3, column 0"."""
    match index:
        case []:
            return ""
        case [row, column]:
            return f" in row {row}, {name_column(column, labels)}"
    return f" at index {', '.join(map(str, index))}"


def refuse_cells(
    bad: Tensor,
    values: Tensor,
    name: str,
    cure: str,
    labels: Sequence[Any] = (),
    rows: Tensor | Sequence[int] | None = None,
) -> None:
    """Raise for the first of the values that ``bad`` marks, if there is one.

    Args:
        bad: A mask with the shape of ``values``.
        values: The argument's values, or some of its rows.
        name: The argument's name.
        cure: The advice with which the error ends.
        labels: The names of the columns, if they have any.
        rows: If ``values`` has only some of the argument's rows, their numbers in the argument.
    """
    if not bad.any():
        return
    index = bad.nonzero()[0].tolist()
    value = values[bad][0].item()
    if rows is not None:
        index[0] = int(rows[index[0]])
    raise ValueError(f"{name} holds {value}{_name_place(index, labels)}; {cure}")


def check_range(
    values: Tensor,
    name: str,
    low: float,
    high: float,
    cure: str,
    labels: Sequence[Any] = (),
    rows: Sequence[int] | None = None,
) -> None:
    """Refuse NaN, and values outside [low, high]. The error is that of ``refuse_cells``.

    Compiled code and CUDA graphs cannot branch on values, so they skip the check.
    """
    is_captured = values.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_captured or torch.compiler.is_compiling() or not values.numel():
        return
    values = values.detach()
    if modes.is_eager(values):  # Python's comparisons are faster than torch's.
        least, greatest = values.aminmax()
        if low <= least.item() and greatest.item() <= high:
            return
    are_all_inside = (values.amin() >= low) & (values.amax() <= high)
    # Under vmap, Python cannot branch on a batched tensor, so all its entries are unwrapped.
    if not torch.func.debug_unwrap(are_all_inside).all():
        refuse_cells(values.clamp(low, high) != values, values, name, cure, labels, rows)


def check_finite(
    values: Tensor,
    name: str,
    labels: Sequence[Any] = (),
    rows: Sequence[int] | None = None,
    cure: str | None = None,
) -> None:
    """Refuse NaN and infinities. The error is that of ``refuse_cells``."""
    largest = torch.finfo(values.dtype).max
    cure = cure or "drop that row or fill the value in"
    check_range(values, name, -largest, largest, cure, labels, rows)
