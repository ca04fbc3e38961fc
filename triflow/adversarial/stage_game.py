"""The game of one stage, for many stages at once.

The discriminator is D = c / (c + g), for the critic's density c and the generator's g. Tensors are
``(values, stages, n)``, where the values of a row share its prefix. Losses are ``(stages,)``.
"""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid


def discriminator_logit(critic_log_density: Tensor, generator_log_density: Tensor) -> Tensor:
    """The logit of D, held fixed."""
    return (critic_log_density - generator_log_density).detach()


def discriminator_loss(
    logit: Tensor, critic_log_density: Tensor, weights: Tensor | float
) -> Tensor:
    """A loss whose gradient is that of -E_real log D - E_g log(1 - D), in the critic's weights.

    The values are a real one and then draws from the critic, and ``weights`` are the rows'. With
    s = grad log c, the gradient is E_g[D s] - E_real[(1 - D) s]. As g D = c (1 - D) and E_c[s] = 0,
    the first term equals E_c[(1/2 - D) s]. That form has no noise where D = 1/2.
    """
    doubts = (-logit).sigmoid()
    on_own = ((doubts[1:] - 0.5) * critic_log_density[1:]).mean(0)
    pulls = on_own - doubts[0] * critic_log_density[0]
    return (pulls * weights).mean(-1)


def generator_loss(logit: Tensor, generator_log_density: Tensor) -> Tensor:
    """The Jensen-Shannon divergence as D sees it, with the gradient of E_g log(2 (1 - D)) / 2.

    Half of the values are the critic's draws, and half the generator's: g is 2 (1 - D) times the
    density of that mixture. Where D = 1/2 the gradient is exactly zero.

    In the gradient D is capped at 1 - 1/(2e), where a value's pull is strongest. Beyond that the
    pull would fade, and a rare mode that the generator had lost would stay lost.
    """
    capped = logit.clamp(max=math.log(2 * math.e - 1))
    pulls = (-capped).sigmoid() * (logsigmoid(-capped) + math.log(2))
    gradient_only = pulls * (generator_log_density - generator_log_density.detach())
    negentropy = logit.sigmoid() * logit + logsigmoid(-logit)
    return (math.log(2) + negentropy + gradient_only).mean((0, -1))
