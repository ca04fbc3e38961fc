"""The game of one stage, for many stages at once.

Tensors are ``(1 + fakes, stages, n)``: the real value, then the generator's draws given the same
real prefix. Losses are ``(stages,)``.
"""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid


def discriminator_logit(critic_log_density: Tensor, generator_log_density: Tensor) -> Tensor:
    """The logit of D = f_critic / (f_critic + f_generator). Only the critic learns through it."""
    return critic_log_density - generator_log_density.detach()


def discriminator_loss(logit: Tensor) -> Tensor:
    """The cross-entropy of telling real from fake; log 2 for a discriminator that cannot."""
    return -0.5 * (logsigmoid(logit[0]).mean(-1) + logsigmoid(-logit[1:]).mean((0, -1)))


def generator_loss(logit: Tensor, generator_log_density: Tensor) -> Tensor:
    """The discriminator's estimate of the Jensen-Shannon divergence, with D held fixed.

    The gradient is that of E_q log(2 (1 - D)) / 2. It is taken through the generator's density q,
    over real and fake values alike: q is 2 (1 - D) times the density of their even mixture. Where
    D = 1/2 it is exactly zero.

    In the gradient D is capped at 1 - 1/(2e), where a value's pull is strongest. Beyond that the
    pull would fade, and a rare mode that the generator had lost would stay lost.
    """
    logit = logit.detach()
    capped = logit.clamp(max=math.log(2 * math.e - 1))
    weight = (-capped).sigmoid() * (logsigmoid(-capped) + math.log(2))
    score = weight * (generator_log_density - generator_log_density.detach())
    gradient_only = 0.5 * (score[0].mean(-1) + score[1:].mean((0, -1)))
    return math.log(2) - discriminator_loss(logit) + gradient_only
