"""Array-likes, as tensors of the right shape and range."""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.checks.names import Names, by_name, column_labels

Data = Any  # a tensor, or anything that numpy.asarray reads as numbers


def as_tensor(value: Data, name: str) -> Tensor:
    """A float32 or float64 tensor that shares the input's memory where it can."""
    if not isinstance(value, Tensor):
        array = _as_array(value, name)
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


def _as_array(value: Data, name: str) -> np.ndarray:
    if np.ma.is_masked(value):
        value = value.astype(float).filled(np.nan)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length") from error
    if array.dtype.kind not in "fiub":
        for index, cell in np.ndenumerate(np.asarray(value, dtype=object)):
            if array.dtype.kind in "mM" or not isinstance(cell, numbers.Real | np.bool_):
                raise TypeError(
                    f"{name} holds {cell!r}{_place(index, column_labels(value))}, which is not a "
                    "real number; convert it or leave it out"
                )
    single = array.dtype.kind == "f" and array.itemsize <= 4
    array = array.astype(np.float32 if single else np.float64, copy=False)
    viewable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return array if viewable else array.copy()


def name_column(index: int, labels: Sequence[Any]) -> str:
    """How errors refer to a column."""
    return f"column {index} ({labels[index]!r})" if labels else f"column {index}"


def _place(index: Sequence[int], labels: Sequence[Any]) -> str:
    if len(index) == 2:
        return f" in row {index[0]}, {name_column(index[1], labels)}"
    return f" at index {', '.join(map(str, index))}" if index else ""


def refuse_cells(
    bad: Tensor,
    values: Tensor,
    name: str,
    cure: str,
    labels: Sequence[Any] = (),
    rows: Tensor | None = None,
) -> None:
    """Raise for the first cell of ``values`` that ``bad`` marks, if there is one.

    If the values are a piece of the user's table, ``rows`` has their row numbers in it.
    """
    if bad.any():
        first = torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)
        index = [int(axis) for axis in first]
        if rows is not None:
            index[0] = int(rows[index[0]])
        raise ValueError(f"{name} holds {values[first].item()}{_place(index, labels)}; {cure}")


def check_range(
    values: Tensor, name: str, low: float, high: float, cure: str, labels: Sequence[Any] = ()
) -> None:
    """Refuse NaN, and values outside [low, high]. Compiled code and CUDA graphs skip the check."""
    capturing = values.is_cuda and torch.cuda.is_current_stream_capturing()
    if capturing or torch.compiler.is_compiling() or values.numel() == 0:
        return
    values = values.detach()
    # Under vmap, bool() needs the whole batch's results.
    if not torch.func.debug_unwrap((values.amin() >= low) & (values.amax() <= high)).all():
        refuse_cells(~((values >= low) & (values <= high)), values, name, cure, labels)


def check_finite(values: Tensor, name: str, labels: Sequence[Any] = ()) -> None:
    """Refuse NaN and infinities."""
    largest = torch.finfo(values.dtype).max
    check_range(values, name, -largest, largest, "drop that row or fill the value in", labels)


def as_points(value: Data, name: str, width: int, names: Names = None) -> Tensor:
    """Points ``(..., width)``. At width 1, a flat array is that many points, as in ``fit``."""
    points = as_tensor(by_name(value, name, names), name)
    if width == 1 and points.ndim <= 1 and points.shape != (1,):
        points = points[..., None]
    if points.ndim == 0 or points.shape[-1] != width:
        raise ValueError(f"{name} must have shape (..., {width}), not {tuple(points.shape)}")
    return points


def check_context_expected(value: Data | None, width: int, name: str) -> None:
    """Refuse a context that is missing, or that the flow does not take."""
    if value is None and width:
        raise ValueError(f"{name} is missing: this flow needs one of shape (..., {width})")
    if value is not None and not width:
        raise ValueError(f"{name} is not expected: this flow was built with context=0")


