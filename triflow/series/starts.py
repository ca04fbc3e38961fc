"""How new courses begin: their keys, their constants and their first times."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from triflow.tables import TableModel
from triflow.tables.privacy.made_up import Likeness


class Starts(NamedTuple):
    """The law of one row a course.

    Attributes:
        likeness: The form of the keys.
        table: Models the constants, the first time and any length. It is None if there are none.
        length: The name of its column with a course's number of rows. A panel has none, as its
            courses end by themselves.
        shortest: No course has fewer rows.
        longest: No course has more.
        latest: No course goes on after this tick, at which the record ends.
    """

    likeness: Likeness
    table: TableModel | None
    length: Any
    shortest: int
    longest: int
    latest: float

    def draw(self, count: int, generator: torch.Generator) -> tuple[pd.DataFrame, np.ndarray]:
        """Give a row for each new course, and the most rows ``(count,)`` that it may have."""
        frame = pd.DataFrame(index=range(count))
        if self.table:
            frame = self.table.sample(count, generator=generator)
        lengths = np.full(count, self.longest) if self.length is None else frame[self.length]
        return frame, np.clip(np.asarray(lengths, int), self.shortest, self.longest)

    def to_config(self) -> dict[str, Any]:
        table = self.table and self.table.to_config()
        return self._asdict() | {"likeness": dataclasses.asdict(self.likeness), "table": table}
