"""The object that ``conditional`` returns: one column's law in each of a batch of rows.

It checks a caller's arguments, converts between the caller's units and the flow's, and hands each
row to the method in ``methods.py`` that serves it. A table's categories and times extend it.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Seed
from triflow.inference.arguments import query
from triflow.inference.conditional.methods import Method, Served

if TYPE_CHECKING:
    import pandas as pd

_MOST_VALUES = 10_000  # A frame of probabilities with more columns would be of no use.
_LEFT_OUT = 1e-6  # `probabilities` cuts this much from each tail of an unbounded column.
_WITHIN_A_STEP = 1e-3  # Taking this fraction of a step off x turns P(X <= x) into P(X < x).


class Units(NamedTuple):
    """How a flow's value x becomes the caller's: ``(factor * x + shift) / divisor``.

    Attributes:
        step: The step between the values of x, which are whole, or 0 if x has a density.
        values: All values of x in ascending order, if there are few.
        rounded: Whether the numerator is rounded to a whole number.
        as_scored: Gives the value whose probability stands for that of any x near it, if any does.
    """

    factor: float = 1.0
    shift: float = 0.0
    divisor: float = 1.0
    step: float = 0.0
    values: Tensor | None = None
    rounded: bool = False
    as_scored: Callable[[Tensor], Tensor] | None = None

    def to_caller(self, x: Tensor) -> Tensor:
        numerator = self.factor * x + self.shift
        return (numerator.round() if self.rounded else numerator) / self.divisor

    def to_flow(self, y: Tensor) -> Tensor:
        """Invert ``to_caller``. A result within rounding error of a discrete value becomes it."""
        x = (y.double() * self.divisor - self.shift) / self.factor
        if self.values is not None:
            midpoints = (self.values[1:] + self.values[:-1]) / 2
            nearest = self.values[torch.searchsorted(midpoints, x.contiguous())]
        else:
            nearest = x.round() if self.step else x
        tolerance = 4 * torch.finfo(y.dtype).eps * (nearest.abs() + abs(self.shift / self.factor))
        if self.rounded:
            tolerance += 0.5 / abs(self.factor)
        return nearest.where((x - nearest).abs() <= tolerance, x)


class Conditional:
    """The law of one column, given that it is not missing, for each of B rows.

    Results are float64 tensors on the CPU, without gradients, whose last axis is the row. An
    argument ``y`` broadcasts against ``(B,)``: it is one value, one for each row, or ``(m, 1)`` for
    m values in every row. NaN gives NaN, as does a row where the rules leave the column no value.

    Examples:
        >>> from triflow import TriangularFlow
        >>> law = TriangularFlow(2).conditional(1, {0: [-1.0, 0.0, 1.0]})
        >>> law.mean().shape, law.cdf([[0.0], [1.0]]).shape, law.sample(5).shape
        (torch.Size([3]), torch.Size([2, 3]), torch.Size([5, 3]))
    """

    def __init__(
        self, served: Sequence[Served], index: "pd.Index", name: Any, units: Units
    ) -> None:
        self.served = served
        self.index = index
        self.name = name
        self.units = units

    def mean(self) -> Any:
        """Give the mean ``(B,)``."""
        mean, _ = self._moments()
        return self.units._replace(rounded=False).to_caller(mean)

    def std(self) -> Any:
        """Give the standard deviation ``(B,)``."""
        _, variance = self._moments()
        return variance.sqrt() * abs(self.units.factor) / self.units.divisor

    def cdf(self, y: Data) -> Tensor:
        """Give the probability of a value up to y."""
        x = self._encode(y)
        if self.units.factor > 0:
            return self._ask(lambda method, x: method.cdf(x), x)
        # A negative factor reverses the order: P(Y <= y) = 1 - P(X < x).
        just_below = x - _WITHIN_A_STEP * self.units.step
        return 1 - self._ask(lambda method, x: method.cdf(x), just_below)

    def log_prob(self, y: Data) -> Tensor:
        """Give the log density at y, or the log-probability of y if it has one of its own."""
        x = self._encode(y)
        if self.units.as_scored:
            x = self.units.as_scored(x)
        log_probs = self._ask(lambda method, x: method.log_prob(x), x)
        if self.units.step:
            return log_probs
        return log_probs + math.log(self.units.divisor / abs(self.units.factor))

    def quantile(self, q: Data) -> Any:
        """Give ``(len(q), B)``: each row's least values whose CDF reaches the probabilities q."""
        probabilities = checks.as_tensor(q, "q").detach().cpu().double()
        checks.check_range(probabilities, "q", 0, 1, "it must lie in [0, 1]")
        if self.units.factor < 0:
            probabilities = 1 - probabilities
        return self._decode(
            self._ask(lambda method, q: method.quantile(q), probabilities[..., None])
        )

    def interval(self, level: float = 0.9) -> Any:
        """Give ``(2, B)``: the ends of the central interval that has this probability."""
        tail = (1 - checks.check_between(level, "level", 0, 1)) / 2
        return self.quantile([tail, 1 - tail])

    def sample(self, n: int | Sequence[int] = (), seed: Seed = None) -> Any:
        """Draw ``(n, B)``."""
        generator = checks.as_generator(seed)
        shape = (*checks.check_sample_shape(n), len(self))
        uniform = torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")
        return self._decode(self._ask(lambda method, u: method.sample(u, generator), uniform))

    @query
    def probabilities(self) -> "pd.DataFrame":
        """Give a discrete column's probabilities, with a row for each row and a column a value.

        For an unbounded column, such as a count, each tail's last millionth is left out.
        """
        return self._table_of(self._likely_values())

    def masses(self, values: Tensor) -> Tensor:
        """Give the probabilities ``(k, B)`` of k values, which are in the flow's units."""
        return self._ask(lambda method, x: method.masses(x), values[:, None])

    def in_units(self, **changes: Any) -> "Conditional":
        """Give the same law with other fields in its ``Units``."""
        return Conditional(self.served, self.index, self.name, self.units._replace(**changes))

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"<the law of column {self.name!r} in {len(self):,} rows>"

    def _table_of(self, values: Tensor) -> "pd.DataFrame":
        import pandas as pd  # It is slow to import.

        labels = np.asarray(self._decode(values))
        if labels.dtype == float and (labels % 1 == 0).all():
            labels = labels.astype(np.int64)
        columns = pd.Index(labels, name=self.name)
        return pd.DataFrame(self.masses(values).T.numpy(), self.index, columns)

    def _likely_values(self) -> Tensor:
        """List the values that ``probabilities`` reports, in the flow's units."""
        if self.units.values is not None:
            return self.units.values
        step = self.units.step
        if step and self.served:
            tails = torch.tensor([[_LEFT_OUT], [1 - _LEFT_OUT]], dtype=torch.float64)
            ends = self._ask(lambda method, q: method.far_quantile(q), tails).numpy()
            low, high = np.nanmin(ends), np.nanmax(ends)
            if (count := round((high - low) / step) + 1) <= _MOST_VALUES:
                return low + step * torch.arange(count, dtype=torch.float64)
        raise ValueError(
            f"column {self.name!r} is continuous, or has over {_MOST_VALUES:,} values; use cdf or "
            "log_prob"
        )

    def _moments(self) -> Tensor:
        """Give the means and the variances, stacked as ``(2, B)``, in the flow's units."""
        placeholder = torch.zeros(2, 1, dtype=torch.float64, device="cpu")
        return self._ask(lambda method, _: torch.stack(method.moments()), placeholder)

    def _encode(self, y: Any) -> Tensor:
        return self.units.to_flow(checks.as_tensor(y, "y").detach().cpu())

    def _decode(self, x: Tensor) -> Any:
        return self.units.to_caller(x)

    @query
    def _ask(self, question: Callable[[Method, Tensor], Tensor], x: Tensor) -> Tensor:
        """Broadcast ``x`` to ``(m, B)``, and call ``question`` on each method with its rows of it.

        The answer is NaN where ``x`` is, and in the rows that no method serves.
        """
        if x.ndim and len(self) != 1 and x.shape[-1] not in (1, len(self)):
            raise ValueError(
                f"y has shape {tuple(x.shape)}; pass one value, one for each of the {len(self):,} "
                "rows, or a column (m, 1) of values for every row"
            )
        shape = np.broadcast_shapes(x.shape, (len(self),))
        if not math.prod(shape):
            return x.new_empty(shape)
        x = x.expand(shape).reshape(-1, len(self))
        unknown = x.isnan()
        x = x.masked_fill(unknown, 0)
        answers = torch.full_like(x, math.nan)
        for rows, method in self.served:
            answers[:, rows] = question(method, x[:, rows])
        return answers.masked_fill(unknown, math.nan).view(shape)
