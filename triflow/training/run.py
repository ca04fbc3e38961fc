"""A whole run: calibration, the blocks in turn, and the tails that are matched at the end.

``train_on`` is what every function that trains a flow ends in. ``Run`` adds all that lies around
the loop of ``loop.py``: the progress bar, callbacks, checkpoints and other ranks.

*Calibration* fits each column's fixed transform and a linear regression, before any training. A
*block* is some layers that train side by side. *Matching the tails* fits a spline that moves each
trained column's far quantiles onto those that calibration estimated.
"""

import copy
import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from triflow import checks, memory
from triflow.adversarial.learners import Average
from triflow.columns.tails import Tails
from triflow.flow import TriangularFlow
from triflow.flow.calibration.matching import match_tails
from triflow.flow.calibration.start import calibrate
from triflow.flow.construction.config import blueprint
from triflow.flow.construction.leading import copy_leading
from triflow.flow.inputs import without_embedding
from triflow.history import History, StageHistory
from triflow.training import checkpoints, embedding, fused, recipe
from triflow.training.checkpoints import Checkpoint, CheckpointFile
from triflow.training.feed import Feed
from triflow.training.incomplete.completions import Completions
from triflow.training.incomplete.pilots import improve_rows
from triflow.training.last_phase import LastPhase
from triflow.training.loop import Block
from triflow.training.options import Options, Task, plan
from triflow.training.split import Split
from triflow.training.team import RankLostError, Team, team_size
from triflow.training.tilts import fit_tilts

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
# The bar refuses a sum of updates that rounds above its total.
_BAR_SLACK = 1e-6
# A learner holds its weights, their average, gradients, two moments and some work space.
_COPIES_A_LEARNER = 9
_FIELDS_OF_AN_IDENTITY = (
    *("stages", "joint", "restart", "objective"),
    *("steps", "last_steps", "batch_size", "learning_rate"),
)


class Progress(NamedTuple):
    """What a callback gets after each check on the validation rows.

    Attributes:
        flow: The flow, with every stage at its best state so far.
        history: The record so far.
        columns: The columns of the block that is training.
        step: The steps that this block has taken. A last phase counts from 0 again.
        finished: The columns whose stages have just ended, with any last phase.
    """

    flow: TriangularFlow
    history: History
    columns: tuple[Any, ...]
    step: int
    finished: tuple[Any, ...]


def train_on(
    flow: TriangularFlow,
    rows: Split,
    options: Options,
    generator: torch.Generator,
    tails: Mapping[int, Tails] | None = None,
    frozen: TriangularFlow | None = None,
    labels: Sequence[Any] | None = None,
) -> History:
    """Train a flow in place on rows that are already checked and split. A new one is calibrated.

    Args:
        flow: The flow. It takes the names of the rows' columns.
        rows: The result of ``split_rows``.
        options: The options of the run.
        generator: The source of the run's seed.
        tails: The declared tails of a new flow, by column.
        frozen: A trained flow whose columns are this one's first, and are to stay as they are.
        labels: What the schedule and the history call each stage. By default, its column's index.

    Examples:
        >>> from triflow.rows import RowSource
        >>> from triflow.training import split_rows
        >>> options, generator = Options(steps=5, progress=False), torch.Generator()
        >>> rows = split_rows(RowSource.checked(torch.randn(99, 2), None), None, options, generator)
        >>> len(train_on(TriangularFlow(2), rows, options, generator).stages)
        2
    """
    columns = labels or flow.order
    first = frozen.features if frozen else 0
    has_items = rows.training.items is not None
    tasks = plan(options, columns, len(rows.training), first, has_items, rows.folds.critics)
    if any(task.joint for task in tasks) and not all(column.has_density for column in flow.types):
        raise ValueError(
            "discrete draws have no gradient, which a joint game and generated prefixes need"
        )
    _widen(flow, rows, generator)
    weights = sum(parameter[0].numel() for parameter in flow.layers.parameters())
    check_memory(tasks, flow.features, weights, flow.device, rows.folds.critics)
    for source in rows.sources:
        source.check_within(flow.supports)

    # Calibration uses these up, so they are noted first, for the run's identity.
    tail_options = tails, options.tail_rng and options.tail_rng.bit_generator.state
    completions = None
    if any(source.readings for source in rows.sources):
        completions = Completions(flow, rows, tasks, checks.as_generator(generator))
        rows = completions.split
        if completions.has_draws and has_items:
            raise ValueError(
                "with an embedding that learns, only a last column may be censored, and none may "
                "be noisy; or freeze the embedding"
            )

    def start(flow: TriangularFlow) -> None:
        if flow.layers.is_untrained and not flow.coordinates.calibrated:
            _calibrate(flow, rows, completions, tails or {}, frozen, options)
        flow.layers.networks.admit_waves()
        flow.layers.networks.set_amplified(False)
        if frozen:
            copy_leading(frozen.layers, flow.layers)

    def started_copy() -> TriangularFlow:
        start(pilot := copy.deepcopy(flow))
        return pilot

    if completions:
        rows = improve_rows(completions, started_copy, first, generator)
    start(flow)
    flow.names, flow.context_names = rows.training.names
    flow.history = History(names=None if labels else flow.names)

    seed = checks.draw_seed(generator)
    Run(
        flow, flow.history, rows, options, tasks, columns, seed, tail_options, completions
    ).complete()
    return flow.history


