"""What is known of some rows: values, ranges, sets, and values that an intervention has set."""

# TRANSITIONAL

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.supports import Interval


class Choices(NamedTuple):
    """The values that one column may have.

    Attributes:
        values: ``(k,)``, ascending. A last one of infinity stands for missing.
        allowed: ``(n, k)``.
        picked: ``(n,)``: where a draw is picked among them. Elsewhere so many are allowed that the
            layer's own draw need only be checked.
    """

    values: Tensor
    allowed: Tensor
    picked: Tensor

    def pick(self, u: Tensor) -> Tensor:
        """The allowed value on which each uniform number falls."""
        totals = self.allowed.cumsum(1)
        places = (totals <= (u.clamp(max=1 - 1e-7) * totals[:, -1])[:, None]).sum(1)
        return self.values[places.clamp(max=len(self.values) - 1)].nan_to_num(posinf=math.nan)

    def allow(self, x: Tensor) -> Tensor:
        x = x.nan_to_num(math.inf).to(self.values).contiguous()
        places = torch.searchsorted(self.values, x).clamp(max=len(self.values) - 1)
        return (self.values[places] == x) & self.allowed.gather(1, places[:, None])[:, 0]


class Span(NamedTuple):
    """The range of a value that several columns make up, such as a time.

    Attributes:
        gaps: How far rows ``(n, d)`` lie outside it: 0 inside, and at most 1.
    """

    columns: list[int]
    gaps: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Known:
    """Tensors are ``(n, d)``, and columns are the flow's.

    Attributes:
        values: The values where ``fixed`` is set, among which NaN means missing.
        present: Where a value is known not to be missing.
        forced: Where the value, or its being present, was set from outside, and so says nothing of
            earlier cells.
        ranges: The least and the greatest value of some columns, in all rows.
        choices: The sets of some columns.
        spans: Ranges that take several columns, in all rows.
    """

    values: Tensor
    fixed: Tensor
    present: Tensor
    forced: Tensor
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    choices: dict[int, Choices] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)

    @property
    def has_limits(self) -> bool:
        return bool(self.ranges or self.choices or self.spans)

    @classmethod
    def of(cls, values: Tensor) -> "Known":
        """From rows with NaN in their free cells."""
        nowhere = torch.zeros_like(values, dtype=torch.bool)
        return cls(values, ~values.isnan(), nowhere, nowhere)

    def take(self, rows: Tensor, device: torch.device | str = "cpu") -> "Known":
        """A copy of these rows."""
        values, fixed, present, forced = (part[rows].to(device) for part in self._cells())
        choices = {
            column: Choices(own.values.to(device), *(part[rows].to(device) for part in own[1:]))
            for column, own in self.choices.items()
        }
        return Known(values, fixed, present, forced, self.ranges, choices, self.spans)

    def with_column(self, column: int, values: Tensor | None, forced: bool = False) -> "Known":
        """With these values in one column, or with none but the knowledge that it has one."""
        own = replace(self, **{name: getattr(self, name).clone() for name in _CELLS})
        own.present[:, column] = values is None
        if values is not None:
            own.values[:, column], own.fixed[:, column], own.forced[:, column] = (
                values,
                True,
                forced,
            )
        return own

    def kinds(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """The first of each set of rows that are alike in all ways, and the set of each row."""
        values, *masks = self._cells()
        tables = [values.nan_to_num(math.inf), *masks, contexts]
        tables += [own.allowed for own in self.choices.values()]
        table = np.hstack(
            [np.ascontiguousarray(own.numpy()).view(np.uint8) for own in tables if own.shape[1]]
        )
        keys = np.ascontiguousarray(table).view(f"V{table.shape[1]}")[:, 0]
        _, first, sets = np.unique(keys, return_index=True, return_inverse=True)
        return torch.from_numpy(first), torch.from_numpy(sets)

    def _cells(self) -> list[Tensor]:
        return [getattr(self, name) for name in _CELLS]


_CELLS = ("values", "fixed", "present", "forced")


def split_given(given: Any, argument: str) -> tuple[dict, dict[Any, Interval], dict[Any, Set]]:
    """A user's conditions as the plain values, the ranges and the sets."""
    if not (names := checks.column_labels(given)) and not hasattr(given, "keys"):
        raise TypeError(f"{argument} must map columns to values, not be a {type(given).__name__}")
    entries = {name: given[name] for name in names or given.keys()}
    ranges = {name: own for name, own in entries.items() if isinstance(own, Interval)}
    sets = {name: own for name, own in entries.items() if isinstance(own, Set)}
    for name in (name for name, own in sets.items() if not own):
        raise ValueError(f"{argument}[{name!r}] is an empty set, which no row can meet")
    if argument == "do" and (ranges or sets):
        raise TypeError("do sets a column to one value; a range or a set belongs in given")
    plain = {name: own for name, own in entries.items() if name not in ranges and name not in sets}
    return plain, ranges, sets
