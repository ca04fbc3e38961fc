"""The learned part of a flow: for each column, its law given the earlier ones.

``Layers`` runs the networks of ``conditioners/`` on the features from ``Coordinates``, and hands
their outputs to each column's ``Law``, with its *anchors*: what the law needs besides those
outputs, such as a mixed column's predicted location. Training copies and selects layers freely,
since no stage shares a parameter with another.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from triflow import memory, modes
from triflow.cdfs import CDF
from triflow.columns import ColumnType
from triflow.columns.laws import Conditionals, Invertible, Joined, Kind, Law, Tables, tabulate
from triflow.conditioners import Section, StageNetworks, Wiring, count_weights

_BYTES_A_WEIGHT = 10  # A float32 takes four, and building makes temporary copies.
_STARTING_QUANTILES = 256


class Layers(nn.Module):
    """Conditional-CDF layers. Index s of every parameter and buffer belongs to layer s alone.

    A *stage* is the index of a layer. ``types`` are in that order.
    Layers with the same kind of law are computed together.

    Attributes:
        law_builders: For each stage, what turns its network's outputs into conditional laws.
        kinds: ``(stages, 2)``: the kind of each law and its number of outcomes, for the kernels.
        log_shares: With ``spike_levels``, ``starts`` and ``widths``, the laws' ``Tables``.
    """

    log_shares: Tensor
    spike_levels: Tensor
    starts: Tensor
    widths: Tensor
    kinds: Tensor

    def __init__(
        self,
        wiring: Wiring,
        types: Sequence[ColumnType],
        cdf: CDF,
        hidden_features: Sequence[int],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.cdf = cdf
        self.law_builders = laws = [column.law(cdf) for column in types]
        # A flow of only periodic columns needs fewer outputs, but its saved weights have this many.
        outputs = max(Law(cdf).outputs, *(law.outputs for law in laws))
        weights = len(laws) * count_weights(wiring.inputs, hidden_features, outputs)
        memory.check_memory(
            _BYTES_A_WEIGHT * weights, f"a flow of {len(laws)} columns", torch.get_default_device()
        )
        self.networks = StageNetworks(wiring.input_layout(), outputs, hidden_features, generator)
        if wiring.context:  # It may come from an encoder, in a loop of the user's own.
            self.networks.hold_back_waves()
            self.networks.set_amplified(True)

        tables = tabulate(laws)
        self.register_buffer("log_shares", tables.log_shares, persistent=False)
        self.register_buffer("spike_levels", tables.spike_levels, persistent=False)
        self.register_buffer("starts", tables.starts, persistent=False)
        self.register_buffer("widths", tables.widths, persistent=False)
        self.most_spikes = tables.most_spikes
        kinds = [(law.kind, len(law.shares)) for law in laws]
        self.register_buffer("kinds", torch.tensor(kinds), persistent=False)

        probabilities = (torch.arange(_STARTING_QUANTILES) + 0.5) / _STARTING_QUANTILES
        self.start_from(torch.special.ndtri(probabilities)[:, None].expand(-1, len(laws)))

    @property
    def dtype(self) -> torch.dtype:
        return self.networks.biases[0].dtype

    @property
    def is_untrained(self) -> bool:
        """Whether the last weights are still zero, so that every row gets its starting law."""
        return not self.networks.weights[-1].any()

    def select(self, stages: Tensor) -> "Layers":
        """Give an independent copy that holds only these stages, given as indices or as a mask."""
        indices = torch.arange(len(self.law_builders), device=stages.device)[stages].tolist()
        # deepcopy takes whatever its memo lists for an object in place of a copy of that object.
        memo: dict[int, object] = {id(buffer): buffer[stages] for buffer in self.buffers()}
        for parameter in self.parameters():
            memo[id(parameter)] = nn.Parameter(parameter.detach()[stages])
        for by_stage in (self.law_builders, self.networks.widths):
            memo[id(by_stage)] = [by_stage[index] for index in indices]
        return copy.deepcopy(self, memo)

    @torch.no_grad()
    def start_from(self, quantiles: Tensor) -> None:
        """Start each layer near the law with these quantiles ``(m, stages)``."""
        biases = self.networks.biases[-1][..., 0]
        for stages in self._group_by_kind(range(len(self.law_builders))):
            start = self.law_builders[stages[0]].start(quantiles[:, stages]).T
            biases[stages, : start.shape[1]] = start.to(biases)

    def forward(
        self, inputs: Tensor, anchors: Tensor, section: Section | None = None
    ) -> Conditionals:
        """Give the laws ``(stages, n)`` of all layers, or of a section's."""
        stages = range(section.start, section.stop) if section else range(len(self.law_builders))
        return self.conditionals(self.networks(inputs.to(self.dtype), section), stages, anchors)

    def forward_some(self, stages: slice, inputs: Tensor, anchors: Tensor) -> Conditionals:
        """Give the laws ``(stages, n)`` of these layers. Later columns' inputs may be unset."""
        outputs = self.networks.forward_some(stages, inputs)
        return self.conditionals(outputs, range(len(self.law_builders))[stages], anchors)

    def conditionals(self, outputs: Tensor, stages: Sequence[int], anchors: Tensor) -> Conditionals:
        """Turn these stages' network outputs ``(stages, outputs, n)`` into their laws."""
        groups = self._group_by_kind(stages)
        if len(groups) == 1:
            return self.laws_of_one_kind(outputs, stages, anchors)
        batches: list[tuple[Tensor, Conditionals]] = []
        for indices in groups:
            at = modes.constant(tuple(indices), outputs, torch.int64)
            alike = [stages[index] for index in indices]
            laws = self.laws_of_one_kind(outputs.index_select(0, at), alike, anchors[at])
            batches.append((at, laws))
        return Joined(batches)

    def laws_of_one_kind(
        self, outputs: Tensor, stages: Sequence[int], anchors: Tensor
    ) -> Invertible:
        """Turn network outputs ``(stages, size, n)`` into laws, for stages of one ``Kind``.

        Any of their builders will do, since all that differs between them is in the ``Tables``.
        """
        tables = Tables(
            self.log_shares, self.spike_levels, self.starts, self.widths, self.most_spikes
        )
        return self.law_builders[stages[0]](outputs.transpose(0, 1), anchors, tables, tuple(stages))

    def _group_by_kind(self, stages: Sequence[int]) -> list[list[int]]:
        """Group the indices of ``stages`` by the kind of law."""
        groups: dict[Kind, list[int]] = {}
        for index, stage in enumerate(stages):
            groups.setdefault(self.law_builders[stage].kind, []).append(index)
        return list(groups.values())
