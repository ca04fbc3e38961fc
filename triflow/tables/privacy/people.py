"""Find out which rows of a table are one person's, and which columns identify people.

``find_people`` is the first step of a fit, and the later steps count persons by its result. It goes
by the user's ``groups``, then by key columns (``keys.py``), and then by repeated combinations of
values (``keyless.py``). A *numbering* ``(n,)`` gives the same number to the rows that one of these
links.
"""

import functools
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from triflow.tables import dtypes
from triflow.tables.privacy import headings
from triflow.tables.privacy.codes import as_numbering, count_distinct, count_repeats, decides
from triflow.tables.privacy.combinations import Combination
from triflow.tables.privacy.identifiers import UNKNOWN_KEY
from triflow.tables.privacy.keyless import combinations_of_people
from triflow.tables.privacy.keys import fixes_a_trait, identifying_columns, links_rows
from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons
from triflow.tables.privacy.profiles import Profile

GROUP_KEY = "the key of the groups"  # The reason for leaving out the column that ``groups`` names.
_MANY_PERSONS = 10  # Fewer are more likely the doctors than the patients.
_LARGEST_GROUP = 0.3  # A group with a larger share of the rows would leave too little to split.
_WORTH_A_WARNING = 0.05  # If a smaller share of the rows are repeats, the model hardly changes.


@dataclass(frozen=True)
class People:
    """What is known of the people in a table of n rows.

    Attributes:
        reasons: Why each identifying column is one, such as "e-mail addresses".
        persons: The person behind each row.
        groups: A number ``(n,)`` for each set of rows that any key or combination links, or None if
            there are no links. A group stays on one side of a split.
        combinations: The repeated combinations of values that link rows which no key links.
    """

    reasons: dict[Any, str]
    persons: Persons
    groups: np.ndarray | None
    combinations: list[Combination]

    def check_enough(self) -> None:
        """Refuse a table of so few persons that any model of it would reveal them."""
        count = min(map(count_distinct, self.persons.numberings), default=FEWEST_PERSONS)
        if count < FEWEST_PERSONS:
            raise ValueError(
                f"the rows seem to be those of only {count} persons, whom a model cannot hide; "
                "to fit them all the same, pass groups=False (--no-groups)"
            )

    def warn_of_guesses(self) -> None:
        """Warn of each combination that was taken for persons, unless it links only a few rows."""
        for combination in self.combinations:
            _, sizes = combination.repeated()
            repeated_share = count_repeats(combination.numbers) / len(combination.numbers)
            if sizes.max() >= FEWEST_PERSONS or repeated_share > _WORTH_A_WARNING:
                names = [trait.name for trait in combination.traits]
                warnings.warn(
                    f"{sizes.sum():,} rows repeat {len(sizes):,} combinations of the columns "
                    f"{names[:8]}, and are taken for so many persons' rows, whose values are not "
                    "kept. If they are about things, pass groups=False (--no-groups); or say "
                    "whose each row is with groups= (--groups)",
                    stacklevel=2,
                )


def find_people(
    frame: pd.DataFrame | Mapping[Any, pd.Series],
    declared: Collection[Any] = (),
    groups: np.ndarray | None = None,
) -> People:
    """Search a table of n rows for its people.

    Args:
        frame: The columns by name. Their rows go together by position.
        declared: The names of columns that are modelled whatever they hold, and are not keys.
        groups: The user's code ``(n,)`` for each row's person, or -1. If every row has one, no
            other persons are sought.

    Examples:
        >>> visits = pd.DataFrame({"patient_id": np.arange(40) // 2, "pulse": np.arange(40) % 7})
        >>> people = find_people(visits)
        >>> people.reasons, people.groups[:4].tolist()
        ({'patient_id': "a person's key"}, [0, 0, 1, 1])
    """
    columns = [Profile(name, dtypes.plain(cells)) for name, cells in frame.items()]
    columns = [column for column in columns if dtypes.is_flat(column.cells)]
    traits = [column for column in columns if column.heading.has(headings.TRAITS)]
    reasons = identifying_columns(columns, traits)

    numberings, by_keys, combinations = [], [], []
    if groups is not None and count_repeats(given := as_numbering(groups)):
        numberings.append(given)
    if groups is None or groups.min() < 0:
        declared_columns = {column for column in columns if column.name in declared}
        left_out = reasons.keys() - declared_columns
        keys = [key for key in reasons if key in left_out and links_rows(key) and key.distinct > 1]
        # The key likeliest to be the persons' comes first: one of known meaning, with many values.
        keys.sort(key=lambda key: (reasons[key] == UNKNOWN_KEY, -key.distinct))
        by_keys = [as_numbering(key.codes) for key in keys]
        numberings += _person_numberings(by_keys, traits)

        modelled = [column for column in columns if column not in left_out]
        # A combination adds nothing if it links only rows that are linked already.
        combinations = [
            combination
            for combination in combinations_of_people(modelled, declared_columns - reasons.keys())
            if not any(decides(combination.numbers, numbers) for numbers in numberings)
        ]
        numberings += [combination.numbers for combination in combinations]

    links = [*numberings, *by_keys]
    return People(
        reasons={column.name: reason for column, reason in reasons.items()},
        persons=Persons(tuple(numberings)),
        groups=functools.reduce(_join, links) if links else None,
        combinations=combinations,
    )


def _person_numberings(
    by_keys: Sequence[np.ndarray], traits: Sequence[Profile]
) -> list[np.ndarray]:
    """Select the keys' numberings that stand for persons. The likeliest must come first.

    A numbering needs two of three signs: it is the first, it has many values, or its rows agree in
    a trait such as sex.
    """
    numberings = []
    for rank, numbers in enumerate(by_keys):
        signs = rank == 0, count_distinct(numbers) >= _MANY_PERSONS, fixes_a_trait(numbers, traits)
        if sum(signs) >= 2:
            numberings.append(numbers)
    return numberings


def _join(groups: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Merge the groups ``(n,)`` that share a number, unless one would then be too large.

    That happens with a doctor whom all patients see.
    """
    # Each row is an edge from its group to its number.
    rows = len(groups)
    graph = coo_array((np.ones(rows), (groups, rows + numbers)), shape=(2 * rows,) * 2)
    _, components = connected_components(graph, directed=False)
    joined, _ = pd.factorize(components[groups])
    return joined if np.bincount(joined).max() <= _LARGEST_GROUP * rows else groups
