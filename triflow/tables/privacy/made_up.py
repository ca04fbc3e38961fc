"""Make up values, with Faker, in place of the identifiers that a model leaves out.

At the fit, the schema records a ``Likeness`` of each such column: its form, and none of its values.
``sample(identifiers=True)`` then lets a ``Maker`` fill the columns from those records alone.
"""

import os.path
import re
import string
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables import dtypes
from triflow.tables.io.text import matches
from triflow.tables.privacy import identifiers
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.identifiers import MAJORITY, MINORITY, MOST_EXAMINED
from triflow.tables.privacy.persons import FEWEST_PERSONS

_TRIES = 20  # After so many duplicates in a row, a column's values get one more digit.
_COMMON_SHAPE = 0.2  # If no shape has this share of the values, they are words, not codes.

# A *shape* is a template, such as "AA-199". Each of these characters stands for any of its class.
_CLASSES = {
    "9": string.digits,
    "1": string.digits[1:],
    "A": string.ascii_uppercase,
    "a": string.ascii_lowercase,
    "F": "0123456789ABCDEF",
    "f": "0123456789abcdef",
}
_PROVIDERS_BY_PATTERN = {
    "uuid4": r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    "ipv4_private": r"\d{1,3}(?:\.\d{1,3}){3}",
    "safe_email": r"\S+@\S+\.\w+",
}
# Different persons can have the same value from these providers, so their values may repeat.
_SHARED_BY_STRANGERS = {"first_name", "last_name", "sentence"}
_PROVIDERS = {*_PROVIDERS_BY_PATTERN, *_SHARED_BY_STRANGERS, "street_address", "user_name"}


@dataclass(frozen=True)
class Likeness:
    """What a model keeps of an identifier.

    Attributes:
        name: The column's name.
        dtype: Its pandas dtype.
        arrow_type: Its Arrow type, if it had one, as ``dtypes.arrow_type_of`` writes it.
        place: Its position among the table's columns.
        repeats: The share of its values that an earlier row has too.
        missing: The share of its cells that are missing.
        maker: "count", "shape", "full name", or the name of one of Faker's providers.
        prefix: For a shape, the letters and punctuation that all values begin with.
        shape: What follows the prefix: characters of ``_CLASSES``, and punctuation.

    Examples:
        >>> rings = pd.DataFrame({"ring": [f"PAL-{number}" for number in range(100, 900, 7)]})
        >>> likeness = Likeness.of("ring", rings, "an identifier")
        >>> likeness.prefix, likeness.shape
        ('PAL-', '199')
    """

    name: Any
    dtype: str
    arrow_type: str | None
    place: int
    repeats: float
    missing: float
    maker: str
    prefix: str = ""
    shape: str = ""

    @classmethod
    def of(cls, name: Any, frame: pd.DataFrame, reason: str) -> "Likeness":
        """Describe the frame's column of this name, which is left out for this reason."""
        original = frame[name]
        cells = dtypes.plain(original)
        dtype, arrow_type = str(cells.dtype), dtypes.arrow_type_of(original)
        values = pd.Series(np.asarray(cells.dropna().unique(), dtype=object))
        content = types.infer_dtype(values)
        if content.startswith(("date", "time")):
            # The user's ``groups`` can be dates. New ones could run out, so a count replaces them.
            dtype, arrow_type, form = "Int64", None, {"maker": "count"}
        elif content in identifiers.TEXT_CONTENT:
            form = _form_of_text(name, values[:MOST_EXAMINED].map(str).astype(object), reason)
        else:
            form = _form_of_numbers(sorted(map(int, values)))

        shares = np.array([1 - len(values) / cells.count(), cells.isna().mean()])
        # They are rounded up, so that a small share is not lost, and no count of rows shows.
        repeats, missing = (np.ceil(100 * shares) / 100).tolist()
        return cls(name, dtype, arrow_type, frame.columns.get_loc(name), repeats, missing, **form)


