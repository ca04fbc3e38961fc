"""Which rows of a table are one person's: by the user's word, a key, or a combination."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from triflow.tables.privacy.combinations import Combination
from triflow.tables.privacy.identifiers import UNKNOWN_KEY
from triflow.tables.privacy.keyless import combinations_of_people
from triflow.tables.privacy.keys import (
    decides,
    fixes_a_trait,
    identifying_columns,
    is_key_of_people,
    repeats_a_value,
)
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons

GROUP_KEY = "the key of the groups"
_MANY_PERSONS = 10  # fewer are more likely the doctors than the patients
_LARGEST_GROUP = 0.3  # of the rows
_WORTH_A_WARNING = 0.05  # of the rows


@dataclass(frozen=True)
class People:
    """What ``find_people`` found.

    Attributes:
        reasons: What each identifying column looks like.
        persons: Whose each row is.
        groups: A number for each set of rows that any key or combination links, or None if there
            are no links. A group stays on one side of a split.
        combinations: Those that link rows which no key does.
    """

    reasons: dict[Any, str]
    persons: Persons
    groups: np.ndarray | None
    combinations: list[Combination]

    def check_enough(self) -> None:
        """Refuse a table of so few persons that any model of it would be theirs."""
        for numbers in self.persons.numberings:
            if (count := numbers.max() + 1) < FEWEST_PERSONS:
                raise ValueError(
                    f"the rows seem to be those of only {count} persons, whom a model cannot hide; "
                    "to fit them all the same, pass groups=False (--no-groups)"
                )

    def warn_of_guesses(self) -> None:
        """Say which rows were taken for one person's without a key, where that changes much."""
        for traits, numbers in self.combinations:
            sizes = np.bincount(numbers)
            repeats = 1 - len(sizes) / len(numbers)
            if sizes.max() >= FEWEST_PERSONS or repeats > _WORTH_A_WARNING:
                warnings.warn(
                    f"{sizes[sizes > 1].sum():,} rows repeat {(sizes > 1).sum():,} combinations of "
                    f"the columns {traits[:8]}, and are taken for so many persons' rows, whose "
                    "values are not kept. If they are about things, pass groups=False "
                    "(--no-groups); or say whose each row is with groups= (--groups)",
                    stacklevel=6,
                )


def find_people(
    frame: pd.DataFrame, kept: Collection[Any] = (), groups: np.ndarray | None = None
) -> People:
    """``kept`` are the columns that are modelled whatever they hold, so they group no rows.

    ``groups`` has the user's code for each row's person, or -1. If every row has one, no others are
    sought.
    """
    codes = {name: pd.factorize(cells)[0] for name, cells in frame.items()}
    reasons = identifying_columns(frame, codes)
    numberings = [_linked([groups])] if groups is not None and repeats_a_value(groups) else []
    if groups is not None and groups.min() >= 0:
        return People(reasons, Persons(tuple(numberings)), next(iter(numberings), None), [])

    keys = [name for name in reasons if is_key_of_people(name, codes[name])]
    keys = [key for key in keys if key not in kept and codes[key].max() > 0]
    keys.sort(key=lambda key: (reasons[key] == UNKNOWN_KEY, -codes[key].max()))
    by_keys = [_linked([codes[key]]) for key in keys]
    for place, numbers in enumerate(by_keys):
        # A key is of persons if it is the finest, has many values or fixes a trait: two of those.
        signs = place == 0, numbers.max() + 1 >= _MANY_PERSONS, fixes_a_trait(numbers, codes)
        if sum(signs) >= 2:
            numberings.append(numbers)
    modelled = frame.drop(columns=[name for name in reasons if name not in kept])
    found = combinations_of_people(modelled, [name for name in kept if name not in reasons])
    found = [new for new in found if not any(decides(new.numbers, n) for n in numberings)]
    numberings += [combination.numbers for combination in found]

    links = [*numberings, *by_keys]
    return People(reasons, Persons(tuple(numberings)), _groups_of(links) if links else None, found)


def _groups_of(links: list[np.ndarray]) -> np.ndarray:
    groups = links[0]
    for numbers in links[1:]:  # a doctor whom all patients see would leave nothing to split
        joined = _linked([groups, numbers])
        groups = joined if np.bincount(joined).max() <= _LARGEST_GROUP * len(groups) else groups
    return groups


def _linked(keys: list[np.ndarray]) -> np.ndarray:
    """A number for each set of rows that shared codes connect. A missing code connects none."""
    count = len(keys[0])
    rows = np.concatenate([np.flatnonzero(key >= 0) for key in keys])
    nodes = np.concatenate([key[key >= 0] + count * place for place, key in enumerate(keys, 1)])
    size = count * (len(keys) + 1)
    graph = coo_array((np.ones(len(rows)), (rows, nodes)), (size, size))
    return pd.factorize(connected_components(graph, directed=False)[1][:count])[0]
