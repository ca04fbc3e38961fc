"""Keep training from seeing whose rows a small pool of rare categories holds.

A layer that learned the category "(other)" from one person would give that person's other cells
with it. So in a pool of fewer than five persons, each row trains with a random row's category. The
same goes for a rare value of a boolean or of an ordered categorical.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from triflow.flow import TriangularFlow
from triflow.tables.codec import Codec
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.schema import Schema

_RARE_SHARE = 0.02  # of the rows; a small table cannot spare its commoner values


def hide_in_parts(
    values: np.ndarray, codec: Codec, flow: TriangularFlow, persons: Persons
) -> tuple[np.ndarray, np.ndarray]:
    """The parts ``(parts, n)`` to train on, and which rows may be used.

    Where a rule reads the column, another category could break it, so those rows are not used.
    """
    ruled: set[int] = set()
    for column in flow.coordinates.mixed.values():
        if column.relations:
            ruled |= {codec.learned[c] for c in (column.column, *column.relations.sources)}
    values, usable = values.copy(), np.ones(values.shape[1], dtype=bool)
    for name, donors in _donors(codec.schema, values, persons):
        (part,) = codec.schema.parts[name]
        if part in ruled:
            usable &= donors == np.arange(len(donors))
        else:
            values[part] = values[part, donors]
    return values, usable


def hide_in_frame(frame: pd.DataFrame, schema: Schema, persons: Persons) -> pd.DataFrame:
    """The same for a context, which has no rules."""
    frame = frame.copy()
    for name, donors in _donors(schema, schema.encode(frame, "context"), persons):
        frame[name] = frame[name].array.take(donors)
    return frame


def _donors(
    schema: Schema, values: np.ndarray, persons: Persons
) -> Iterator[tuple[Any, np.ndarray]]:
    """Each column with rows to hide, and for each row the one whose category it is to have."""
    rng = np.random.default_rng(0)
    for name, column in schema.columns.items():
        if not isinstance(column, CategoryColumn):
            continue
        codes = np.nan_to_num(values[schema.parts[name][0]], nan=-1, posinf=-1).astype(int)
        size = len(column.levels)
        # These kinds have no pool, so a rare value stands in its place.
        is_rare = np.bincount(codes[codes >= 0], minlength=size) < _RARE_SHARE * len(codes)
        stands_out = is_rare & (column.is_boolean or column.declared_ordered)
        stands_out |= np.arange(size) == column.pool_code
        is_small = stands_out & (persons.count(codes, size) < FEWEST_PERSONS)
        hidden = np.isin(codes, np.flatnonzero(is_small))
        if hidden.any() and not hidden.all():
            donors = np.arange(len(codes))
            donors[hidden] = rng.choice(donors[~hidden], hidden.sum())
            yield name, donors
