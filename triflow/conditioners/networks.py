"""One small network for each layer, stored side by side and run as batched products."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triflow.checks import check_count, check_widths
from triflow.conditioners.wiring import Section, Sight

# Factors ``(hidden units, n)`` for dropout in training. All networks share them.
Jitter = Tensor | None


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


def count_weights(inputs: int, hidden: Sequence[int], outputs: int) -> int:
    """Those of one network."""
    return sum(before * after for before, after in pairwise([inputs, *hidden, outputs]))


class StageNetworks(nn.Module):
    """Independent SiLU networks. Index s of every parameter and buffer belongs to network s.

    The last weights start at zero, so a new network gives its last bias whatever it sees. The
    first hidden unit, which starts at zero too, also goes straight to the first output: that lets
    the location follow a line more exactly than SiLUs, or dropout, would allow.
    """

    bypass = 0.3
    visible: Tensor
    mask: Tensor
    sizes: Tensor
    sources: Tensor | None

    def __init__(
        self, sight: Sight, outputs: int, hidden: Sequence[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        stages, self.widths = len(sight.visible), sight.visible
        self.register_buffer("visible", torch.tensor(sight.visible), persistent=False)
        self.register_buffer("mask", sight.mask[:, None], persistent=False)
        self.register_buffer("sizes", sight.sizes[:, None], persistent=False)
        self.register_buffer("sources", sight.sources, persistent=False)

        self.hidden_features = list(hidden)
        self.shape = sizes = [sight.mask.shape[1], *hidden, outputs]
        self.weights = nn.ParameterList(
            torch.zeros(stages, after, before) for before, after in pairwise(sizes)
        )
        self.biases = nn.ParameterList(torch.zeros(stages, size, 1) for size in sizes[1:])
        self.reset(generator)

    @torch.no_grad()
    def reset(self, generator: torch.Generator) -> None:
        """Draw new starting weights."""

        def normal(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=generator, device=generator.device).to(like)

        for parameter in self.parameters():
            parameter.zero_()
        first, *hidden, _ = self.weights
        first.copy_(normal(first) * self.sizes / self.sizes.norm(dim=2, keepdim=True).clamp(min=1))
        for weight in hidden:
            weight.copy_(normal(weight) / weight.shape[2] ** 0.5)
        self.biases[0].copy_(0.5 * normal(self.biases[0]))
        first[:, 0], self.biases[0][:, 0] = 0, 0

    @torch.no_grad()
    def redraw_unused(self, generator: torch.Generator) -> None:
        """New starting weights for the networks that are untrained. No output changes."""
        before, trained = [p.clone() for p in self.parameters()], self.weights[-1].any((1, 2))
        self.reset(generator)
        for parameter, old in zip(self.parameters(), before, strict=True):
            parameter[trained] = old[trained]
        self.biases[-1].copy_(before[-1])

    def forward(
        self, inputs: Tensor, section: Section | None = None, dropout: Jitter = None
    ) -> Tensor:
        """Outputs ``(stages, outputs, n)`` of all networks, or of a section's."""
        weights, biases = list(self.weights), list(self.biases)
        mask, sources = self.mask, self.sources
        if section:
            own, width = slice(section.start, section.stop), section.inputs
            weights, biases = [w[own] for w in weights], [b[own] for b in biases]
            weights[0], mask = weights[0][..., :width], mask[own, :, :width]
            sources = None if sources is None or section.dense else sources[own, :width]
        return self._run([weights[0] * mask, *weights[1:]], biases, sources, inputs, dropout)

    def forward_some(self, own: slice, inputs: Tensor) -> Tensor:
        """Like ``forward``, for these networks. They read no input beyond those that they see."""
        width, rows = max(self.widths[own]), inputs.shape[1]
        sources = None if self.sources is None else self.sources[own, :width]
        weights, biases = [w[own] for w in self.weights], [b[own] for b in self.biases]
        weights[0] = weights[0][..., :width] * self.mask[own, :, :width]
        if not width:  # a network that sees nothing gives every row the same output
            return self._run(weights, biases, sources, inputs.new_zeros(0, 1)).expand(-1, -1, rows)
        if sources is None and torch.is_grad_enabled():  # the caller may go on writing to inputs
            inputs = inputs[:width].clone()
        return self._run(weights, biases, sources, inputs)

    def _run(
        self,
        weights: list[Tensor],
        biases: list[Tensor],
        sources: Tensor | None,
        inputs: Tensor,
        jitter: Jitter = None,
    ) -> Tensor:
        first = weights[0]
        if sources is None:
            seen = inputs[: first.shape[2]]
            hidden = torch.addmm(biases[0].flatten(0, 1), first.flatten(0, 1), seen)
            hidden = hidden.unflatten(0, first.shape[:2])
        else:
            seen = inputs.index_select(0, sources.flatten())
            seen = seen.view(len(first), first.shape[2], inputs.shape[1])
            hidden = torch.baddbmm(biases[0], first, seen)
        bypass = self.bypass * hidden[:, :1]
        factors = () if jitter is None else jitter.split(self.shape[1:-1])
        for depth, (weight, bias) in enumerate(zip(weights[1:], biases[1:], strict=True)):
            hidden = silu(hidden) * factors[depth] if factors else silu(hidden)
            hidden = torch.baddbmm(bias, weight, hidden)
        location, rest = hidden.split([1, hidden.shape[1] - 1], dim=1)
        return torch.cat([location + bypass, rest], dim=1)
