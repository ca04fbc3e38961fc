"""The one training loop."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch

from triflow.flow import TriangularFlow
from triflow.history import StageHistory
from triflow.training import recipe
from triflow.training.committee import Committee
from triflow.training.feed import Feed, derive_seed
from triflow.training.joint import JointObjective
from triflow.training.lineup import Lineup
from triflow.training.objectives import Duels, Likelihood, Objective, Setting
from triflow.training.optimizer import Average
from triflow.training.schedules import Task
from triflow.training.stopping import Stopping, next_rates
from triflow.training.validation import BestStates, Penalty, Scores, validate


class Block:
    """Takes the steps of stages that train side by side. A finished stage leaves the batch.

    What is validated and kept is the generator's moving average. ``tying`` makes an objective that
    ties the stages, in place of the task's own.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        task: Task,
        feed: Feed,
        penalty: Penalty | None,
        seed: int,
        tying: Callable[[Setting], Objective] | None = None,
    ) -> None:
        self.task, self.feed, self.penalty, self.seed, self.step = task, feed, penalty, seed, 0
        self.draws = torch.Generator().manual_seed(derive_seed(seed))
        self.noise = torch.Generator(flow.device).manual_seed(derive_seed(seed) + 1)
        self.lineup = lineup = Lineup(flow, task, bool(task.joint or penalty or tying))
        self.active = list(range(len(lineup.stages)))  # the places that still train
        self.flow, self.best = flow, BestStates(lineup)
        # A restart must beat the layers as they were.
        opening = self._validate(Average(copy.deepcopy(lineup.layers))) if task.restart else None
        if task.restart:
            lineup.restart(feed, self.draws)
        self.objective = self._objective(tying)
        self.generator, rule = self.objective.generator, self.objective.stopping_rule
        self.stoppings = [Stopping(task.steps, rule, feed.checked_rows) for _ in self.active]
        self.opening = opening or self.objective.scores(self._validate)

    def run(self, records: Mapping[int, StageHistory]) -> Iterator[list[int]]:
        """Train to the end. After each check, yield the stages that have just ended."""
        task, feed = self.task, self.feed
        checked = len(feed.validation) if feed.validation else feed.folds.share * len(feed.training)
        interval = int(checked * recipe.ROWS_BETWEEN_CHECKS / task.batch_size)
        interval = max(interval, recipe.FEWEST_STEPS_BETWEEN_CHECKS)
        interval = min(interval, math.ceil(task.steps / recipe.FEWEST_CHECKS))
        if self.step == 0:
            self._judge(records, 0, self.opening, [math.nan] * len(self.active))
        while self.active:
            stages = self.lineup.stages[self.active]
            steps = range(self.step, min(self.step + interval, task.steps))
            losses = self._advance(steps)
            self._judge(records, len(steps), self.objective.scores(self._validate), losses)
            self.best.publish(self.flow)
            going_on = [self.stoppings[place].clock < 1 for place in self.active]
            self._keep([place for place, going in zip(self.active, going_on, strict=True) if going])
            yield [
                s
                for s, going in zip(stages.tolist(), going_on, strict=True)
                if s in records and not going
            ]

    @property
    def progress(self) -> float:
        """How many stages' worth of training is done."""
        return len(self.task.stages) * sum(s.clock for s in self.stoppings) / len(self.stoppings)

    def state_dict(self) -> dict[str, Any]:
        """All that a new block needs to go on exactly as this one would."""
        return {
            "step": self.step,
            "active": self.active,
            "best": self.best.weights,
            "stoppings": [vars(stopping) for stopping in self.stoppings],
            "objective": self.objective.state_dict(),
            "random": [self.draws.get_state(), self.noise.get_state()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self._keep(state["active"])
        self.best.weights.copy_(state["best"])
        for stopping, saved in zip(self.stoppings, state["stoppings"], strict=True):
            vars(stopping).update(saved)
        self.objective.load_state_dict(state["objective"])
        for generator, saved in zip((self.draws, self.noise), state["random"], strict=True):
            generator.set_state(saved)

    def _objective(self, tying: Callable[[Setting], Objective] | None) -> Objective:
        task, feed = self.task, self.feed
        setting = Setting(self.flow, self.lineup, feed, task, self.seed, self.draws, self.noise)
        if tying:
            return tying(setting)
        if task.joint:
            return JointObjective(setting, task.joint)
        if task.objective == "adversarial" and feed.folds.critics > 1:
            return Committee(setting)
        return Likelihood(setting) if task.objective == "likelihood" else Duels(setting)

    def _advance(self, steps: range) -> list[float]:
        """Take these steps; gives the generator's mean loss in each stage."""
        stoppings = [self.stoppings[place] for place in self.active]
        rates = next_rates(stoppings, self.task.learning_rate, steps).to(self.best.weights)
        game = self.objective.game()
        game.penalty = self.penalty and partial(self.penalty, self.lineup.live, self.draws)
        losses = self.objective.setting.play(
            game, self.objective.batches(steps), rates * self.lineup.trained[self.active, None]
        )
        self.step = steps.stop
        return losses.tolist()

    def _validate(self, layers: Average) -> Scores:
        return validate(layers, self.lineup, self.active, self.feed, self.penalty)

    def _judge(
        self,
        records: Mapping[int, StageHistory],
        steps_taken: int,
        scores: Scores,
        losses: list[float],
    ) -> None:
        stoppings = [self.stoppings[place] for place in self.active]
        merits = zip(*filter(None, scores[1:]), strict=True)
        kept = [own.judge(self.step, *pair) for own, pair in zip(stoppings, merits, strict=True)]
        if steps_taken:
            # One assignment, so that Ctrl-C cannot leave tied stages at different states.
            rows = [row for row, keep in enumerate(kept) if keep]
            self.best.weights[[self.active[row] for row in rows]] = self.generator.average[rows]
            if rows:
                self.objective.note_best()
        elif self.task.restart:  # the new layer has not stalled just because the old one is ahead
            for stopping in stoppings:
                stopping.peaks.clear()
        for row, stage in enumerate(self.lineup.stages[self.active].tolist()):
            if stage in records:
                records[stage].add(steps_taken, scores.scores[row], losses[row], kept[row])

    def _keep(self, places: list[int]) -> None:
        if 0 < len(places) < len(self.active):
            rows = torch.isin(torch.tensor(self.active), torch.tensor(places))
            self.objective.keep(rows.to(self.lineup.stages.device))
        self.active = places
