"""Train a flow: the options, the split of the rows, and the one training loop.

``fit``, ``train`` and ``grow`` take arrays. A model that makes its own rows and its own flow, as a
table does, builds an ``Options`` and calls ``split_rows`` and then ``train_on``. To read the loop,
start at ``loop.py``; the games that it plays are in ``triflow.adversarial``.
"""

from triflow.training.api import fit, grow, train
from triflow.training.checkpoints import Checkpoint
from triflow.training.density import DensityHistory, fit_density
from triflow.training.options import Joint, Options, Stages, takes_options
from triflow.training.process import ProcessHistory
from triflow.training.run import Progress, train_on
from triflow.training.split import Split, split_rows

__all__ = [
    "Checkpoint",
    "DensityHistory",
    "Joint",
    "Options",
    "ProcessHistory",
    "Progress",
    "Split",
    "Stages",
    "fit",
    "fit_density",
    "grow",
    "split_rows",
    "takes_options",
    "train",
    "train_on",
]
