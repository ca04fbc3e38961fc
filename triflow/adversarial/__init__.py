"""The discriminator and the losses of the stage games."""

from triflow.adversarial.game import discriminator_logit, discriminator_loss, generator_loss

__all__ = ["discriminator_logit", "discriminator_loss", "generator_loss"]
