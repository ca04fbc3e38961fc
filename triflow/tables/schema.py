"""A table's columns together: data frames as parts, and back."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.columns import Column, TimeColumn
from triflow.tables.inference import check_frame


class Schema:
    """The columns that are modelled, and why the others are left out."""

    def __init__(self, columns: list[Column], left_out: dict[Any, str]) -> None:
        self.columns, self.left_out = {column.name: column for column in columns}, left_out
        self.parts: dict[Any, range] = {}
        self.size = 0
        for column in columns:
            count = 3 if isinstance(column, TimeColumn) else 1
            self.parts[column.name] = range(self.size, self.size + count)
            self.size += count

    def check_names(self, names: Iterable[Any], option: str) -> list[Any]:
        """Refuse a name that is no modelled column."""
        if isinstance(names, str):
            raise TypeError(f"{option} must list column names, such as [{names!r}]")
        names = list(names)
        for name in names:
            if name in self.left_out:
                raise ValueError(
                    f"{option} names {name!r}, which is left out: {self.left_out[name]}"
                )
            if name not in self.columns:
                raise ValueError(f"{option} names {name!r}, which is not among {[*self.columns]}")
        return names

    def encode(self, frame: pd.DataFrame, name: str = "frame") -> np.ndarray:
        """Parts ``(parts, n)``. Columns are matched by name, and further ones are not read."""
        check_frame(frame, name)
        if lacking := [column for column in self.columns if column not in frame]:
            raise ValueError(f"{name} lacks the columns {lacking}; it has {frame.columns.tolist()}")
        return np.concatenate([column.encode(frame[key]) for key, column in self.columns.items()])

    def decode(self, parts: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(
            {name: column.decode(parts[self.parts[name]]) for name, column in self.columns.items()}
        )
