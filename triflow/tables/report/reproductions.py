"""Count the rows that reproduce a combination of values which few training persons have.

Some rows do so by chance, the more the coarser the columns are. Held-out rows show how many.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables.privacy import headings
from triflow.tables.privacy.combinations import is_constant_within, number_rows
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.schema import Schema
from triflow.tables.schema.text import FEWEST_PERSONS


class Reproductions(NamedTuple):
    """How many of the generated rows, and of as many held-out ones, match in these columns."""

    columns: list[Any]
    generated: int
    held_out: int


def count_reproductions(
    schema: Schema,
    training: pd.DataFrame,
    persons: Persons,
    held_out: pd.DataFrame,
    generated: pd.DataFrame,
) -> list[Reproductions]:
    """For whole rows, for what is constant within a person, and for what strangers may know."""
    parts = np.hstack([schema.encode(frame) for frame in (training, held_out, generated)])
    codes = {
        name: number_rows([pd.factorize(part)[0] for part in parts[span]])
        for name, span in schema.parts.items()
    }
    choices = [[*codes], [name for name in codes if _may_be_known(Heading.of(name))]]
    for numbers in persons.numberings:
        choices.append([n for n in codes if is_constant_within(numbers, codes[n][: len(training)])])
    found = []
    for columns in dict.fromkeys(map(tuple, filter(None, choices))):
        combinations = number_rows([codes[name] for name in columns])
        real, theirs, ours = np.split(combinations, np.cumsum([len(training), len(held_out)]))
        holders = persons.count(real, combinations.max() + 1)
        is_rare = (holders > 0) & (holders < FEWEST_PERSONS)
        if is_rare.any():
            found.append(Reproductions([*columns], is_rare[ours].sum(), is_rare[theirs].sum()))
    return found


def _may_be_known(heading: Heading) -> bool:
    return heading.is_personal or heading.is_about(headings.PLACES)
