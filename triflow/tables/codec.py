"""Data frames as a flow's rows, and back."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.derived import Rule
from triflow.tables.schema import Schema


@dataclass(frozen=True)
class Codec:
    """Each part is a column of the flow, in the order of ``learned``, or has a rule."""

    schema: Schema
    learned: list[int]
    rules: list[Rule]

    def learned_of(self, frame: pd.DataFrame, argument: str = "frame") -> np.ndarray:
        """The flow's rows ``(n, d)``."""
        return np.ascontiguousarray(self.schema.encode(frame, argument)[self.learned].T)

    def broken(self, parts: np.ndarray) -> np.ndarray:
        """Which of the parts ``(parts, n)`` break their rule."""
        result = np.zeros(parts.shape, dtype=bool)
        for rule in self.rules:
            result[rule.part] = ~rule.holds(parts[rule.part], parts[rule.source])
        return result

    def parts_of(self, rows: np.ndarray) -> np.ndarray:
        """All parts, from the flow's rows."""
        parts = np.zeros((self.schema.size, len(rows)))
        parts[self.learned] = rows.T
        for rule in self.rules:
            parts[rule.part] = rule.apply(parts[rule.source])
        return parts

    def by_column(self, parts: np.ndarray) -> dict[Any, np.ndarray]:
        """The sum over each column's parts."""
        return {name: parts[own].sum(0) for name, own in self.schema.parts.items()}

    def to_config(self) -> dict[str, Any]:
        rules = [dataclasses.asdict(rule) for rule in self.rules]
        return self.schema.to_config() | {"learned": self.learned, "rules": rules}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Codec":
        rules = [Rule(**rule) for rule in config["rules"]]
        return cls(Schema.from_config(config), config["learned"], rules)
