"""Which columns each network sees."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.conditioners.features import Features


class Section(NamedTuple):
    """Stages that were added to a flow together, and the flow's shape at that time.

    A section is always computed in that shape, so later ones cannot even change its rounding.

    Attributes:
        slots: The most columns that one of its stages sees.
        inputs: The most features.
    """

    start: int
    stop: int
    slots: int
    inputs: int
    dense: bool


class Sight(NamedTuple):
    """What each network reads.

    Attributes:
        visible: How many leading inputs each network uses.
        mask: ``(networks, inputs)``: 1 for the inputs that it sees.
        sizes: The relative size of their starting weights.
        sources: The feature behind each input; None if input i is feature i.
    """

    visible: list[int]
    mask: Tensor
    sizes: Tensor
    sources: Tensor | None


class Wiring:
    """*Places* are the context's columns and then the stages'. Each has a run of features.

    Args:
        context: The number of context columns, which every network sees.
        ends: The number of stages at the end of each section.
        parents: For each stage the earlier stages that it sees, ascending. None means all.
        features: Those of each place.
    """

    def __init__(
        self,
        context: int,
        ends: Sequence[int],
        parents: Sequence[Sequence[int]] | None,
        features: Sequence[Features],
    ) -> None:
        self.context, self.ends, self.parents, self.features = (
            context,
            tuple(ends),
            parents,
            features,
        )
        self.starts = [0, *accumulate(len(own.sizes) for own in features)]
        self.sections = self._find_sections()
        _, self.stages, self.slots, self.inputs, self.dense = self.sections[-1]

    def of(self, stage: int) -> Sequence[int]:
        """The parents of a stage."""
        return range(stage) if self.parents is None else self.parents[stage]

    def counts(self) -> Tensor:
        """How many places each place ``(context + stages,)`` is regressed on."""
        own = [self.context + len(self.of(stage)) for stage in range(self.stages)]
        return torch.tensor([*range(self.context), *own])

    def sources(self) -> Tensor | None:
        """The place in each slot ``(context + stages, slots)``; None if slot i holds place i."""
        if self.dense:
            return None
        rows = [list(range(column)) for column in range(self.context)]
        rows += [self._places(stage) for stage in range(self.stages)]
        return torch.tensor([row + [0] * (self.slots - len(row)) for row in rows])

    def sight(self) -> Sight:
        """What the stages' networks read."""
        sizes = torch.tensor([size for own in self.features for size in own.sizes])
        visible = [self._count_inputs(stage) for stage in range(self.stages)]
        mask = (torch.arange(self.inputs) < torch.tensor(visible)[:, None]).to(sizes.dtype)
        if self.dense:
            return Sight(visible, mask, mask * sizes, None)
        sources = torch.zeros(mask.shape, dtype=torch.int64)
        for stage in range(self.stages):
            seen: list[int] = []
            for place in self._places(stage):
                residual = self.features[place].residual
                # A parent's residual would give away any of its own parents that the stage lacks.
                if residual and not set(self._places(place - self.context)) <= {
                    *self._places(stage)
                }:
                    mask[stage, len(seen) + residual] = 0
                seen += range(self.starts[place], self.starts[place + 1])
            sources[stage, : len(seen)] = torch.tensor(seen, dtype=torch.int64)
        return Sight(visible, mask, mask * sizes[sources], sources)

    def plain_features(self, stage: int) -> list[int]:
        """The levels and flags that a stage sees."""
        return [
            self.starts[place] + index
            for place in self._places(stage)
            for index, size in enumerate(self.features[place].sizes)
            if size and index != self.features[place].residual
        ]

    def waves(self) -> list[list[int]]:
        """Groups of stages, each of which sees only earlier groups."""
        if self.dense:
            return [[stage] for stage in range(self.stages)]
        depths: list[int] = []
        waves: dict[int, list[int]] = {}
        for stage in range(self.stages):
            depths.append(max((depths[parent] + 1 for parent in self.of(stage)), default=0))
            waves.setdefault(depths[-1], []).append(stage)
        return list(waves.values())

    def _places(self, stage: int) -> list[int]:
        parents = self.of(stage) if stage >= 0 else ()
        return [*range(self.context), *(self.context + parent for parent in parents)]

    def _count_inputs(self, stage: int) -> int:
        if len(self.of(stage)) == stage:
            return self.starts[self.context + stage]
        return sum(len(self.features[place].sizes) for place in self._places(stage))

    def _find_sections(self) -> tuple[Section, ...]:
        sections, start, slots, inputs = [], 0, 1, self.starts[1]
        for stop in self.ends:
            counts = [len(self.of(stage)) for stage in range(stop)]
            dense = counts == list(range(stop))
            slots = max(slots, self.context + (stop if dense else max(counts)))
            seen = (
                self.starts[self.context + stop]
                if dense
                else max(map(self._count_inputs, range(stop)))
            )
            inputs = max(inputs, seen)
            sections.append(Section(start, stop, slots, inputs, dense))
            start = stop
        return tuple(sections)