def as_context(value: Data | None, width: int, names: Names = None) -> Tensor:
    """Finite contexts ``(..., width)``. A flow without a context gets one of width zero."""
    check_context_expected(value, width, "context")
    if value is None:
        return torch.empty(0, device="cpu")
    context = as_points(value, "context", width, names)
    check_finite(context, "context", names or column_labels(value))
    return context


def check_broadcast(points: Tensor, name: str, context: Tensor) -> tuple[int, ...]:
    """The batch shape that points and their contexts share."""
    if context.ndim == 1:
        return tuple(points.shape[:-1])
    try:
        return tuple(torch.broadcast_shapes(points.shape[:-1], context.shape[:-1]))
    except RuntimeError as error:
        raise ValueError(
            f"context of shape {tuple(context.shape)} does not match {name} of shape "
            f"{tuple(points.shape)}; pass one context, or one for each row"
        ) from error


def as_box(value: Data, most_columns: int) -> Tensor:
    """A finite ``(low, high)`` for each column, as float64 ``(d, 2)``."""
    ends = as_tensor(value, "box").cpu().double()
    if ends.ndim != 2 or ends.shape[1] != 2 or not 0 < len(ends) <= most_columns:
        raise ValueError(
            f"box must list a (low, high) for each of 1 to {most_columns} columns, not shape "
            f"{tuple(ends.shape)}; leave it out to use Monte Carlo"
        )
    if not (ends.isfinite().all() and (ends[:, 0] < ends[:, 1]).all()):
        raise ValueError(f"box needs finite ends with low < high, not {ends.tolist()}")
    return ends


def as_items(value: Data, name: str, shape: tuple[int, ...]) -> Tensor:
    """Finite signals or images ``(..., *shape)``."""
    items = as_tensor(value, name)
    if items.shape[-len(shape) :] != shape:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {wanted}), not {tuple(items.shape)}")
    check_finite(items, name)
    return items


def as_margins(value: Data, rows: int, allow_nan: bool = False) -> Tensor:
    """What a limit state returned, as float64 ``(rows, margins)`` on the CPU."""
    name = "the result of limit_state"
    if str(getattr(value, "dtype", "")).endswith("bool"):
        raise TypeError(f"{name} must be a margin that is negative in failure, not True or False")
    margins = as_tensor(value, name).cpu().double()
    if margins.ndim not in (1, 2) or len(margins) != rows or not margins.numel():
        raise ValueError(
            f"{name} must have shape ({rows},) or ({rows}, m), not {tuple(margins.shape)}"
        )
    if not allow_nan:
        check_range(margins, name, -torch.inf, torch.inf, "it must be a number for every row")
    return margins.reshape(rows, -1).clone()


def as_raw_items(value: Data, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
    """Finite items ``(..., *shape)`` for a user's network. Whole numbers keep their dtype."""
    whole = not isinstance(value, Tensor) and np.asarray(value).dtype.kind in "iu"
    items = value if isinstance(value, Tensor) else as_tensor(value, name)
    items = torch.tensor(np.ascontiguousarray(value), device="cpu") if whole else items
    if shape and tuple(items.shape[-len(shape) :]) != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {sizes}), not {tuple(items.shape)}")
    if items.is_floating_point():
        check_finite(items, name)
    return items


def as_log_densities(value: Data, rows: Tensor) -> Tensor:
    """What a user's function gave for these rows, in float64."""
    values = as_tensor(value, "the result of log_density").detach().cpu().double()
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise ValueError(
            f"log_density must give one number a row: it gave shape {tuple(values.shape)} for rows "
            f"of shape {tuple(rows.shape)}"
        )
    for row in (~(values.flatten() < torch.inf)).nonzero()[:1, 0]:
        raise ValueError(
            f"log_density gave {values[row].item()} at {rows[row].tolist()}; declare the columns' "
            "supports, or return -inf where the density is 0"
        )
    return values.flatten()
