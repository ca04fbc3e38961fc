"""Which columns of a long series are *numbers*, and the units in which those are modelled.

A number has many values and no point mass at an end of its range, or else it only ever rises or
falls. Shifting and scaling would not suit any other column. A number whose changes grow with its
size is modelled on a log scale.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.series.courses import Sorted
from triflow.tables import dtypes
from triflow.tables.margins.grids import find_range
from triflow.tables.schema.columns import Column
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema

_FEWEST_VALUES, _FEWEST_RISING_VALUES = 30, 5
_POINT_MASS_SHARE, _FEW_ARRIVALS = 0.03, 2
_BOUND_DECIMALS = 30  # A table writes the bound of positive values as 1e-37, and here it is 0.
_GAIN_OF_LOGS = 0.04  # The nats a row that a log scale must gain.


def is_number(column: Column, cells: pd.Series, rows: Sorted) -> bool:
    """Tell whether a fitted column with these cells is a number."""
    if column.kind != "number":
        return False
    values = column.encode(dtypes.plain(cells))[0, rows.order]
    is_seen = ~np.isnan(values)
    values, goes_on = values[is_seen], np.diff(rows.courses[is_seen]) == 0
    changes = np.diff(values)[goes_on]
    count = len(np.unique(values))
    if changes.min(initial=0) * changes.max(initial=0) == 0:  # It only rises, or only falls.
        return count > _FEWEST_RISING_VALUES and bool(changes.any())
    for end in (values.min(), values.max()):
        if np.mean(values == end) > _POINT_MASS_SHARE and _is_come_back_to(end, values, goes_on):
            return False
    return count > min(_FEWEST_VALUES, max(len(values) / 2, 2))


def _is_come_back_to(end: float, values: np.ndarray, goes_on: np.ndarray) -> bool:
    """Tell a bound from a plateau at which a series happens to start or to stop."""
    arrivals = goes_on & (values[1:] == end) & (values[:-1] != end)
    return bool(arrivals.sum() > _FEW_ARRIVALS)


class Units(NamedTuple):
    """How one number is read and written. All are in the units of its cells.

    Attributes:
        step: The spacing of its grid, or 0.
        origin: A value of that grid.
        low: Its least value, or None.
        high: Its greatest, or None.
        knee: With one, the layers model asinh(x / knee), which is a logarithm well above it.
    """

    step: float
    origin: float
    low: float | None
    high: float | None
    knee: float | None

    @classmethod
    def fitted(cls, values: np.ndarray, part: Part, goes_on: np.ndarray) -> "Units":
        """Fit them to values ``(slots,)``. ``goes_on`` marks all but each course's last."""
        seen = values[~np.isnan(values)]
        in_parts = seen if part.step == 0 else (seen * part.unit).round()
        span = find_range(in_parts, part)

        def bound(end: float, declared: float | None) -> float | None:
            value = round(float(end / part.unit), _BOUND_DECIMALS)
            is_plateau = (
                value in seen and value != 0 and not _is_come_back_to(value, values, goes_on[:-1])
            )
            is_limit_of_dtype = abs(end) >= part.limits[1]
            return None if is_limit_of_dtype or (is_plateau and declared is None) else value

        low, high = bound(span.low, part.low), bound(span.high, part.high)
        plain = cls(float(span.step / part.unit), float(span.origin / part.unit), low, high, None)
        if seen.min() < 0:
            return plain
        # The knee is a power of ten, so that it is no row's value.
        logged = plain._replace(knee=10.0 ** math.floor(math.log10(seen[seen > 0].min())))

        def log_likelihood(units: Units) -> float:
            """Give that of a random walk with Laplace steps, as Box and Cox (1964) would."""
            line, log_slopes = units.to_line(values)
            changes = abs(np.diff(line))[goes_on[:-1]]
            mean_change = np.nansum(changes) / max(np.isfinite(changes).sum(), 1)
            return float(np.nanmean(log_slopes) - np.log(mean_change + 1e-300))

        return logged if log_likelihood(logged) > log_likelihood(plain) + _GAIN_OF_LOGS else plain

    def to_line(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give what the layers model, and the log slope of that map."""
        if self.knee is None:
            return values, np.zeros_like(values)
        return np.arcsinh(values / self.knee), -np.log(np.hypot(values, self.knee))

    def from_line(self, line: np.ndarray) -> np.ndarray:
        """Invert ``to_line``, and round to the grid."""
        values = line if self.knee is None else self.knee * np.sinh(line.clip(-80, 80))
        if not self.step:
            return values
        return self.origin + ((values - self.origin) / self.step).round() * self.step

    @property
    def ends(self) -> np.ndarray:
        """The least and the greatest value on the line."""
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return self.to_line(np.array([low, high]))[0]


class NumberCodec(NamedTuple):
    """Turns the d numbers of a frame into values on their lines, and back."""

    schema: Schema
    units: list[Units]

    def values(self, frame: pd.DataFrame, argument: str) -> np.ndarray:
        """Give the numbers ``(n, d)`` in the units of their cells."""
        return cell_values(self.schema, frame, argument)

    def to_line(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give values ``(n, d)`` on their lines, and the log slopes ``(n, d)``."""
        pairs = [units.to_line(column) for units, column in zip(self.units, values.T, strict=True)]
        line, log_slopes = np.transpose(pairs, (1, 2, 0))
        return line, log_slopes

    def from_line(self, line: np.ndarray) -> np.ndarray:
        """Give rounded values ``(..., d)`` in the units of their cells."""
        return np.stack([units.from_line(line[..., j]) for j, units in enumerate(self.units)], -1)

    def jittered(self, line: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Spread rounded values ``(n, d)`` over their cells, or a layer would learn their grid."""
        return line + rng.uniform(-0.5, 0.5, line.shape) * self.grids(line)

    def grids(self, line: np.ndarray) -> np.ndarray:
        """Give the widths ``(n, d)`` that values' cells have on their lines, or 0 if unrounded."""
        _, log_slopes = self.to_line(self.from_line(line))
        return np.array([units.step for units in self.units]) * np.exp(log_slopes)

    def decode(self, line: np.ndarray) -> pd.DataFrame:
        """Give the cells of values ``(n, d)`` on their lines."""
        parts = []
        for column, values in zip(
            self.schema.columns.values(), self.from_line(line).T, strict=True
        ):
            parts.append(values if column.is_continuous else (values * column.unit).round())
            if pd.api.types.is_integer_dtype(column.dtype):
                parts[-1] = parts[-1].clip(
                    *dtypes.storage_range(pd.api.types.pandas_dtype(column.dtype))
                )
        return self.schema.decode(np.array(parts))

    def to_config(self) -> dict[str, Any]:
        return {**self.schema.to_config(), "units": self.units}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NumberCodec":
        return cls(Schema.from_config(config), [*map(Units._make, config["units"])])


def cell_values(schema: Schema, frame: pd.DataFrame, argument: str) -> np.ndarray:
    """Give a schema's numbers ``(n, d)`` in the units of their cells, which must be finite."""
    schema.check_covered(frame, argument)
    columns = schema.columns.items()
    values = np.stack([column.positions(dtypes.plain(frame[name])) for name, column in columns], 1)
    if np.isinf(values).any():
        row, column = np.argwhere(np.isinf(values))[0]
        raise ValueError(
            f"{argument} has an infinite value in column {schema.owners[column]!r} of row "
            f"{frame.index[row]!r}; write NaN for an unknown one"
        )
    return values
