"""The joint game on whole generated rows, as Asatryan et al. state it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from triflow import adversarial, checks
from triflow.flow import TriangularFlow
from triflow.training.feed import Batch
from triflow.training.objectives import Objective
from triflow.training.optimizer import Learner, ModuleLearner

_DISCRIMINATORS = ("coupled", "pair", "mlp")
_LOSSES = {"minimax": adversarial.minimax_loss, "non-saturating": adversarial.non_saturating_loss}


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


class JointGame(Objective):
    """The discriminator climbs the empirical loss, and the generator descends through its draws.

    ``flow`` models these ``columns`` of the batches.
    """

    def __init__(
        self, flow: TriangularFlow, joint: Joint, columns: list[int], generator: torch.Generator
    ) -> None:
        self.flow, self.columns, self.loss = flow, columns, _LOSSES[joint.loss]
        self.generator = Learner(flow.layers, None, pace=joint.generator_pace)
        self.discriminator = _build(joint.discriminator, flow, generator).to(flow.device)
        self.learners = [
            self.generator,
            ModuleLearner(self.discriminator, joint.discriminator_pace),
        ]

    def losses(self, batch: Batch, noise: torch.Generator) -> list[Tensor]:
        if self.flow.context:
            fake = self.flow.rsample((), batch.context, generator=noise)
            contexts = batch.context.repeat(2, 1)
        else:
            fake, contexts = self.flow.rsample(len(batch.x), generator=noise), None
        # One call, so that a network with batch statistics treats both kinds alike.
        rows = torch.cat([batch.x[:, self.columns], fake])
        on_real, on_fake = self.discriminator(rows, contexts).chunk(2)
        return [self.loss(on_fake), -adversarial.empirical_loss(on_real, on_fake)]


def _build(kind: str | nn.Module, flow: TriangularFlow, generator: torch.Generator) -> nn.Module:
    if kind == "coupled":
        return adversarial.CoupledDiscriminator(flow)
    if kind == "pair":
        return adversarial.PairDiscriminator(flow)
    if not isinstance(kind, nn.Module):
        kind = adversarial.mlp(flow.context + flow.features, seed=generator)
    return adversarial.NetworkDiscriminator(flow, kind)
