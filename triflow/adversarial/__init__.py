"""Discriminators and losses, for triflow's games and for training loops of your own.

The other modules here hold the games that ``fit`` plays: ``stage_game`` and ``joint_game`` on the
step of ``games``, the protocol of the ``critics``, and the optimiser of the ``learners``.
"""

from triflow.adversarial.discriminators import (
    CoupledDiscriminator,
    NetworkDiscriminator,
    PairDiscriminator,
    mlp,
)
from triflow.adversarial.losses import empirical_loss, minimax_loss, non_saturating_loss

__all__ = [
    "CoupledDiscriminator",
    "NetworkDiscriminator",
    "PairDiscriminator",
    "empirical_loss",
    "minimax_loss",
    "mlp",
    "non_saturating_loss",
]
