"""The one training loop."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.flow.history import History
from triflow.flow.layers import Layers
from triflow.training.feed import Batch, Feed, derive_seed
from triflow.training.joint import JointGame
from triflow.training.objectives import OBJECTIVES
from triflow.training.optimizer import Learner
from triflow.training.schedules import Task
from triflow.training.stages import Trainable, from_matrix, select_stages, to_matrix
from triflow.training.stopping import Stopping

Penalty = Callable[[TriangularFlow, torch.Generator], Tensor]

_WARM_UP_STEPS = 30


class Block:
    """Stages that train together. What is validated and kept is the generator's moving average.

    They share nothing but their batches of rows, and a finished stage leaves the batch. A joint
    game or a penalty ties them together instead: they are then judged by their sum, and end as one.
    All earlier stages come along in that case, with a learning rate of zero.

    A *place* is an index into ``stages``, ``best`` and ``stoppings``.
    """

    def __init__(
        self, flow: Trainable, task: Task, feed: Feed, penalty: Penalty | None, seed: int
    ) -> None:
        self.flow, self.task, self.feed, self.penalty, self.seed = flow, task, feed, penalty, seed
        self.draws = torch.Generator().manual_seed(derive_seed(seed))
        self.noise = torch.Generator(flow.device).manual_seed(derive_seed(seed) + 1)
        self.tied = task.game is not None or penalty is not None
        stages = range(task.stages[-1] + 1) if self.tied else task.stages
        self.stages = torch.tensor(stages, device=flow.device)
        self.trained = torch.isin(self.stages, self.stages.new_tensor(task.stages))
        # Only a TriangularFlow can be tied.
        self.live = cast(TriangularFlow, flow)
        if self.tied:
            self.live = self.live.marginal(len(stages))
        layers = self.live.layers if self.tied else select_stages(flow.layers, self.stages)
        self.active = list(range(len(stages)))
        self.stoppings = [Stopping(task.steps, feed.validation.effective_count) for _ in stages]
        self.step = 0

        self.best = to_matrix(list(layers.parameters()))
        self.opening = self._measure(layers)
        if task.restart:
            self._restart(layers)
        self.objective = (
            JointGame(self.live, task.game, sorted(flow.order[: len(stages)]), self.draws)
            if task.game
            else OBJECTIVES[task.objective](layers, feed.training.effective_count)
        )
        self.generator = self.objective.generator
        self.staged_learners = [one for one in self.objective.learners if isinstance(one, Learner)]

    def run(self, history: History) -> Iterator[list[int]]:
        """Train to the end. After each check, yield the stages that have just finished."""
        order = self.flow.order
        self.records = {
            place: history.stage(order[int(self.stages[place])])
            for place in self.trained.nonzero()[:, 0].tolist()
        }
        # Checks cost a few per cent of the training, and are frequent where rows are few.
        interval = max(len(self.feed.validation) * 8 // self.task.batch_size, 10)
        interval = min(interval, math.ceil(self.task.steps / 10))
        batches = self.feed.batches(self.task.batch_size, self.seed, self.step)
        if self.step == 0:
            scores, merits = self.opening
            self._judge(0, scores, merits, [math.nan] * len(self.active))
        while self.active:
            stages = self.stages[self.active]
            total = self.best.new_zeros(len(stages))
            schedule = self._next_rates(min(interval, self.task.steps - self.step))
            for rates in schedule:
                total += self._update(next(batches).of_stages(stages), rates)
            losses = (total / len(schedule)).tolist()
            self._judge(len(schedule), *self._measure(self.generator.averaged), losses)
            for learner in self.staged_learners:
                learner.flush_tiny_values()
            going_on = [place for place in self.active if self.stoppings[place].clock < 1]
            finished = sorted(set(self.active).difference(going_on).intersection(self.records))
            self._keep(going_on)
            yield self.stages[finished].tolist()

    @property
    def progress(self) -> float:
        """How many stages' worth of training is done."""
        return len(self.task.stages) * sum(s.clock for s in self.stoppings) / len(self.stoppings)

    @torch.no_grad()
    def publish(self) -> None:
        """Write each stage's best state into the flow."""
        blocks = from_matrix(self.best[self.trained], self.generator.layers)
        for parameter, (_, best) in zip(self.flow.layers.parameters(), blocks, strict=True):
            parameter[self.stages[self.trained], :, : best.shape[2]] = best

    def state_dict(self) -> dict[str, Any]:
        """All that a new block needs to go on exactly as this one would."""
        return {
            "step": self.step,
            "active": self.active,
            "best": self.best,
            "stoppings": [vars(stopping) for stopping in self.stoppings],
            "learners": [learner.state_dict() for learner in self.objective.learners],
            "random": [self.draws.get_state(), self.noise.get_state()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._keep(state["active"])
        self.best.copy_(state["best"])
        for stopping, saved in zip(self.stoppings, state["stoppings"], strict=True):
            vars(stopping).update(saved)
        for learner, saved in zip(self.objective.learners, state["learners"], strict=True):
            learner.load_state_dict(saved)
        for generator, saved in zip((self.draws, self.noise), state["random"], strict=True):
            generator.set_state(saved)

    @torch.no_grad()
    def _restart(self, layers: Layers) -> None:
        fresh = select_stages(layers, self.trained)
        fresh.networks.reset(self.draws)
        fresh.start_from(self.feed.starting_quantiles(self.stages[self.trained]))
        for parameter, new in zip(layers.parameters(), fresh.parameters(), strict=True):
            parameter[self.trained] = new

    def _next_rates(self, steps: int) -> Tensor:
        """The learning rates ``(steps, stages, 1)`` of the next steps."""
        decay = torch.stack([self.stoppings[p].advance(self.step, steps) for p in self.active], 1)
        warm_up = ((self.step + 1 + torch.arange(steps)) / _WARM_UP_STEPS).clamp(max=1)
        rates = (self.task.learning_rate * warm_up[:, None] * decay).to(self.best.dtype)
        return (rates.to(self.best.device) * self.trained[self.active])[..., None]

    def _update(self, batch: Batch, rates: Tensor) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(batch, self.noise)
        totals = [loss.sum() for loss in losses]
        if self.penalty:
            totals[0] = totals[0] + self.penalty(self.live, self.draws)
        for total, learner in zip(totals, self.objective.learners, strict=True):
            total.backward(inputs=learner.parameters(), retain_graph=True)
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        return losses[0].detach()

    @torch.no_grad()
    def _measure(self, layers: Layers) -> tuple[list[float], list[float]]:
        """The active stages' validation scores, and the merits by which their states are chosen."""
        measured = self.feed.score(layers, self.stages[self.active])
        scores = measured.nan_to_num(-math.inf, -math.inf, -math.inf).tolist()
        if not self.tied:
            return scores, scores
        merit = sum(scores)
        if self.penalty:  # it counts in the choice of a state, or the choice would undo it
            flow = copy.deepcopy(self.live, {id(self.live.layers): layers})
            merit -= float(self.penalty(flow, torch.Generator().manual_seed(0)))
        return scores, [merit] * len(scores)

    def _judge(
        self, steps_taken: int, scores: list[float], merits: list[float], losses: list[float]
    ) -> None:
        stoppings = [self.stoppings[place] for place in self.active]
        kept = [s.judge(self.step, merit) for s, merit in zip(stoppings, merits, strict=True)]
        if steps_taken:
            # One assignment, so that Ctrl-C cannot leave tied stages at different states.
            rows = [row for row, keep in enumerate(kept) if keep]
            self.best[[self.active[row] for row in rows]] = self.generator.average[rows]
        elif self.task.restart:  # the new layer has not stalled just because the old one is ahead
            for stopping in stoppings:
                stopping.peak = -math.inf
        for row, place in enumerate(self.active):
            if place in self.records:
                self.records[place].add(steps_taken, scores[row], losses[row], kept[row])

    def _keep(self, places: list[int]) -> None:
        if 0 < len(places) < len(self.active):
            rows = torch.isin(torch.tensor(self.active), torch.tensor(places))
            for learner in self.staged_learners:
                learner.keep(rows.to(self.flow.device))
        self.active = places
