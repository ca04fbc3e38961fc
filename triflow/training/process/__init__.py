"""Learn the law of x from rows of ``observe(x)``, for a process with no density and no gradient.

Start at ``game.py``. ``simulator.py`` calls the user's process, and ``tracing.py`` finds which rows
each output came from. ``discriminator.py`` judges the outputs, and ``start.py`` chooses the broad
law that the game begins with.
"""

from triflow.training.process.game import ProcessHistory, check_process_options, fit_process
from triflow.training.process.simulator import Observe

__all__ = ["Observe", "ProcessHistory", "check_process_options", "fit_process"]
