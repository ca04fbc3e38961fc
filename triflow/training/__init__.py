"""Objectives, schedules and the one training loop."""

from triflow.training.api import fit, grow, train
from triflow.training.checkpoints import Checkpoint
from triflow.training.density import DensityHistory, fit_density
from triflow.training.run import Progress
from triflow.training.schedules import Joint, Stages

__all__ = [
    "Checkpoint",
    "DensityHistory",
    "Joint",
    "Progress",
    "Stages",
    "fit",
    "fit_density",
    "grow",
    "train",
]
