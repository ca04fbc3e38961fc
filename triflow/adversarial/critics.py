"""What a generator needs of a critic: log densities and draws, given the prefixes of a batch.

Any conditional law can be a ``Critic``, since the generator meets it only in the discriminator
D = c / (c + g). ``stage_game.py`` plays against any critic. The kernels know two kinds:
``LayerCritics``, which are layers like the generator's own, and a ``Panel``, in which critics of
other kinds join those. The laws of such *guests* come with the batch, as a layer's outputs.

A row's *prefix* is its context and the columns before a stage's own. A *point* is a value in the
coordinates that a layer models: for a continuous column, one standardised regression residual.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from triflow.adversarial.learners import Average
from triflow.cdfs.functions import Noise
from triflow.flow.coordinates import Encoded
from triflow.flow.layers import Layers


class Tabulation(NamedTuple):
    """What a ``Panel`` needs of each row, besides its prefix.

    Attributes:
        outputs: ``(guests, n, outputs)``: each guest's law in each stage in which it sits.
        weights: ``(stages, n, critics)``: the critics' weights in the mean density. Their sum is
            the row's weight in the generator's loss.
    """

    outputs: Tensor
    weights: Tensor


class Batch(NamedTuple):
    """Rows as the players of a game see them, on the flow's device.

    Attributes:
        x: The rows ``(n, d)``, in the data's units.
        context: Their contexts ``(n, c)``.
        encoded: The networks' inputs, and each stage's real values as points.
        stages: The flow's stages that ``encoded`` covers.
        folds: ``(n,)``: the member of a committee that leaves each row out, or -1.
        index: ``(n,)``: each row's number in the data, or -1 for a generated one.
        tabulation: It is there only for a game against a ``Panel``, and has that game's stages.
    """

    x: Tensor
    context: Tensor
    encoded: Encoded
    stages: Tensor
    folds: Tensor
    index: Tensor  # type: ignore[assignment]
    tabulation: Tabulation | None = None

    def of_stages(self, places: Tensor) -> "Batch":
        """Give the same rows for only the stages at these indices into ``stages``."""
        return self._replace(encoded=self.encoded.of_stages(places), stages=self.stages[places])

    def take(self, rows: Tensor) -> "Batch":
        """Give the batch of the rows at these indices."""
        inputs, *by_stage = self.encoded
        # The inputs of one row lie side by side in memory, so they are gathered as rows.
        encoded = Encoded(inputs.T[rows].T, *(tensor[:, rows] for tensor in by_stage))
        x, context = self.x[rows], self.context[rows]
        tabulation = self.tabulation and Tabulation(*(part[:, rows] for part in self.tabulation))
        folds, index = self.folds[rows], self.index[rows]
        return Batch(x, context, encoded, self.stages, folds, index, tabulation)

    @property
    def weights(self) -> Tensor | float:
        """The rows' weights ``(stages, n)`` in the generator's loss."""
        return self.tabulation.weights.sum(-1) if self.tabulation else 1.0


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
    """The mixture of the laws of each stage's critics.

    Attributes:
        members: The critics' laws ``(laws, n)``.
        places: For each of those laws, the index of its stage.
        seats: ``(critics, stages)``: the index of each critic's law, or any if it has no share.
        shares: ``(critics, stages, n)`` or a shape that broadcasts to it. They add up to 1.
    """

    members: Laws
    places: Tensor
    seats: Tensor
    shares: Tensor

    def log_prob(self, points: Tensor) -> Tensor:
        log_probs = self.members.log_prob(points.index_select(-3, self.places))
        return (log_probs[..., self.seats, :] + self.shares.log()).logsumexp(-3)

    def sample(self, noise: Noise) -> Tensor:
        """Let the pick choose a critic. Where it fell within that one's share is uniform again."""
        shares = self.shares.expand(*self.seats.shape, len(noise.picks))
        starts = shares.cumsum(0) - shares
        critics = torch.arange(len(shares), device=shares.device)[:, None, None]
        chosen = critics.where((noise.picks >= starts) & (shares > 0), 0).amax(0, keepdim=True)
        picks = (noise.picks - starts.gather(0, chosen)[0]) / shares.gather(0, chosen)[0]
        draws = self.members.sample(noise._replace(picks=picks[self.places]))
        seats = self.seats[..., None].expand_as(shares).gather(0, chosen)[0]
        return draws.gather(0, seats[..., None].expand(-1, -1, draws.shape[-1]))


class LayerCritics:
    """Critics that are layers: for each stage a committee of one or more, with their mean density.

    The density is that of the layers' moving averages. With its current weights, a critic that had
    overshot would see D near 1, where the gradient from real values vanishes.

    Args:
        layers: One for each true entry of ``playing``, listed member by member.
        playing: A mask ``(members, stages)`` of the members that still play in each stage. A
            generator can play only against critics whose mask is all true.

    Attributes:
        members: For each law, which member of its committee gives it.
        places: For each law, the index of its stage in ``batch.stages``.
        seats: ``(members, stages)``: the index of each member's law, or -1 if it does not play.
    """

    def __init__(self, layers: Average, playing: Tensor) -> None:
        self.layers = layers
        self.playing = playing
        self.size = self.networks = len(playing)
        self.members, self.places = playing.nonzero().T
        self.listed_places = self.places.tolist()  # Reading them in each step would stall a GPU.
        self.seats = (playing.flatten().cumsum(0).view_as(playing) - 1).where(playing, -1)

    def given(self, batch: Batch) -> MeanLaws:
        layers = self.layers.averaged
        outputs = layers.networks(batch.encoded.inputs)
        members = LayerLaws(layers, outputs, batch.of_stages(self.places))
        shares = outputs.new_full((self.size, 1, 1), 1 / self.size)
        return MeanLaws(members, self.places, self.seats, shares)

    def keeping(self, stages: Tensor) -> "LayerCritics":
        """Give the critics of the stages in this mask. It drops the others' layers in place."""
        self.layers.keep(stages[self.places])
        return LayerCritics(self.layers, self.playing[:, stages])


class Panel(LayerCritics):
    """Finished layer critics and their guests, with the weights of the batch's ``Tabulation``.

    Args:
        layers: Those of all members in all stages, listed member by member.
        guests: A mask ``(kinds, stages)`` of the guests that sit. They are listed kind by kind.
    """

    def __init__(self, layers: Average, guests: Tensor) -> None:
        _, stages = guests.shape
        networks = len(layers.average) // stages
        super().__init__(layers, torch.cat([guests.new_ones(networks, stages), guests]))
        self.networks = networks

    def given(self, batch: Batch) -> MeanLaws:
        assert batch.tabulation
        layers, (tabulated, weights) = self.layers.averaged, batch.tabulation
        outputs = torch.cat([layers.networks(batch.encoded.inputs), tabulated.mT])
        members = LayerLaws(layers, outputs, batch.of_stages(self.places), self.listed_places)
        shares = weights / weights.sum(-1, keepdim=True)
        return MeanLaws(members, self.places, self.seats, shares.permute(2, 0, 1))
