"""Which columns each network sees."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.conditioners.features import PLAIN_FEATURES, RESIDUAL_FEATURE, feature_count


class Section(NamedTuple):
    """Stages that were added to a flow together, and the flow's shape at that time.

    A section is always computed in that shape, so later ones cannot even change its rounding.
    """

    start: int
    stop: int
    slots: int
    dense: bool


class Sight(NamedTuple):
    """What each network reads.

    Attributes:
        features: The features in a slot.
        visible: How many leading slots each network uses.
        mask: ``(networks, slots * features)``: 1 for the features that it sees.
        eager: The relative size of their starting weights.
        sources: The input in each slot; None if slot i holds input i.
    """

    features: int
    visible: Tensor
    mask: Tensor
    eager: Tensor
    sources: Tensor | None


class Wiring:
    """Inputs are the context's columns and then the stages'. A network has a slot for each it sees.

    Args:
        context: The number of context columns, which every network sees.
        ends: The number of stages at the end of each section.
        parents: For each stage the earlier stages that it sees, ascending. None means all.
        angles: The stages of periodic columns, ascending.
    """

    def __init__(
        self,
        context: int,
        ends: Sequence[int],
        parents: Sequence[Sequence[int]] | None = None,
        angles: Sequence[int] = (),
    ) -> None:
        self.context, self.ends, self.parents = context, tuple(ends), parents
        self.angles = tuple(angles)
        self.sections = self._find_sections()
        _, self.stages, self.slots, self.dense = self.sections[-1]
        self.waves = () if self.dense else self._find_waves()

    def _find_sections(self) -> tuple[Section, ...]:
        sections, start, slots = [], 0, 1
        for stop in self.ends:
            counts = [len(self.of(stage)) for stage in range(stop)]
            dense = counts == list(range(stop))
            slots = max(slots, self.context + (stop if dense else max(counts)))
            sections.append(Section(start, stop, slots, dense))
            start = stop
        return tuple(sections)

    def of(self, stage: int) -> Sequence[int]:
        """The parents of a stage."""
        return range(stage) if self.parents is None else self.parents[stage]

    def counts(self) -> Tensor:
        """How many inputs precede each input ``(context + stages,)`` as its parents."""
        own = [self.context + len(self.of(stage)) for stage in range(self.stages)]
        return torch.tensor([*range(self.context), *own])

    def sources(self) -> Tensor | None:
        """The input in each slot ``(context + stages, slots)``; None if slot i holds input i."""
        if self.dense:
            return None
        rows = [list(range(column)) for column in range(self.context)]
        rows += [
            [*range(self.context), *(self.context + parent for parent in self.of(stage))]
            for stage in range(self.stages)
        ]
        return torch.tensor([row + [0] * (self.slots - len(row)) for row in rows])

    def angular(self) -> Tensor | None:
        """Which inputs ``(context + stages, 1)`` are angles; None if none is."""
        flags = [[stage in self.angles] for stage in range(-self.context, self.stages)]
        return torch.tensor(flags) if self.angles else None

    def sight(self, frequencies: int) -> Sight:
        """What the stages' networks read. The weights of waves start at zero."""
        features, visible = feature_count(frequencies), self.counts()[self.context :].clone()
        mask = (
            (torch.arange(self.slots) < visible[:, None]).float()[..., None].repeat(1, 1, features)
        )
        for stage, slot in self._hidden_residuals():
            mask[stage, slot, RESIDUAL_FEATURE] = 0
        eager, sources = mask * (torch.arange(features) < PLAIN_FEATURES), self.sources()
        own = None if sources is None else sources[self.context :]
        return Sight(features, visible, mask.flatten(1), eager.flatten(1), own)

    def _hidden_residuals(self) -> list[tuple[int, int]]:
        """The (stage, slot) pairs in which a parent's residual would give away a non-parent."""
        sets = [set(own) for own in self.parents or ()]
        return [
            (stage, self.context + slot)
            for stage, own in enumerate(self.parents or ())
            for slot, parent in enumerate(own)
            if not sets[parent] <= sets[stage] and parent not in self.angles
        ]

    def _find_waves(self) -> tuple[tuple[int, ...], ...]:
        """Groups of stages, each of which sees only earlier groups."""
        depths: list[int] = []
        waves: dict[int, list[int]] = {}
        for stage in range(self.stages):
            depths.append(max((depths[parent] + 1 for parent in self.of(stage)), default=0))
            waves.setdefault(depths[-1], []).append(stage)
        return tuple(tuple(wave) for wave in waves.values())
