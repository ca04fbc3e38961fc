"""One small network for each layer, stored side by side and run as batched products."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triflow.checks import check_count, check_widths
from triflow.conditioners.features import PLAIN_FEATURES, feature_count


@dataclass(frozen=True)
class Architecture:
    """The size of each layer's network."""

    hidden_features: tuple[int, ...]
    frequencies: int

    @classmethod
    def for_columns(
        cls, columns: int, hidden_features: Sequence[int] | None, frequencies: int | None
    ) -> "Architecture":
        """Fill in what is None. The row count has no say, so a ``state_dict`` fits a new module."""
        narrow = columns <= 20
        if hidden_features is None:
            hidden_features = (48, 32, 32) if narrow else (32, 32, 32)
        if frequencies is None:
            frequencies = 6 if narrow else 0
        return cls(check_widths(hidden_features), check_count(frequencies, "frequencies", 0, 16))


class StageNetworks(nn.Module):
    """Independent SiLU networks. Index s of every parameter and buffer belongs to network s.

    Network s sees the first ``visible[s]`` of the input columns. The last weights start at zero,
    so a new network gives its last bias whatever it sees.
    """

    visible: Tensor

    def __init__(
        self,
        stages: int,
        context: int,
        outputs: int,
        architecture: Architecture,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        widths = architecture.hidden_features
        self.columns = context + stages
        self.features = feature_count(architecture.frequencies)
        self.register_buffer("visible", context + torch.arange(stages))

        def normal(*shape: int) -> Tensor:
            draws = torch.randn(stages, *shape, generator=generator, device=generator.device)
            return draws.to(self.visible.device)

        first = torch.zeros(stages, widths[0], self.columns, self.features)
        first[..., :PLAIN_FEATURES] = normal(widths[0], self.columns, PLAIN_FEATURES)
        fan_in = PLAIN_FEATURES * self.visible.clamp(min=1)
        first = first.flatten(2).mul_(self._mask() * fan_in.rsqrt()[:, None, None])
        hidden = [normal(width, before) / before**0.5 for before, width in pairwise(widths)]
        self.weights = nn.ParameterList([first, *hidden, torch.zeros(stages, outputs, widths[-1])])
        sizes = [*widths[1:], outputs]
        self.biases = nn.ParameterList(
            [0.5 * normal(widths[0], 1), *(torch.zeros(stages, size, 1) for size in sizes)]
        )

    def forward(self, inputs: Tensor) -> Tensor:
        """Outputs ``(stages, outputs, n)`` of all networks, for ``(columns * features, n)``."""
        first, *weights = self.weights
        first_bias, *biases = self.biases
        hidden = torch.addmm(first_bias.flatten(0, 1), (first * self._mask()).flatten(0, 1), inputs)
        hidden = hidden.unflatten(0, first.shape[:2])
        for weight, bias in zip(weights, biases, strict=True):
            hidden = torch.baddbmm(bias, weight, silu(hidden))
        return hidden

    def forward_one(self, stage: int, inputs: Tensor) -> Tensor:
        """One network's outputs ``(tiles, outputs, n)`` from ``(tiles, features it sees, n)``."""
        tiles, seen, rows = inputs.shape
        # A network that sees nothing gives every row the same output.
        hidden = inputs if seen else inputs[:1, :, :1]
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            if depth:
                hidden = silu(hidden, inplace=not hidden.requires_grad)
            weight = weights[stage, :, : hidden.shape[1]].expand(len(hidden), -1, -1)
            hidden = torch.baddbmm(biases[stage], weight, hidden)
        return hidden.expand(tiles, -1, rows)

    def _mask(self) -> Tensor:
        inputs = torch.arange(self.columns * self.features, device=self.visible.device)
        return inputs < self.features * self.visible[:, None, None]
