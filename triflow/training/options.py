"""The options of a training run, and the blocks of stages that they ask for.

``Options`` declares each option once. ``takes_options`` shows them in the signature and the help of
every function that trains, and ``plan`` turns them into the tasks that ``run.py`` takes in turn.

A *stage* is the training of one column's layer. A schedule is a list of *phases*, and a phase is
cut into *blocks* of stages that train side by side. A ``Task`` describes one block.
"""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from triflow import checks
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.training import recipe
from triflow.training.checkpoints import Checkpoint

if TYPE_CHECKING:
    from triflow.training.run import Progress

OBJECTIVES = ("adversarial", "likelihood", "hybrid")
_DISCRIMINATORS = ("coupled", "pair", "mlp")
_LOSSES = ("minimax", "non-saturating")
_OPTIONS_OF_A_PHASE = ("objective", "steps", "batch_size", "learning_rate")
_MOST_CRITICS = 100

Penalty = Callable[[TriangularFlow, torch.Generator], Tensor]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Options:
    """The options that every function which trains a flow takes as keywords.

    Args:
        objective: ``"adversarial"``, ``"likelihood"``, or ``"hybrid"`` for their sum.
        seed: Makes the run repeatable. None takes a seed from torch's global generator.
        progress: Whether to show progress on standard error.
        schedule: ``"batched"`` trains all stages at once, ``"sequential"`` one after another,
            and a ``Stages`` as it says. ``"joint"`` or a ``Joint`` plays the game on whole rows.
            A list of such phases runs in turn.
        steps: The most steps that a stage takes in a phase. By default it grows with the rows.
        batch_size: The rows in a step. By default 256, and more for very long tables.
        learning_rate: Adam's largest step size.
        critics: The size of each stage's committee in the adversarial stage games. By default 5
            or 8 for few rows, and else 1.
        penalty: A function of the flow and a ``torch.Generator``, added to the generator's loss.
        callbacks: Functions that get a ``Progress`` after each check. True from one ends the run.
        checkpoint: A file that the run saves itself to, and that the same call goes on from.
        distributed: Whether the ranks share the stages, under ``torchrun``.
        tail_rng: With it, each tail is a draw from its posterior in place of the posterior mean.
            ``bootstrap`` passes one to each refit.
    """

    objective: str = "adversarial"
    seed: checks.Seed = 0
    progress: bool = True
    schedule: "Schedule" = "batched"
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float = recipe.LEARNING_RATE
    critics: int | None = None
    penalty: Penalty | None = None
    callbacks: Sequence[Callable[["Progress"], object]] = ()
    checkpoint: Checkpoint | FilePath | None = None
    distributed: bool = True
    tail_rng: np.random.Generator | None = None

    def __post_init__(self) -> None:
        checks.check_choice(self.objective, "objective", OBJECTIVES)
        checks.check_between(self.learning_rate, "learning_rate", 0, math.inf)
        _check_optional_count(self.steps, "steps")
        _check_optional_count(self.batch_size, "batch_size")
        _check_optional_count(self.critics, "critics", _MOST_CRITICS)
        if self.penalty is not None and not callable(self.penalty):
            raise TypeError(
                f"penalty must be a function of the flow and a generator: {self.penalty!r}"
            )
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise TypeError(f"callbacks must be a list of functions, not {self.callbacks!r}")

    @property
    def phases(self) -> "list[Stages | Joint]":
        """The phases of the schedule, with each name replaced by the value that it stands for."""
        is_list = isinstance(self.schedule, list | tuple) and self.schedule
        listed: Any = self.schedule if is_list else [self.schedule]
        return [_as_phase(phase) for phase in listed]

    def map_columns(self, translate: Callable[[Sequence[Any]], Sequence[Any]]) -> "Options":
        """Return these options with ``translate`` applied to the columns that a phase lists."""
        phases = [
            phase if phase.columns is None else replace(phase, columns=translate(phase.columns))
            for phase in self.phases
        ]
        return replace(self, schedule=phases)


