"""Check the shapes of the points, contexts and items that a model is asked about.

These run on each call of a method such as ``log_prob``, so they copy nothing and stay on the
input's device. Training data, which may be far larger, go through ``stored`` instead.
"""

import numpy as np
import torch
from torch import Tensor

from triflow.checks.arrays import Data, as_tensor, check_finite, check_range
from triflow.checks.names import Names, by_name, column_labels


def as_points(value: Data, name: str, width: int, names: Names = None) -> Tensor:
    """Points ``(..., width)``. At width 1, a flat array is that many points, as in ``fit``.

    A frame's columns are put in the order of ``names``.

    Examples:
        >>> as_points([1, 2, 3], "x", width=1).shape
        torch.Size([3, 1])
    """
    points = as_tensor(by_name(value, name, names), name)
    if width == 1 and points.ndim <= 1 and points.shape != (1,):
        points = points[..., None]
    _check_last_axes(points, name, (width,))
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
    """The batch shape that points ``(..., d)`` and their contexts ``(..., c)`` share."""
    batch_shape = tuple(points.shape[:-1])
    # These are the common cases, and broadcast_shapes is slow.
    if context.ndim == 1 or context.shape[:-1] == batch_shape:
        return batch_shape
    try:
        return tuple(torch.broadcast_shapes(batch_shape, context.shape[:-1]))
    except RuntimeError as error:
        raise ValueError(
            f"context of shape {tuple(context.shape)} does not match {name} of shape "
            f"{tuple(points.shape)}; pass one context, or one for each row"
        ) from error


def as_items(value: Data, name: str, shape: tuple[int, ...]) -> Tensor:
    """Finite signals or images ``(..., *shape)``, as floats."""
    return as_raw_items(as_tensor(value, name), name, shape)


def as_raw_items(value: Data, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
    """Finite items ``(..., *shape)`` for a user's network. Whole numbers keep their dtype."""
    if isinstance(value, Tensor):
        items = value
    elif np.asarray(value).dtype.kind in "iu":
        items = torch.tensor(np.ascontiguousarray(value), device="cpu")
    else:
        items = as_tensor(value, name)
    if shape:
        _check_last_axes(items, name, shape)
    if items.is_floating_point():
        check_finite(items, name)
    return items


def _check_last_axes(values: Tensor, name: str, shape: tuple[int, ...]) -> None:
    if values.shape[-len(shape) :] != shape:
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {sizes}), not {tuple(values.shape)}")


def as_box(value: Data, most_columns: int) -> Tensor:
    """A finite ``(low, high)`` for each column, as float64 ``(d, 2)``."""
    ends = as_tensor(value, "box").to("cpu", torch.float64)
    if ends.shape[1:] != (2,) or not 0 < len(ends) <= most_columns:
        raise ValueError(
            f"box must list a (low, high) for each of 1 to {most_columns} columns, not shape "
            f"{tuple(ends.shape)}; leave it out to use Monte Carlo"
        )
    low, high = ends.T
    if not (ends.isfinite().all() and (low < high).all()):
        raise ValueError(f"box needs finite ends with low < high, not {ends.tolist()}")
    return ends


def as_margins(value: Data, rows: int, allow_nan: bool = False) -> Tensor:
    """What a user's limit state returned, as a float64 copy ``(rows, margins)`` on the CPU.

    These are the safety margins of ``failure_probability``, and not the margins of a flow.
    """
    name = "the result of limit_state"
    if str(getattr(value, "dtype", "")).endswith("bool"):  # It may be numpy's or torch's.
        raise TypeError(f"{name} must be a margin that is negative in failure, not True or False")
    margins = as_tensor(value, name).to("cpu", torch.float64, copy=True)
    if margins.ndim not in (1, 2) or len(margins) != rows or not margins.numel():
        raise ValueError(
            f"{name} must have shape ({rows},) or ({rows}, m), not {tuple(margins.shape)}"
        )
    if not allow_nan:
        check_range(margins, name, -torch.inf, torch.inf, "it must be a number for every row")
    return margins.reshape(rows, -1)


def as_log_densities(value: Data, rows: Tensor) -> Tensor:
    """What a user's log density returned for rows ``(n, d)``, as float64 ``(n,)`` on the CPU."""
    values = as_tensor(value, "the result of log_density").detach().to("cpu", torch.float64)
    count = len(rows)
    if values.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"log_density must give one number a row: it gave shape {tuple(values.shape)} for rows "
            f"of shape {tuple(rows.shape)}"
        )
    values = values.flatten()
    is_valid = values < torch.inf  # This is false for NaN too.
    if not is_valid.all():
        row = is_valid.tolist().index(False)
        raise ValueError(
            f"log_density gave {values[row].item()} at {rows[row].tolist()}; declare the columns' "
            "supports, or return -inf where the density is 0"
        )
    return values
