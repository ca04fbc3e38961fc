"""What ``conditional`` returns."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.inference.conditional.methods import Method
from triflow.modes import plain_mode

_MOST_VALUES = 10_000
_LEFT_OUT = 1e-6  # of each tail, where values have no end


class Units(NamedTuple):
    """A user's value is ``(factor * x + shift) / divisor``, for the flow's value x.

    Attributes:
        grid: The step of x, or 0 if it has a density, and one of its values.
        values: All values of x, if there are few.
        rounded: Whether the numerator is rounded to a whole number.
    """

    factor: float = 1.0
    shift: float = 0.0
    divisor: float = 1.0
    grid: tuple[float, float] = (0.0, 0.0)
    values: Tensor | None = None
    rounded: bool = False


class Conditional:
    """The law of one column, given that it is not missing, for each of B rows.

    Results are float64 tensors on the CPU, without gradients, whose last axis is the row. An
    argument ``y`` broadcasts against ``(B,)``: it is one value, one for each row, or ``(m, 1)`` for
    m values in every row. NaN gives NaN, as does a row where the rules leave the column no
    value.
    """

    def __init__(
        self,
        methods: Sequence[tuple[Tensor, Method]],
        index: pd.Index,
        name: Any,
        units: Units,
    ) -> None:
        self.methods = [(rows, method) for rows, method in methods if len(rows)]
        self.index, self.name, self.units = index, name, units

    def mean(self) -> Any:
        """The mean ``(B,)``."""
        return (self.units.factor * self._moments()[0] + self.units.shift) / self.units.divisor

    def std(self) -> Any:
        """The standard deviation ``(B,)``."""
        return self._moments()[1].sqrt() * abs(self.units.factor) / self.units.divisor

    def cdf(self, y: Data) -> Tensor:
        """The probability of a value up to y."""
        x = self._encode(y)
        if self.units.factor > 0:
            return self._gather(lambda own: own.cdf, x)
        return 1 - self._gather(lambda own: own.cdf, x - 1e-3 * self.units.grid[0])

    def log_prob(self, y: Data) -> Tensor:
        """The log density at y, or its log-probability if it has one of its own."""
        slope = 1 if self.units.grid[0] else self.units.divisor / abs(self.units.factor)
        return self._gather(lambda own: own.log_prob, self._encode(y)) + math.log(slope)

    def quantile(self, q: Data) -> Any:
        """``(len(q), B)``: each row's least values whose CDF reaches the chances ``q``."""
        chances = checks.as_tensor(q, "q").detach().cpu().double()
        checks.check_range(chances, "q", 0, 1, "it must lie in [0, 1]")
        chances = chances if self.units.factor > 0 else 1 - chances
        return self._decode(self._gather(lambda own: own.quantile, chances[..., None]))

    def interval(self, level: float = 0.9) -> Any:
        """``(2, B)``: the ends of the central interval that holds this share of the law."""
        level = checks.check_between(level, "level", 0, 1)
        return self.quantile([(1 - level) / 2, (1 + level) / 2])

    def sample(self, n: int | Sequence[int] = (), seed: int | torch.Generator | None = None) -> Any:
        """Draws ``(n, B)``."""
        generator, shape = checks.as_generator(seed), (*checks.check_sample_shape(n), len(self))
        u = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return self._decode(self._gather(lambda own: lambda u: own.sample(u, generator), u))

    def probabilities(self) -> pd.DataFrame:
        """For a discrete column: a row for each row, and a column for each value.

        Of values that have no end, such as counts, each tail's last millionth is left out.
        """
        if (values := self.units.values) is None:
            values = self._likely_values()
        masses = self.masses(values).T.numpy()
        labels = self._decode(values)
        if isinstance(labels, Tensor):
            whole = bool((labels == labels.round()).all())
            labels = (labels.long() if whole else labels).numpy()
        return pd.DataFrame(masses, self.index, pd.Index(labels, name=self.name))

    def masses(self, values: Tensor) -> Tensor:
        """The probabilities ``(k, B)`` of k values, in the flow's own units."""
        return self._gather(lambda own: own.masses, values[:, None])

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"<the law of column {self.name!r} in {len(self):,} rows>"

    def _likely_values(self) -> Tensor:
        step, count = self.units.grid[0], math.inf
        if step and self.methods:
            chances = torch.tensor(
                [[_LEFT_OUT], [1 - _LEFT_OUT]], dtype=torch.float64, device="cpu"
            )
            ends = self._gather(lambda own: own.reach, chances)
            low, high = np.nanmin(ends.numpy()), np.nanmax(ends.numpy())
            count = round((high - low) / step) + 1
        if count > _MOST_VALUES:
            raise ValueError(
                f"column {self.name!r} is continuous, or has over {_MOST_VALUES:,} values; use cdf "
                "or log_prob"
            )
        return low + step * torch.arange(count, dtype=torch.float64, device="cpu")

    def _moments(self) -> Tensor:
        both = torch.zeros(2, 1, dtype=torch.float64, device="cpu")
        return self._gather(lambda own: lambda _: torch.stack(own.moments()), both)

    def _encode(self, y: Data) -> Tensor:
        values = checks.as_tensor(y, "y").detach().cpu()
        factor, shift, divisor, (step, _), listed, rounded = self.units
        x, slack = (values.double() * divisor - shift) / factor, 4 * torch.finfo(values.dtype).eps
        if listed is not None:  # such as 0.1 in float32
            nearest = listed[torch.searchsorted((listed[1:] + listed[:-1]) / 2, x.contiguous())]
        else:
            nearest = x.round() if step else x
        room = slack * (nearest.abs() + abs(shift / factor)) + rounded * 0.5 / abs(factor)
        return nearest.where((x - nearest).abs() <= room, x)

    def _decode(self, x: Tensor) -> Any:
        scaled = self.units.factor * x + self.units.shift
        return (scaled.round() if self.units.rounded else scaled) / self.units.divisor

    @torch.no_grad()
    @plain_mode()
    def _gather(
        self, function: Callable[[Method], Callable[[Tensor], Tensor]], x: Tensor
    ) -> Tensor:
        if x.ndim and len(self) != 1 and x.shape[-1] not in (1, len(self)):
            raise ValueError(
                f"y has shape {tuple(x.shape)}; pass one value, one for each of the {len(self):,} "
                "rows, or a column (m, 1) of values for every row"
            )
        shape = torch.broadcast_shapes(x.shape, (len(self),))
        if not math.prod(shape):
            return x.new_empty(shape)
        x = x.expand(shape).reshape(-1, len(self))
        result = torch.full_like(x, math.nan)
        for rows, method in self.methods:
            result[:, rows] = function(method)(x[:, rows].nan_to_num(0, math.inf, -math.inf))
        return result.masked_fill(x.isnan(), math.nan).view(shape)
