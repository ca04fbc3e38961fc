"""One step of any game, in torch's operations.

A ``Game`` has learners and a loss for each: ``stage_game.py`` and ``joint_game.py`` have the two
kinds. The training loop hands a game its batches and its learning rates, and ``training/fused.py``
sends those that the kernels know down a faster route.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triflow.adversarial.critics import Batch
from triflow.adversarial.learners import Learner, ModuleLearner


class StepNoise(NamedTuple):
    """The noise of several steps, or of one, which all stages share.

    Attributes:
        draws: ``(steps, 3, 2, n)``: for each of a stage game's three pairs of draws, uniform
            numbers that pick a mixture's component, and logistic ones for the value within it.
        dropout: Standard normal numbers ``(hidden units, 256)``, which perturb the hidden units.
        generator: The source of any further noise.
    """

    draws: Tensor
    dropout: Tensor
    generator: torch.Generator


class InputLearner(ModuleLearner, ABC):
    """A network in front of the layers, which learns along with the players."""

    @abstractmethod
    def embed(self, batch: Batch) -> Batch:
        """Give the batch with the network's outputs as its contexts."""


class Game(ABC):
    """Learners that take their steps together.

    Attributes:
        learners: The players that learn. The generator comes first, if it is one of them.
        penalty: An optional term that is added to the first learner's loss.
        embedding: An optional network that makes the contexts. It learns from the last learner's
            loss, as that is the loss which depends on the real values.
    """

    state_attributes = ("learners",)
    learners: list[Any]
    penalty: Callable[[], Tensor] | None = None
    embedding: InputLearner | None = None

    @abstractmethod
    def losses(self, batch: Batch, noise: StepNoise) -> list[Tensor]:
        """Give each learner's loss: ``(stages,)``, or one number for all stages together."""

    def draw_noise(self, steps: int, rows: int, generator: torch.Generator) -> StepNoise:
        """Draw the noise of so many steps on so many rows. By default none is drawn ahead."""
        nothing = torch.empty(steps, 0)
        return StepNoise(nothing, nothing, generator)

    def keep(self, stages: Tensor) -> None:  # noqa: B027
        """Drop the stages that this mask leaves out.

        By default it does nothing, which suits a game whose stages all end at the same step.
        """

    def play(self, pool: Batch, places: Tensor, rates: Tensor, noise: StepNoise) -> Tensor:
        """Take steps, and give the first learner's summed loss ``(stages,)``.

        Args:
            pool: The rows from which the batches are taken.
            places: ``(steps, n)``: the rows of each step's batch in the pool.
            rates: The learning rates ``(steps, stages, 1)``.
            noise: The noise for these steps, from ``draw_noise``.
        """
        total = rates.new_zeros(rates.shape[1])
        for rows, step_rates, draws in zip(places, rates, noise.draws, strict=False):
            total += self._step(pool.take(rows), step_rates, noise._replace(draws=draws))
        for learner in self.learners:
            if isinstance(learner, Learner):
                learner.flush_tiny_values()
        return total

    def _step(self, batch: Batch, rates: Tensor, noise: StepNoise) -> Tensor:
        if self.embedding:
            batch = self.embedding.embed(batch)
        losses = self.losses(batch, noise)

        goals = {learner: loss.sum() for learner, loss in zip(self.learners, losses, strict=True)}
        if self.embedding:
            goals[self.embedding] = losses[-1].sum()
        if self.penalty:
            goals[self.learners[0]] += self.penalty()

        # Each loss trains only its own learner, and all gradients are taken before any step.
        for learner, goal in goals.items():
            goal.backward(inputs=learner.trainable, retain_graph=True)
        for learner in goals:
            learner.step(rates)
        return losses[0].detach()
