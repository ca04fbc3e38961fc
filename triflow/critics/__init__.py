"""Critics that are no networks: a linear model, a Gaussian process and a copula.

They are the *guests* of a committee. Each is fitted to one stage's rows by its own usual method,
joins the discriminator for the last phase of training, and is then thrown away. ``protocol.py`` has
what they share, and ``training/last_phase`` seats them. They compute on the CPU.
"""

from triflow.critics.copula import fit_copula
from triflow.critics.gaussian_process import fit_gaussian_process
from triflow.critics.linear import fit_linear
from triflow.critics.margin import Margin
from triflow.critics.protocol import COMPONENTS, NODES, Cases, Guest, as_outputs
from triflow.critics.stacking import stack

__all__ = [
    "COMPONENTS",
    "NODES",
    "Cases",
    "Guest",
    "Margin",
    "as_outputs",
    "fit_copula",
    "fit_gaussian_process",
    "fit_linear",
    "stack",
]
