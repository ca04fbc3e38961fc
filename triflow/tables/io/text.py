"""Refuse a column of text that was meant as numbers or dates, and let real categories pass.

One stray word, or a unit, would otherwise turn a column of numbers into thousands of categories.
``conversion`` checks a file's columns here, and the schema checks a frame's. The patterns also
serve the search for identifiers.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from triflow.tables.io import dates, limits
from triflow.tables.kinds import how_to_declare

NUMBER = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)"
NUMBER_OR_LIMIT = rf"(?:(?:{limits.SIGN}) *)?{NUMBER}"
_CODE = r"0[0-9]+|[0-9]{16,}"  # As a number it would lose its zeros, or its last digits.
_WITH_COMMA = rf"(?:(?:{limits.SIGN}) *)?[+-]?[0-9.]*[0-9],[0-9]+(?:[eE][+-]?[0-9]+)?"
_CURRENCY_SIGNS = "$\xa2-\xa5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\uffe0-\uffe6"
_CURRENCY = (
    rf"[A-Z]{{0,2}}[{_CURRENCY_SIGNS}]|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|AUD|CAD|BRL|SEK|NOK|DKK|PLN|"
    r"Rs\.?|Rp\.?|kr\.?|Fr\.|zł|[円元]"
)
_DIGITS = r"[+\u2212-]?\d(?:[\d\s.,'\u2019]*\d)?"
# A number with a currency, a bound or a common unit, such as "$5", "<0.1" or "20 °C".
_WITH_SYMBOL = (
    rf"[(<>~≤≥+\u2212-]?\s?(?:{_CURRENCY})?\s?{_DIGITS}\s?"
    rf"(?:{_CURRENCY}|[%‰)kKM-]|°[CF]?|\s[^\W\d]{{1,3}})?"
)
# A number with any short text after it. That is a unit only if many values share it.
_WITH_SUFFIX = rf"^{_DIGITS}\s?([^\d\s.,+-][^\d]{{0,11}}[23]?)$"
_ANY_NUMBER = f"{NUMBER_OR_LIMIT}|{_WITH_SYMBOL}|{_WITH_COMMA}"
_PLACEHOLDER = r"(?i)[^\w]*|n\.?/?[ad]\.?|nan|null|missing|unknown|unk|#\w[\w/]*[!?]?"

# No number has more characters, so longer text is never matched.
_LONGEST_NUMBER = 400
# Up to this many distinct numbers may well be categories.
_FEW_VALUES = 10
# A column is meant as numbers if it has more distinct ones, in at least this share of its rows.
_LEAST_TYPED_SHARE = 0.2
# Words in at most this share of the rows are taken for typing errors among the numbers.
_TYPO_SHARE = 0.02
# So many distinct numbers and a single word, as 1 to 5 and "refused", are a rating scale whose
# word marks a missing value.
_FEWEST_OF_A_SCALE = 5


class _ValuesByLook(NamedTuple):
    """A column's distinct values, by what each of them looks like."""

    numbers: set[str]
    dates: set[str]
    words: set[str]


def canonical(cell: str) -> str:
    """One spelling for text that looks the same: composed letters, and plain single spaces."""
    visible = re.sub("[\u200b\ufeff\0]", "", cell)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Which cells are this pattern, if the spaces around them are left aside."""
    return pd.Series([_fits(cell, pattern) for cell in text.tolist()], text.index, dtype=bool)


def is_number(cell: str) -> bool:
    """Whether the text is a number in Python's spelling."""
    return _fits(cell, NUMBER)


def is_integer(cell: str) -> bool:
    """Whether the text is a whole number without a point, and short enough for float64."""
    return _fits(cell, "[+-]?[0-9]{1,15}")


def are_plainly_words(sample: Sequence[str]) -> bool:
    """Whether a random sample of a column shows that ``check_not_numbers`` would let it pass.

    The limits here are about twice as strict as that check's, to allow for sampling error.
    """
    words = _classify(set(sample), strictness=2).words
    word_share = sum(cell in words for cell in sample) / len(sample)
    return len(words) > 1 and word_share > 0.9 and not _all_fit(words, _PLACEHOLDER)


def are_classes(counts: Mapping[str, int]) -> bool:
    """Whether distinct texts, with their counts of rows, are classes such as 0, 1, 2 and ">2"."""
    numbers = [value for value in counts if not limits.as_range(value)]
    has_limits = len(numbers) < len(counts)
    return has_limits and _all_fit(numbers, NUMBER) and not limits.is_measurement(counts)


