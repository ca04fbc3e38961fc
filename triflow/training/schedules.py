"""Schedules: which stages train, in which blocks, and how."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from torch import nn

from triflow import checks
from triflow.training import recipe

OBJECTIVES = ("adversarial", "likelihood", "hybrid")
_DISCRIMINATORS, _LOSSES = ("coupled", "pair", "mlp"), ("minimax", "non-saturating")


@dataclass(frozen=True)
class Stages:
    """One part of a schedule. Layers that it does not name stay bit-identical.

    The options that are None take the values given to ``fit`` or ``train``.

    Args:
        columns: The columns whose stages train, in the flow's order. By default all.
        block: How many of them train side by side, before the next ones begin. By default all.
        objective: ``"adversarial"``, ``"likelihood"`` or ``"hybrid"``.
        steps: The most steps that each stage takes.
        batch_size: The rows in a step.
        learning_rate: Adam's largest step size.
        prefixes: What a stage's fakes follow: ``"real"`` earlier columns, or ``"generated"``
            ones. The latter is the joint game on the columns up to the block's last.
        restart: Start from new weights. The old layer stays unless the new one validates better.

    Examples:
        >>> schedule = [Stages([0, 1], objective="likelihood"), Stages([2], steps=2000)]
    """

    columns: Sequence[Any] | None = None
    _: KW_ONLY
    block: int | None = None
    objective: str | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    prefixes: str = "real"
    restart: bool = False

    def __post_init__(self) -> None:
        for name in ("block", "steps", "batch_size"):
            if getattr(self, name) is not None:
                checks.check_count(getattr(self, name), name, minimum=1)
        if self.objective is not None:
            checks.check_choice(self.objective, "objective", OBJECTIVES)
        if self.learning_rate is not None:
            checks.check_between(self.learning_rate, "learning_rate", 0, math.inf)
        checks.check_choice(self.prefixes, "prefixes", ("real", "generated"))


@dataclass(frozen=True)
class Joint:
    """The schedule of the joint game; ``schedule="joint"`` is ``Joint()``.

    Args:
        discriminator: ``"coupled"``, ``"pair"``, ``"mlp"``, or a network of your own, which is
            trained in place. See ``triflow.adversarial``.
        loss: The generator's loss: ``"minimax"`` or ``"non-saturating"``.
        generator_pace: The generator's share of the learning rate.
        discriminator_pace: The discriminator's.
    """

    discriminator: str | nn.Module = "coupled"
    loss: str = "minimax"
    generator_pace: float = 0.03
    discriminator_pace: float = 0.25

    def __post_init__(self) -> None:
        if not isinstance(self.discriminator, nn.Module):
            checks.check_choice(self.discriminator, "discriminator, if no module,", _DISCRIMINATORS)
        checks.check_choice(self.loss, "loss", _LOSSES)
        checks.check_between(self.generator_pace, "generator_pace", 0, math.inf)
        checks.check_between(self.discriminator_pace, "discriminator_pace", 0, math.inf)


Schedule = str | Stages | Joint | Sequence[str | Stages | Joint]

_NAMED: dict[str, Stages | Joint] = {
    "batched": Stages(),
    "sequential": Stages(block=1),
    "joint": Joint(),
}


@dataclass(frozen=True)
class Task:
    """A block of stages, with every option settled. With a ``game`` the objective is unused."""

    stages: tuple[int, ...]
    game: Joint | None
    objective: str
    steps: int
    batch_size: int
    learning_rate: float
    restart: bool


def phases_of(schedule: Schedule) -> list[Stages | Joint]:
    """The parts of a schedule, as values."""
    listed = schedule if isinstance(schedule, list | tuple) and schedule else [schedule]
    return [
        phase
        if isinstance(phase, Stages | Joint)
        else _NAMED[checks.check_choice(phase, "schedule, if no Stages or Joint,", _NAMED)]
        for phase in listed
    ]


def plan(schedule: Schedule, shared: Stages, order: Sequence[int], rows: int) -> list[Task]:
    """The blocks to train, in turn. ``shared`` has the options of the whole run."""
    default = Task(
        stages=tuple(range(len(order))),
        game=None,
        objective="adversarial",
        steps=recipe.default_steps(rows, len(order)),
        batch_size=recipe.default_batch_size(rows),
        learning_rate=recipe.LEARNING_RATE,
        restart=False,
    )
    default = _with_options(default, shared)
    tasks = [task for phase in phases_of(schedule) for task in _tasks(phase, default, order)]
    if all(task.game for task in tasks) and tasks[0].objective != "adversarial":
        raise ValueError(
            f"the joint game is adversarial; objective={tasks[0].objective!r} needs stages with "
            "real prefixes"
        )
    return tasks


def _tasks(phase: Stages | Joint, default: Task, order: Sequence[int]) -> Iterator[Task]:
    if isinstance(phase, Joint):
        yield replace(default, game=phase)
        return
    stages = default.stages
    if phase.columns is not None:
        columns = set(checks.check_members(phase.columns, "the columns of Stages", order))
        stages = tuple(stage for stage in stages if order[stage] in columns)
        if not stages:
            raise ValueError("Stages lists no columns; leave the list out to train all")
    game = Joint() if phase.prefixes == "generated" else None
    if game and phase.objective not in (None, "adversarial"):
        raise ValueError(f"generated prefixes need the game, not objective={phase.objective!r}")
    task, size = _with_options(default, phase), phase.block or len(stages)
    for start in range(0, len(stages), size):
        yield replace(task, stages=stages[start : start + size], game=game, restart=phase.restart)


def _with_options(task: Task, stages: Stages) -> Task:
    names = ("objective", "steps", "batch_size", "learning_rate")
    options = {name: getattr(stages, name) for name in names}
    return replace(task, **{name: value for name, value in options.items() if value is not None})
