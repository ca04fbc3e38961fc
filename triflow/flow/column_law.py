"""One column's conditional law, in the column's own values.

The queries get it from ``Sweep.law``, for a column whose parents are known. Its network has run
once, and the law can then be asked for many CDF values and quantiles. It calls the same column
methods as a step of the sweep. Probabilities are given as log-odds, log p - log(1 - p).

In a table, rules can *restrict* a column in each row, as ``start <= end`` does once start is known.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from triflow import modes
from triflow.cdfs.functions import log_mass_between, log_odds_between
from triflow.columns import ColumnType, Prefix
from triflow.columns.laws import Invertible
from triflow.columns.moments import column_moments
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers

_FARTHEST_LOG_ODDS = 700.0  # Beyond this, a tail's probability underflows in float64.
_LARGEST_VALUE = torch.finfo(torch.float64).max ** 0.5  # Its square is still finite.


@dataclass(frozen=True)
class ColumnLaw:
    """The laws of one column in n rows, given that it is not missing.

    All values and log-odds are ``(n,)``, in float64.

    Attributes:
        stage: The index of the column's layer.
        column: The column's index in the data.
        x: ``(d, n)``: the rows, of which only the column's parents count.
        prefix: What is computed from the parents without a network: the regression's prediction,
            the linear effects on the outcomes, and the restriction by rules.
        outputs: ``(1, outputs, n)``: the outputs of the column's network.
    """

    coordinates: Coordinates
    layers: Layers
    stage: int
    column: int
    x: Tensor
    prefix: Prefix
    outputs: Tensor

    @classmethod
    def of(
        cls, coordinates: Coordinates, layers: Layers, stage: int, x: Tensor, context: Tensor
    ) -> "ColumnLaw":
        """Run a stage's network on rows ``(n, d)``. Columns that are no parents may be NaN."""
        # NaN is a value only in a column that can be missing. Elsewhere it would spread through
        # the matrix products, even with a weight of zero.
        can_be_missing = tuple(column.missing_share > 0 for column in coordinates.margins.types)
        x = x.where(modes.constant(can_be_missing, x, torch.bool), x.nan_to_num(0)).double()
        inputs, predictions = coordinates.describe(coordinates.levels(x, context.double()), x)
        stages = slice(stage, stage + 1)
        restriction = coordinates.columns[stage].restriction(x.T)
        prefix = coordinates.prefix(stages, predictions[stages], inputs, restriction)
        outputs = layers.networks.forward_some(stages, inputs.to(layers.dtype))
        return cls(coordinates, layers, stage, int(prefix.columns), x.T, prefix, outputs)

    @property
    def type(self) -> ColumnType:
        return self.coordinates.margins.types[self.column]

    @cached_property
    def free(self) -> Tensor:
        """A mask of the rows in which the rules leave the column a range of values."""
        if self.prefix.restriction:
            return self.prefix.restriction.leaves_a_range
        return torch.ones_like(self.x[0], dtype=torch.bool)

    @property
    def log_present(self) -> Tensor:
        """The log-probability that the column is not missing."""
        return self._given_present[1][0].double()

    def take(self, rows: Tensor) -> "ColumnLaw":
        """Give the laws of these rows, which may repeat."""
        x = self.x[:, rows]
        # The restriction, if there is one, depends only on x. So computing it from the chosen rows
        # gives the same as indexing each of its fields.
        prefix = self.prefix._replace(
            prediction=self.prefix.prediction[:, rows],
            effects=self.prefix.effects[:, rows],
            restriction=self.type.restriction(x),
        )
        return replace(self, x=x, prefix=prefix, outputs=self.outputs[..., rows])

    def log_odds(self, y: Tensor, including: bool = True) -> Tensor:
        """Give the log-odds of a value below y, or of one up to and ``including`` y."""
        margins, restriction = self.coordinates.margins, self.prefix.restriction
        # If the column cannot take the value y, its nearest value on one side has the same odds.
        at_or_above, at_or_below = self.type.snap(y, y, restriction)
        nearest = at_or_below if including else at_or_above
        bent, _ = margins(nearest.clamp(-_LARGEST_VALUE, _LARGEST_VALUE)[None], self.column)
        points, _ = self.type.points(self.type.locate(bent, restriction), self.prefix)
        fraction_of_step = torch.full_like(bent, including)  # 1 is the top of a step in the CDF.
        log_odds = self._laws.log_odds(points, fraction_of_step)[0].double()
        support = self.type.support
        none_below = (y <= support.low) | (nearest <= -_LARGEST_VALUE)
        none_above = (y >= support.high) | (nearest >= _LARGEST_VALUE)
        log_odds = log_odds.masked_fill(none_below, -math.inf).masked_fill(none_above, math.inf)
        return log_odds.masked_fill(y.isnan(), math.nan)

    def quantile(self, log_odds: Tensor) -> Tensor:
        """Give the first value at which the CDF reaches these log-odds."""
        points = self._laws.quantile(log_odds.clamp(-_FARTHEST_LOG_ODDS, _FARTHEST_LOG_ODDS)[None])
        bent, _ = self.type.values_at(points, self.prefix)
        return self.coordinates.margins.inverse(bent, self.column)[0]

    def quantile_cell(self, log_odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the quantiles, and the log-odds at the bottom and top of the CDF's step there."""
        values = self.quantile(log_odds)
        if self.type.has_density:
            return values, log_odds, log_odds
        return values, self.log_odds(values, including=False), self.log_odds(values)

    def within(self, low: Tensor, high: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """Give the quantiles of the law given a range, and the range's log-probability."""
        ends = self.log_odds(low, including=False), self.log_odds(high)
        values = self.quantile(log_odds_between(*ends, log_odds).nan_to_num(0))
        first, last = self.type.snap(low, high, self.prefix.restriction)
        return values.clamp(first, last), log_mass_between(*ends) + self.log_present

    def moments(self) -> tuple[Tensor, Tensor]:
        """Give the mean and the variance, on the CPU."""
        # The far tails count in a variance, and float32 would round their probabilities away.
        laws = replace(self, outputs=self.outputs.double())._laws
        return column_moments(laws, self.type, self.prefix, self.coordinates.margins)

    @cached_property
    def _given_present(self) -> tuple[Invertible, Tensor]:
        """The laws given that the value is not missing, and the log-probability of that."""
        anchors = self.type.anchors(self.prefix)
        laws = self.layers.laws_of_one_kind(self.outputs, [self.stage], anchors)
        return laws.given_present(self.free[None])

    @property
    def _laws(self) -> Invertible:
        return self._given_present[0]
