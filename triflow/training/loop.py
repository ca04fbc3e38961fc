"""The one training loop."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from triflow.flow import TriangularFlow
from triflow.history import StageHistory
from triflow.training import recipe
from triflow.training.committee import CommitteeGames
from triflow.training.feed import Batch, Feed, derive_seed
from triflow.training.joint import JointGame
from triflow.training.lineup import Lineup
from triflow.training.objectives import OBJECTIVES, Objective, StageGames
from triflow.training.optimizer import Learner
from triflow.training.schedules import Task
from triflow.training.stopping import Stopping, next_rates
from triflow.training.validation import BestStates, Penalty, Scores, validate


class Block:
    """Takes the steps of stages that train side by side. A finished stage leaves the batch.

    What is validated and kept is the generator's moving average.
    """

    def __init__(
        self, flow: TriangularFlow, task: Task, feed: Feed, penalty: Penalty | None, seed: int
    ) -> None:
        self.task, self.feed, self.penalty, self.seed, self.step = task, feed, penalty, seed, 0
        self.draws = torch.Generator().manual_seed(derive_seed(seed))
        self.noise = torch.Generator(flow.device).manual_seed(derive_seed(seed) + 1)
        self.lineup = lineup = Lineup(flow, task, task.game is not None or penalty is not None)
        self.active = list(range(len(lineup.stages)))  # the places that still train
        self.flow, self.best = flow, BestStates(lineup)
        # A restart must beat the layers as they were.
        opening = (
            validate(lineup.layers, lineup, self.active, feed, penalty) if task.restart else None
        )
        if task.restart:
            lineup.restart(feed, self.draws)
        self.objective = self._objective()
        self.generator, rule = self.objective.generator, self.objective.stopping_rule
        self.stoppings = [Stopping(task.steps, rule, feed.checked_rows) for _ in self.active]
        self.opening = opening or self._validate()

    def run(self, records: Mapping[int, StageHistory]) -> Iterator[list[int]]:
        """Train to the end. After each check, yield the stages that have just ended."""
        task, feed = self.task, self.feed
        checked = len(feed.validation) if feed.validation else feed.folds.share * len(feed.training)
        interval = int(checked * recipe.ROWS_BETWEEN_CHECKS / task.batch_size)
        interval = max(interval, recipe.FEWEST_STEPS_BETWEEN_CHECKS)
        interval = min(interval, math.ceil(task.steps / recipe.FEWEST_CHECKS))
        real = feed.batches(task.batch_size, self.seed, self.step)
        if self.step == 0:
            self._judge(records, 0, self.opening, [math.nan] * len(self.active))
        while self.active:
            stages = self.lineup.stages[self.active]
            steps = range(self.step, min(self.step + interval, task.steps))
            batches, schedule = self.objective.prepare(real, steps, self.noise), self._rates(steps)
            losses = [self._update(next(batches).of_stages(stages), rates) for rates in schedule]
            self._judge(records, len(steps), self._validate(), torch.stack(losses).mean(0).tolist())
            self.best.publish(self.flow)
            for learner in self.objective.learners:
                if isinstance(learner, Learner):
                    learner.flush_tiny_values()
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

    def _objective(self) -> Objective:
        task, lineup, feed = self.task, self.lineup, self.feed
        if task.game:
            columns = sorted(self.flow.order[: len(self.active)])
            return JointGame(lineup.live, task.game, columns, self.draws)
        if task.objective == "adversarial" and feed.folds.critics > 1:
            return CommitteeGames(self.flow, lineup, feed, task, self.draws)
        rows = feed.training.effective_count
        scarcity = recipe.scarcity(rows, sum(feed.training.widths))
        return OBJECTIVES[task.objective](lineup.layers, rows, scarcity)

    def _rates(self, steps: range) -> Tensor:
        stoppings = [self.stoppings[place] for place in self.active]
        rates = next_rates(stoppings, self.task.learning_rate, steps.start, len(steps))
        return rates.to(self.best.weights) * self.lineup.trained[self.active, None]

    def _validate(self) -> Scores:
        """Without validation rows, a committee's own scores stand in."""
        objective, rest = self.objective, (self.lineup, self.active, self.feed, self.penalty)
        if isinstance(objective, CommitteeGames):
            scores, merits = objective.critics.means()
            if not self.feed.validation:
                return Scores(scores, merits, merits)
            return validate(self.generator.averaged, *rest)._replace(of_critics=merits)
        own = validate(self.generator.averaged, *rest)
        # A generator can swing for a while. As long as its critic gains, it has not stalled.
        if isinstance(objective, StageGames) and not self.lineup.tied:
            return own._replace(of_critics=validate(objective.critic.averaged, *rest).merits)
        return own

    def _update(self, batch: Batch, rates: Tensor) -> Tensor:
        """One step of every learner; returns the generator's loss."""
        losses = self.objective.losses(batch, self.noise)
        totals = [loss.sum() for loss in losses]
        if self.penalty:
            totals[0] = totals[0] + self.penalty(self.lineup.live, self.draws)
        for total, learner in zip(totals, self.objective.learners, strict=True):
            total.backward(inputs=learner.parameters(), retain_graph=True)
        for learner in self.objective.learners:
            learner.step(rates)
        self.step += 1
        return losses[0].detach().expand(len(self.active))

    def _judge(
        self,
        records: Mapping[int, StageHistory],
        steps_taken: int,
        scores: Scores,
        losses: list[float],
    ) -> None:
        stoppings = [self.stoppings[place] for place in self.active]
        kept = [
            own.judge(self.step, *pair) for own, *pair in zip(stoppings, *scores[1:], strict=True)
        ]
        if steps_taken:
            # One assignment, so that Ctrl-C cannot leave tied stages at different states.
            rows = [row for row, keep in enumerate(kept) if keep]
            self.best.weights[[self.active[row] for row in rows]] = self.generator.average[rows]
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
