"""Discriminators of whole rows, for the joint game and for training loops of your own.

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

_LEAK = 0.2  # This is the usual slope below zero in a GAN's discriminator.


class CoupledDiscriminator(nn.Module):
    """D = f_critic / (f_critic + f_generator), with the generator's density as it is at each call.

    Gradients reach the rows and the critic, which starts as a copy of the generator. None reaches
    the generator's parameters through the density.

    Examples:
        >>> CoupledDiscriminator(TriangularFlow(2))(torch.zeros(3, 2)).tolist()
        [0.0, 0.0, 0.0]
    """

    def __init__(self, generator: TriangularFlow) -> None:
        super().__init__()
        self.critic = _trainable_copy(generator)
        self._outside = (generator,)  # In a tuple it does not become a submodule.

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        (generator,) = self._outside
        fixed = {name: parameter.detach() for name, parameter in generator.named_parameters()}
        return self.critic(x, context) - functional_call(generator, fixed, (x, context))


class PairDiscriminator(nn.Module):
    """D = f_real / (f_real + f_fake) for two free flows: Definition 3.9 of Asatryan et al.

    Both start as copies of the generator, and so share its bound, if it has one.

    Examples:
        >>> PairDiscriminator(TriangularFlow(2))(torch.zeros(3, 2)).shape
        torch.Size([3])
    """

    def __init__(self, generator: TriangularFlow) -> None:
        super().__init__()
        self.real = _trainable_copy(generator)
        self.fake = _trainable_copy(generator)

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        return self.real(x, context) - self.fake(x, context)


class NetworkDiscriminator(nn.Module):
    """Any network from ``(n, c + d)`` to logits ``(n,)`` or ``(n, 1)``, such as ``mlp(c + d)``.

    The network sees the context and then the row, each column scaled as the generator scales it.

    Examples:
        >>> discriminator = NetworkDiscriminator(TriangularFlow(2, context=1), mlp(3))
        >>> discriminator(torch.zeros(4, 2), context=[0.5]).shape
        torch.Size([4])
    """

    def __init__(self, generator: TriangularFlow, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.coordinates = copy.deepcopy(generator.coordinates)
        self.names = generator.names
        self.context_names = generator.context_names

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        coordinates = self.coordinates
        rows = checks.as_points(x, "x", len(coordinates.order), self.names)
        contexts = checks.as_context(context, coordinates.context, self.context_names)
        batch = checks.check_broadcast(rows, "x", contexts)

        def scaled(values: Tensor, margins: nn.Module) -> Tensor:
            flat = values.to(coordinates.spread).expand(*batch, -1).reshape(-1, values.shape[-1])
            levels, _ = margins(flat.T)
            return levels.T

        inputs = scaled(rows, coordinates.margins)
        if coordinates.context:
            inputs = torch.cat([scaled(contexts, coordinates.context_margins), inputs], dim=1)
        logits = self.network(inputs.to(next(self.network.parameters(), inputs).dtype))
        count, _ = inputs.shape
        if logits.shape not in ((count,), (count, 1)):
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
    """Build a plain network from ``(n, inputs)`` to ``(n, 1)``: the baseline discriminator.

    Examples:
        >>> mlp(3, seed=0)(torch.zeros(5, 3)).shape
        torch.Size([5, 1])
    """
    generator = checks.as_generator(seed)
    widths = [checks.check_count(inputs, "inputs", 1), *checks.check_widths(hidden_features), 1]
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        # These are torch's usual starting weights, but not from its global generator.
        linear = nn.utils.skip_init(nn.Linear, before, after)
        limit = before**-0.5
        for parameter in linear.parameters():
            nn.init.uniform_(parameter, -limit, limit, generator)
        layers += [linear, nn.LeakyReLU(_LEAK)]
    return nn.Sequential(*layers[:-1])


def _trainable_copy(flow: TriangularFlow) -> TriangularFlow:
    return copy.deepcopy(flow).requires_grad_()
