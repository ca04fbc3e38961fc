"""The options of a training run, checked, with defaults that follow the number of rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triflow import checks
from triflow.flow import TriangularFlow
from triflow.training.joint import Joint
from triflow.training.objectives import OBJECTIVES

LEARNING_RATE = 0.02
_SCHEDULES = ("batched", "sequential", "joint")

Schedule = str | Joint | Sequence[str | Joint]
Penalty = Callable[[TriangularFlow, torch.Generator], Tensor]


@dataclass(frozen=True)
class Settings:
    """See ``train`` for the meaning of each option."""

    objective: str
    phases: tuple[str | Joint, ...]
    steps: int
    batch_size: int
    learning_rate: float
    penalty: Penalty | None

    @classmethod
    def resolve(
        cls,
        rows: int,
        objective: str,
        schedule: Schedule,
        steps: int | None,
        batch_size: int | None,
        learning_rate: float,
        penalty: Penalty | None,
    ) -> "Settings":
        """Check the options, and fill in those that are None."""
        if steps is None:
            steps = min(max(round(35 * math.sqrt(rows)), 300), 10_000)
        if batch_size is None:
            batch_size = min(max(rows // 400, 256), 512)
        checks.check_choice(objective, "objective", OBJECTIVES)
        listed = schedule if isinstance(schedule, list | tuple) and schedule else [schedule]
        phases = tuple(_resolve_phase(phase) for phase in listed)
        if objective != "adversarial" and all(isinstance(phase, Joint) for phase in phases):
            raise ValueError(f"the joint game is adversarial; objective={objective!r} needs stages")
        if penalty is not None and not callable(penalty):
            raise TypeError(f"penalty must be a function of the flow and a generator: {penalty!r}")
        if penalty is not None and "sequential" in phases:
            raise ValueError("a penalty ties the stages together, so they cannot be 'sequential'")
        return cls(
            objective,
            phases,
            checks.check_count(steps, "steps", minimum=1),
            checks.check_count(batch_size, "batch_size", minimum=1),
            checks.check_between(learning_rate, "learning_rate", 0, math.inf),
            penalty,
        )

    def blocks(self, features: int) -> Iterator[tuple[list[int], Joint | None]]:
        """The groups of stages that train together, in turn, each with its joint game if any."""
        for phase in self.phases:
            if phase == "sequential":
                yield from (([stage], None) for stage in range(features))
            else:
                yield list(range(features)), phase if isinstance(phase, Joint) else None


def _resolve_phase(phase: object) -> str | Joint:
    if isinstance(phase, Joint):
        return phase
    name = checks.check_choice(phase, "schedule", _SCHEDULES)
    return Joint() if name == "joint" else name
