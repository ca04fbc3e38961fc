"""Sort a table's rows into a few numbered states, by the value of a key.

The key is an expression in parts (the numbers that encode columns), such as a category's code. A
lookup has an entry for each state, a ``near`` rule on a category has a centre for each, and a
``pairs`` rule bars pairs of states.
"""

from typing import NamedTuple

import numpy as np

from triflow.tables.rules.linear import Linear


class States(NamedTuple):
    """Intervals of a key: state 0 is below the first edge, and each edge starts the next state.

    One further, last state is that of a missing key.

    Attributes:
        key: An expression in parts.
        edges: Ascending values of the key.

    Examples:
        >>> States(Linear.of(0), np.array([10.0, 20.0])).at(np.array([[3, 10, 25, np.nan]]))
        array([0, 1, 2, 3])
    """

    key: Linear
    edges: np.ndarray

    @classmethod
    def of_codes(cls, part: int, levels: int) -> "States":
        """Give the states of a part with ``levels`` categories, where code k is state k."""
        return cls(Linear.of(part), np.arange(1.0, levels))

    @property
    def missing(self) -> int:
        """The state of a missing key, which is also the number of other states."""
        return len(self.edges) + 1

    @property
    def size(self) -> int:
        return self.missing + 1

    def at(self, values: np.ndarray) -> np.ndarray:
        """Give the state ``(n,)`` of each row of the parts ``(parts, n)``."""
        keys = self.key.at(values)
        return np.where(np.isnan(keys), self.missing, self.edges.searchsorted(keys, "right"))
