"""Sort a table's rows into a few numbered states, by the value of a key.

A lookup has an entry for each state of its source, a centre for each state of its category, and
barred pairs are pairs of states.
"""

from typing import NamedTuple

import numpy as np

from triflow.tables.rules.linear import Linear


class States(NamedTuple):
    """State 0 lies below the first edge, one more starts at each edge, and the last is missing.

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
        """Give each of a part's categories the state that has its code."""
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
