"""The record of a training run."""

from dataclasses import dataclass, field


@dataclass
class StageHistory:
    """One stage's record, with an entry in each list for every check on the validation rows.

    Attributes:
        column: The column of the data that this stage learns.
        steps: The steps taken before each check. The first check is of the starting state.
        validation: The mean conditional log-likelihood of the validation rows, in nats.
        generator_loss: The generator's mean loss since the check before; NaN at the first. In the
            game it is the discriminator's estimate of the Jensen-Shannon divergence.
        best_step: The step of the state that was kept.
    """

    column: int
    steps: list[int] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    generator_loss: list[float] = field(default_factory=list)
    best_step: int = 0

    @property
    def best_validation(self) -> float:
        """The validation score of the state that was kept."""
        return self.validation[self.steps.index(self.best_step)]


@dataclass
class History:
    """The stages that began, in the flow's order, and whether Ctrl-C ended the run."""

    stages: list[StageHistory] = field(default_factory=list)
    interrupted: bool = False

    @property
    def best_validation(self) -> float:
        """The sum over the stages: the mean log-likelihood of the validation rows."""
        return sum(stage.best_validation for stage in self.stages)
