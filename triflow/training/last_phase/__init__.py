"""The last phase of the stage games, in which the generator plays against finished critics.

``phase.py`` runs it in the one loop. ``seating.py`` weighs the layer critics and their guests from
``triflow.critics``, which are fitted to the rows of ``cases.py``. ``prefixes.py`` makes the rows on
which the generator plays.
"""

from triflow.training.last_phase.phase import LastPhase

__all__ = ["LastPhase"]
