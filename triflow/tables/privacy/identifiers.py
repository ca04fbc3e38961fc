"""Whether one column identifies people, by its name and by its values."""

import functools
import importlib
import pkgutil
import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import dates, text
from triflow.tables.privacy import headings
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.persons import FEWEST_PERSONS

PERSON_KEY, NAMES, NUMBERS = "a person's key", "personal names", "phone or account numbers"
STREETS = "street addresses"
# Nothing says whose these are, so they may be people's.
UNKNOWN_KEY = "an identifier"
MANY = 20  # values; a key of unknown meaning with no more is taken for a list of codes
_LOOKED_AT = 2000

_EMAIL = r"[\w.+-]@[\w-]+\.\w"
_NUMBERS = "|".join(
    [
        r"(?:\+|\(\+?)\d[\d ()./-]{7,20}\d(?: ?(?:x|ext\.?) ?\d+)?",  # with a country or area code
        r"0(?:[ ./-]?\d){8,14}(?:x\d+)?",
        r"(?:\d{1,5}[ .-]){2,4}(?!\d*(?:00|99)$)\d{4}(?:x\d+)?",  # in groups; not a range of prices
        r"\d{3}-(?!\d*(?:00|99)$)\d{4}",
        r"[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}",  # an IBAN
        r"(?:\d{2,3}\.)(?:\d{1,3}\.){2}\d{1,3}",  # an IP address
        r"(?:[\da-fA-F]{1,4}[:-]){5,7}[\da-fA-F]{1,4}",  # the same in version 6, or a MAC address
        r"[*xX•][*xX• -]{3,}\d{4}",  # a masked card
    ]
)
_STREETS = (
    r"(?i)^\d{1,6}\w?,? .*\b(?:street|st|road|rd|avenue|ave|lane|ln|drive|dr|way|boulevard|blvd|"
    r"court|ct|place|pl|close|terrace|square|highway|apt|suite|rue|allée|chemin)\b"
    r"|(?:stra(?:ß|ss)e|str\.|weg|gasse|platz|allee|straat|laan|gatan|vej) \d"
    r"|^(?:via|calle|rua|avenida|ul\.) \D+\d|\bp\.? ?o\.? box \d|, [a-z]{2} \d{5}$"
)
_HASH = r"(?i)(?=.*[a-f])(?=.*\d)[\da-f-]{8,128}"
_TITLES = {"mr", "mrs", "ms", "miss", "dr", "prof", "herr", "frau"}


def identifies(name: Any, cells: pd.Series) -> str | None:
    """What the column looks like, if it may identify people. ``cells`` has no missing ones."""
    values = pd.Series(np.asarray(cells.unique(), dtype=object)[:_LOOKED_AT], dtype=object)
    content, heading = types.infer_dtype(values), Heading.of(name)
    if content in ("integer", "floating", "mixed-integer-float", "decimal"):
        whole = np.isfinite(values.astype(float)).all() and not (values % 1).any()
        return _of_numbers(heading, [int(value) for value in values]) if whole else None
    if content not in ("string", "mixed", "mixed-integer"):
        return None
    counts = cells.astype(str).value_counts()
    words = pd.Series(counts.index, dtype=object).str[:200]
    addresses = words.str.contains(_EMAIL).to_numpy(bool)
    if addresses.mean() >= 0.3 or (counts[addresses] >= FEWEST_PERSONS).any():
        return "e-mail addresses"
    words = words[:_LOOKED_AT].map(text.canonical)
    dated = (
        dates.is_date(words).mean() > 0.8
        or dates.compact_format(words)
        or dates.resembles_dates(words)
    )
    return None if dated else _of_text(heading, words)


def _of_text(heading: Heading, values: pd.Series) -> str | None:
    if heading.is_about(headings.GOODS):
        return None
    many, place = len(values) > MANY, heading.is_about(headings.PLACES)
    if text.matches(values, _NUMBERS).mean() >= 0.3 and not place:
        return NUMBERS
    digits = values[text.matches(values, r"\d+")]
    if len(digits) > 0.8 * len(values) and (found := _of_numbers(heading, [*map(int, digits)])):
        return found
    if values.str.contains(_STREETS).mean() >= 0.3 and not place:
        return STREETS
    person = heading.subject in headings.PEOPLE
    if heading.subject in headings.PERSONAL_NAMES or (
        not place and _are_names(values, expected=person or heading.key == "name")
    ):
        return NAMES
    numbered = values.str.extract(r"^([^\W\d_]+)[\W_]*\d+$")[0].str.lower()
    if numbered.isin(headings.PEOPLE).mean() > 0.5:  # as in "patient 17"
        return PERSON_KEY
    if person and (heading.key not in ("", "code") or many or numbered.notna().mean() > 0.5):
        return PERSON_KEY
    long = values.str.contains(r"\d{3}").mean() > 0.5
    contact = heading.subject in headings.CONTACTS and (many or long or heading.key == "name")
    if contact or (long and (person or (heading.subject in headings.PERSONAL and heading.key))):
        return PERSON_KEY
    if not many or heading.is_about(headings.THINGS | headings.TIMES):
        return None
    coded = long and values.str.len().value_counts(normalize=True).iloc[0] > 0.9
    coded = coded and text.matches(values, r"[\w#/-]+").mean() > 0.9
    keyed = heading.key in headings.OPAQUE_KEYS or heading.words == ("name",)
    # User names, number plates and addresses in any language mix digits with ever new letters.
    letters = values[values.str.contains(r"\d")].str.replace(r"[\W\d_]", "", regex=True)
    mixed = len(letters) > 0.25 * len(values) and letters[
        letters.str.len() > 1
    ].nunique() > 0.7 * len(letters)
    return (
        UNKNOWN_KEY if keyed or coded or mixed or text.matches(values, _HASH).mean() > 0.9 else None
    )


