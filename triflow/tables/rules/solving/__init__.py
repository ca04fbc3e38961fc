"""Meet evidence on a column that has a formula or a base, by solving its equation.

A column with a *formula* equals a linear expression of earlier columns. One with a *base* is
modelled by its distance from such an expression. Given ``total == fare + tip`` and a total, random
draws of fare and tip would almost never add up to it. So one free term is not drawn: it is solved
for, and then scored like a given cell. ``planning`` decides which, ``solutions`` does it for a
batch of rows, and ``terms`` has what both need of the columns. Inference reaches this through a
ruled column's ``solver``, and knows only of its proposals.
"""

from triflow.tables.rules.solving.solutions import Solver

__all__ = ["Solver"]
