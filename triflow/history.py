"""The record of a training run.

A *stage* is the training of one column's layer. The training loop adds an entry to its record at
each *check*, when it scores the validation rows. Users find the result as ``flow.history``, and
callbacks get it as it grows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from triflow import checks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A plot has at most this many panels by default, in rows of four, or of six if there are many.
_MOST_PANELS = 36
_MANY_PANELS = 16
# These sizes are in inches.
_PANEL_WIDTH = 2.6
_PANEL_HEIGHT = 1.9
_LABEL_ROOM = 0.4


@dataclass
class StageHistory:
    """One stage's record, with an entry in each list for every check on the validation rows.

    Attributes:
        column: The column of the data that this stage learns.
        steps: The steps taken before each check. Each phase checks once before its first step.
        validation: The mean conditional log-likelihood of the validation rows, in nats.
        generator_loss: The generator's mean loss since the check before; NaN at a start. In the
            stage games it is the discriminator's estimate of the Jensen-Shannon divergence.
        best_step: The step of the state that was kept.
        best_validation: Its validation score, after the final adjustment of the tails.
    """

    column: Any
    steps: list[int] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    generator_loss: list[float] = field(default_factory=list)
    best_step: int = 0
    best_validation: float = -math.inf

    def add(self, steps_taken: int, validation: float, generator_loss: float, kept: bool) -> None:
        """Record a check after so many further steps, and whether its state was kept."""
        step = steps_taken + (self.steps[-1] if self.steps else 0)
        self.steps.append(step)
        self.validation.append(validation)
        self.generator_loss.append(generator_loss)
        if kept:
            self.best_validation = validation
            if steps_taken:  # A phase's opening check scores an earlier best state again.
                self.best_step = step


@dataclass
class History:
    """The record of a run.

    Attributes:
        stages: The records of the stages that began, in that order.
        interrupted: Whether Ctrl-C or a callback ended the run.
        names: The names of the flow's columns, if it has any.

    Examples:
        >>> history = History(names=("height", "weight"))
        >>> history.stage("weight").column
        1
    """

    stages: list[StageHistory] = field(default_factory=list)
    interrupted: bool = False
    names: checks.Names = None

    @property
    def best_validation(self) -> float:
        """The sum over the stages: the mean log-likelihood of the validation rows."""
        return sum(stage.best_validation for stage in self.stages)

    def stage(self, column: Any) -> StageHistory:
        """Give the record of this column's stage, which is a new one if it has not begun."""
        column = self._index(column)
        for record in self.stages:
            if record.column == column:
                return record
        record = StageHistory(column)
        self.stages.append(record)
        return record

    def plot(self, columns: Sequence[Any] | None = None) -> "Figure":
        """Plot each stage's validation score against its steps, with a dot on the state it kept.

        Args:
            columns: The stages to show. By default the first 36.
        """
        from matplotlib.figure import Figure  # It is slow to import.

        records = {record.column: record for record in self.stages}
        shown = list(records)[:_MOST_PANELS] if columns is None else [*map(self._index, columns)]
        if not shown or set(shown).difference(records):
            raise ValueError(f"columns must be among those that trained, {list(records)}: {shown}")

        panels = len(shown)
        across = min(panels, 4 if panels <= _MANY_PANELS else 6)
        down = math.ceil(panels / across)
        size = _LABEL_ROOM + _PANEL_WIDTH * across, _LABEL_ROOM + _PANEL_HEIGHT * down
        figure = Figure(figsize=size, layout="constrained")
        for panel, column in enumerate(shown, start=1):
            record = records[column]
            name = self.names[column] if self.names else column
            axes = figure.add_subplot(down, across, panel)
            axes.plot(record.steps, record.validation)
            axes.plot(record.best_step, record.best_validation, "o")
            axes.set_title(f"column {name!r}", fontsize="medium", parse_math=False)
        figure.supxlabel("steps", fontsize="medium")
        figure.supylabel("validation (nats)", fontsize="medium")
        return figure

    def _index(self, column: Any) -> Any:
        is_name = self.names and isinstance(column, str)
        return checks.index_of(column, "the history", self.names) if is_name else column
