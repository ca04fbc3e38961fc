"""Made-up values, by Faker, in place of the identifiers that a model leaves out."""

import itertools
import re
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables import dtypes
from triflow.tables.io.text import matches
from triflow.tables.privacy import identifiers
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.persons import FEWEST_PERSONS

_LOOKED_AT = 2000
_TRIES = 20  # for a value that is new; then the values get one more digit
_CLASSES = {
    "9": string.digits,
    "1": string.digits[1:],
    "A": string.ascii_uppercase,
    "a": string.ascii_lowercase,
    "F": "0123456789ABCDEF",
    "f": "0123456789abcdef",
}
_BY_FORM = {
    "uuid4": r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}",
    "ipv4_private": r"\d{1,3}(?:\.\d{1,3}){3}",
    "safe_email": r"\S+@\S+\.\w+",
}
_PROVIDERS = {*_BY_FORM, "street_address", "first_name", "last_name", "user_name", "sentence"}
_SHARED_BY_STRANGERS = {"first_name", "last_name", "sentence"}


@dataclass(frozen=True)
class Likeness:
    """What a model keeps of an identifier: its form, and none of its values.

    Attributes:
        place: Among the table's columns.
        maker: "count", "shape", "full name", or one of Faker's providers.
        prefix: The letters and marks that all values begin with.
        shape: What follows: a character of ``_CLASSES`` for any of its class, or a mark.
        repeats: The share of the values that an earlier row has too.
    """

    name: Any
    dtype: str
    arrow_type: str | None
    place: int
    maker: str
    prefix: str
    shape: str
    repeats: float
    missing: float

    @classmethod
    def of(cls, name: Any, frame: pd.DataFrame, reason: str) -> "Likeness":
        cells = dtypes.plain(frame[name])
        distinct = pd.Series(np.asarray(cells.dropna().unique(), dtype=object))
        stored = str(cells.dtype), dtypes.arrow_type_of(frame[name]), frame.columns.get_loc(name)
        if pd.api.types.infer_dtype(distinct).startswith(("date", "time")):
            # A user's key of the groups can be a date, of which there may be too few.
            distinct, stored = pd.Series(range(len(distinct))), ("Int64", None, stored[2])
        shares = 1 - len(distinct) / cells.count(), cells.isna().mean()
        # Rounded up, so that none is lost, and no count of rows shows.
        rounded = (float(np.ceil(100 * share) / 100) for share in shares)
        return cls(name, *stored, *_form(name, distinct, reason), *rounded)


def _form(name: Any, distinct: pd.Series, reason: str) -> tuple[str, str, str]:
    if pd.api.types.infer_dtype(distinct) not in ("string", "mixed", "mixed-integer"):
        whole = distinct.map(int)
        if whole.max() - whole.min() < 2 * len(whole) and whole.min() <= 1:
            return "count", "", ""
        return (
            "shape",
            "",
            "1" + "9" * (len(str(abs(whole.sort_values().iloc[len(whole) // 2]))) - 1),
        )
    values = distinct[:_LOOKED_AT].map(str).astype(object)
    for provider, pattern in _BY_FORM.items():
        if matches(values, pattern).mean() > 0.3:
            return provider, "", ""
    spaced = values.str.contains(" ").mean() > 0.5
    if reason == identifiers.NAMES:
        family = any(re.match("last|sur|fam", word) for word in Heading.of(name).words)
        return "full name" if spaced else "last_name" if family else "first_name", "", ""
    if reason == identifiers.STREETS:
        return "street_address", "", ""
    alike = itertools.takewhile(
        lambda pair: pair[0] == pair[1], zip(values.min(), values.max(), strict=False)
    )
    shared = "".join(own for own, _ in alike) * (len(values) >= FEWEST_PERSONS)
    prefix = shared[: len(shared.rstrip(string.ascii_letters)) if spaced else None]
    prefix = re.split(r"(?<!\+)(?<!\+\d)\d", prefix)[0]  # no digits but a country's
    rest = values.str[len(prefix) :]
    if matches(rest, r"(?i)[\da-f:-]{8,}").all() and rest.str.contains("(?i)[a-f]").mean() > 0.5:
        shapes = rest.str.replace(
            r"\w", "f" if rest.str.contains("[a-f]").any() else "F", regex=True
        )
    else:
        shapes = rest.map(lambda value: "".join(map(_class_of, value)))
    counts = shapes.value_counts()
    if counts.iloc[0] >= 0.2 * len(values) and re.search("[9fF]", counts.index[0]):
        shape = counts.index[0]
        padded = rest.str.startswith("0").any()
        return "shape", prefix, re.sub("^9", "9" if padded else "1", shape)
    return "sentence" if spaced else "user_name", "", ""


def _class_of(character: str) -> str:
    if character.isalnum():
        return "9" if character.isdigit() else "A" if character.isupper() else "a"
    return character


class Maker:
    """Makes the values of one sample, which may come in pieces."""

    def __init__(self, likenesses: list[Likeness], seed: int) -> None:
        from faker import Faker  # slow to import

        self.likenesses, self.faker = likenesses, Faker(use_weighting=False)
        self.faker.seed_instance(seed)
        self.seen: dict[Any, set[Any]] = {own.name: set() for own in likenesses}
        self.extra = dict.fromkeys(self.seen, 0)

    def added_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows, with a column for each identifier in its old place."""
        rows = rows.copy()
        for own in sorted(self.likenesses, key=lambda own: own.place):
            cells = pd.Series(self._column(own, len(rows)), rows.index, dtype=object)
            try:
                cells = cells.astype(own.dtype)
                cells = dtypes.as_arrow(cells, own.arrow_type) if own.arrow_type else cells
            except (OverflowError, TypeError, ValueError) as error:
                raise ValueError(
                    f"column {own.name!r} has no room for so many new values in its dtype "
                    f"{own.dtype}; draw fewer rows"
                ) from error
            rows.insert(min(own.place, rows.shape[1]), own.name, cells)
        return rows

    def _column(self, own: Likeness, count: int) -> list[Any]:
        random, make = self.faker.random, self._maker(own)
        cells: list[Any] = []
        for _ in range(count):
            if random.random() < own.missing:
                cells.append(None)
            else:
                cells.append(self._new(own, make))
        return cells

    def _new(self, own: Likeness, make: Callable[[], str]) -> Any:
        seen = self.seen[own.name]
        while True:
            for _ in range(_TRIES):
                text, digits = make(), self.faker.numerify("#" * self.extra[own.name])
                text = text.replace("@", digits + "@") if "@" in text else text + digits
                # A key that came twice would make one person of two unrelated rows.
                if text not in seen or (own.repeats and own.maker in _SHARED_BY_STRANGERS):
                    seen.add(text)
                    return int(text) if pd.api.types.is_numeric_dtype(own.dtype) else text
            self.extra[own.name] += 1

    def _maker(self, own: Likeness) -> Callable[[], str]:
        faker, choose = self.faker, self.faker.random.choice
        makers: dict[str, Callable[[], str]] = {
            "count": lambda: str(len(self.seen[own.name]) + 1),
            "shape": lambda: own.prefix + "".join(choose(_CLASSES.get(c, c)) for c in own.shape),
            "full name": lambda: f"{faker.first_name()} {faker.last_name()}",
        }
        # A model file names the provider, and must not reach any other method.
        return (makers | {name: getattr(faker, name) for name in _PROVIDERS})[own.maker]
