"""One layer's laws, in its column's own values."""

import copy
import math

import torch
from torch import Tensor

from triflow.cdfs.functions import log_mass_between, log_odds_between
from triflow.columns import Mixed
from triflow.columns.laws import Conditionals
from triflow.columns.outcomes import BODY, Outcomes
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers


class ColumnLaw:
    """The laws of a column, given that it is not missing, for rows ``x`` ``(n, d)``.

    Of each row only the column's parents count. Values and log-odds are ``(n,)``, in float64.

    Attributes:
        open: Where the column's relations leave it more than one value.
        log_present: The log-probability that it is not missing.
    """

    def __init__(
        self, coordinates: Coordinates, layers: Layers, column: int, x: Tensor, context: Tensor
    ) -> None:
        self.layers, self.margins, self.column = layers, coordinates.margins, column
        self.type, self.stage = self.margins.types[column], coordinates.order.tolist().index(column)
        self.x = x.T.where(self.margins.stepped, x.T.nan_to_num(0)).double()
        levels, _, cells = coordinates.levels(self.x.T, context.double())
        _, inputs, predictions = coordinates.whiten(levels, self.x)
        place, own = coordinates.context + self.stage, slice(self.stage, self.stage + 1)
        self.prediction, self.spread = predictions[place], coordinates.spread[place].double()
        self.outputs = layers.networks.forward_some(own, inputs.to(layers.dtype))
        self.anchors = self.prediction.new_empty(1, len(x), 0)
        self.open = torch.ones_like(self.prediction, dtype=torch.bool)
        if isinstance(self.type, Mixed):
            terms = cells[self.stage][1]
            self.anchors = coordinates.anchor(self.stage, inputs, self.prediction, terms)[None]
            if self.type.relations:
                choice = self.type.choice(self.x)
                self.open = choice.outcomes[BODY] & (choice.low < choice.high)
        else:
            self.margin = self.margins.of_column(column)
        self.log_present = self._laws()[1].double()

    def take(self, rows: Tensor) -> "ColumnLaw":
        own = copy.copy(self)
        own.x, own.prediction = self.x[:, rows], self.prediction[rows]
        own.outputs, own.anchors = self.outputs[..., rows], self.anchors[:, rows]
        own.open, own.log_present = self.open[rows], self.log_present[rows]
        return own

    def log_odds(self, y: Tensor, including: bool = True) -> Tensor:
        """Those of a value below y, or ``including`` y."""
        laws = self._laws()[0]
        if isinstance(self.type, Mixed):
            x = self.x.clone()
            x[self.column] = nearest = self._snapped(y)[including]
            x[self.column].nan_to_num_(0, 0, 0)
            points = self.margins.cells(self.type, x)[2]
            log_odds = laws.log_odds(points[None], torch.full_like(y[None], including))[0]
            return log_odds.where(nearest.isfinite(), nearest)
        support, largest = self.type.support, torch.finfo(y.dtype).max ** 0.5
        levels = self.margin(y.clamp(-largest, largest)[None])[0]
        stretched = self.margin.stretch(levels, self._first(y))[0]
        log_odds = laws.log_odds(((stretched - self.prediction) / self.spread)[..., None], None)[0]
        log_odds = log_odds.double().masked_fill(y <= max(support.low, -largest), -math.inf)
        return log_odds.masked_fill(y >= min(support.high, largest), math.inf)

    def quantile(self, log_odds: Tensor) -> Tensor:
        points = self._laws()[0].quantile(log_odds.clamp(-700, 700)[None])[0]
        if isinstance(self.type, Mixed):
            choice = self.type.choice(self.x) if self.type.relations else None
            return self.margins.decode(self.type, points.double(), choice)[0]
        stretched = (self.prediction + self.spread * points[:, 0])[None]
        return self.margin.inverse(self.margin.stretch.inverse(stretched, self._first(points)))[0]

    def within(self, low: Tensor, high: Tensor, log_odds: Tensor) -> tuple[Tensor, Tensor]:
        """The quantiles of the law given this range, and the range's log-probability."""
        least, most = (torch.zeros_like(self.prediction) + end for end in (low, high))
        ends = self.log_odds(least, including=False), self.log_odds(most)
        if isinstance(self.type, Mixed):
            least, most = self._snapped(least)[0], self._snapped(most)[1]
        values = self.quantile(log_odds_between(*ends, log_odds).nan_to_num(0)).clamp(least, most)
        return values, log_mass_between(*ends) + self.log_present

    @property
    def free(self) -> Tensor:
        return self.open

    def quantile_cell(self, log_odds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = self.quantile(log_odds)
        if not self.type.stepped:
            return values, log_odds, log_odds
        return values, self.log_odds(values, False), self.log_odds(values, True)

    def _laws(self) -> tuple[Conditionals, Tensor]:
        laws = self.layers.conditionals(self.outputs, [self.stage], self.anchors)
        if not isinstance(laws, Outcomes):
            return laws, torch.zeros_like(self.prediction)
        laws, log_chance = laws.given_present(self.open[None])
        return laws, log_chance[0]

    def _snapped(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The first value from y on, and the last up to y; or else an infinity."""
        assert isinstance(self.type, Mixed)
        assert self.type.segments
        base = self.type.relations.base_at(self.x) if self.type.relations else 0
        above, below = self.type.segments.snap(y - base, y - base)
        return above + base, below + base

    @staticmethod
    def _first(like: Tensor) -> Tensor:
        return like.new_zeros(1, dtype=torch.int64)
