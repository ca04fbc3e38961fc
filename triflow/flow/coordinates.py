"""The fixed triangular change of coordinates in front of the layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triflow.conditioners import Wiring, bound, describe
from triflow.flow.scaling import CubeScaling, Scaling
from triflow.supports import Real


class Encoded(NamedTuple):
    """Rows as the layers see them: one row a column, and the layers' order down the first axis."""

    inputs: Tensor  # features of the context and of every column
    residuals: Tensor
    log_slopes: Tensor  # of each residual in its own column


class Coordinates(nn.Module):
    """Scales each column to a level, then takes off what its parents' levels predict linearly.

    The context comes first in ``regression`` and ``spread``, then the columns in ``order``. The
    buffers take the dtype of the training data, whatever the dtype of the networks.
    """

    order: Tensor
    regression: Tensor
    sources: Tensor | None
    angular: Tensor | None
    spread: Tensor
    calibrated: Tensor

    def __init__(
        self, scaling: Scaling | CubeScaling, wiring: Wiring, order: Sequence[int], frequencies: int
    ) -> None:
        super().__init__()
        self.wiring, self.context, self.frequencies = wiring, wiring.context, frequencies
        self.scaling = scaling
        self.context_scaling = Scaling([Real()] * self.context)
        columns = self.context + len(order)
        self.register_buffer("order", torch.tensor(order))
        self.register_buffer("regression", torch.zeros(columns, wiring.slots))
        self.register_buffer("sources", wiring.sources(), persistent=False)
        self.register_buffer("angular", wiring.angular(), persistent=False)
        self.register_buffer("spread", torch.ones(columns))
        self.register_buffer("calibrated", torch.tensor(False))

    def forward(self, x: Tensor, context: Tensor) -> Encoded:
        """Encode rows ``(n, d)``, or their leading sections, with contexts ``(n, c)``."""
        levels, log_slopes = self.levels(x, context)
        _, inputs, residuals = self.whiten(levels)
        log_spread = self.spread[self.context : len(levels), None].to(x.dtype).log()
        return Encoded(inputs, residuals[self.context :], log_slopes - log_spread)

    def levels(self, x: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """The levels ``(c + d, n)`` and the log-slopes ``(d, n)`` of the columns' scaling."""
        order = self.order[: x.shape[1]]
        levels, log_slopes = self.scaling(x.T.contiguous())
        levels = levels.index_select(0, order)
        if self.context:
            levels = torch.cat([self.context_scaling(context.T)[0], levels])
        return levels, log_slopes.index_select(0, order)

    def restore(self, levels: Tensor) -> Tensor:
        """The rows ``(n, d)`` with these levels ``(d, n)``."""
        return self.scaling.inverse(self.in_data_order(levels)).T

    def of_context(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The bounded levels and the features of contexts ``(n, c)``."""
        if not self.context:
            return context.T, context.T
        return self.whiten(self.context_scaling(context.T)[0])[:2]

    def whiten(self, levels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Bounded levels, network inputs and residuals, for the context and leading sections."""
        bounded = bound(levels)
        residuals = (levels - self.predict(bounded)) / self.spread[: len(levels), None]
        return (
            bounded,
            self.describe(slice(len(levels)), bounded, residuals).flatten(0, 1),
            residuals,
        )

    def describe(self, places: int | slice | Tensor, bounded: Tensor, residuals: Tensor) -> Tensor:
        """The features of the columns at these places."""
        angular = None if self.angular is None else self.angular[places]
        return describe(bounded, residuals, self.frequencies, angular)

    def predict(self, bounded: Tensor) -> Tensor:
        """What the parents predict of each level."""
        count = len(bounded)
        stages = count - self.context
        section = self.wiring.sections[sum(end < stages for end in self.wiring.ends)]
        if section.dense or not stages:
            return self.regression[:count, :count].to(bounded.dtype).contiguous() @ bounded
        return self.predict_some(slice(count), bounded, section.slots)

    def predict_some(self, places: Tensor | slice, bounded: Tensor, slots: int) -> Tensor:
        """The same for these places of a sparse flow."""
        assert self.sources is not None
        weights = self.regression[places, None, :slots].to(bounded.dtype).contiguous()
        return torch.bmm(weights, bounded[self.sources[places, :slots]])[:, 0]

    def predict_next(self, bounded: Tensor) -> Tensor:
        """A dense flow's prediction ``(tiles, n)`` of the level after ``(tiles, place, n)``."""
        tiles, place, _ = bounded.shape
        weights = self.regression[place, :place].to(bounded.dtype).expand(tiles, 1, place)
        return torch.bmm(weights, bounded)[:, 0]

    def outside(self, x: Tensor, closed: bool) -> tuple[Tensor, Tensor]:
        """Which of the values ``(d, n)`` are below, and which above, their closed or open range."""
        largest = torch.finfo(x.dtype).max
        supports = self.scaling.supports[: len(x)]
        ends = x.new_tensor([[support.low, support.high] for support in supports])
        low, high = ends.clamp(-largest, largest).split(1, dim=1)
        return (x < low, x > high) if closed else (x <= low, x >= high)

    def in_data_order(self, values: Tensor, start: int = 0) -> Tensor:
        """Rearrange ``(d, n)``, or a section's part, from the layers' order to the data's."""
        return values.index_select(0, self.order[start : start + len(values)].argsort())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A new module is float32. Copying into it would forget that the data were float64.
        if state.get(prefix + "spread", self.spread).dtype == torch.float64:
            self.double()
        super()._load_from_state_dict(state, prefix, *args)
