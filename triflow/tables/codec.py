"""The link between a table's columns and the columns of its flow.

A ``Schema`` encodes each column as one or more numbers, its *parts*. A *learned* part is a column
of the flow. A *carried* part needs no layer, since it is a constant, or is computed from one other
part, its *source*, as a copy or a lookup is. The ``Codec`` records which parts are which.
``building.py`` makes it, and the model and its queries read it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from triflow.tables.rules.carried import Carried
from triflow.tables.schema.schema import Schema


@dataclass(frozen=True)
class Codec:
    """Turns data frames into a flow's rows, and back.

    Attributes:
        schema: The columns and their parts.
        learned: For each of the flow's d columns, the part that it models.
        carried: How each other part follows from its source.
        rules: For each rule, the name of the column whose value it restricts, and its text.
    """

    schema: Schema
    learned: list[int]
    carried: list[Carried]
    rules: list[tuple[Any, str]]

    def rows_of(self, parts: np.ndarray) -> np.ndarray:
        """Pick the flow's rows ``(n, d)`` from all parts ``(parts, n)``."""
        return np.ascontiguousarray(parts[self.learned].T)

    def parts_of(self, rows: np.ndarray) -> np.ndarray:
        """Complete the flow's rows ``(n, d)`` to all parts ``(parts, n)``."""
        parts = np.zeros((self.schema.size, len(rows)))
        parts[self.learned] = rows.T
        for carried in self.carried:
            parts[carried.part] = carried.apply(parts[carried.source])
        return parts

    def broken(self, parts: np.ndarray) -> np.ndarray:
        """Mark the carried entries of ``(parts, n)`` that disagree with their sources."""
        broken = np.zeros(parts.shape, dtype=bool)
        for carried in self.carried:
            broken[carried.part] = ~carried.holds(parts[carried.part], parts[carried.source])
        return broken

    def by_column(self, parts: np.ndarray) -> dict[Any, np.ndarray]:
        """Sum values ``(parts, n)`` over the parts of each column, which gives ``(n,)`` each."""
        return {name: parts[span].sum(0) for name, span in self.schema.parts.items()}

    def columns_behind(self, name: Any) -> list[int]:
        """List the flow's columns that model a table's column: its parts, or their sources."""
        sources = {carried.part: carried.source for carried in self.carried}
        parts = {sources.get(part, part) for part in self.schema.parts[name]}
        return [column for column, part in enumerate(self.learned) if part in parts]

    def constant(self, part: int) -> float | None:
        """Give the one value of a part that is constant wherever it is present, or else None."""
        for carried in self.carried:
            if carried.part == part and not carried.factor and carried.table is None:
                return carried.shift
        return None

    def to_config(self) -> dict[str, Any]:
        return {
            **self.schema.to_config(),
            "learned": self.learned,
            "carried": [*map(dataclasses.asdict, self.carried)],
            "rules": self.rules,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Codec":
        carried = [Carried(**fields) for fields in config["carried"]]
        rules = [*map(tuple, config["rules"])]
        return cls(Schema.from_config(config), config["learned"], carried, rules)
