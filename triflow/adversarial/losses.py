"""The losses of the game on whole rows, from a discriminator's logits.

Each takes logits of any shape and gives one number. The joint game plays them, and so can a
training loop of your own.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid


def empirical_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Give equation 4.7 of Asatryan et al.: (mean log D(real) + mean log(1 - D(fake))) / 2.

    The discriminator maximises it. At the best discriminator its expectation is the Jensen-Shannon
    divergence less log 2. Biau et al. leave out the factor 1/2.

    Examples:
        >>> import torch
        >>> empirical_loss(torch.zeros(4), torch.zeros(4))  # -log 2, as D is 1/2
        tensor(-0.6931)
    """
    return 0.5 * logsigmoid(real_logits).mean() + minimax_loss(fake_logits)


def minimax_loss(fake_logits: Tensor) -> Tensor:
    """Give the generator's term of the empirical loss, mean log(1 - D(fake)) / 2, to be minimised.

    Examples:
        >>> import torch
        >>> minimax_loss(torch.zeros(4))
        tensor(-0.3466)
    """
    return 0.5 * logsigmoid(-fake_logits).mean()


def non_saturating_loss(fake_logits: Tensor) -> Tensor:
    """Give -mean log D(fake) / 2, to be minimised.

    Unlike the minimax loss, its gradient does not vanish as D nears 0.

    Examples:
        >>> import torch
        >>> non_saturating_loss(torch.zeros(4))
        tensor(0.3466)
    """
    return -0.5 * logsigmoid(fake_logits).mean()
