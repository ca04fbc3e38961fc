"""Count the rows that reproduce a combination of values which few training persons have.

Some rows do so by chance, and the more so the coarser the columns are. Held-out rows show how many,
so the report's page sets their count beside that of the generated rows.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables.privacy.codes import number_rows
from triflow.tables.privacy.combinations import is_constant_within
from triflow.tables.privacy.headings import PLACES, Heading
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.schema.schema import Schema


class Reproductions(NamedTuple):
    """How many of the generated rows, and of as many held-out ones, match in the named columns."""

    columns: str
    generated: int
    held_out: int


def count_reproductions(
    schema: Schema,
    training: pd.DataFrame,
    persons: Persons,
    held_out: pd.DataFrame,
    generated: pd.DataFrame,
) -> list[Reproductions]:
    """Count the reproductions in each of a few sets of columns, if it has any rare combination.

    The sets are all columns, those that a stranger may know of a person, and those that are
    constant within a person. ``persons`` says whose each training row is. The held-out rows and
    the generated ones must be equally many.
    """
    parts = np.hstack([schema.encode(frame) for frame in (training, held_out, generated)])
    codes = {
        name: number_rows([pd.factorize(part)[0] for part in parts[span]])
        for name, span in schema.parts.items()
    }
    trained = len(training)
    column_sets = [(*codes,), (*filter(_may_be_known, codes),)]
    for numbers in persons.numberings:
        constant = (name for name in codes if is_constant_within(numbers, codes[name][:trained]))
        column_sets.append((*constant,))

    counts = []
    for columns in dict.fromkeys(filter(None, column_sets)):
        combinations = number_rows([codes[name] for name in columns])
        holders = persons.count(combinations[:trained], combinations.max() + 1)
        is_rare = (holders > 0) & (holders < FEWEST_PERSONS)
        if is_rare.any():
            in_held_out, in_generated = is_rare[combinations[trained:]].reshape(2, -1).sum(1)
            names = "all" if len(columns) == len(codes) else ", ".join(map(str, columns))
            counts.append(Reproductions(names, in_generated, in_held_out))
    return counts


def _may_be_known(name: Any) -> bool:
    """Say whether a column is named for a personal trait or a place."""
    heading = Heading.of(name)
    return heading.is_personal or heading.is_about(PLACES)
