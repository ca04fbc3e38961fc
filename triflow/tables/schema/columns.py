"""The kinds of fitted column, as a model file holds them."""

import dataclasses
from typing import Any

from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.integers import LongIntegerColumn
from triflow.tables.schema.numbers import NumberColumn
from triflow.tables.schema.times import TimeColumn

Column = NumberColumn | LongIntegerColumn | CategoryColumn | TimeColumn
_KINDS = {
    "number": NumberColumn,
    "integer": LongIntegerColumn,
    "category": CategoryColumn,
    "time": TimeColumn,
}


def kind_of(column: Column) -> str:
    return next(name for name, kind in _KINDS.items() if isinstance(column, kind))


def to_config(column: Column) -> dict[str, Any]:
    return {"kind": kind_of(column), **dataclasses.asdict(column)}


def from_config(config: dict[str, Any]) -> Column:
    return _KINDS[config["kind"]](**{key: config[key] for key in config.keys() - {"kind"}})
