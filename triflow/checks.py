"""The one place where users' input becomes tensors, or an error that names the cause."""

import math
import numbers
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

Data = Any  # a tensor, or anything that numpy.asarray reads as numbers


def check_count(value: Any, name: str, minimum: int = 0, maximum: float = math.inf) -> int:
    """``value`` as an int within the limits."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}")
    return int(value)


def check_between(value: Any, name: str, low: float, high: float) -> float:
    """``value`` as a float strictly between the limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low < float(value) < high:
        raise ValueError(f"{name} must lie strictly between {low} and {high}, not {value}")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """``value``, if it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_smoothness(k: int, alpha: float) -> None:
    """Refuse what is not the order and exponent of a Hölder space of generators."""
    check_count(k, "k", minimum=1)
    if check_between(alpha, "alpha", 0, math.inf) > 1:
        raise ValueError(f"alpha must be at most 1, not {alpha}")


def check_order(order: Sequence[int] | None, features: int) -> list[int]:
    """A permutation of the column indices; the identity for None."""
    if order is None:
        return list(range(features))
    columns = [check_count(column, "each entry of order") for column in order]
    if sorted(columns) != list(range(features)):
        raise ValueError(f"order must list each column from 0 to {features - 1} once: {columns}")
    return columns


def check_widths(widths: Sequence[int]) -> tuple[int, ...]:
    """The widths of one or more hidden layers."""
    if not isinstance(widths, Sequence) or not widths:
        raise TypeError(f"hidden_features must list widths, such as (64, 64), not {widths!r}")
    return tuple(check_count(width, "each of hidden_features", minimum=1) for width in widths)


def check_sample_shape(n: int | Sequence[int]) -> tuple[int, ...]:
    """The shape that a count or a shape ``n`` stands for."""
    sizes = n if isinstance(n, Sequence) else [n]
    return tuple(check_count(size, "n") for size in sizes)


def as_generator(seed: int | torch.Generator | None) -> torch.Generator:
    """A private CPU generator. For None, its seed is drawn from torch's global generator."""
    if seed is None:
        seed = torch.default_generator
    if isinstance(seed, torch.Generator):
        seed = int(torch.randint(2**62, (), generator=seed, device=seed.device))
    return torch.Generator("cpu").manual_seed(check_count(seed, "seed", maximum=2**64 - 1))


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


def column_labels(value: Data) -> list[Any]:
    """A data frame's column names; empty for other input."""
    return list(getattr(value, "columns", ()))


def name_column(index: int, labels: Sequence[Any]) -> str:
    """How errors refer to a column."""
    return f"column {index} ({labels[index]!r})" if labels else f"column {index}"


def _place(index: Sequence[int], labels: Sequence[Any]) -> str:
    if len(index) == 2:
        return f" in row {index[0]}, {name_column(index[1], labels)}"
    return f" at index {', '.join(map(str, index))}" if index else ""


def refuse_cells(
    bad: Tensor, values: Tensor, name: str, cure: str, labels: Sequence[Any] = ()
) -> None:
    """Raise for the first cell of ``values`` that ``bad`` marks, if there is one."""
    if bad.any():
        first = torch.unravel_index(bad.flatten().byte().argmax(), bad.shape)
        place = _place([int(axis) for axis in first], labels)
        raise ValueError(f"{name} holds {values[first].item()}{place}; {cure}")


def check_range(
    values: Tensor, name: str, low: float, high: float, cure: str, labels: Sequence[Any] = ()
) -> None:
    """Refuse NaN, and values outside [low, high]. Compiled code skips the check."""
    if torch.compiler.is_compiling() or values.numel() == 0:
        return
    values = values.detach()
    # Unlike bool(), this works under vmap; torch.distributions checks its arguments so too.
    if not torch._is_all_true((values.amin() >= low) & (values.amax() <= high)):
        refuse_cells(~((values >= low) & (values <= high)), values, name, cure, labels)


def check_finite(values: Tensor, name: str, labels: Sequence[Any] = ()) -> None:
    """Refuse NaN and infinities."""
    largest = torch.finfo(values.dtype).max
    check_range(values, name, -largest, largest, "drop that row or fill the value in", labels)


def as_points(value: Data, name: str, width: int) -> Tensor:
    """Points ``(..., width)``. At width 1, a flat array is that many points, as in ``fit``."""
    points = as_tensor(value, name)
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


def as_context(value: Data | None, width: int) -> Tensor:
    """Finite contexts ``(..., width)``. A flow without a context gets one of width zero."""
    check_context_expected(value, width, "context")
    if value is None:
        return torch.empty(0, device="cpu")
    context = as_points(value, "context", width)
    check_finite(context, "context", column_labels(value))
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


def as_table(value: Data, name: str, width: int | None = None, rows: int | None = None) -> Tensor:
    """Finite training rows ``(n, width)`` on the CPU. A flat array is one column."""
    table = as_tensor(value, name).detach().cpu()
    shape = tuple(table.shape)
    if table.ndim == 1:
        table = table[:, None]
    if (
        table.ndim != 2
        or table.shape[1] == 0
        or width not in (None, table.shape[1])
        or rows not in (None, len(table))
    ):
        raise ValueError(f"{name} must have shape ({rows or 'n'}, {width or 'd'}), not {shape}")
    check_finite(table, name, column_labels(value))
    return table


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


def as_weights(value: Data | None, rows: int) -> Tensor:
    """One finite, non-negative float64 weight a row, the largest of them 1."""
    if value is None:
        return torch.ones(rows, dtype=torch.float64)
    weights = as_table(value, "weights", width=1, rows=rows)[:, 0].double()
    check_range(weights, "weights", 0, math.inf, "a weight cannot be negative")
    if not weights.any():
        raise ValueError("weights are all zero; give some rows a positive weight")
    return weights / weights.max()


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