def _of_numbers(heading: Heading, values: list[int]) -> str | None:
    """For distinct whole numbers."""
    written = pd.Series([str(abs(value)) for value in values], dtype=object)
    lengths, many = written.str.len(), len(values) > MANY
    if heading.is_about(headings.GOODS):
        return None
    if heading.key and heading.subject in headings.PEOPLE | headings.PERSONAL | headings.CONTACTS:
        few_codes = not many and lengths.max() < 3 and heading.subject not in headings.PEOPLE
        return None if few_codes else PERSON_KEY
    if heading.key in headings.OPAQUE_KEYS and not heading.is_about(
        headings.THINGS | headings.TIMES
    ):
        return UNKNOWN_KEY if many else None
    if heading.has(headings.MEASURES | headings.TIMES) or dates.compact_format(written):
        return None
    if heading.subject in headings.PEOPLE and (len(values) >= 5 or lengths.max() > 2):
        return PERSON_KEY
    if heading.subject in headings.CONTACTS | {"card"} and lengths.median() >= 4:
        return NUMBERS
    if len(values) < 10 or min(values) < -1 or heading.is_about(headings.THINGS):
        return None
    if lengths.median() >= 13 and written.map(_has_luhn_digit).mean() > 0.9:
        return NUMBERS
    # A measurement of so many digits is round, or varies in length, or is a Unix time.
    alike = lengths.value_counts(normalize=True).iloc[0] > 0.8 and 9 <= lengths.median() <= 15
    unix = lengths.isin([10, 13]).all() and (written.str[:2] <= "20").all()
    sparse = max(values) - min(values) > 1000 * len(values)
    exact = written.str.endswith("00").mean() < 0.5
    return NUMBERS if alike and sparse and exact and not unix else None


def _has_luhn_digit(number: str) -> bool:
    """The check digit of payment cards (ISO/IEC 7812)."""
    digits = [int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(number))]
    return sum(digit - 9 * (digit > 9) for digit in digits) % 10 == 0


def _are_names(values: pd.Series, expected: bool) -> bool:
    """Where the column's name leads one to expect people, less evidence will do."""
    values = values[~values.str.contains(r"\d")] if len(values) > 1 else values[:0]
    if len(values) < 2:
        return False
    given, family = _known_names()
    whole = alone = surnames = 0.0
    for value in values:
        words = re.findall(r"[^\W\d_]+", value.casefold())
        if len(words) == 1 and 2 <= len(value) <= 5 and not value.isascii():
            # Chinese, Japanese and Korean names have no space after the family name.
            cuts = [[value[:cut], value[cut:]] for cut in (1, 2)]
            words = next((cut for cut in cuts if cut[0] in family and cut[1] in given), words)
        starts = [w for w in words if w in given or w in _TITLES or len(w) == 1]
        known = sum(w in given or w in family for w in words if len(w) > 1 or not w.isascii())
        titled = len(words) > 1 and words[0] in _TITLES
        whole += titled or (1 < len(words) <= 5 and bool(starts) and known >= max(len(starts), 2))
        whole += 0.5 * (not titled and 1 < len(words) <= 3 and bool(starts) and known == 1)
        single = len(words) == 1 and (len(value) > 2 or not value.isascii())
        alone += single and words[0] in given
        surnames += single and words[0] in family
    if expected:
        return max(whole + alone, surnames) >= 0.6 * len(values) and whole + len(values) >= 4
    return (len(values) >= 3 and whole >= 0.6 * len(values)) or (
        len(values) >= 8 and max(alone + whole, 0.9 * surnames) >= 0.75 * len(values)
    )


@functools.cache
def _known_names() -> tuple[frozenset[str], frozenset[str]]:
    """The given and the family names of all of Faker's locales."""
    package = importlib.import_module("faker.providers.person")  # slow to import
    found: dict[str, set[str]] = {"first_": set(), "last_": set()}
    for locale in pkgutil.iter_modules(package.__path__):
        provider = importlib.import_module(f"{package.__name__}.{locale.name}").Provider
        for attribute, names in vars(provider).items():
            for prefix, known in found.items():
                if prefix in attribute and isinstance(names, list | tuple | dict):
                    known.update(name.casefold() for name in names if isinstance(name, str))
    return frozenset(found["first_"]), frozenset(found["last_"])
