"""A whole run: its blocks in turn, with progress, callbacks, checkpoints and other ranks."""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm

from triflow import checks, memory, native
from triflow.flow import TriangularFlow
from triflow.flow.calibration.matching import match_tails
from triflow.history import History, StageHistory
from triflow.rows import RowSource
from triflow.training import checkpoints, recipe
from triflow.training.checkpoints import Checkpoint, CheckpointFile
from triflow.training.embedding import Items
from triflow.training.feed import Feed, derive_seed
from triflow.training.loop import Block
from triflow.training.optimizer import Average
from triflow.training.options import Options, Task
from triflow.training.split import Split, split_rows
from triflow.training.team import RankLostError, Team, team_size
from triflow.training.validation import mean_scores

_MANY_STEPS = 1000  # of all stages together; from here on the slow path is worth a word
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class Progress(NamedTuple):
    """What a callback gets after each check on the validation rows.

    Attributes:
        flow: The flow, with every stage at its best state so far.
        history: The record so far.
        columns: The columns of the block that is training.
        step: The steps that this block has taken.
        finished: The columns whose stages have just ended.
    """

    flow: TriangularFlow
    history: History
    columns: tuple[Any, ...]
    step: int
    finished: tuple[Any, ...]


class Settings(Options):  # TRANSITIONAL
    def split(self, rows: RowSource, validation: Any, generator: torch.Generator) -> Split:
        return split_rows(rows, validation, self, generator)


def check_memory(
    tasks: list[Task], stages: int, weights: int, device: torch.device, critics: int = 1
) -> None:
    """Refuse a run whose largest block cannot fit, at this many weights a stage."""
    # The players, their averages, gradients and moments, in float32.
    copies = max(
        len(task.stages) * (10 if task.objective == "likelihood" else 9 + 9 * critics)
        for task in tasks
    ) / (team_size() if tasks[0].distributed else 1)
    size = 4 * weights * (stages + copies)
    memory.check_memory(size, f"training a flow of {stages} columns", device)


