"""The record of a training run."""

import math
from dataclasses import dataclass, field


@dataclass
class StageHistory:
    """One stage's record, with an entry in each list for every check on the validation rows.

    Attributes:
        column: The column of the data that this stage learns.
        steps: The steps taken before each check. Each phase begins with a check of its start.
        validation: The mean conditional log-likelihood of the validation rows, in nats.
        generator_loss: The generator's mean loss since the check before; NaN at a start. In the
            stage games it is the discriminator's estimate of the Jensen-Shannon divergence.
        best_step: The step of the state that was kept.
        best_validation: Its validation score.
    """

    column: int
    steps: list[int] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    generator_loss: list[float] = field(default_factory=list)
    best_step: int = 0
    best_validation: float = -math.inf

    def add(self, steps_taken: int, validation: float, generator_loss: float, kept: bool) -> None:
        """Record a check."""
        self.steps.append(steps_taken + (self.steps[-1] if self.steps else 0))
        self.validation.append(validation)
        self.generator_loss.append(generator_loss)
        if kept:
            self.best_validation = validation
            if steps_taken:  # a phase starts from the state that was kept before it
                self.best_step = self.steps[-1]


@dataclass
class History:
    """The stages that began, in the flow's order, and whether Ctrl-C ended the run."""

    stages: list[StageHistory] = field(default_factory=list)
    interrupted: bool = False

    @property
    def best_validation(self) -> float:
        """The sum over the stages: the mean log-likelihood of the validation rows."""
        return sum(stage.best_validation for stage in self.stages)

    def stage(self, column: int) -> StageHistory:
        """The record of this column's stage; a new one if it has not begun."""
        for stage in self.stages:
            if stage.column == column:
                return stage
        self.stages.append(StageHistory(column))
        return self.stages[-1]
