"""All fitted columns of a table together, which turn a data frame into parts and back.

``guessing.infer_schema`` makes a ``Schema``. Everything after it (the rules, the margins and the
flow) works on the array ``(parts, n)``, and never on cells. A *part* is one of the numbers that
encode a column (see ``parts.py``).
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from triflow.observed import Readings
from triflow.tables import dtypes
from triflow.tables.kinds import MOST_COLUMNS
from triflow.tables.privacy.made_up import Likeness, Maker
from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.columns import Column
from triflow.tables.schema.integers import LongIntegerColumn
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.times import TimeColumn

IGNORED = "ignored"  # The reason for leaving out a column that the user declared "ignore".
_KINDS: dict[str, Any] = {
    cls.kind: cls for cls in (NumberColumn, LongIntegerColumn, CategoryColumn, TimeColumn)
}


@dataclass(frozen=True)
class Schema:
    """What a model knows of a table's columns. Each mapping is by the column's name.

    Attributes:
        columns: The modelled columns, in the frame's order.
        left_out: Why each other column is left out.
        arrow_types: The Arrow type of each modelled column that had one.
        likenesses: The form of each identifier that is left out, from which new ones are made up.

    Examples:
        >>> schema = Schema({"price": NumberColumn("price", "float64", 2)})
        >>> schema.decode(np.array([[1999.0, 250.0]])).price.tolist()
        [19.99, 2.5]
    """

    columns: dict[Any, Column] = field(default_factory=dict)
    left_out: dict[Any, str] = field(default_factory=dict)
    arrow_types: dict[Any, str] = field(default_factory=dict)
    likenesses: Sequence[Likeness] = ()

    @cached_property
    def owners(self) -> list[Any]:
        """For each part, the name of its column."""
        return [name for name, column in self.columns.items() for _ in range(column.size)]

    @cached_property
    def parts(self) -> dict[Any, range]:
        """For each column, the indices of its parts."""
        parts, stop = {}, 0
        for name, column in self.columns.items():
            start, stop = stop, stop + column.size
            parts[name] = range(start, stop)
        return parts

    @property
    def size(self) -> int:
        """The number of parts."""
        return len(self.owners)

    def with_columns(self, changed: Mapping[Any, Column]) -> "Schema":
        """Give a schema in which these columns replace those of the same names."""
        return dataclasses.replace(self, columns={**self.columns, **changed})

    def check_names(self, names: Iterable[Any], option: str) -> list[Any]:
        """List the names that an option gives, and refuse any that is no modelled column."""
        if isinstance(names, str):
            raise TypeError(f"{option} must list column names, such as [{names!r}]")
        names = list(names)
        for name in names:
            if reason := self.left_out.get(name):
                raise ValueError(f"{option} names {name!r}, which is left out: {reason}")
            if name not in self.columns:
                raise ValueError(f"{option} names {name!r}, which is not among {[*self.columns]}")
        return names

    def check_covered(self, frame: pd.DataFrame, argument: str = "frame") -> None:
        """Refuse an argument that is no frame with all the modelled columns."""
        check_frame(frame, argument)
        if lacking := [name for name in self.columns if name not in frame]:
            raise ValueError(
                f"{argument} lacks the columns {lacking}; it has {frame.columns.tolist()}"
            )

    def encode(self, frame: pd.DataFrame, argument: str = "frame") -> np.ndarray:
        """Turn n rows into parts ``(parts, n)``. Columns go by name, and others are not read."""
        self.check_covered(frame, argument)
        return np.concatenate(
            [column.encode(dtypes.plain(frame[name])) for name, column in self.columns.items()]
        )

    def encode_readings(self, inexact: Mapping[Any, Readings]) -> dict[int, Readings]:
        """Turn readings ``(n,)`` by column into readings by part. Other columns are not read."""
        return {
            self.parts[name].start: self.columns[name].encode_readings(readings)
            for name, readings in inexact.items()
            if name in self.columns
        }

    def decode(self, parts: np.ndarray) -> pd.DataFrame:
        """Turn parts ``(parts, n)`` into n rows with the training frame's dtypes."""
        columns = {}
        for name, column in self.columns.items():
            cells = column.decode(parts[self.parts[name]])
            columns[name] = dtypes.as_arrow(cells, self.arrow_types.get(name))
        return pd.DataFrame(columns)

    def disguised(self, parts: np.ndarray, persons: Persons) -> np.ndarray:
        """Give parts ``(parts, n)`` for training, with categories of very few persons replaced."""
        rng = np.random.default_rng(0)
        return np.concatenate(
            [
                column.disguised(parts[self.parts[name]], persons, rng)
                for name, column in self.columns.items()
            ]
        )

    def maker(self, seed: int) -> Maker:
        """Give a ``Maker``, which makes up values for the identifiers that are left out."""
        described = {likeness.name for likeness in self.likenesses}
        for name, reason in self.left_out.items():
            if reason != IGNORED and name not in described:
                raise ValueError(
                    f"this model is too old to know the form of {name!r}; fit it again"
                )
        return Maker(self.likenesses, seed)

    def to_config(self) -> dict[str, Any]:
        """Describe it in JSON. Mappings become lists of pairs, since a name may be a number."""
        columns: Iterable[Any] = self.columns.values()
        return {
            "columns": [{"kind": column.kind, **dataclasses.asdict(column)} for column in columns],
            "left_out": [*self.left_out.items()],
            "arrow_types": [*self.arrow_types.items()],
            "likenesses": [*map(dataclasses.asdict, self.likenesses)],
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Schema":
        columns = {}
        for fields in map(dict, config["columns"]):
            column = _KINDS[fields.pop("kind")](**fields)
            columns[column.name] = column
        likenesses = [Likeness(**fields) for fields in config.get("likenesses", ())]
        return cls(
            columns, dict(config["left_out"]), dict(config.get("arrow_types", ())), likenesses
        )


NO_COLUMNS = Schema()


def check_frame(frame: pd.DataFrame, argument: str) -> None:
    """Refuse an argument that is no data frame with distinct, plain column names."""
    if not isinstance(frame, pd.DataFrame):
        raise TypeError(
            f"{argument} must be a pandas DataFrame or the like, not {type(frame).__name__}"
        )
    names = frame.columns
    if not 0 < names.size <= MOST_COLUMNS:
        raise ValueError(f"{argument} has {names.size:,} columns; from 1 to {MOST_COLUMNS:,} work")
    if names.has_duplicates:
        repeated, *_ = names[names.duplicated()]
        raise ValueError(f"{argument} has two columns named {repeated!r}; rename one")
    for name in names.tolist():
        if not isinstance(name, str | int):
            raise TypeError(f"a column's name must be text or a whole number, not {name!r}")
