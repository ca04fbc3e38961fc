"""Discriminators of whole rows.

Each is built from the generator, after its calibration. Called on rows ``(..., d)`` in the data's
units, and their contexts, it gives the logit ``(...)`` of D: the probability that a row is real.
Its ``parameters()`` never include the generator's.
"""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.func import functional_call

from triflow import checks
from triflow.checks import Data
from triflow.flow import TriangularFlow


class CoupledDiscriminator(nn.Module):
    """D = f_critic / (f_critic + f_generator), with the generator's density as it is at each call.

    Gradients reach the rows and the critic, which starts as a copy of the generator. None reaches
    the generator's parameters through the density.
    """

    def __init__(self, generator: TriangularFlow) -> None:
        super().__init__()
        self.critic = _trainable_copy(generator)
        self._outside = (generator,)  # in a tuple, so that it does not become a submodule

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        (generator,) = self._outside
        fixed = {name: parameter.detach() for name, parameter in generator.named_parameters()}
        return self.critic(x, context) - functional_call(generator, fixed, (x, context))


class PairDiscriminator(nn.Module):
    """D = f_real / (f_real + f_fake) for two free flows: Definition 3.9 of Asatryan et al.

    Both start as copies of the generator, and so share its bound, if it has one.
    """

    def __init__(self, generator: TriangularFlow) -> None:
        super().__init__()
        self.real, self.fake = _trainable_copy(generator), _trainable_copy(generator)

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        return self.real(x, context) - self.fake(x, context)


class NetworkDiscriminator(nn.Module):
    """Any network from ``(n, c + d)`` to logits ``(n,)`` or ``(n, 1)``, such as ``mlp(c + d)``.

    The network sees the context and then the row, each column scaled as the generator scales it.
    """

    def __init__(self, generator: TriangularFlow, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.coordinates = copy.deepcopy(generator.coordinates)
        self.names, self.context_names = generator.all_names

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        coordinates = self.coordinates
        points = checks.as_points(x, "x", len(coordinates.order), self.names)
        contexts = checks.as_context(context, coordinates.context, self.context_names)
        batch = checks.check_broadcast(points, "x", contexts)
        parts = [(points, coordinates.margins)]
        if coordinates.context:
            parts.insert(0, (contexts, coordinates.context_margins))
        scaled = [
            margins(part.to(coordinates.spread).expand(*batch, -1).reshape(-1, part.shape[-1]).T)[0]
            for part, margins in parts
        ]
        inputs = torch.cat(scaled).T
        logits = self.network(inputs.to(next(self.network.parameters(), inputs).dtype))
        if logits.shape not in ((len(inputs),), (len(inputs), 1)):
            raise ValueError(
                f"the discriminator's network must give one logit a row, but for input of shape "
                f"{tuple(inputs.shape)} it gave {tuple(logits.shape)}"
            )
        return logits.reshape(batch)


def mlp(
    inputs: int,
    hidden_features: Sequence[int] = (128, 128),
    seed: int | torch.Generator | None = None,
) -> nn.Sequential:
    """A plain network with leaky ReLUs and one output: the baseline discriminator."""
    generator = checks.as_generator(seed)
    widths = [checks.check_count(inputs, "inputs", 1), *checks.check_widths(hidden_features), 1]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        linear = nn.utils.skip_init(nn.Linear, before, after)
        for parameter in linear.parameters():
            nn.init.uniform_(parameter, -(before**-0.5), before**-0.5, generator)
        layers += [linear, nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers[:-1])


def _trainable_copy(flow: TriangularFlow) -> TriangularFlow:
    return copy.deepcopy(flow).requires_grad_()
