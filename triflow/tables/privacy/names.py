"""Recognise personal names, by the lists of given and family names in all of Faker's locales.

``identifiers.py`` asks this of each column of text. Many words are somebody's name ("Green",
"Austin"), so single words need more evidence than full names do.
"""

import functools
import importlib
import pkgutil
import re

import pandas as pd

_TITLES = {"mr", "mrs", "ms", "miss", "dr", "prof", "herr", "frau"}
_LONGEST_NAME = 5  # This counts words, or characters for a name that is written without a space.
_LONGEST_HALF_KNOWN_NAME = 3  # A text of more words may hold one listed name by chance.

# This share of the values must be listed names, which allows for names that the lists lack.
_NAMES_SHARE = 0.6
# Unless the heading suggests names, single words must be so many, and this share must be listed.
_FEWEST_SINGLE_WORDS, _SINGLE_WORDS_SHARE = 8, 0.75
_FEWEST_FULL_NAMES = 3
_FEWEST_EXPECTED_NAMES = 4  # A full name counts twice.
_FAMILY_NAME_WEIGHT = 0.9  # Family names are more often ordinary words than given names are.


def are_names(values: pd.Series, expected: bool) -> bool:
    """Say whether distinct values are names. It takes less evidence if they are ``expected``.

    Examples:
        >>> are_names(pd.Series(["Anna Smith", "Chen, Wei", "Dr. Zqx"]), expected=False)
        True
    """
    values = values[~values.str.contains(r"\d")]
    count = len(values)
    if count < 2:
        return False
    given_names, family_names = _listed_names("first_"), _listed_names("last_")
    full = given = family = 0.0
    for value in values:
        words = _words_of(value)
        if len(words) > 1:
            full += _full_name_score(words)
        elif len(value) > 2 or not value.isascii():  # Two Latin letters are more likely a code.
            given += len(given_names.intersection(words))
            family += len(family_names.intersection(words))

    if expected:
        return max(full + given, family) >= _NAMES_SHARE * count and (
            full + count >= _FEWEST_EXPECTED_NAMES
        )
    if count >= _FEWEST_FULL_NAMES and full >= _NAMES_SHARE * count:
        return True
    known = max(full + given, _FAMILY_NAME_WEIGHT * family)
    return count >= _FEWEST_SINGLE_WORDS and known >= _SINGLE_WORDS_SHARE * count


def _words_of(value: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+", value.casefold())
    if len(words) == 1 and len(value) <= _LONGEST_NAME and not value.isascii():
        # Chinese, Japanese and Korean names have no space after the family name.
        for cut in (1, 2):
            family, given = value[:cut], value[cut:]
            if family in _listed_names("last_") and given in _listed_names("first_"):
                return [family, given]
    return words


def _full_name_score(words: list[str]) -> float:
    """Give 1 for words that are a full name, and 0.5 if only one of them is a listed name."""
    if words[0] in _TITLES:
        return 1
    given_names, family_names = _listed_names("first_"), _listed_names("last_")
    openers = known = 0  # An opener can begin a name: a given name, an initial or a title.
    for word in words:
        is_letter, is_given = len(word) == 1, word in given_names
        openers += is_given or is_letter or word in _TITLES
        is_initial = is_letter and word.isascii()
        known += (is_given or word in family_names) and not is_initial
    if openers and len(words) <= _LONGEST_NAME and known >= max(openers, 2):
        return 1
    return 0.5 if openers and len(words) <= _LONGEST_HALF_KNOWN_NAME and known == 1 else 0


@functools.cache
def _listed_names(marker: str) -> frozenset[str]:
    """Collect the names of all locales from the lists whose attribute name holds ``marker``."""
    package = importlib.import_module("faker.providers.person")  # Faker is slow to import.
    listed: set[str] = set()
    for locale in pkgutil.iter_modules(package.__path__):
        provider = importlib.import_module(f"{package.__name__}.{locale.name}").Provider
        for attribute, names in vars(provider).items():
            if marker in attribute and isinstance(names, list | tuple | dict):
                listed.update(name.casefold() for name in names if isinstance(name, str))
    return frozenset(listed)
