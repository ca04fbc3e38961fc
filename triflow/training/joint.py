"""The joint game on whole generated rows, as Asatryan et al. state it."""

import torch
from torch import Tensor, nn

from triflow import adversarial
from triflow.flow import TriangularFlow
from triflow.training.feed import Batch
from triflow.training.games import Game, StepNoise
from triflow.training.objectives import Objective, Setting
from triflow.training.optimizer import Learner, ModuleLearner
from triflow.training.schedules import Joint

_LOSSES = {"minimax": adversarial.minimax_loss, "non-saturating": adversarial.non_saturating_loss}


class JointObjective(Objective, Game):
    """The discriminator climbs the empirical loss, and the generator descends through its draws."""

    def __init__(self, setting: Setting, joint: Joint) -> None:
        super().__init__(setting)
        self.flow, self.loss = setting.lineup.live, _LOSSES[joint.loss]
        self.columns = self.stages.new_tensor(sorted(setting.flow.order[: len(self.stages)]))
        self.generator = Learner(self.flow.layers, None, pace=joint.generator_pace)
        self.discriminator = _build(joint.discriminator, self.flow, setting.draws).to(
            self.flow.device
        )
        self.learners = [
            self.generator,
            ModuleLearner(self.discriminator, joint.discriminator_pace),
        ]

    def game(self) -> Game:
        return self

    def losses(self, batch: Batch, noise: StepNoise, step: int) -> list[Tensor]:
        if self.flow.context:
            fake = self.flow.rsample((), batch.context, generator=noise.generator)
            contexts = batch.context.repeat(2, 1)
        else:
            fake, contexts = self.flow.rsample(len(batch.x), generator=noise.generator), None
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