def _form_of_numbers(ascending: list[int]) -> dict[str, str]:
    """Give the fields of a ``Likeness`` for row numbers, or for numbers of the median length."""
    least, count = ascending[0], len(ascending)
    if least <= 1 and ascending[-1] - least < 2 * count:
        return {"maker": "count"}
    digits = len(str(abs(ascending[count // 2])))
    return {"maker": "shape", "shape": "1".ljust(digits, "9")}


def _form_of_text(name: Any, values: pd.Series, reason: str) -> dict[str, str]:
    """Give the fields of a ``Likeness`` that say how to make text like these distinct values."""
    for provider, pattern in _PROVIDERS_BY_PATTERN.items():
        if matches(values, pattern).mean() > MINORITY:
            return {"maker": provider}
    has_spaces = values.str.contains(" ").mean() > MAJORITY
    if reason == identifiers.STREETS:
        return {"maker": "street_address"}
    if reason == identifiers.NAMES:
        if has_spaces:
            return {"maker": "full name"}
        is_family = any(word.startswith(("last", "sur", "fam")) for word in Heading.of(name).words)
        return {"maker": "last_name" if is_family else "first_name"}

    prefix = _harmless_prefix(values, has_spaces)
    endings = values.str.removeprefix(prefix)
    shapes = _shapes_of(endings).value_counts(normalize=True)
    shape = shapes.idxmax()
    if shapes.max() < _COMMON_SHAPE or not re.search("[9fF]", shape):
        return {"maker": "sentence" if has_spaces else "user_name"}
    if not endings.str.startswith("0").any():
        shape = re.sub("^9", "1", shape)
    return {"maker": "shape", "prefix": prefix, "shape": shape}


def _harmless_prefix(values: pd.Series, has_spaces: bool) -> str:
    """Find the text that all values begin with, as far as it says nothing about a person."""
    if len(values) < FEWEST_PERSONS:
        return ""
    prefix = os.path.commonprefix([*values])  # noqa: RUF071, since these are no paths
    if has_spaces:  # The prefix must not end within a word.
        prefix = prefix.rstrip(string.ascii_letters)
    # Digits are dropped, but for those of a country's dialling code.
    return re.split(r"(?<!\+)(?<!\+\d)\d", prefix)[0]


def _shapes_of(values: pd.Series) -> pd.Series:
    """Replace each letter and each digit by the character that stands for its class."""
    may_be_hexadecimal = matches(values, r"(?i)[\da-f:-]{8,}").all()
    if may_be_hexadecimal and values.str.contains("(?i)[a-f]").mean() > MAJORITY:
        digit = "f" if values.str.contains("[a-f]").any() else "F"
        return values.str.replace(r"\w", digit, regex=True)
    return values.map(lambda value: "".join(map(_class_of, value)))


def _class_of(character: str) -> str:
    if character.isdigit():
        return "9"
    if character.isalnum():
        return "A" if character.isupper() else "a"
    return character


class Maker:
    """Makes up the identifiers of one sample. It remembers them, so the rows may come in pieces."""

    def __init__(self, likenesses: Sequence[Likeness], seed: int) -> None:
        from faker import Faker  # It is slow to import.

        self.likenesses = sorted(likenesses, key=lambda likeness: likeness.place)
        self.faker = Faker(use_weighting=False)
        self.faker.seed_instance(seed)
        self.used: dict[Likeness, set[str]] = defaultdict(set)
        self.extra_digits: Counter[Likeness] = Counter()

    def added_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Give a copy of the rows with a column for each identifier, where the table had it."""
        rows = rows.copy()
        for likeness in self.likenesses:
            cells = pd.Series([self._cell(likeness) for _ in rows.index], rows.index, dtype=object)
            try:
                cells = dtypes.as_arrow(cells.astype(likeness.dtype), likeness.arrow_type)
            except (OverflowError, TypeError, ValueError) as error:
                raise ValueError(
                    f"column {likeness.name!r} has no room for so many new values in its dtype "
                    f"{likeness.dtype}; draw fewer rows"
                ) from error
            rows.insert(min(likeness.place, rows.columns.size), likeness.name, cells)
        return rows

    def _cell(self, likeness: Likeness) -> str | int | None:
        """Make a cell that is new, since a key that came twice would make one person of two."""
        if self.faker.random.random() < likeness.missing:
            return None
        used = self.used[likeness]
        may_repeat = likeness.repeats and likeness.maker in _SHARED_BY_STRANGERS
        while True:
            for _ in range(_TRIES):
                # In an e-mail address, further digits go before the domain.
                stem, at, domain = self._text(likeness).partition("@")
                digits = self.faker.numerify("#" * self.extra_digits[likeness])
                text = f"{stem}{digits}{at}{domain}"
                if may_repeat or text not in used:
                    used.add(text)
                    return int(text) if types.is_numeric_dtype(likeness.dtype) else text
            self.extra_digits[likeness] += 1

    def _text(self, likeness: Likeness) -> str:
        faker = self.faker
        match likeness.maker:
            case "count":
                return str(len(self.used[likeness]) + 1)
            case "shape":
                drawn = (faker.random.choice(_CLASSES.get(mark, mark)) for mark in likeness.shape)
                return likeness.prefix + "".join(drawn)
            case "full name":
                return f"{faker.first_name()} {faker.last_name()}"
            # A model file names the provider, and must not reach any other method.
            case provider if provider in _PROVIDERS:
                return getattr(faker, provider)()
        raise ValueError(f"the model names {likeness.maker!r}, which is no maker of identifiers")
