"""The fixed triangular change of coordinates in front of the layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triflow.conditioners import bound, describe
from triflow.flow.scaling import CubeScaling, Scaling
from triflow.supports import Real


class Encoded(NamedTuple):
    """Rows as the layers see them: one row a column, and the layers' order down the first axis."""

    inputs: Tensor  # features of the context and of every column
    residuals: Tensor
    log_slopes: Tensor  # of each residual in its own column


class Coordinates(nn.Module):
    """Scales each column to a level, then takes off what the earlier levels predict linearly.

    The context comes first in ``regression`` and ``spread``, then the columns in ``order``. The
    buffers take the dtype of the training data, whatever the dtype of the networks.
    """

    order: Tensor
    regression: Tensor
    spread: Tensor
    calibrated: Tensor

    def __init__(
        self, scaling: Scaling | CubeScaling, context: int, order: Sequence[int], frequencies: int
    ) -> None:
        super().__init__()
        self.context, self.frequencies = context, frequencies
        self.scaling = scaling
        self.context_scaling = Scaling([Real()] * context)
        columns = context + len(order)
        self.register_buffer("order", torch.tensor(order))
        self.register_buffer("regression", torch.zeros(columns, columns))
        self.register_buffer("spread", torch.ones(columns))
        self.register_buffer("calibrated", torch.tensor(False))

    def forward(self, x: Tensor, context: Tensor) -> Encoded:
        """Encode rows ``(n, d)`` and their contexts ``(n, c)``."""
        levels, log_slopes = self.levels(x, context)
        _, inputs, residuals = self.whiten(levels)
        log_spread = self.spread[self.context :, None].log()
        return Encoded(inputs, residuals[self.context :], log_slopes - log_spread)

    def levels(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The levels ``(c + d, n)`` and the log-slopes ``(d, n)`` of the columns' scaling."""
        levels, log_slopes = self.scaling(x.T.contiguous())
        levels = levels.index_select(0, self.order)
        if self.context:
            levels = torch.cat([self.context_scaling(context.T)[0], levels])
        return levels, log_slopes.index_select(0, self.order)

    def whiten(self, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Bounded levels, network inputs and residuals, for any leading run of levels."""
        count, bounded = len(levels), bound(levels)
        prediction = self.regression[:count, :count].to(levels.dtype) @ bounded
        residuals = (levels - prediction) / self.spread[:count, None]
        return bounded, describe(bounded, residuals, self.frequencies).flatten(0, 1), residuals

    def next_level(self, bounded: Tensor, residual: Tensor) -> Tensor:
        """The level ``(tiles, n)`` with this residual, after bounded ones ``(tiles, place, n)``."""
        tiles, place, _ = bounded.shape
        weights = self.regression[place, :place].to(bounded.dtype).expand(tiles, 1, place)
        prediction = torch.bmm(weights, bounded)[:, 0]
        return prediction + self.spread[place] * residual.to(bounded.dtype)

    def bounds(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest finite value ``(d,)`` of each closed support."""
        largest = torch.finfo(like.dtype).max
        ends = like.new_tensor([[support.low, support.high] for support in self.scaling.supports])
        low, high = ends.clamp(-largest, largest).unbind(1)
        return low, high

    def in_data_order(self, values: Tensor) -> Tensor:
        """Rearrange ``(d, n)`` from the order of the layers to that of the data."""
        return values.index_select(0, self.order.argsort())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A new module is float32. Copying into it would forget that the data were float64.
        if state.get(prefix + "spread", self.spread).dtype == torch.float64:
            self.double()
        super()._load_from_state_dict(state, prefix, *args)