def _check_optional_count(value: int | None, name: str, maximum: float = math.inf) -> None:
    if value is not None:
        checks.check_count(value, name, 1, maximum)


def takes_options(
    *positional: str, of: Callable[..., Any] = Options, without: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Spell out a function's ``**options`` in its signature and its help, and refuse other names.

    The function still gets just the options that the caller gave, as keywords.

    Args:
        *positional: The options that may also follow the function's positional arguments.
        of: The function or class whose parameters ``**options`` stands for.
        without: The parameters of ``of`` that the function does not take.

    Examples:
        >>> @takes_options("seed")
        ... def fit_mine(x, **options):
        ...     return options
        >>> fit_mine([1.0], 7, steps=20)
        {'seed': 7, 'steps': 20}
    """

    def spelled_out(option: inspect.Parameter) -> inspect.Parameter:
        is_positional = option.name in positional
        kind = option.POSITIONAL_OR_KEYWORD if is_positional else option.KEYWORD_ONLY
        return option.replace(kind=kind)

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, _ = signature.parameters.values()  # The last one is ``**options``.
        parameters += [
            spelled_out(option)
            for name, option in inspect.signature(of).parameters.items()
            if name not in {*signature.parameters, *without}
        ]
        signature = signature.replace(parameters=sorted(parameters, key=lambda p: p.kind))
        known = sorted(signature.parameters.keys() - {"self"})

        @functools.wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> Any:
            checks.check_keywords(function.__qualname__, keywords, known)
            return function(**signature.bind(*arguments, **keywords).arguments)

        # Python drops all docstrings under -OO.
        _, _, descriptions = (inspect.getdoc(Options) or "").partition("Args:")
        checked.__doc__ = f"{inspect.getdoc(function)}\n\nTraining options:{descriptions}"
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return cast(Function, checked)

    return decorate


@dataclass(frozen=True)
class Stages:
    """One phase of a schedule. Layers that it does not name stay bit-identical.

    ``objective``, ``steps``, ``batch_size`` and ``learning_rate`` replace the run's own for this
    phase, unless they are None.

    Attributes:
        columns: The columns whose stages train, in the flow's order. By default all.
        block: How many of them train side by side, before the next ones begin. By default all.
        prefixes: What a stage's draws are conditioned on: ``"real"`` earlier columns, or
            ``"generated"`` ones, which plays the joint game on the columns up to the block's last.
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
        _check_optional_count(self.block, "block")
        checks.check_choice(self.prefixes, "prefixes", ("real", "generated"))
        Options(**self.overrides)  # This checks their values.

    @property
    def overrides(self) -> dict[str, Any]:
        """The run's options that this phase replaces."""
        values = vars(self)
        return {name: values[name] for name in _OPTIONS_OF_A_PHASE if values[name] is not None}

    @property
    def joint(self) -> "Joint | None":
        """The joint game that this phase plays, or None if it plays the stage games."""
        return Joint() if self.prefixes == "generated" else None


@dataclass(frozen=True)
class Joint:
    """The phase that plays the game on whole rows; ``schedule="joint"`` is ``Joint()``.

    Args:
        discriminator: ``"coupled"``, ``"pair"``, ``"mlp"``, or a network of your own, which is
            trained in place. See ``triflow.adversarial``.
        loss: The generator's loss: ``"minimax"`` or ``"non-saturating"``.
        generator_pace: The generator's factor on the learning rate.
        discriminator_pace: The discriminator's factor on it.

    Examples:
        >>> schedule = ["batched", Joint("mlp", loss="non-saturating")]
    """

    discriminator: str | nn.Module = "coupled"
    loss: str = "minimax"
    generator_pace: float = 0.03
    discriminator_pace: float = 0.25

    # ``plan`` reads these attributes of every phase. Here they put all columns in one block.
    columns = None
    block = None
    restart = False

    def __post_init__(self) -> None:
        if not isinstance(self.discriminator, nn.Module):
            checks.check_choice(self.discriminator, "discriminator, if no module,", _DISCRIMINATORS)
        checks.check_choice(self.loss, "loss", _LOSSES)
        checks.check_between(self.generator_pace, "generator_pace", 0, math.inf)
        checks.check_between(self.discriminator_pace, "discriminator_pace", 0, math.inf)

    @property
    def overrides(self) -> dict[str, Any]:
        return {}

    @property
    def joint(self) -> "Joint":
        return self


Schedule = str | Stages | Joint | Sequence[str | Stages | Joint]

_NAMED_PHASES: dict[str, Stages | Joint] = {
    "batched": Stages(),
    "sequential": Stages(block=1),
    "joint": Joint(),
}


def _as_phase(phase: str | Stages | Joint) -> Stages | Joint:
    if isinstance(phase, Stages | Joint):
        return phase
    name = checks.check_choice(phase, "schedule, if no Stages or Joint,", _NAMED_PHASES)
    return _NAMED_PHASES[name]


@dataclass(frozen=True, kw_only=True)
class Task(Options):
    """A block of stages that train side by side, with the options that hold for it.

    Attributes:
        stages: Their indices in the flow's order, ascending.
        joint: The joint game that they play, or None for the stage games.
        restart: Whether they start from new weights.
        steps: The most steps in which they learn beside their critics, or from the rows.
        last_steps: The steps of the last phase that follows, against the finished critics.
    """

    stages: tuple[int, ...]
    joint: Joint | None
    restart: bool
    steps: int
    last_steps: int
    batch_size: int


def plan(
    options: Options,
    columns: Sequence[Any],
    rows: int,
    first: int = 0,
    has_items: bool = False,
    critics: int = 1,
) -> list[Task]:
    """List the blocks of a run, in the order in which they train.

    Args:
        options: The run's options.
        columns: For each stage, the index or name by which a ``Stages`` lists its column.
        rows: The number of training rows, which sets the default steps and batch size.
        first: The first stage that may train. ``grow`` leaves the earlier ones as they are.
        has_items: Whether an embedding learns in the first block, which then has no last phase.
        critics: The size of each stage's committee, which sets the last phase's share of the steps.
    """
    tasks: list[Task] = []
    for phase in options.phases:
        stages = _stages_of(phase, columns, first)
        size = phase.block or len(stages)
        chosen: dict[str, Any] = vars(options) | phase.overrides
        chosen |= {"joint": phase.joint, "restart": phase.restart}
        chosen["batch_size"] = chosen["batch_size"] or recipe.default_batch_size(rows)
        has_critics = chosen["objective"] == "adversarial" and not (phase.joint or options.penalty)
        for start in range(0, len(stages), size):
            has_last_phase = has_critics and (bool(tasks) or not has_items)
            teachers = critics if has_last_phase else 0
            steps, last_steps = recipe.budget(chosen["steps"], rows, len(columns), teachers)
            of_block: dict[str, Any] = {"steps": steps, "last_steps": last_steps}
            tasks.append(Task(stages=stages[start : start + size], **chosen | of_block))
        _check_objective(phase, options)
    return tasks


def _stages_of(phase: Stages | Joint, columns: Sequence[Any], first: int) -> tuple[int, ...]:
    if phase.columns is None:
        return tuple(range(first, len(columns)))
    named = checks.check_members(phase.columns, "the columns of Stages", columns)
    stages = tuple(stage for stage, column in enumerate(columns) if column in named)
    if not stages:
        raise ValueError("Stages lists no columns; leave the list out to train all")
    if stages[0] < first:
        raise ValueError("grow trains only new columns; call train on its result for the others")
    return stages


def _check_objective(phase: Stages | Joint, options: Options) -> None:
    """Refuse ``objective="likelihood"`` for a phase that plays the joint game.

    As the whole run's objective it is allowed if some other phase can use it.
    """
    only_joint_games = all(other.joint for other in options.phases)
    objective = phase.overrides.get("objective", options.objective if only_joint_games else None)
    if phase.joint and objective == "likelihood":
        raise ValueError(
            "the joint game is adversarial, and generated prefixes need it; "
            "objective='likelihood' needs stages with real prefixes"
        )
