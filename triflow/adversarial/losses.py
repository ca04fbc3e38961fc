"""The losses of the game on whole rows, from a discriminator's logits."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def empirical_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    """Equation 4.7 of Asatryan et al.: (mean log D(real) + mean log(1 - D(fake))) / 2.

    The discriminator maximises it. At the best discriminator its expectation is the Jensen-Shannon
    divergence less log 2. Biau et al. leave out the factor 1/2.
    """
    return 0.5 * logsigmoid(real_logits).mean() + minimax_loss(fake_logits)


def minimax_loss(fake_logits: Tensor) -> Tensor:
    """The generator's part of the empirical loss, mean log(1 - D(fake)) / 2, to be minimised."""
    return 0.5 * logsigmoid(-fake_logits).mean()


def non_saturating_loss(fake_logits: Tensor) -> Tensor:
    """-mean log D(fake) / 2, to be minimised. Its gradient lasts where D is sure."""
    return -0.5 * logsigmoid(fake_logits).mean()
