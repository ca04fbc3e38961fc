"""Meet evidence on a column that has a formula or a base, by solving its equation.

Given ``total == fare + tip`` and a total, particles would all but never hit it by luck. So one free
term is not drawn: it is solved for, and then scored like a given cell. ``planning`` decides which,
``solutions`` does it for a batch of particles, and ``terms`` has what both need of the columns.
Inference reaches this through a ruled column's ``solver``, and knows only of its proposals.
"""

from triflow.tables.rules.solving.solutions import Solver

__all__ = ["Solver"]
