"""Objectives, schedules and the one training loop."""

from triflow.training.api import fit, grow, train
from triflow.training.checkpoints import Checkpoint
from triflow.training.run import Progress
from triflow.training.schedules import Joint, Stages

__all__ = ["Checkpoint", "Joint", "Progress", "Stages", "fit", "grow", "train"]
