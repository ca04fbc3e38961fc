"""Count persons instead of rows, since one person may have many.

Every privacy rule has the form "keep nothing that fewer than ``FEWEST_PERSONS`` hold". The search
in ``people.py`` gives a ``Persons``, with which the schema, the margins and the rules do the count.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pandas as pd

from triflow.rows import first_repeats
from triflow.tables.privacy.codes import count_distinct

FEWEST_PERSONS = 5  # What fewer persons hold could point to one of them.
# If persons have at most this many distinct values on average, the column describes the person.
_VALUES_OF_A_TRAIT = 1.5

_Values = TypeVar("_Values", np.ndarray, pd.Series)


@dataclass(frozen=True)
class Persons:
    """The person behind each row. Without any numbering, no two rows are the same person's.

    Attributes:
        numberings: Each has a person's number for each row ``(n,)``. A table of patients and
            doctors has two, and each count is the smaller of the two.

    Examples:
        >>> persons = Persons((np.array([0, 0, 0, 1]),))
        >>> persons.count(np.array([0, 0, 1, 1]), 2).tolist()
        [1, 2]
    """

    numberings: tuple[np.ndarray, ...] = ()

    def take(self, rows: np.ndarray) -> "Persons":
        """Give the persons of the rows that a mask or an index selects."""
        return Persons(tuple(numbers[rows] for numbers in self.numberings))

    def numbers(self, rows: int) -> np.ndarray:
        """Give the numbering ``(rows,)`` with the fewest persons."""
        return min(self.numberings, key=np.max, default=np.arange(rows))

    def count(self, codes: np.ndarray, size: int) -> np.ndarray:
        """Count the persons ``(size,)`` who hold each code. A code below zero is nobody's."""
        present = codes >= 0
        codes = codes[present]
        counts = np.bincount(codes, minlength=size)
        for numbers in self.numberings:
            pairs = pd.unique(numbers[present] * size + codes)
            counts = np.minimum(counts, np.bincount(pairs % size, minlength=size))
        return counts

    def count_among(self, marked: np.ndarray) -> int:
        """Count the persons who have one of the rows that the mask ``(n,)`` marks."""
        return self.count(np.where(marked, 0, -1), 1).item()

    def count_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the distinct values in ascending order, and how many persons hold each."""
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct, self.count(codes, len(distinct))

    def weights(self, values: np.ndarray | pd.Series, weights: np.ndarray) -> np.ndarray:
        """Move the weights ``(n,)`` of a person's repeats of a value onto the first such row.

        The rows that keep a weight can then be counted as if they were persons. Repeats of a value
        that many persons hold keep their weights, unless the column describes the person, as a
        height does.
        """
        if not self.numberings:
            return weights
        rows = len(values)
        codes, _ = pd.factorize(values, use_na_sentinel=False)
        is_rare = self.count(codes, count_distinct(codes))[codes] < FEWEST_PERSONS
        for numbers in self.numberings:
            first_rows = first_repeats(codes, numbers)
            is_trait = len(pd.unique(first_rows)) <= _VALUES_OF_A_TRAIT * len(pd.unique(numbers))
            receivers = np.where(is_rare | is_trait, first_rows, np.arange(rows))
            weights = np.bincount(receivers, weights, rows)
        return weights

    def without_repeats(self, values: _Values) -> _Values:
        """Drop the repeats of a value by one person, as far as ``weights`` merges them."""
        return values[self.weights(values, np.ones(len(values))) > 0]
