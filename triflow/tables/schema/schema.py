"""A table's columns together: data frames as parts, and back."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.privacy.made_up import Likeness, Maker
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.columns import Column
from triflow.tables.schema.guessing import IGNORED, check_frame
from triflow.tables.schema.integers import LongIntegerColumn
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.times import TimeColumn

_KINDS = {cls.kind: cls for cls in (NumberColumn, LongIntegerColumn, CategoryColumn, TimeColumn)}


class Schema:
    """The modelled columns, why others are left out and their forms, and any Arrow types."""

    def __init__(
        self,
        columns: list[Column],
        left_out: dict[Any, str],
        arrow_types: dict[Any, str],
        likenesses: list[Likeness],
    ) -> None:
        self.arrow_types, self.likenesses = arrow_types, likenesses
        self.columns, self.left_out = {column.name: column for column in columns}, left_out
        self.parts: dict[Any, range] = {}
        self.size = 0
        for column in columns:
            self.parts[column.name] = range(self.size, self.size + column.size)
            self.size += column.size

    def with_columns(self, changed: Mapping[Any, Column]) -> "Schema":
        """Give a schema in which these columns stand in place of their namesakes."""
        columns = [*{**self.columns, **changed}.values()]
        return Schema(columns, self.left_out, self.arrow_types, self.likenesses)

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

    def owner_of(self, part: int) -> Any:
        """The name of the column that it is a part of."""
        return next(name for name, own in self.parts.items() if part in own)

    def encode(self, frame: pd.DataFrame, name: str = "frame") -> np.ndarray:
        """Parts ``(parts, n)``. Columns are matched by name, and further ones are not read."""
        check_frame(frame, name)
        if lacking := [column for column in self.columns if column not in frame]:
            raise ValueError(f"{name} lacks the columns {lacking}; it has {frame.columns.tolist()}")
        return np.concatenate(
            [column.encode(dtypes.plain(frame[key])) for key, column in self.columns.items()]
        )

    def decode(self, parts: np.ndarray) -> pd.DataFrame:
        cells = {name: own.decode(parts[self.parts[name]]) for name, own in self.columns.items()}
        cells |= {name: dtypes.as_arrow(cells[name], own) for name, own in self.arrow_types.items()}
        return pd.DataFrame(cells)

    def maker(self, seed: int) -> Maker:
        """Of made-up values for the identifiers."""
        known = {own.name for own in self.likenesses}
        for name, reason in self.left_out.items():
            if reason != IGNORED and name not in known:
                raise ValueError(
                    f"this model is too old to know the form of {name!r}; fit it again"
                )
        return Maker(self.likenesses, seed)

    def to_config(self) -> dict[str, Any]:
        return {
            "columns": [
                {"kind": column.kind, **dataclasses.asdict(column)}
                for column in self.columns.values()
            ],
            "left_out": [*self.left_out.items()],
            "arrow_types": [*self.arrow_types.items()],
            "likenesses": [dataclasses.asdict(own) for own in self.likenesses],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Schema":
        columns, arrow_types = (
            map(_column_from_config, config["columns"]),
            config.get("arrow_types", ()),
        )
        likenesses = [Likeness(**own) for own in config.get("likenesses", ())]
        return cls([*columns], dict(config["left_out"]), dict(arrow_types), likenesses)


def _column_from_config(config: dict[str, Any]) -> Column:
    fields = dict(config)
    return _KINDS[fields.pop("kind")](**fields)
