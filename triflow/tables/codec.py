"""Data frames as a flow's rows, and back."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.rules.carried import Carried
from triflow.tables.schema.schema import Schema


@dataclass(frozen=True)
class Codec:
    """Each part is a column of the flow, in the order of ``learned``, or is carried along.

    ``rules`` has the text of each rule, with the column that is listed as keeping it.
    """

    schema: Schema
    learned: list[int]
    carried: list[Carried]
    rules: list[tuple[Any, str]]

    @dtypes.takes_frames
    def learned_of(self, frame: pd.DataFrame, argument: str = "frame") -> np.ndarray:
        """The flow's rows ``(n, d)``."""
        return np.ascontiguousarray(self.schema.encode(frame, argument)[self.learned].T)

    def broken(self, parts: np.ndarray) -> np.ndarray:
        """Which of the parts ``(parts, n)`` are not what follows from their sources."""
        result = np.zeros(parts.shape, dtype=bool)
        for own in self.carried:
            result[own.part] = ~own.holds(parts[own.part], parts[own.source])
        return result

    def parts_of(self, rows: np.ndarray) -> np.ndarray:
        """All parts, from the flow's rows."""
        parts = np.zeros((self.schema.size, len(rows)))
        parts[self.learned] = rows.T
        for own in self.carried:
            parts[own.part] = own.apply(parts[own.source])
        return parts

    def columns_behind(self, name: Any) -> list[int]:
        """The flow's columns that hold a column's parts, or from which those are carried along."""
        sources = {own.part: own.source for own in self.carried}
        parts = {sources.get(part, part) for part in self.schema.parts[name]}
        return [column for column, part in enumerate(self.learned) if part in parts]

    def constant(self, part: int) -> float | None:
        """A part's value wherever it is not missing, if it has only one."""
        copies = (own for own in self.carried if own.part == part)
        return next((own.shift for own in copies if not own.factor and own.table is None), None)

    def by_column(self, parts: np.ndarray) -> dict[Any, np.ndarray]:
        """The sum over each column's parts."""
        return {name: parts[own].sum(0) for name, own in self.schema.parts.items()}

    def to_config(self) -> dict[str, Any]:
        carried = [dataclasses.asdict(own) for own in self.carried]
        own = {"learned": self.learned, "carried": carried, "rules": self.rules}
        return self.schema.to_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Codec":
        carried = [Carried(**own) for own in config["carried"]]
        rules = [(name, text) for name, text in config["rules"]]
        return cls(Schema.from_config(config), config["learned"], carried, rules)
