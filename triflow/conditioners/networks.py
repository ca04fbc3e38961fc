"""One small network for each layer, stored side by side and run as batched products."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triflow.checks import check_count
from triflow.conditioners.features import PLAIN_FEATURES, feature_count


@dataclass(frozen=True)
class Architecture:
    """The size of each layer's network."""

    hidden_features: int
    hidden_layers: int
    frequencies: int

    @classmethod
    def for_columns(
        cls,
        columns: int,
        hidden_features: int | None,
        hidden_layers: int,
        frequencies: int | None,
    ) -> "Architecture":
        """Fill in what is None. The row count has no say, so a ``state_dict`` fits a new module."""
        narrow = columns <= 20
        if hidden_features is None:
            hidden_features = 48 if narrow else 32
        if frequencies is None:
            frequencies = 6 if narrow else 0
        return cls(
            check_count(hidden_features, "hidden_features", minimum=1),
            check_count(hidden_layers, "hidden_layers", minimum=1),
            check_count(frequencies, "frequencies", maximum=16),
        )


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
        width, depth = architecture.hidden_features, architecture.hidden_layers
        self.columns = context + stages
        self.features = feature_count(architecture.frequencies)
        self.register_buffer("visible", context + torch.arange(stages))

        def normal(*shape: int) -> Tensor:
            draws = torch.randn(stages, *shape, generator=generator, device=generator.device)
            return draws.to(self.visible.device)

        first = torch.zeros(stages, width, self.columns, self.features)
        first[..., :PLAIN_FEATURES] = normal(width, self.columns, PLAIN_FEATURES)
        fan_in = PLAIN_FEATURES * self.visible.clamp(min=1)
        first = first.flatten(2).mul_(self._mask() * fan_in.rsqrt()[:, None, None])
        hidden = [normal(width, width) / width**0.5 for _ in range(depth - 1)]
        self.weights = nn.ParameterList([first, *hidden, torch.zeros(stages, outputs, width)])
        sizes = [width] * (depth - 1) + [outputs]
        self.biases = nn.ParameterList(
            [0.5 * normal(width, 1), *(torch.zeros(stages, size, 1) for size in sizes)]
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
        """Outputs ``(outputs, n)`` of one network, given only the features that it sees."""
        first, *weights = self.weights
        first_bias, *biases = self.biases
        # A network that sees nothing gives every row the same output.
        seen = inputs if len(inputs) else inputs[:, :1]
        hidden = torch.addmm(first_bias[stage], first[stage, :, : len(seen)], seen)
        for weight, bias in zip(weights, biases, strict=True):
            hidden = torch.addmm(bias[stage], weight[stage], silu(hidden, not hidden.requires_grad))
        return hidden if len(inputs) else hidden.repeat(1, inputs.shape[1])

    def _mask(self) -> Tensor:
        inputs = torch.arange(self.columns * self.features, device=self.visible.device)
        return inputs < self.features * self.visible[:, None, None]
