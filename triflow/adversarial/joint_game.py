"""The joint game on whole generated rows, as Asatryan et al. state it.

The stage games need only the layers that train. This game, like a penalty, needs a whole flow, so
``Spliced`` puts those layers into one. ``training/objectives.py`` sets the game up.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from triflow.adversarial.critics import Batch
from triflow.adversarial.games import Game, StepNoise
from triflow.adversarial.learners import Learner, ModuleLearner
from triflow.adversarial.losses import empirical_loss
from triflow.flow import TriangularFlow
from triflow.flow.layers import Layers

Result = TypeVar("Result")


class Spliced(nn.Module):
    """A private copy of a flow, in which some stages take their weights from other layers.

    The copy's tail correction (its *stretch*) is switched off, since layers train without it.
    """

    def __init__(self, flow: TriangularFlow, stages: Tensor) -> None:
        super().__init__()
        self.flow = flow
        self.stages = stages
        flow.coordinates.margins.stretch.release()

    def evaluate(self, function: Callable[[TriangularFlow], Result], layers: Layers) -> Result:
        """Call a function of the flow, with these layers as its stages. Gradients reach them."""
        weights = {}
        frozen_parameters = self.flow.layers.named_parameters("flow.layers")
        for (name, frozen), parameter in zip(frozen_parameters, layers.parameters(), strict=True):
            # A flow of only the first columns can have narrower layers than the whole flow.
            _, outputs, inputs = frozen.shape
            weights[name] = frozen.index_copy(0, self.stages, parameter[:, :outputs, :inputs])
        return functional_call(self, weights, (function,))

    def forward(self, function: Callable[[TriangularFlow], Result]) -> Result:
        return function(self.flow)


class JointGame(Game):
    """The discriminator climbs the empirical loss, and the generator descends through its draws.

    Args:
        spliced: The flow that generates. It may have only the first columns of the trained one.
        columns: The indices of that flow's columns in a batch's rows.
        generator: The learner of the spliced stages.
        discriminator: The learner of a module from ``discriminators.py``.
        loss: The generator's loss, as a function of the logits of its rows.
        likelihood: The weight of the real rows' negative log-likelihood in the generator's loss.
    """

    def __init__(
        self,
        spliced: Spliced,
        columns: Tensor,
        generator: Learner,
        discriminator: ModuleLearner,
        loss: Callable[[Tensor], Tensor],
        likelihood: float,
    ) -> None:
        self.spliced = spliced
        self.columns = columns
        self.loss = loss
        self.likelihood = likelihood
        self.learners = [generator, discriminator]

    def losses(self, batch: Batch, noise: StepNoise) -> list[Tensor]:
        generator, discriminator = self.learners
        real = batch.x[:, self.columns]

        def both_losses(flow: TriangularFlow) -> list[Tensor]:
            context = batch.context if flow.context else None
            shape = () if flow.context else len(real)
            fake = flow.rsample(shape, context, generator=noise.generator)
            # Real and fake rows go in one call, so that batch normalisation treats them alike.
            on_real, on_fake = discriminator.module(torch.stack([real, fake]), context)
            loss = self.loss(on_fake)
            if self.likelihood:
                loss = loss - self.likelihood * flow.log_prob(real, context).mean()
            return [loss, -empirical_loss(on_real, on_fake)]

        return self.spliced.evaluate(both_losses, generator.layers)
