"""What a generator needs of a critic: log densities and draws, given the prefixes of a batch.

Any conditional law can be a ``Critic``, since the generator meets it only in the discriminator
D = c / (c + g). The kind that exists is ``LayerCritics``: layers like the generator's own, alone or
in a committee. ``stage_game.py`` plays against any critic; the kernels know only that kind.

A row's *prefix* is its context and the columns before a stage's own. A *point* is a value in the
coordinates that a layer models: for a continuous column, one standardised regression residual.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from triflow.adversarial.learners import Average
from triflow.cdfs.functions import Noise
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers


class Batch(NamedTuple):
    """Rows as the players of a game see them, on the flow's device.

    Attributes:
        x: The rows ``(n, d)``, in the data's units.
        context: Their contexts ``(n, c)``.
        encoded: The networks' inputs, and each stage's real values as points.
        stages: The flow's stages that ``encoded`` covers.
        folds: ``(n,)``: the member of a committee that leaves each row out, or -1.
        index: ``(n,)``: each row's number in the data, or -1 for a generated one.
    """

    x: Tensor
    context: Tensor
    encoded: Encoded
    stages: Tensor
    folds: Tensor
    index: Tensor  # type: ignore[assignment]

    def of_stages(self, places: Tensor) -> "Batch":
        """Give the same rows for only the stages at these indices into ``stages``."""
        return self._replace(encoded=self.encoded.of_stages(places), stages=self.stages[places])

    def take(self, rows: Tensor) -> "Batch":
        """Give the batch of the rows at these indices."""
        inputs, *by_stage = self.encoded
        # The inputs of one row lie side by side in memory, so they are gathered as rows.
        encoded = Encoded(inputs.T[rows].T, *(tensor[:, rows] for tensor in by_stage))
        x, context = self.x[rows], self.context[rows]
        return Batch(x, context, encoded, self.stages, self.folds[rows], self.index[rows])


class Laws(Protocol):
    """One-dimensional laws ``(stages, n)``: each stage's, given each row's prefix."""

    def log_prob(self, points: Tensor) -> Tensor:
        """Give the log densities ``(..., stages, n)`` of points ``(..., stages, n, k)``."""

    def sample(self, noise: Noise) -> Tensor:
        """Draw points ``(stages, n, k)`` from the noise ``(n,)``, which all stages share."""


class Critic(Protocol):
    """A conditional law for each stage, whose density makes the discriminator."""

    def given(self, batch: Batch) -> Laws:
        """Give the laws of ``batch.stages``, given the prefixes of the batch's rows."""


class LayerLaws:
    """The ``Laws`` whose parameters are the outputs ``(stages, outputs, n)`` of layers' networks.

    ``places`` has the index of the layer that gave each output. By default they are 0, 1, 2, ...
    """

    def __init__(
        self, layers: Layers, outputs: Tensor, batch: Batch, places: list[int] | None = None
    ) -> None:
        stages = places or range(len(outputs))
        conditionals = layers.conditionals(outputs, stages, batch.encoded.anchors)
        self.log_prob = conditionals.log_density
        self.sample = conditionals.fakes


@dataclass(frozen=True)
class MeanLaws:
    """The equal mixture of the laws of a committee's members.

    Attributes:
        members: Their laws ``(size * stages, n)``, listed member by member.
        size: The number of members.
        turn: A count that rises with each step. It shifts which member draws for which row.
    """

    members: Laws
    size: int
    turn: Tensor

    def log_prob(self, points: Tensor) -> Tensor:
        log_probs = self.members.log_prob(points.tile(self.size, 1, 1))
        return log_probs.unflatten(-2, (self.size, -1)).logsumexp(-3) - math.log(self.size)

    def sample(self, noise: Noise) -> Tensor:
        """Draw for each row from the next member in turn, which is less noisy than at random."""
        draws = self.members.sample(noise).unflatten(0, (self.size, -1))
        rows = torch.arange(len(noise.picks), device=draws.device)
        return draws[(rows + self.turn) % self.size, :, rows].transpose(0, 1)


class LayerCritics:
    """Critics that are layers: for each stage a committee of one or more, with their mean density.

    The density is that of the layers' moving averages. With its current weights, a critic that had
    overshot would see D near 1, where the gradient from real values vanishes.

    Args:
        layers: One for each true entry of ``playing``, listed member by member.
        playing: A mask ``(members, stages)`` of the members that still play in each stage. A
            generator can play only against critics whose mask is all true.
        turn: As in ``MeanLaws``.

    Attributes:
        members: For each layer, which member of its committee it is.
        places: For each layer, the index of its stage in ``batch.stages``.
    """

    def __init__(self, layers: Average, playing: Tensor, turn: Tensor) -> None:
        self.layers = layers
        self.playing = playing
        self.turn = turn
        self.size = len(playing)
        self.members, self.places = playing.nonzero().T
        self.listed_places = self.places.tolist()  # Reading them in each step would stall a GPU.

    def given(self, batch: Batch) -> MeanLaws:
        layers = self.layers.averaged
        outputs = layers.networks(batch.encoded.inputs)
        members = LayerLaws(layers, outputs, batch.of_stages(self.places))
        return MeanLaws(members, self.size, self.turn)

    def keeping(self, stages: Tensor) -> "LayerCritics":
        """Give the critics of the stages in this mask. It drops the others' layers in place."""
        self.layers.keep(stages[self.places])
        return LayerCritics(self.layers, self.playing[:, stages], self.turn)
