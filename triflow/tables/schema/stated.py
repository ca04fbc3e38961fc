"""Read the limits and the errors that an ``Observed`` states for the columns of a frame.

They are in each column's own units, so they may be durations. ``inexact.py`` calls this.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from pandas.api import types

from triflow import checks
from triflow.observed import Observed, Readings
from triflow.tables import dtypes
from triflow.tables.privacy.identifiers import NUMBER_CONTENT
from triflow.tables.schema.columns import inexact_refusal
from triflow.tables.schema.numbers import as_floats

_SAYS_NOTHING = {"low": -math.inf, "high": math.inf, "noise": 0}


class Stated(NamedTuple):
    """One of ``low``, ``high`` and ``noise``, for one column.

    Attributes:
        values: Its value in each row.
        is_named: Whether the user named this column, and did not state it for the whole frame.
    """

    values: pd.Series
    is_named: bool


def stated_by_column(observed: Observed, frame: pd.DataFrame) -> dict[Any, dict[str, Stated]]:
    """Give for each column those of its ``low``, ``high`` and ``noise`` that are stated."""
    stated: dict[Any, dict[str, Stated]] = {}
    for argument in _SAYS_NOTHING:
        is_named = isinstance(getattr(observed, argument), Mapping | pd.Series)
        for name, value in _entries(observed, argument, frame.columns).items():
            if name not in frame:
                raise ValueError(f"{argument} names {name!r}, which is not among {[*frame]}")
            if value is None:
                continue
            cells = pd.Series(value if types.is_list_like(value) else [value])
            if len(cells) not in (1, len(frame)):
                raise ValueError(
                    f"{argument} has {len(cells):,} values for column {name!r}; pass one, or one "
                    f"a row: {len(frame):,}"
                )
            cells = dtypes.plain(cells).repeat(len(frame) if len(cells) == 1 else 1)
            stated.setdefault(name, {})[argument] = Stated(cells, is_named)
    return stated


def _entries(observed: Observed, argument: str, names: Collection[Any]) -> Mapping[Any, Any]:
    """Give one of ``low``, ``high`` and ``noise`` as a mapping by column."""
    value = getattr(observed, argument)
    if isinstance(value, Mapping | pd.DataFrame):
        return dict(value.items())
    is_one_column = len(names) == 1 and np.shape(value) == observed.shape[:1]
    if not types.is_list_like(value) or is_one_column:
        return dict.fromkeys(names, value)
    if isinstance(value, pd.Series):
        return dict(value.items())
    if np.shape(value)[-1] != len(names) or np.ndim(value) > 2:
        raise ValueError(
            f"{argument} has shape {np.shape(value)}; give one value, one for each of the "
            f"{len(names)} columns, one for each cell, or a mapping by column"
        )
    return dict(zip(names, np.asarray(value).T, strict=True))


def refuse_stated(name: Any, cells: pd.Series, stated: Mapping[str, Stated]) -> None:
    """Refuse limits or noise for a column that is no number, if they are meant for it.

    They are if the user named the column, or if they bear on one of its cells.
    """
    for argument, (values, is_named) in stated.items():
        if not is_named:
            values = values[(cells.notna() if argument == "noise" else cells.isna()).to_numpy()]
        if (values.dropna().astype(object) != _SAYS_NOTHING[argument]).any():
            raise inexact_refusal(name)


def with_stated(
    name: Any,
    cells: pd.Series,
    dtype: str,
    readings: Readings,
    stated: Mapping[str, Stated],
) -> tuple[pd.Series, Readings]:
    """Add stated limits and noise to the ``readings`` of a column. Its noisy cells go missing."""
    x = torch.tensor(as_floats(cells, name, dtype), device="cpu")
    unstated = Stated(pd.Series(math.nan, cells.index), is_named=False)
    given = {argument: stated.get(argument, unstated).values for argument in _SAYS_NOTHING}
    low, high, noise = (_in_units(given[key], key, name, dtype)[:, None] for key in given)
    checked = checks.check_readings(x[:, None], low, high, noise, [name])
    low, high, noise = (tensor[:, 0] for tensor in checked)
    low, high = low.maximum(readings.low), high.minimum(readings.high)

    is_unseen, is_noisy = x.isnan(), x.isfinite() & (noise > 0)
    low = torch.where(is_noisy, x, low.where(is_unseen, -math.inf))
    high = torch.where(is_noisy, x, high.where(is_unseen, math.inf))
    readings = Readings(low, high, noise)
    readings = readings._replace(noise=noise.masked_fill(readings.is_hole, 0))
    if readings.noise.any() and cells.dtype.kind not in "fm":  # True values are not whole.
        cells = pd.Series(x.numpy(), cells.index)
    return cells.mask(is_noisy.numpy()), readings


def _in_units(values: pd.Series, argument: str, name: Any, dtype: str) -> torch.Tensor:
    """Read limits or errors for a column of this dtype, as float64 ``(n,)``."""
    is_duration = dtype.startswith("timedelta")
    content = types.infer_dtype(values)
    if content in (*NUMBER_CONTENT, "empty"):
        numbers = values.to_numpy(float, na_value=math.nan)
        if values.dtype in ("float32", "Float32"):  # Its 0.1 must stay 0.1, as a value on a grid.
            numbers = numbers.astype(np.float32).astype(str).astype(float)
        # Zero and infinity are the same in any unit.
        if not is_duration or not np.nan_to_num(numbers, posinf=0, neginf=0).any():
            return torch.tensor(numbers, device="cpu")
    elif is_duration and content.startswith("timedelta"):
        return torch.tensor(as_floats(values, name, dtype), device="cpu")
    needed = "durations, such as pd.Timedelta('1h')" if is_duration else "numbers"
    raise TypeError(f"{argument} for column {name!r} must be {needed}, as that column's values are")