def check_memory(
    tasks: list[Task], stages: int, weights: int, device: torch.device, critics: int = 1
) -> None:
    """Refuse a run whose largest block cannot fit, for so many stages of so many weights each."""

    def copies(task: Task) -> float:
        """Count the copies of one layer's weights that a task needs on each rank."""
        learners = 1 if task.objective == "likelihood" else 1 + critics
        ranks = team_size() if task.distributed else 1
        return len(task.stages) * learners * _COPIES_A_LEARNER / ranks

    size = torch.float32.itemsize * weights * (stages + max(map(copies, tasks)))
    memory.check_memory(size, f"training a flow of {stages} columns", device)


def _widen(flow: TriangularFlow, rows: Split, generator: torch.Generator) -> None:
    """Give an untrained flow the widths that these rows can fill, unless some were chosen."""
    networks = flow.layers.networks
    if networks.has_free_widths and flow.layers.is_untrained:
        widths = recipe.widths(
            networks.hidden_features, len(rows.training), flow.features, flow.context
        )
        if widths != networks.hidden_features:
            networks.resize(widths)
            networks.redraw(generator)


def _calibrate(
    flow: TriangularFlow,
    rows: Split,
    completions: Completions | None,
    tails: Mapping[int, Tails],
    frozen: TriangularFlow | None,
    options: Options,
) -> None:
    training = rows.training
    groups: Tensor | None
    if completions:
        sample, groups = completions.calibration_rows(flow)
    else:
        sample, groups = training.sample(), training.sample_groups()
    kept = frozen.coordinates if frozen else None
    calibrate(flow.coordinates, flow.layers, sample, tails, kept, groups, options.tail_rng)
    if training.items is not None:  # `EmbeddingLearner` standardises the network's outputs.
        flow.coordinates.leave_context_unscaled()


