"""Objectives, schedules and the one training loop."""

from triflow.training.api import fit, train

__all__ = ["fit", "train"]
