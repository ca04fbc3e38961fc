"""Which columns each network sees, and where their features lie among its inputs.

The context's columns and then the stages' columns are numbered as *places*, and each place has a
run of features. A flow builds one ``Wiring``, from which its networks take their masks and its
regression takes its sources. The wiring is *dense* if every stage sees all earlier places. A
*slot* is a position in the list of places that one place sees.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.conditioners.features import Features


class Section(NamedTuple):
    """Stages that were added to a flow together, and the flow's shape at that time.

    A new flow has one section, and ``triflow.grow`` adds another. A section is always computed with
    tensors of its own shape, so that later ones cannot even change its rounding.

    Attributes:
        slots: The most places that one stage sees.
        inputs: The most features that one stage sees.
    """

    start: int
    stop: int
    slots: int
    inputs: int
    dense: bool


class InputLayout(NamedTuple):
    """What each network reads.

    Attributes:
        widths: How many leading inputs each network uses.
        mask: ``(networks, inputs)``: 1 for the inputs that it sees.
        sizes: The relative size of their starting weights.
        sources: The feature behind each input, or None if input i is feature i.
    """

    widths: list[int]
    mask: Tensor
    sizes: Tensor
    sources: Tensor | None


class Wiring:
    """The graph of a flow's places, and the layout of their features.

    Args:
        context: The number of context columns, which every network sees.
        ends: The number of stages at the end of each section.
        parents: For each stage the earlier stages that it sees, ascending. None means all.
        features: The layout of each place's features.

    Attributes:
        starts: Where the features of each place begin. The last entry is their total count.
        seen: For each place, the earlier places that it sees.

    Examples:
        >>> wiring = Wiring(1, [3], [[], [0], [0]], [Features.smooth(0)] * 4)
        >>> wiring.seen[3], wiring.generations()
        ([0, 1], [[0], [1, 2]])
    """

    def __init__(
        self,
        context: int,
        ends: Sequence[int],
        parents: Sequence[Sequence[int]] | None,
        features: Sequence[Features],
    ) -> None:
        self.context = context
        self.ends = tuple(ends)
        self.parents = parents
        self.features = features
        self.starts = [0, *accumulate(len(layout.sizes) for layout in features)]

        self.seen: list[Sequence[int]] = [range(place) for place in range(len(features))]
        for place, stages in enumerate(parents or (), start=context):
            self.seen[place] = [*range(context), *(context + stage for stage in stages)]
        self._widths = [self._count_inputs(seen) for seen in self.seen[context:]]

        self.sections = self._find_sections()
        _, self.stages, self.slots, self.inputs, self.dense = self.sections[-1]

    def of(self, stage: int) -> Sequence[int]:
        """Give the earlier stages that this one sees."""
        return range(stage) if self.parents is None else self.parents[stage]

    def counts(self) -> Tensor:
        """Give the number of places that each place is regressed on, ``(context + stages,)``."""
        return torch.tensor([len(seen) for seen in self.seen])

    def sources(self) -> Tensor | None:
        """Give the place in each slot ``(context + stages, slots)``, or None for a dense wiring."""
        return None if self.dense else _padded(self.seen, self.slots)

    def input_layout(self) -> InputLayout:
        """Say what the stages' networks read."""
        sizes = torch.tensor([size for layout in self.features for size in layout.sizes])
        mask = (torch.arange(self.inputs) < torch.tensor(self._widths)[:, None]).to(sizes.dtype)
        if self.dense:
            return InputLayout(self._widths, mask, mask * sizes, None)

        inputs_by_stage = []
        for stage, seen in enumerate(self.seen[self.context :]):
            inputs: list[int] = []
            for place in seen:
                residual = self.features[place].residual
                # A parent's residual depends on that parent's own parents. It is masked unless the
                # stage sees those too, or the stage would depend on columns outside its graph.
                if residual and not set(self.seen[place]).issubset(seen):
                    mask[stage, len(inputs) + residual] = 0
                inputs += range(self.starts[place], self.starts[place + 1])
            inputs_by_stage.append(inputs)
        sources = _padded(inputs_by_stage, self.inputs)
        return InputLayout(self._widths, mask, mask * sizes[sources], sources)

    def plain_features(self, stage: int) -> list[int]:
        """List the levels and the indicators that a stage sees, without residuals and waves."""
        seen = self.seen[self.context + stage]
        return [feature for place in seen for feature in self.plain_features_of(place)]

    def plain_features_of(self, place: int) -> list[int]:
        """List one place's level and indicators."""
        return [
            self.starts[place] + index
            for index, size in enumerate(self.features[place].sizes)
            if size and index != self.features[place].residual
        ]

    def generations(self) -> list[list[int]]:
        """Group the stages so that each sees only earlier groups. A group is sampled at once."""
        if self.dense:
            return [[stage] for stage in range(self.stages)]
        depths: list[int] = []
        groups: dict[int, list[int]] = {}
        for stage in range(self.stages):
            depth = max((depths[parent] + 1 for parent in self.of(stage)), default=0)
            depths.append(depth)
            groups.setdefault(depth, []).append(stage)
        return list(groups.values())

    def _count_inputs(self, seen: Sequence[int]) -> int:
        if isinstance(seen, range):  # A sum for each stage would take quadratic time.
            return self.starts[seen.stop]
        return sum(len(self.features[place].sizes) for place in seen)

    def _find_sections(self) -> tuple[Section, ...]:
        sections = []
        slots, inputs = 1, self.starts[1]  # Even a graph without edges has room for one parent.
        for start, stop in pairwise([0, *self.ends]):
            places = self.context + stop
            counts = [len(seen) for seen in self.seen[:places]]
            dense = counts == list(range(places))
            slots = max(slots, places if dense else max(counts))
            inputs = max(inputs, self.starts[places] if dense else max(self._widths[:stop]))
            sections.append(Section(start, stop, slots, inputs, dense))
        return tuple(sections)


def _padded(rows: Sequence[Sequence[int]], width: int) -> Tensor:
    return torch.tensor([[*row] + [0] * (width - len(row)) for row in rows], dtype=torch.int64)