def check_not_numbers(name: Any, text: pd.Series) -> None:
    """Refuse a column of text, with no missing cells, that was meant as numbers or dates."""
    counts = text.value_counts().to_dict()
    plain_numbers = {value for value in counts if _fits(value, NUMBER)}
    codes = {value for value in plain_numbers if _fits(value, _CODE)}
    category_advice = f"If it is a category, pass {how_to_declare(name, 'category')}"
    if plain_numbers.issuperset(counts):
        if len(counts) > _FEW_VALUES and not codes:
            raise ValueError(
                f"column {name!r} holds numbers as text, such as {next(iter(counts))!r}; pass "
                f"{how_to_declare(name, 'number')}. {category_advice}"
            )
        return
    if are_classes(counts):
        return
    # A stray word is at fault before any limit is, since a measurement may have limits.
    numbers_and_limits = plain_numbers.union(filter(limits.as_range, counts))
    readable_numbers = plain_numbers if numbers_and_limits == {*counts} else numbers_and_limits
    values = _classify(counts)
    for meant, typed, readable in (
        ("numbers", values.numbers - codes, readable_numbers),
        ("dates", values.dates, values.dates),
    ):
        if _is_meant_as_typed(typed, values.words, counts):
            raise ValueError(
                f"{explain(name, text, counts.keys() - readable, meant)}. {category_advice}"
            )


def explain(name: Any, text: pd.Series, odd_values: Iterable[str], meant: str) -> str:
    """An error's text: the first cell of a column that is one of the odd values, and the cure.

    ``meant`` is what the column holds otherwise, such as "numbers".
    """
    odd_cells = text[text.isin(odd_values)]
    row, cell = next(odd_cells.items())
    cure = f"correct the cell, or if it marks a missing value, pass --missing {cell[:40]!r}"
    if limits.as_range(cell):
        cure = "a context, a set and do need exact values, and no limits"
    elif meant == "dates" and re.match(limits.SIGN, cell):
        cure = "a date cannot be censored, so give the days since some start instead"
    elif _fits(cell, rf"(?:{limits.SIGN})\D*"):
        cure = "write the limit as a number, such as <0.5"
    elif _all_fit(odd_cells, _WITH_COMMA):
        cure = "for a decimal comma pass --decimal ',', or else --thousands ','"
    elif _fits(cell, f"{_WITH_SYMBOL}|{_WITH_SUFFIX}"):
        cure = "remove units and currency signs, and check --decimal and --thousands"
    if len(odd_cells) == 1 and row == text.index[0]:
        cure += "; for a row of units or a second header pass --skip-after-header 1"
    location = f"{text.index.name or 'row'} {row}"
    return f"column {name!r} holds {meant}, but {location} has {cell[:40]!r}; {cure}"


def _fits(cell: Any, pattern: str) -> bool:
    is_short_text = isinstance(cell, str) and len(cell) <= _LONGEST_NUMBER
    return is_short_text and bool(re.fullmatch(pattern, cell.strip()))


def _all_fit(cells: Iterable[str], pattern: str) -> bool:
    return all(_fits(cell, pattern) for cell in cells)


def _classify(values: Collection[str], strictness: int = 1) -> _ValuesByLook:
    """Split distinct values into numbers in any spelling, dates, and words.

    A number with a suffix counts as a number if the suffix is a unit, as in "12 lbs" but not "12A".
    It is taken for a unit if more than ten values, and more than 30% of them, share it. A
    ``strictness`` of 2 halves these limits.
    """
    suffixes = {
        value: match[1] for value in values if (match := re.match(_WITH_SUFFIX, value[:40]))
    }
    most_by_chance = max(_FEW_VALUES, 0.3 * len(values)) / strictness
    units = {
        suffix for suffix, count in Counter(suffixes.values()).items() if count > most_by_chance
    }
    units.discard("th")  # Ranks such as 4th are categories.

    by_look = _ValuesByLook(set(), set(), set())
    for value in values:
        if dates.has_date_shape(value):
            by_look.dates.add(value)
        elif suffixes.get(value) in units or _fits(value, _ANY_NUMBER):
            by_look.numbers.add(value)
        else:
            by_look.words.add(value)
    return by_look


def _is_meant_as_typed(typed: set[str], words: set[str], counts: dict[str, int]) -> bool:
    """Whether the column was meant to hold only numbers, or only dates, and no words.

    ``typed`` has its distinct values that look like that type, and ``words`` those that look like
    neither. ``counts`` has the number of rows for each distinct value of the column.
    """
    if not typed:
        return False
    rows = sum(counts.values())
    typed_rows = sum(counts[value] for value in typed)
    word_rows = sum(counts[word] for word in words)
    are_many = len(typed) > _FEW_VALUES and typed_rows >= _LEAST_TYPED_SHARE * rows
    are_typos = word_rows <= min(max(2, _TYPO_SHARE * rows), typed_rows / 4)
    are_placeholders = len(typed) > 1 and _all_fit(words, _PLACEHOLDER)
    is_a_scale = len(typed) >= _FEWEST_OF_A_SCALE and len(words) == 1 and _all_fit(words, r"\D+")
    return are_many or are_typos or are_placeholders or is_a_scale