class Run:
    """Trains a calibrated flow in place. ``columns`` has what the history calls each stage.

    Attributes:
        tail_options: How the tails were declared or drawn, which a checkpoint must agree on.
        done: The number of tasks that have ended.
        critics: The finished critics of the current task, if it has reached its last phase.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        history: History,
        rows: Split,
        options: Options,
        tasks: list[Task],
        columns: Sequence[Any],
        seed: int,
        tail_options: object,
        completions: Completions | None,
    ) -> None:
        self.completions = completions
        self.flow = flow
        self.history = history
        self.rows = rows
        self.options = options
        self.tasks = tasks
        self.columns = columns
        self.seed = seed
        self.tail_options = tail_options
        self.done = 0
        self.critics: Average | None = None
        self.tail_draws = recipe.TAIL_DRAWS_A_ROW * max(t.steps * t.batch_size for t in tasks)
        self.checkpoint = checkpoints.as_checkpoint(options.checkpoint)
        self.file: CheckpointFile | None = None
        self.team: Team | None = None

    def complete(self) -> None:
        """Train, alone or as one of the ranks."""
        is_shared = self.options.distributed and team_size() > 1
        if self.options.seed is None and (self.checkpoint or is_shared):
            raise ValueError("a run that resumes, or that ranks share, needs a seed, not None")

        if is_shared:
            with closing(Team()) as self.team:
                self._complete_as_rank(self.team)
        else:
            if self.checkpoint:
                self.file = CheckpointFile(self.checkpoint, self._identity(ranks=1))
            self._train()
            self._match_tails()
        self._score_validation_rows()
        self._refuse_unscorable_rows()
        self.flow.tilts = fit_tilts(self.flow, self.rows.sources, checks.as_generator(self.seed))

    def _train(self) -> None:
        """Train the blocks that are left, until all have ended or the run is interrupted."""
        block_state = self._resume()
        self.feed = Feed(self.flow, self.rows, self.completions)
        bar = tqdm(
            desc=self.options.objective,
            total=_count_stages(self.tasks) + _BAR_SLACK,
            bar_format=_BAR_FORMAT,
            disable=not self.options.progress or bool(self.team and self.team.rank),
        )
        try:
            with bar:
                while self.done < len(self.tasks) and not self.history.interrupted:
                    if self.done:  # An embedding learns only in the first block.
                        self._embed_items()
                    self._train_block(block_state, bar)
                    block_state = None
        except KeyboardInterrupt:
            self.history.interrupted = True
            warnings.warn(
                "training was interrupted; each stage keeps its best state so far", stacklevel=7
            )

    def _train_block(self, block_state: dict[str, Any] | None, bar: tqdm) -> None:
        task = self.tasks[self.done]
        # Each block has a seed of its own, so that a run can resume at any of them.
        seeds = np.random.SeedSequence([self.seed, self.done]).generate_state(2).tolist()
        if self.critics:
            block: Block = LastPhase(self.flow, task, self.feed, seeds[1], self.critics)
        else:
            block = Block(self.flow, task, self.feed, seeds[0])
        if block_state:
            block.resume(block_state)
        columns = tuple(self.columns[stage] for stage in task.stages)
        records = [self.history.stage(self.columns[stage]) for stage in block.task.stages]
        try:
            for finished in block.run(records):
                self._show(block, bar)
                if task.last_steps:  # All of its stages end with the last phase.
                    finished = [*columns] if self.critics and block.has_ended else []
                if block.has_ended:
                    self.critics = block.finished_critics() if block.task.last_steps else None
                    self.done += self.critics is None
                progress = Progress(self.flow, self.history, columns, block.step, tuple(finished))
                # Every callback is called, also after one has asked to stop.
                answers = [callback(progress) is True for callback in task.callbacks]
                self.history.interrupted = any(answers)
                self._save(block)
                if self.history.interrupted:
                    return
        finally:
            block.publish()

    def _show(self, block: Block, bar: tqdm) -> None:
        """Move the bar on. A task counts one unit for each of its stages."""
        task = self.tasks[self.done]
        last_share = task.last_steps / (task.steps + task.last_steps)
        share = block.stopping.progress
        share = 1 - last_share * (1 - share) if self.critics else (1 - last_share) * share
        in_task = share * len(task.stages)
        bar.set_postfix_str(f"validation {self.history.best_validation:.3f}", refresh=False)
        bar.update(_count_stages(self.tasks[: self.done]) + in_task - bar.n)

    def _save(self, block: Block) -> None:
        """Write the checkpoint if it is due or the run is ending. Then raise if a rank is lost."""
        rank_is_lost = self.team and self.team.lost
        is_ending = self.history.interrupted or rank_is_lost or self.done == len(self.tasks)
        if self.file and (self.file.due or is_ending):
            state = {
                "flow": self.flow.state_dict(),
                "history": [dataclasses.asdict(record) for record in self.history.stages],
                "done": self.done,
                "critics": self.critics and self.critics.average,
                "completions": checkpoints.capture(self.completions),
                "block": None if block.has_ended else checkpoints.capture(block),
            }
            self.file.write(state)
        if rank_is_lost:
            raise RankLostError

    def _resume(self) -> dict[str, Any] | None:
        """Load the checkpoint, if any, and return the state of the block that it interrupted."""
        state = self.file and self.file.read()
        if not state:
            return None
        self.flow.load_state_dict(state["flow"])
        self.history.stages = [StageHistory(**record) for record in state["history"]]
        self.done = state["done"]
        if (weights := state["critics"]) is not None:
            stages = torch.tensor(self.tasks[self.done].stages, device=self.flow.device)
            members = stages.repeat(len(weights) // len(stages))
            self.critics = Average(self.flow.layers.select(members))
            self.critics.average.copy_(weights)
        if self.completions:
            checkpoints.restore(self.completions, state["completions"]).publish()
        return state["block"]

    def _identity(self, ranks: int) -> dict[str, str]:
        """Hash the rows and the options, which a checkpoint and all ranks must agree on."""
        tasks = [[getattr(task, name) for name in _FIELDS_OF_AN_IDENTITY] for task in self.tasks]
        has_penalty = self.options.penalty is not None
        critics = self.rows.folds.critics
        shape = blueprint(self.flow), self.flow.embedding
        options = shape, tasks, self.seed, has_penalty, ranks, critics, self.tail_options
        return checkpoints.identify(self.rows.sources, options)

    def _embed_items(self) -> None:
        """Replace the rows' raw items, if they have any, by the trained embedding's outputs."""
        if self.feed.has_items:
            self.rows = embedding.embedded(self.rows, self.flow.embedding)
            self.feed = Feed(self.flow, self.rows, self.completions)

    def _match_tails(self) -> None:
        """Match the tails of the layers that have changed, or whose tails were never matched."""
        self._embed_items()
        flow, stretch = self.flow, self.flow.coordinates.margins.stretch
        order = flow.order
        stages = [
            stage
            for stage, record in self._records().items()
            if record.best_step or not stretch.is_matched(order[stage])
        ]
        sample, sources = self.feed.sample, self.rows.sources
        match_tails(flow.coordinates, flow.layers, stages, sample, self.tail_draws, sources)

    def _score_validation_rows(self) -> None:
        """Let each record's best score be that of the finished flow, with its tails."""
        if not self.rows.validation:
            return
        flow = self.flow
        layers = Average(copy.deepcopy(flow.layers))
        stages = torch.arange(flow.features, device=flow.device)
        held_out = Feed(flow, self.rows, self.completions, stretched=True).held_out()
        scores = fused.mean_scores(layers, stages, held_out).tolist()
        for stage, record in self._records().items():
            record.best_validation = scores[stage]

    def _records(self) -> dict[int, StageHistory]:
        """Map each stage that has begun to its record in the history."""
        return {self.columns.index(record.column): record for record in self.history.stages}

    @torch.no_grad()
    def _refuse_unscorable_rows(self) -> None:
        """Raise an error if the trained flow gives one of its own rows no finite log density."""
        flow = without_embedding(self.flow)
        cure = "the fitted model cannot score it; rescale extreme values, or drop their rows"
        for rows in self.rows.sources:
            for piece in rows.pieces():
                x, context, _ = rows[piece]
                scores = flow.conditional_log_probs(x, context if flow.context else None).cpu()
                # A user's validation rows may be impossible under the model, and score -inf.
                is_bad = ~scores.isfinite() if rows is self.rows.training else scores.isnan()
                rows.refuse(is_bad, x, piece, cure)

    def _complete_as_rank(self, team: Team) -> None:
        """Train this rank's stages, and then copy in the layers that the other ranks trained."""
        identity = self._identity(team.size)
        team.check_same_run(identity)
        # Machines may round differently, and every stage must have the same coordinates.
        team.copy_from_first_rank(self.flow)
        has_items = self.rows.training.items is not None
        has_draws = self.completions is not None and self.completions.has_draws
        # An embedding, drawn cells, a joint game or a penalty tie the stages together.
        is_tied = has_items or has_draws or any(task.joint or task.penalty for task in self.tasks)
        self.tasks = team.share(self.tasks, is_tied)

        # Ranks always save, so that one's death loses little. The default file is removed below.
        name = "triflow-checkpoint-" + "".join(digest[:6] for digest in identity.values())
        checkpoint = self.checkpoint or Checkpoint(name)
        self.file = CheckpointFile(checkpoint.with_suffix(f"rank{team.rank}"), identity)
        try:
            with team.working():
                self._train()
            self._merge(team)
            self._match_tails()
            team.copy_from_first_rank(self.flow)
        except RankLostError as error:
            raise RankLostError(
                f"another rank has died or failed. This rank's work is saved in {self.file.path}; "
                "start the same command again to go on"
            ) from error.__cause__
        if self.checkpoint is None and not self.history.interrupted:
            self.file.path.unlink(missing_ok=True)

    @torch.no_grad()
    def _merge(self, team: Team) -> None:
        """Give every rank the layers and the records of all ranks, and rank 0's embedding."""
        parameters = list(self.flow.layers.parameters())
        trained = list(self._records())
        work = trained, [parameter[trained].cpu() for parameter in parameters], self.history
        records: dict[int, StageHistory] = {}
        for stages, weights, history in team.gather(work):
            for parameter, rows in zip(parameters, weights, strict=True):
                parameter[stages] = rows.to(parameter.device)
            records.update(zip(stages, history.stages, strict=True))
            self.history.interrupted |= history.interrupted
        self.history.stages = [records[stage] for stage in sorted(records)]
        team.copy_from_first_rank(self.flow)


def _count_stages(tasks: list[Task]) -> int:
    return sum(len(task.stages) for task in tasks)
