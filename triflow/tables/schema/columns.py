"""What every kind of fitted column can do, so that no caller has to ask for its kind.

A column encodes each cell as one or more numbers, its *parts* (see ``parts.py``), and decodes them.
The kinds are in ``numbers.py``, ``integers.py``, ``categories.py`` and ``times.py``. Each is a
dataclass whose fields are what a model file holds of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd

from triflow.observed import Readings
from triflow.tables.privacy.persons import Persons

NUMBER, DURATION, FLAG = "number", "duration", "flag"


class Measure(NamedTuple):
    """A column's value in arithmetic, as ``offset + sum(factors[k] * parts[k])``.

    Attributes:
        family: Only columns of one family can be compared. It is ``NUMBER``, ``DURATION``, ``FLAG``
            or, for a time, its clock: whether it is monthly, its zone, and whether it has no date.
        factors: The value of one unit of a part, by the part's index within the column. Times and
            durations are in seconds, and monthly dates in months.
        offset: The value where all parts are zero.
    """

    family: Any
    factors: dict[int, Fraction]
    offset: Fraction = Fraction(0)


class Column(ABC):
    """A fitted column. Each kind overrides only the attributes and methods that apply to it.

    Attributes:
        kind: The name of the kind in a model file.
        name: The column's name in the frame.
        dtype: The pandas dtype that its samples get.
        size: The number of its parts.
        levels: Its categories, in the order of their codes.
        pool: The level that stands for all rare and unseen categories, if there is one.
        sentinels: Placeholder dates, such as 9999-12-31, in microseconds since 1970.
        censored: The share of its fitted cells of which only a range was known.
        noisy: The share that were measured with an error.
    """

    kind: ClassVar[str]
    name: Any
    dtype: str
    size: int = 1
    levels: Sequence[Any] = ()
    pool: str | None = None
    sentinels: Sequence[int] = ()
    censored: float = 0.0
    noisy: float = 0.0

    @abstractmethod
    def encode_exactly(self, cells: pd.Series) -> np.ndarray:
        """Turn n cells into parts ``(size, n)``, without pooling or rounding any of them."""

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Turn n cells into the parts ``(size, n)`` that the model scores them as."""
        return self.encode_exactly(cells)

    def encode_readings(self, readings: Readings) -> Readings:
        """Put the readings ``(n,)`` of censored or noisy cells into the units of its one part."""
        raise inexact_refusal(self.name)

    @abstractmethod
    def decode(self, parts: np.ndarray) -> pd.Series:
        """Turn parts ``(size, n)`` into n cells of the column's dtype."""

    def positions(self, cells: pd.Series) -> np.ndarray:
        """Place n cells on a line ``(n,)``: as numbers, as codes, or as microseconds for times."""
        return self.encode(cells)[0] / self.unit

    def disguised(
        self, parts: np.ndarray, persons: Persons, rng: np.random.Generator
    ) -> np.ndarray:
        """Replace categories of very few persons in parts ``(size, n)`` (``privacy/pools.py``)."""
        return parts

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """Give the kind and the support for a summary, or "" where the margin has the support."""

    @property
    def is_categorical(self) -> bool:
        return self.kind == "category"

    @property
    def is_continuous(self) -> bool:
        """Whether it holds numbers that are not rounded."""
        return False

    @property
    def is_numeric(self) -> bool:
        """Whether its values are numbers that float64 holds. Booleans and durations count."""
        return False

    @property
    def holds_times(self) -> bool:
        """Whether its values are times or durations, which are counted in microseconds."""
        return False

    @property
    def unit(self) -> int:
        """The value of the part where the cell is 1, such as 100 for two decimals."""
        return 1

    @property
    def pool_code(self) -> int | None:
        return None if self.pool is None else self.levels.index(self.pool)

    @property
    def measure(self) -> Measure | None:
        """How it takes part in arithmetic, if it can."""
        return None

    @property
    def hints(self) -> dict[str, Any]:
        """How to read this column from a file, as fields of a ``ColumnHint``."""
        return {"content": "numbers"}


def inexact_refusal(name: Any) -> TypeError:
    """Give the error for limits or noise on a column that cannot have them."""
    return TypeError(
        f"column {name!r} cannot have limits or noise, which need durations or numbers of up to 15 "
        "digits; give them by column, as in high={'dose': 0.5}, and write a date as a duration"
    )
