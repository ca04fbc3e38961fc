"""Count persons where a table has rows: the measure of every rule that protects people."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from triflow.rows import first_repeats

FEWEST_PERSONS = 5  # What fewer persons hold could point to one of them.
_NEARLY_CONSTANT = 1.5  # values for each person, in a column that describes the person


@dataclass(frozen=True)
class Persons:
    """Whose each row is. Without ``numberings``, each is another person's.

    A numbering has a person's number for each row. A table of patients and doctors has two, and the
    smaller count holds.
    """

    numberings: tuple[np.ndarray, ...] = ()

    def take(self, rows: np.ndarray) -> "Persons":
        return Persons(tuple(numbers[rows] for numbers in self.numberings))

    def numbers(self, rows: int) -> np.ndarray:
        """The numbering with the fewest persons."""
        return min(self.numberings, key=np.max, default=np.arange(rows))

    def count(self, codes: np.ndarray, size: int) -> np.ndarray:
        """How many persons hold each of ``size`` codes. A code below zero is nobody's."""
        counts = np.bincount(codes[codes >= 0], minlength=size)
        for numbers in self.numberings:
            people = numbers.max(initial=0) + 1
            pairs = pd.unique((codes * people + numbers)[codes >= 0])
            counts = np.minimum(counts, np.bincount(pairs // people, minlength=size))
        return counts

    def count_among(self, marked: np.ndarray) -> int:
        """How many persons have one of the marked rows."""
        return int(self.count(np.where(marked, 0, -1), 1)[0])

    def count_values(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The distinct values, ascending, and how many persons hold each."""
        distinct, codes = np.unique(values, return_inverse=True)
        return distinct, self.count(codes, len(distinct))

    def weights(self, values: np.ndarray | pd.Series, weights: np.ndarray) -> np.ndarray:
        """The rows' weights, with those of a person's repeats moved to the first such row.

        The rows that keep a weight can be counted as if they were persons. Repeats of a value that
        many persons hold stay apart, unless the column is about the person, as a height is.
        """
        if not self.numberings:
            return weights
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        is_rare = (self.count(codes, codes.max(initial=0) + 1) < FEWEST_PERSONS)[codes]
        for numbers in self.numberings:
            first_rows = first_repeats(codes, numbers)
            is_constant = len(pd.unique(first_rows)) <= _NEARLY_CONSTANT * len(pd.unique(numbers))
            takers = np.where(is_rare | is_constant, first_rows, np.arange(len(codes)))
            weights = np.bincount(takers, weights, len(codes))
        return weights

    def without_repeats(self, values: np.ndarray | pd.Series) -> np.ndarray | pd.Series:
        """The values of the rows that keep a weight."""
        return values[self.weights(values, np.ones(len(values))) > 0]
