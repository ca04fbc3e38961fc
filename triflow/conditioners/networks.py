"""One small network for each layer, stored side by side and run as batched products.

``flow/layers.py`` turns their outputs into laws, and ``wiring.py`` says what each one reads. Inputs
are ``(features, n)`` and outputs ``(stages, outputs, n)``. ``kernels/networks.py`` has their
twin, with its gradient.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from triflow.checks import check_count, check_widths
from triflow.conditioners.wiring import InputLayout, Section

# With more parents than this, the first weights dominate the cost, so the first hidden layer is
# narrower and gets no sine features.
_FEW_COLUMNS = 20
_MOST_FREQUENCIES = 16
# The weight of the path from the first hidden unit straight to the first output.
BYPASS = 0.3
# The first biases start with this spread, so that the units bend at different places.
_BIAS_SPREAD = 0.5
# SiLU's slope at zero is a half, so with this gain a weak signal keeps its size through a layer.
_GAIN = 2.0


@dataclass(frozen=True)
class Architecture:
    """The size of each layer's network."""

    hidden_features: tuple[int, ...]
    frequencies: int

    @classmethod
    def for_columns(
        cls, columns: int, hidden_features: Sequence[int] | None, frequencies: int | None
    ) -> "Architecture":
        """Fill in what is None. ``columns`` is the most parents that a layer has.

        Training may widen the default networks, if it has many rows.

        Examples:
            >>> Architecture.for_columns(3, None, None)
            Architecture(hidden_features=(48, 32, 32), frequencies=6)
        """
        default = cls((48, 32, 32), 6) if columns <= _FEW_COLUMNS else cls((32, 32, 32), 0)
        if hidden_features is None:
            hidden_features = default.hidden_features
        if frequencies is None:
            frequencies = default.frequencies
        frequencies = check_count(frequencies, "frequencies", 0, _MOST_FREQUENCIES)
        return cls(check_widths(hidden_features), frequencies)


def count_weights(inputs: int, hidden: Sequence[int], outputs: int) -> int:
    """Count the weights of one network, without its biases."""
    return sum(before * after for before, after in pairwise([inputs, *hidden, outputs]))


