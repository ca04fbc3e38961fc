"""Objectives, schedules and the one training loop."""

from triflow.training.api import fit, train
from triflow.training.joint import Joint

__all__ = ["Joint", "fit", "train"]
