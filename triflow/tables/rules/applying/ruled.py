# ruff: noqa: ANN001
"""A column with rules."""

import dataclasses

from triflow.columns import Mixed
from triflow.columns.relations import Relations


def Ruled(inner, relations: Relations) -> Mixed:
    return dataclasses.replace(inner, relations=relations)


def ruled_columns(columns) -> list[Mixed]:
    return [column for column in columns if isinstance(column, Mixed) and column.relations]
