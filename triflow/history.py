"""The record of a training run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from triflow import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 36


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
        best_validation: Its validation score, with the tails that the run matched at its end.
    """

    column: Any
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
    """The stages that began, in that order, and whether Ctrl-C or a callback ended the run."""

    stages: list[StageHistory] = field(default_factory=list)
    interrupted: bool = False
    names: checks.Names = None

    @property
    def best_validation(self) -> float:
        """The sum over the stages: the mean log-likelihood of the validation rows."""
        return sum(stage.best_validation for stage in self.stages)

    def stage(self, column: Any) -> StageHistory:
        """The record of this column's stage; a new one if it has not begun."""
        column = self._index(column)
        for stage in self.stages:
            if stage.column == column:
                return stage
        self.stages.append(StageHistory(column))
        return self.stages[-1]

    def plot(self, columns: Sequence[Any] | None = None) -> "Figure":
        """Each stage's validation score against its steps, with a dot on the state that was kept.

        Args:
            columns: The stages to show. By default the first 36.
        """
        from matplotlib.figure import Figure  # slow to import

        records = {stage.column: stage for stage in self.stages}
        shown = list(records)[:_MOST_PANELS] if columns is None else [*map(self._index, columns)]
        if not shown or not set(shown) <= set(records):
            raise ValueError(f"columns must be among those that trained, {list(records)}: {shown}")
        across = min(len(shown), 4 if len(shown) <= 16 else 6)
        down = math.ceil(len(shown) / across)
        figure = Figure(figsize=(0.4 + 2.6 * across, 0.4 + 1.9 * down), layout="constrained")
        for place, column in enumerate(shown, start=1):
            stage, axes = records[column], figure.add_subplot(down, across, place)
            axes.plot(stage.steps, stage.validation)
            axes.plot(stage.best_step, stage.best_validation, "o")
            name = self.names[column] if self.names else column
            axes.set_title(f"column {name!r}", fontsize="medium", parse_math=False)
        figure.supxlabel("steps", fontsize="medium")
        figure.supylabel("validation (nats)", fontsize="medium")
        return figure

    def _index(self, column: Any) -> Any:
        named = self.names and isinstance(column, str)
        return checks.index_of(column, "the history", self.names) if named else column
