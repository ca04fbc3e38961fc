"""Decide from one column's name and values whether it identifies people.

``keys.py`` calls ``identifies`` for each column, and adds what only the other columns can show. All
shares here are shares of the distinct values, so it does not matter how often a person comes.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from triflow.tables.io import dates, text
from triflow.tables.privacy import headings
from triflow.tables.privacy.headings import Heading
from triflow.tables.privacy.names import are_names
from triflow.tables.privacy.persons import FEWEST_PERSONS

# These are the reasons to leave a column out. A warning quotes them, and a model file holds them.
EMAILS = "e-mail addresses"
NAMES = "personal names"
NUMBERS = "phone or account numbers"
STREETS = "street addresses"
PERSON_KEY = "a person's key"
UNKNOWN_KEY = "an identifier"  # Nothing says whose these are, so they may be people's.

SHORT_LIST = 20  # With no more distinct values, a doubtful key is taken for a list of categories.
MOST_EXAMINED = 2000  # So many distinct values are enough to show a column's form.
# ``pandas.api.types.infer_dtype`` gives these for numbers and for text.
NUMBER_CONTENT = ("integer", "floating", "mixed-integer-float", "decimal")
TEXT_CONTENT = ("string", "mixed", "mixed-integer")

# A sign counts if one of these shares of the values show it, and a weaker sign needs a larger
# share. An unmistakable pattern needs the least, since it misses some styles of contact details.
MINORITY, MAJORITY, _LARGE_MAJORITY, _NEARLY_ALL = 0.3, 0.5, 0.8, 0.9
# Values are handles, such as "kim87", if over the first share of them have a digit, and if the
# letters of those values are distinct in over the second share.
_HANDLES_WITH_DIGITS, _HANDLES_WITH_NEW_LETTERS = 0.25, 0.7
_LONGEST_CELL = 200  # No identifier has more characters, and the patterns are slow on prose.

# The lengths of numbers, in digits.
_KEY_DIGITS = 3  # Shorter numbers may be counts or answers.
_CONTACT_DIGITS = 4  # A card's last digits, or a phone's extension, have so many.
_CARD_DIGITS = 13
_FEWEST_ACCOUNT_DIGITS, _MOST_ACCOUNT_DIGITS = 9, 15
_UNIX_TIME_DIGITS = [10, 13]  # In seconds, and in milliseconds.
_FEWEST_UNNAMED_NUMBERS = 10  # Fewer show no form, so only a heading can give them away.
_ACCOUNT_GAP = 1000  # Accounts lie at least this far apart on average, unlike running numbers.

_EMAIL = r"[\w.+-]@[\w-]+\.\w"
_PHONE_OR_ACCOUNT = "|".join(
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
_STREET = (
    r"(?i)^\d{1,6}\w?,? .*\b(?:street|st|road|rd|avenue|ave|lane|ln|drive|dr|way|boulevard|blvd|"
    r"court|ct|place|pl|close|terrace|square|highway|apt|suite|rue|allée|chemin)\b"
    r"|(?:stra(?:ß|ss)e|str\.|weg|gasse|platz|allee|straat|laan|gatan|vej) \d"
    r"|^(?:via|calle|rua|avenida|ul\.) \D+\d|\bp\.? ?o\.? box \d|, [a-z]{2} \d{5}$"
)
_HASH = r"(?i)(?=.*[a-f])(?=.*\d)[\da-f-]{8,128}"
_NUMBERED_WORD = r"^([^\W\d_]+)[\W_]*\d+$"  # as in "patient 17"


def identifies(name: Any, cells: pd.Series) -> str | None:
    """Give the reason why a column may identify people, or None. No cell may be missing.

    Examples:
        >>> identifies("customer_id", pd.Series([17, 4, 17]))
        "a person's key"
        >>> identifies("shop_id", pd.Series([17, 4, 17])) is None
        True
    """
    heading = Heading.of(name)
    values = pd.Series(np.asarray(cells.unique(), dtype=object)[:MOST_EXAMINED], dtype=object)
    content = types.infer_dtype(values)
    if content in NUMBER_CONTENT:
        are_whole = np.isfinite(values.astype(float)).all() and not (values % 1).any()
        return _identifying_numbers(heading, values) if are_whole else None
    if content not in TEXT_CONTENT:
        return None

    counts = cells.astype(str).value_counts()
    values = pd.Series(counts.index, dtype=object).str[:_LONGEST_CELL]
    is_email = values.str.contains(_EMAIL).to_numpy(bool)
    # An address that repeats would be kept as a category, however few others there are.
    if is_email.mean() >= MINORITY or counts[is_email].max() >= FEWEST_PERSONS:
        return EMAILS
    values = values[:MOST_EXAMINED].map(text.canonical)
    if heading.is_about(headings.GOODS) or _are_dates(values):
        return None
    return _identifying_text(heading, values)


def _are_dates(values: pd.Series) -> bool:
    if dates.is_date(values).mean() > _LARGE_MAJORITY:
        return True
    return bool(dates.compact_format(values) or dates.resembles_dates(values))


def _identifying_text(heading: Heading, values: pd.Series) -> str | None:
    """Give the reason why distinct texts identify people, or None. Specific reasons come first."""
    is_place = heading.is_about(headings.PLACES)
    if not is_place and text.matches(values, _PHONE_OR_ACCOUNT).mean() >= MINORITY:
        return NUMBERS
    is_number = text.matches(values, r"\d+")
    if is_number.mean() > _LARGE_MAJORITY and (
        reason := _identifying_numbers(heading, values[is_number])
    ):
        return reason
    if not is_place and values.str.contains(_STREET).mean() >= MINORITY:
        return STREETS
    expects_names = heading.subject in headings.PEOPLE or heading.key == "name"
    if heading.subject in headings.PERSONAL_NAMES or (
        not is_place and are_names(values, expects_names)
    ):
        return NAMES

    has_long_numbers = values.str.contains(rf"\d{{{_KEY_DIGITS}}}").mean() > MAJORITY
    if _are_keys_of_persons(heading, values, has_long_numbers):
        return PERSON_KEY
    if len(values) <= SHORT_LIST or heading.is_about(headings.THINGS, headings.TIMES):
        return None
    is_named_a_key = heading.key in headings.OPAQUE_KEYS or heading.words == ("name",)
    are_codes = has_long_numbers and _are_codes_of_one_length(values)
    are_hashes = text.matches(values, _HASH).mean() > _NEARLY_ALL
    return (
        UNKNOWN_KEY if is_named_a_key or are_codes or are_hashes or _are_handles(values) else None
    )


def _are_keys_of_persons(heading: Heading, values: pd.Series, has_long_numbers: bool) -> bool:
    """Say whether distinct texts are keys of persons.

    They are if most are like "patient 17", or if the heading is about people and the values do not
    look like a short list of categories.
    """
    numbered_words = values.str.extract(_NUMBERED_WORD, expand=False).str.lower()
    if numbered_words.isin(headings.PEOPLE).mean() > MAJORITY:
        return True
    look_like_keys = has_long_numbers or len(values) > SHORT_LIST
    if heading.subject in headings.PEOPLE:
        # A "customer code" may be one of a few classes of customer.
        is_named_a_key = heading.key not in ("", "code")
        return look_like_keys or is_named_a_key or numbered_words.notna().mean() > MAJORITY
    if heading.subject in headings.CONTACTS:
        return look_like_keys or heading.key == "name"
    return bool(heading.subject in headings.PERSONAL and heading.key and has_long_numbers)


def _are_codes_of_one_length(values: pd.Series) -> bool:
    has_one_length = _share_of_commonest(values.str.len()) > _NEARLY_ALL
    return has_one_length and text.matches(values, r"[\w#/-]+").mean() > _NEARLY_ALL


def _are_handles(values: pd.Series) -> bool:
    """Say whether many values mix digits with varied letters, as user names and plates do."""
    letters = values[values.str.contains(r"\d")].str.replace(r"[\W\d_]", "", regex=True)
    if len(letters) <= _HANDLES_WITH_DIGITS * len(values):
        return False
    return letters[letters.str.len() > 1].nunique() > _HANDLES_WITH_NEW_LETTERS * len(letters)


def _identifying_numbers(heading: Heading, values: pd.Series) -> str | None:
    """Give the reason why distinct whole numbers identify people, or None. Headings come first."""
    if heading.is_about(headings.GOODS):
        return None
    numbers = [*map(int, values)]
    digits = pd.Series([str(abs(number)) for number in numbers], dtype=object)
    lengths = digits.str.len()
    count, median_length = len(numbers), lengths.median()
    are_long = lengths.max() >= _KEY_DIGITS
    is_role = heading.subject in headings.PEOPLE

    if heading.key and is_role:
        return PERSON_KEY
    if heading.key and heading.subject in headings.PERSONAL | headings.CONTACTS:
        return PERSON_KEY if count > SHORT_LIST or are_long else None
    if heading.key in headings.OPAQUE_KEYS and not heading.is_about(
        headings.THINGS, headings.TIMES
    ):
        return UNKNOWN_KEY if count > SHORT_LIST else None
    if heading.has(headings.MEASURES, headings.TIMES) or dates.compact_format(digits):
        return None
    if is_role and (count >= FEWEST_PERSONS or are_long):
        return PERSON_KEY
    if heading.subject in {*headings.CONTACTS, "card"} and median_length >= _CONTACT_DIGITS:
        return NUMBERS

    # No account is negative, but -1 may stand for none.
    if count < _FEWEST_UNNAMED_NUMBERS or min(numbers) < -1 or heading.is_about(headings.THINGS):
        return None
    if median_length >= _CARD_DIGITS and digits.map(_has_luhn_digit).mean() > _NEARLY_ALL:
        return NUMBERS
    is_sparse = max(numbers) - min(numbers) > _ACCOUNT_GAP * count
    fits_accounts = _FEWEST_ACCOUNT_DIGITS <= median_length <= _MOST_ACCOUNT_DIGITS
    return (
        NUMBERS if is_sparse and fits_accounts and not _may_be_quantities(digits, lengths) else None
    )


def _may_be_quantities(digits: pd.Series, lengths: pd.Series) -> bool:
    """Say whether long numbers are round, vary in length or are Unix times, as quantities do."""
    are_round = digits.str.endswith("00").mean() >= MAJORITY
    vary_in_length = _share_of_commonest(lengths) <= _LARGE_MAJORITY
    # Unix times begin with "21" only from the year 2036 on.
    are_times = lengths.isin(_UNIX_TIME_DIGITS).all() and digits.max() < "21"
    return are_round or vary_in_length or are_times


def _share_of_commonest(values: pd.Series) -> float:
    return values.value_counts(normalize=True).max()


def _has_luhn_digit(number: str) -> bool:
    """Test the check digit of payment cards (ISO/IEC 7812)."""
    doubled = "".join(str(2 * int(digit)) for digit in number[-2::-2])
    return sum(map(int, number[::-2] + doubled)) % 10 == 0