class Run:
    """Trains a calibrated flow in place. ``labels`` stand for its stages, in place of ``order``.

    With ``items``, their network is trained too.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        rows: Split,
        settings: Options,
        tasks: list[Task],
        seed: int,
        labels: Sequence[Any] | None = None,
        items: Items | None = None,
    ) -> None:
        self.flow, self.settings, self.seed, self.labels = (
            flow,
            settings,
            seed,
            labels or flow.order,
        )
        self.tasks = tasks
        self.shared = settings.distributed and team_size() > 1
        if settings.seed is None and (settings.checkpoint is not None or self.shared):
            raise ValueError("a run that resumes, or that ranks share, needs a seed, not None")
        if settings.penalty and any(len(task.stages) < flow.features for task in tasks):
            raise ValueError(
                "a penalty ties all stages together, so they cannot be 'sequential', or in blocks"
            )
        if self.shared and (settings.penalty or any(task.joint for task in tasks)):
            raise ValueError("ranks can share only independent stages; pass distributed=False")
        if flow.coordinates.mixed and (settings.penalty or any(task.joint for task in self.tasks)):
            raise ValueError(
                "discrete draws have no gradient, which a joint game, generated prefixes and a "
                "penalty need"
            )
        self.items = items
        if items:
            self._check_embedding()
        self.effort = recipe.TAIL_DRAWS_A_ROW * max(t.steps * t.batch_size for t in self.tasks)
        self.make_feed = partial(Feed, flow, rows)
        self.checkpoint = checkpoints.as_checkpoint(settings.checkpoint)
        self.file: CheckpointFile | None = None
        self.team: Team | None = None
        self.history = flow.history = History(names=None if labels else flow.names)
        self.done = 0  # tasks

    def complete(self) -> History:
        """Train, alone or as one of the ranks."""
        self.feed = self.make_feed()
        if sum(task.steps * len(task.stages) for task in self.tasks) >= _MANY_STEPS:
            native.mention_slow_path()
        if self.shared:
            with closing(Team()) as self.team:
                self._train_with(self.team)
        else:
            if self.checkpoint:
                self.file = CheckpointFile(self.checkpoint, self._identity())
            self._train()
            if self.items:
                self.make_feed = partial(Feed, self.flow, self.items.embedded())
                self.feed = self.make_feed()
            self._match_tails()
        self._check_scores()
        return self.history

    def _check_embedding(self) -> None:
        settings, (task, *more) = self.settings, self.tasks
        if more or task.joint or len(task.stages) < len(self.labels) or settings.penalty:
            raise ValueError(
                "an embedding ties all stages together; leave schedule and penalty out"
            )
        if settings.checkpoint is not None or self.shared or (settings.critics or 1) > 1:
            raise ValueError(
                "an embedding trains in one process, with one critic and no checkpoint"
            )

    def _match_tails(self) -> None:
        """Those of the layers that have changed, or that have had none so far."""
        flow, stretch = self.flow, self.flow.coordinates.margins.stretch
        records = {self.labels.index(record.column): record for record in self.history.stages}
        stages = [
            s
            for s, own in records.items()
            if own.best_step or not stretch.is_matched(flow.order[s])
        ]
        match_tails(
            flow.coordinates, flow.layers, stages, self.feed.sample, self.effort, self.feed.sources
        )
        if self.team:
            self._take_first_state(self.team)
        if self.feed.validation is None:
            return
        layers = Average(copy.deepcopy(flow.layers))
        all_stages = torch.arange(flow.features, device=flow.device)
        scores = mean_scores(layers, all_stages, self.make_feed(stretched=True))
        for stage, record in records.items():
            record.best_validation = scores[stage]

    @torch.no_grad()
    def _check_scores(self) -> None:
        """Never hand over a flow that gives one of its rows no finite density."""
        flow = self.flow.without_embedding()
        cure = "the fitted model cannot score it; rescale extreme values, or drop their rows"
        for rows in self.feed.sources:
            for piece in rows.pieces():
                x, context, _ = rows[piece]
                scores = flow.conditional_log_probs(x, context if flow.context else None).cpu()
                # A user's validation rows may break a table's rules.
                bad = ~scores.isfinite() if rows is self.feed.training else scores.isnan()
                checks.refuse_cells(bad, x, rows.name, cure, flow.names or (), rows.index[piece])

    def _take_first_state(self, team: Team) -> None:
        state = {name: tensor.cpu() for name, tensor in self.flow.state_dict().items()}
        self.flow.load_state_dict(team.first(state))

    def _identity(self) -> dict[str, str]:
        shape = self.flow.blueprint()
        ranks = self.team.size if self.team else 1
        tasks = [
            (t.stages, t.joint, t.restart, t.objective, t.steps, t.batch_size, t.learning_rate)
            for t in self.tasks
        ]
        options = shape, tasks, self.seed, self.settings.penalty is None, ranks
        return checkpoints.identify(self.feed.sources, (*options, self.feed.folds.critics))

    def _train_with(self, team: Team) -> None:
        identity = self._identity()
        for theirs in team.gather(identity):
            if changed := checkpoints.differences(identity, theirs):
                raise ValueError(
                    f"the ranks have different {changed}. To share one fit they need the same; to "
                    "fit a flow each, pass distributed=False"
                )
        # Machines may round differently, and every stage must have the same coordinates.
        self._take_first_state(team)
        self.feed = self.make_feed()
        self.tasks = team.share(self.tasks)
        name = "triflow-checkpoint-" + "".join(digest[:6] for digest in identity.values())
        checkpoint = self.checkpoint or Checkpoint(name)
        self.file = CheckpointFile(checkpoint.with_suffix(f"rank{team.rank}"), identity)
        try:
            with team.working():
                self._train()
            self._merge(team)
            self._match_tails()
        except RankLostError as error:
            raise RankLostError(
                f"{error}. This rank's work is saved in {self.file.path}; start the same command "
                "again to go on"
            ) from error.__cause__
        if self.checkpoint is None and not self.history.interrupted:
            self.file.path.unlink(missing_ok=True)

    @torch.no_grad()
    def _merge(self, team: Team) -> None:
        stages = sorted({stage for task in self.tasks for stage in task.stages})
        layers = [parameter[stages].cpu() for parameter in self.flow.layers.parameters()]
        parts = team.gather((stages, layers, self.history))
        for stages, layers, _ in parts:
            for parameter, theirs in zip(self.flow.layers.parameters(), layers, strict=True):
                parameter[stages] = theirs.to(parameter.device)
        records = {record.column: record for *_, part in parts for record in part.stages}
        self.history.stages = [records[column] for column in self.labels if column in records]
        self.history.interrupted = any(part.interrupted for *_, part in parts)

    def _train(self) -> None:
        saved_block = self._resume()
        sizes = [len(task.stages) for task in self.tasks]
        bar = tqdm(
            desc=self.settings.objective,
            total=sum(sizes) + 1e-6,  # the bar refuses a sum that rounds above its total
            bar_format=_BAR,
            disable=not self.settings.progress or bool(self.team and self.team.rank),
        )
        try:
            with bar:
                while self.done < len(self.tasks) and not self.history.interrupted:
                    self._train_block(saved_block, bar, sum(sizes[: self.done]))
                    saved_block = None
        except KeyboardInterrupt:
            self.history.interrupted = True
            warnings.warn(
                "training was interrupted; each stage keeps its best state so far", stacklevel=6
            )

    def _train_block(self, saved: dict[str, Any] | None, bar: tqdm, before: int) -> None:
        task, order = self.tasks[self.done], self.labels
        seed = derive_seed(self.seed, self.done)
        tying = self.items.objective if self.items else None
        flow = self.flow.without_embedding()  # the rows' contexts have been through it
        block = Block(flow, task, self.feed, self.settings.penalty, seed, tying)
        if saved:
            block.load_state_dict(saved)
        columns = tuple(order[stage] for stage in task.stages)
        try:
            for finished in block.run({s: self.history.stage(order[s]) for s in task.stages}):
                bar.set_postfix_str(f"validation {self.history.best_validation:.3f}", refresh=False)
                bar.update(before + block.progress - bar.n)
                self.done += not block.active
                ended = tuple(order[stage] for stage in finished)
                progress = Progress(self.flow, self.history, columns, block.step, ended)
                stop = any([callback(progress) is True for callback in self.settings.callbacks])
                lost = bool(self.team and self.team.lost)
                if self.file and (self.file.due or stop or lost or self.done == len(self.tasks)):
                    self.file.write(self._state(block))
                if lost and self.team:
                    self.team.check()
                if stop:
                    self.history.interrupted = True
                    return
        finally:
            block.best.publish(self.flow)

    def _state(self, block: Block) -> dict[str, Any]:
        return {
            "flow": self.flow.state_dict(),
            "history": [dataclasses.asdict(record) for record in self.history.stages],
            "done": self.done,
            "block": block.state_dict() if block.active else None,
        }

    def _resume(self) -> dict[str, Any] | None:
        """Take up the checkpoint, if there is one, and return the state of its open block."""
        state = self.file and self.file.read()
        if not state:
            return None
        self.flow.load_state_dict(state["flow"])
        self.feed = self.make_feed()
        self.history.stages = [StageHistory(**record) for record in state["history"]]
        self.done = state["done"]
        return state["block"]
