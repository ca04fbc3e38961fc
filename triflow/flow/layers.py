"""The learned part of a flow: for each column, its law given the earlier ones."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from triflow import memory, modes
from triflow.cdfs import CDF
from triflow.columns import ColumnType, Mixed
from triflow.columns.laws import Conditionals, Joined, Law, Steps
from triflow.columns.outcomes import NEVER
from triflow.columns.segments import POINT
from triflow.conditioners import Section, StageNetworks, Wiring, count_weights


class Layers(nn.Module):
    """Conditional-CDF layers. Index s of every parameter and buffer belongs to layer s alone.

    ``types`` are in the layers' order. Layers with the same law are computed together.
    """

    log_shares: Tensor
    starts: Tensor
    widths: Tensor
    places: Tensor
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
        self.cdf, self.laws = cdf, [own.law(cdf) for own in types]
        tables = [_tables_of(own) for own in types]
        outcomes = max(len(shares) for shares, *_ in tables)
        outputs = max(2 + cdf.size, *(law.outputs(outcomes) for law in self.laws))
        size = 4 * len(types) * count_weights(wiring.inputs, hidden_features, outputs)
        memory.check_memory(
            2.5 * size, f"a flow of {len(types)} columns", torch.get_default_device()
        )
        self.networks = StageNetworks(wiring.sight(), outputs, hidden_features, generator)
        shares, starts, widths, places = (
            pad_sequence([*part], batch_first=True, padding_value=filler)
            for part, filler in zip(
                zip(*tables, strict=True), (0.0, math.inf, 1.0, math.nan), strict=True
            )
        )
        self.register_buffer("log_shares", shares.log().clamp(min=NEVER)[..., None], False)
        self.register_buffer("starts", starts, persistent=False)
        self.register_buffer("widths", widths.clamp(min=POINT), persistent=False)
        self.register_buffer("places", places[..., None], persistent=False)
        kinds = [
            (law.kind, len(own.shares) if isinstance(own, Mixed) else 0)
            for law, own in zip(self.laws, types, strict=True)
        ]
        self.register_buffer("kinds", torch.tensor(kinds), persistent=False)
        normal = torch.special.ndtri((torch.arange(256) + 0.5) / 256)
        self.start_from(normal[:, None].expand(-1, len(types)))

    @property
    def dtype(self) -> torch.dtype:
        return self.networks.biases[0].dtype

    @property
    def is_untrained(self) -> bool:
        return not self.networks.weights[-1].any()

    def select(self, stages: Tensor) -> "Layers":
        """An independent copy that holds only these stages, given as indices or as a mask."""
        places = torch.arange(len(self.laws), device=stages.device)[stages].tolist()
        lists: list[list] = [self.laws, self.networks.widths]
        parts: dict[int, object] = {id(own): [own[place] for place in places] for own in lists}
        parts |= {id(buffer): buffer[stages] for buffer in self.buffers()}
        parts |= {id(p): nn.Parameter(p.detach()[stages]) for p in self.parameters()}
        return copy.deepcopy(self, parts)

    @torch.no_grad()
    def start_from(self, quantiles: Tensor) -> None:
        """Start each layer near the law with these quantiles ``(m, d)``."""
        biases = self.networks.biases[-1][..., 0]
        for law, places in _grouped(self.laws):
            start = law.start(quantiles[:, places]).T
            biases[places, : start.shape[1]] = start.to(biases)

    def forward(
        self, inputs: Tensor, anchors: Tensor, section: Section | None = None
    ) -> Conditionals:
        """The laws ``(layers, n)`` of all layers, or of a section's."""
        inputs = inputs.to(self.dtype)
        stages = range(section.start, section.stop) if section else range(len(self.laws))
        return self.conditionals(self.networks(inputs, section), stages, anchors)

    def forward_some(self, stages: slice, inputs: Tensor, anchors: Tensor) -> Conditionals:
        """The laws ``(stages, n)`` of these layers, which read only what they see."""
        outputs = self.networks.forward_some(stages, inputs)
        return self.conditionals(outputs, range(len(self.laws))[stages], anchors)

    def conditionals(self, outputs: Tensor, stages: Sequence[int], anchors: Tensor) -> Conditionals:
        """The laws that these stages' networks mean by their outputs."""
        groups, parts = _grouped([self.laws[stage] for stage in stages]), []
        for law, places in groups:
            steps, at = None, modes.constant(tuple(places), outputs, torch.int64)
            if anchors.shape[-1]:
                own = modes.constant(tuple(stages[place] for place in places), outputs, torch.int64)
                tables = self.log_shares[own], self.starts[own], self.widths[own], self.places[own]
                steps = Steps(anchors[at].to(self.dtype), *tables)
            if len(groups) == 1:
                return law(outputs.transpose(0, 1), steps)
            parts.append((at, law(outputs.index_select(0, at).transpose(0, 1), steps)))
        return Joined(parts)


def _grouped(laws: Sequence[Law]) -> list[tuple[Law, list[int]]]:
    """Each distinct law, with its places. All have the flow's family, so the class tells."""
    groups: dict[type, tuple[Law, list[int]]] = {}
    for place, law in enumerate(laws):
        groups.setdefault(type(law), (law, []))[1].append(place)
    return list(groups.values())


def _tables_of(own: ColumnType) -> list[Tensor]:
    """A column's row of each table in ``Steps``."""
    shares, starts, widths = [1.0], [-1e3], [1.0]
    places: list[float] = []
    if isinstance(own, Mixed):
        shares = own.shares
        if segments := own.segments:
            starts = segments.edges[:-1].tolist()
            widths = (segments.widths * segments.discrete).tolist()
            places = segments.encode(
                torch.tensor(own.heaps, dtype=torch.float64, device="cpu")
            ).level.tolist()
    places = [math.nan] * (len(shares) - len(places)) + places
    return [torch.tensor(row) for row in (shares, starts, widths, places)]
