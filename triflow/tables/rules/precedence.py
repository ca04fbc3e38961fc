"""Which columns of a table must come before which in its flow.

The user's ``order`` and ``parents`` set the first constraints. A formula, a lookup or a ``near``
rule adds one, since its target must come after the columns that it reads. The search takes such a
rule only if it contradicts no earlier constraint.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Precedence:
    """A partial order of columns.

    Attributes:
        ranks: The position of each column that must lead. All other columns come after these.
        earlier: For some columns, those that must come before them.

    Examples:
        >>> precedence = Precedence.of(leading=["a"], earlier={}).requiring("c", ["b"])
        >>> precedence.allows("b", ["a"]), precedence.allows("b", ["c"])
        (True, False)
    """

    ranks: Mapping[Any, int] = field(default_factory=dict)
    earlier: Mapping[Any, Collection[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, leading: Sequence[Any], earlier: Mapping[Any, Collection[Any]]) -> "Precedence":
        return cls({name: rank for rank, name in enumerate(dict.fromkeys(leading))}, earlier)

    def rank(self, name: Any) -> float:
        return self.ranks.get(name, math.inf)

    def before(self, name: Any) -> set[Any]:
        """Give the columns that ``earlier`` lists for this one, without their own ancestors."""
        return set(self.earlier.get(name, ()))

    def allows(self, target: Any, sources: Collection[Any]) -> bool:
        """Say whether the sources, and all that must precede them, can come before the target."""
        ancestors: set[Any] = set()
        newest = set(sources)
        while newest:
            ancestors |= newest
            newest = set().union(*map(self.before, newest)) - ancestors
        latest = max(map(self.rank, ancestors), default=0)
        return target not in ancestors and latest <= self.rank(target)

    def requiring(self, target: Any, sources: Collection[Any]) -> "Precedence":
        """Give the precedence in which the sources also come before the target."""
        return replace(self, earlier={**self.earlier, target: self.before(target).union(sources)})