class StageNetworks(nn.Module):
    """Independent SiLU networks. Index s of every parameter and buffer belongs to network s.

    The last weights start at zero, so a new network gives its last bias whatever it sees. The
    first hidden unit, which starts at zero too, also goes straight to the first output. That lets
    the location follow a line more exactly than SiLUs, or dropout, would allow.

    Waves let a network tell single rows apart. Without the priors of ``triflow.train`` it then
    learns them by heart, and sends an encoder in front of it gradients that are mostly noise. So
    waves can be *held back*: masked, which leaves their weights at zero under any optimiser.

    The starting weights halve a weak signal in each layer. That favours smooth laws, which suits
    inputs of unit scale. But an untrained encoder's outputs are weak already, and a plain loop
    would spend hundreds of steps on making them heard. So the starting weights can be *amplified*.

    Attributes:
        shape: The number of inputs, of each hidden layer's units, and of outputs.
        widths: How many leading inputs each network uses.
        mask: With ``sizes`` and ``sources``, as in ``InputLayout``.
        held_back: Which inputs the mask leaves out until ``admit_waves``, or None if none.
        is_amplified: Whether the starting weights are amplified.
        has_free_widths: Whether nobody chose the hidden widths. Training may then choose them by
            its rows, and the networks take those of any state that is loaded.
    """

    mask: Tensor
    sizes: Tensor
    sources: Tensor | None
    held_back: Tensor | None
    has_free_widths = False

    def __init__(
        self, layout: InputLayout, outputs: int, hidden: Sequence[int], generator: torch.Generator
    ) -> None:
        super().__init__()
        stages, inputs = layout.mask.shape
        self.widths = layout.widths
        self.shape = [inputs, *hidden, outputs]
        self.register_buffer("mask", layout.mask[:, None], persistent=False)
        self.register_buffer("sizes", layout.sizes[:, None], persistent=False)
        self.register_buffer("sources", layout.sources, persistent=False)
        self.register_buffer("held_back", None, persistent=False)
        self.is_amplified = False
        self.register_load_state_dict_pre_hook(_take_saved_widths)
        self.register_load_state_dict_post_hook(_admit_trained_waves)

        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for before, after in pairwise(self.shape):
            self.weights.append(torch.zeros(stages, after, before))
            self.biases.append(torch.zeros(stages, after, 1))
        self.reset(generator)

    @property
    def hidden_features(self) -> list[int]:
        return self.shape[1:-1]

    def resize(self, hidden: Sequence[int]) -> None:
        """Give the hidden layers these widths, and zero all parameters but the last bias.

        The parameters stay the same objects, so an optimiser that has not stepped keeps them.
        """
        self.shape[1:-1] = hidden
        for weight, (before, after) in zip(self.weights, pairwise(self.shape), strict=True):
            weight.data, weight.grad = weight.new_zeros(len(weight), after, before), None
        for bias, width in zip(self.biases, hidden, strict=False):
            bias.data, bias.grad = bias.new_zeros(len(bias), width, 1), None
        self.is_amplified = False

    @torch.no_grad()
    def reset(self, generator: torch.Generator) -> None:
        """Draw new starting weights."""

        def normal_like(tensor: Tensor) -> Tensor:
            noise = torch.randn(tensor.shape, generator=generator, device=generator.device)
            return noise.to(tensor)

        for parameter in self.parameters():
            parameter.zero_()
        first, *hidden, _ = self.weights
        first_bias, *_ = self.biases
        norms = self.sizes.norm(dim=2, keepdim=True).clamp(min=1)
        first.copy_(normal_like(first) * self.sizes / norms)
        for weight in hidden:
            weight.copy_(normal_like(weight) / weight.shape[2] ** 0.5)
        first_bias.copy_(_BIAS_SPREAD * normal_like(first_bias))
        first[:, 0] = first_bias[:, 0] = 0  # The unit that feeds the bypass starts at zero.

    @torch.no_grad()
    def redraw(self, generator: torch.Generator) -> None:
        """Draw other starting weights for networks that are untrained. No output changes."""
        *_, last_bias = self.biases
        start = last_bias.clone()
        self.reset(generator)
        last_bias.copy_(start)

    @torch.no_grad()
    def set_amplified(self, is_amplified: bool) -> None:
        """Amplify the weights of the untrained networks, or undo that. No output changes."""
        if is_amplified == self.is_amplified:
            return
        self.is_amplified = is_amplified
        first, *hidden, last = self.weights
        is_trained = last.flatten(1).any(1)[:, None, None]
        factors = torch.where(is_trained, 1.0, _GAIN if is_amplified else 1 / _GAIN)
        # The first biases grow too, so that the units bend at the same inputs as before. The first
        # unit is left out, as it feeds the bypass.
        for parameter in (first[:, 1:], self.biases[0][:, 1:], *hidden):
            parameter.mul_(factors)

    def hold_back_waves(self) -> None:
        """Mask the inputs whose weights start at zero, which are the waves. No output changes."""
        self.held_back = (self.mask != 0) & (self.sizes == 0)
        self.mask = self.mask.masked_fill(self.held_back, 0)

    def admit_waves(self) -> None:
        """Let the networks learn from any waves that were held back."""
        if self.held_back is not None:
            self.mask = self.mask.masked_fill(self.held_back, 1)
            self.held_back = None

    def forward(
        self, inputs: Tensor, section: Section | None = None, dropout: Tensor | None = None
    ) -> Tensor:
        """Run all networks, or a section's, with the input width that it had when it was added.

        ``dropout`` has factors ``(hidden units, n)`` for training, which all networks share.
        """
        if section is None:
            first, *later = self.weights
            weights = [first * self.mask, *later]
            return self._run(weights, list(self.biases), self.sources, inputs, dropout)
        weights, biases, sources = self._cut(slice(section.start, section.stop), section.inputs)
        return self._run(weights, biases, None if section.dense else sources, inputs, dropout)

    def forward_some(self, stages: slice, inputs: Tensor) -> Tensor:
        """Run these networks. Inputs that belong to later columns may still be unset."""
        width = max(self.widths[stages])
        weights, biases, sources = self._cut(stages, width)
        if not width:  # A network that sees nothing gives every row the same output.
            outputs = self._run(weights, biases, sources, inputs.new_zeros(0, 1))
            return outputs.expand(-1, -1, inputs.shape[1])
        if sources is None and torch.is_grad_enabled():
            # The sweep later writes to `inputs` in place, so autograd needs its own copy.
            inputs = inputs[:width].clone()
        return self._run(weights, biases, sources, inputs)

    def _cut(self, stages: slice, width: int) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        """Give these networks' masked weights, biases and sources, for ``width`` inputs."""
        first, *later = (weight[stages] for weight in self.weights)
        first = first[..., :width] * self.mask[stages, :, :width]
        sources = None if self.sources is None else self.sources[stages, :width]
        return [first, *later], [bias[stages] for bias in self.biases], sources

    def _run(
        self,
        weights: list[Tensor],
        biases: list[Tensor],
        sources: Tensor | None,
        inputs: Tensor,
        dropout: Tensor | None = None,
    ) -> Tensor:
        first, *later_weights = weights
        first_bias, *later_biases = biases
        stages, units, width = first.shape
        if sources is None:  # All networks read the same inputs, so one product serves them all.
            hidden = torch.addmm(first_bias.flatten(0, 1), first.flatten(0, 1), inputs[:width])
            hidden = hidden.unflatten(0, (stages, units))
        else:
            seen = inputs.index_select(0, sources.flatten()).unflatten(0, (stages, width))
            hidden = torch.baddbmm(first_bias, first, seen)
        bypass = BYPASS * hidden[:, :1]

        factors = () if dropout is None else dropout.split(self.hidden_features)
        for depth, (weight, bias) in enumerate(zip(later_weights, later_biases, strict=True)):
            hidden = silu(hidden)
            if factors:
                hidden = hidden * factors[depth]
            hidden = torch.baddbmm(bias, weight, hidden)
        location, others = hidden.split([1, hidden.shape[1] - 1], dim=1)
        return torch.cat([location + bypass, others], dim=1)


def _take_saved_widths(
    networks: StageNetworks, state: Mapping[str, Tensor], prefix: str, *_others: object
) -> None:
    """Resize free networks to a state that is about to be loaded, if nothing else differs."""
    keys = [f"{prefix}weights.{depth}" for depth in range(len(networks.weights))]
    if not (networks.has_free_widths and all(key in state for key in keys)):
        return
    stages, _, inputs = state[keys[0]].shape
    *hidden, outputs = (state[key].shape[1] for key in keys)
    is_alike = (stages, inputs, outputs) == (
        len(networks.mask),
        networks.shape[0],
        networks.shape[-1],
    )
    if is_alike and hidden != networks.hidden_features:
        networks.resize(hidden)


def _admit_trained_waves(networks: StageNetworks, _unmatched_keys: object) -> None:
    """Admit the waves if a state that was just loaded has learned from them."""
    if networks.held_back is not None and networks.weights[0].where(networks.held_back, 0).any():
        networks.admit_waves()
