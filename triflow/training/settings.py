"""The options of a training run, checked, with defaults that follow the number of rows."""

import math
from dataclasses import dataclass

from triflow import checks
from triflow.training.objectives import OBJECTIVES

LEARNING_RATE = 0.02
SCHEDULES = ("batched", "sequential")


@dataclass(frozen=True)
class Settings:
    """See ``train`` for the meaning of each option."""

    objective: str
    schedule: str
    steps: int
    batch_size: int
    learning_rate: float

    @classmethod
    def resolve(
        cls,
        rows: int,
        objective: str,
        schedule: str,
        steps: int | None,
        batch_size: int | None,
        learning_rate: float,
    ) -> "Settings":
        """Check the options, and fill in those that are None."""
        if steps is None:
            steps = min(max(round(35 * math.sqrt(rows)), 300), 10_000)
        if batch_size is None:
            batch_size = min(max(rows // 400, 256), 512)
        return cls(
            checks.check_choice(objective, "objective", OBJECTIVES),
            checks.check_choice(schedule, "schedule", SCHEDULES),
            checks.check_count(steps, "steps", minimum=1),
            checks.check_count(batch_size, "batch_size", minimum=1),
            checks.check_between(learning_rate, "learning_rate", 0, math.inf),
        )

    def blocks(self, features: int) -> list[list[int]]:
        """The groups of stages that train together, one group after another."""
        stages = list(range(features))
        return [stages] if self.schedule == "batched" else [[stage] for stage in stages]
