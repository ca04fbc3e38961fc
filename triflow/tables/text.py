"""Tell numbers and dates in text from categories, and refuse what is neither."""

import re
import warnings
from typing import Any

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from triflow.tables.kinds import how_to_declare

_NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)"
_CODE = r"0[0-9]+|[0-9]{16,}"  # a number would lose its zeros, or its last digits
_COMMA = r"[+-]?[0-9.]*[0-9],[0-9]+(?:[eE][+-]?[0-9]+)?"
_DRESSED = (
    r"[(<>+\u2212-]?\s?[$€£¥]?\s?-?[0-9][0-9\s.,'\u2019]*\s?(?:[%$€£¥)]|\s[^\W\d]{1,3}|[kKM])?"
)
_DAY = r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d{4}|\d\d)|\d{4}-(?:0\d|1[0-2])"
_NAMED_DAY = r"\d\d?[ -][A-Za-z]{3,9}[ -]\d{4}|[A-Za-z]{3,9} \d\d?, \d{4}"
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?"
_DATE = rf"(?:{_DAY}|{_NAMED_DAY})(?:[T ]{_CLOCK} ?(?:Z|UTC|[+-]\d\d:?\d\d)?)?|{_CLOCK}"
CLOCK_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p")
_FEW = 10  # so few distinct numbers make good categories


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Which cells are this pattern, spaces aside."""
    return text.str.strip().str.fullmatch(pattern).astype(bool)


def is_number(text: pd.Series) -> pd.Series:
    return matches(text, _NUMBER)


def is_code(text: pd.Series) -> pd.Series:
    return matches(text, _CODE)


def is_date(text: pd.Series) -> pd.Series:
    return matches(text, _DATE)


def check_not_numbers(name: Any, text: pd.Series) -> None:
    """Refuse text, with no missing cells, that was meant as numbers or dates."""
    counts = text.value_counts()
    values = pd.Series(counts.index, index=counts.index)
    plain, dates = is_number(values), is_date(values)
    numeric = (plain | matches(values, _DRESSED) | matches(values, _COMMA)) & ~dates
    otherwise = f"If it is a category, pass {how_to_declare(name, 'category')}"
    if plain.all():
        if len(values) > _FEW and not is_code(values).any():
            raise ValueError(
                f"column {name!r} holds numbers as text, such as {values.iloc[0]!r}; pass "
                f"{how_to_declare(name, 'number')}. {otherwise}"
            )
        return
    for alike, meant in ((numeric & ~is_code(values), "numbers"), (dates, "dates")):
        strays = counts[~(numeric | dates)].sum()
        if not (alike.sum() > _FEW and counts[alike].sum() >= 0.2 * len(text)) and not (
            alike.any() and strays <= min(max(2, 0.02 * len(text)), counts[alike].sum() / 4)
        ):
            continue
        odd = values[~(plain if meant == "numbers" else dates)]
        raise ValueError(f"{explain(name, text, odd, meant)}. {otherwise}")


def explain(name: Any, text: pd.Series, odd: pd.Series, meant: str) -> str:
    """Why these odd values of a column are no numbers or dates, and the cure."""
    cells = text[text.isin(odd)]
    cell, where = cells.iloc[0], f"{text.index.name or 'row'} {cells.index[0]}"
    cure = f"correct the cell, or if it marks a missing value, pass --missing {cell[:40]!r}"
    if matches(cells, _COMMA).all():
        cure = "for a decimal comma pass --decimal ',', or else --thousands ','"
    elif matches(cells.iloc[:1], _DRESSED).all():
        cure = "remove units and currency signs, and check --decimal and --thousands"
    if len(cells) == 1 and cells.index[0] == text.index[0]:
        cure += "; for a row of units or a second header pass --skip-after-header 1"
    return f"column {name!r} holds {meant}, but {where} has {cell[:40]!r}; {cure}"


def date_format(name: Any, text: pd.Series) -> str:
    """The one ``strptime`` format that reads all cells. "ISO8601" stands for a mix of its forms."""
    values = pd.Series(text.str.strip().unique())
    first = values.iloc[0]
    if re.match(r"\d{4}-\d\d-\d\d", first) and reads(values, "ISO8601"):
        guess = guess_datetime_format(first) or "ISO8601"
        guess = guess.replace("%z", "Z") if first.endswith("Z") else guess
        return guess if reads(values, guess) else "ISO8601"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns when the text overrules dayfirst
        orders = (False,) if re.match(r"\d{4}", first) else (False, True)
        guesses = {guess_datetime_format(first, dayfirst=order) for order in orders}
    fitting = [f for f in (*sorted(filter(None, guesses)), *CLOCK_FORMATS) if reads(values, f)]
    if len(fitting) == 1:
        return fitting[0]
    cause = f"could be {' or '.join(fitting)}" if fitting else "have no format that fits them all"
    raise ValueError(
        f"the dates of column {name!r}, such as {first!r}, {cause}; pass one with "
        f"kinds={{{name!r}: Time('%d/%m/%Y')}} (--date-format), or "
        f"{how_to_declare(name, 'category')}"
    )


def parse_dates(text: pd.Series, form: str, errors: Any = "raise") -> pd.Series:
    """Text as times. Text with a zone or an offset becomes UTC."""
    text = text.str.strip()
    zoned = "%z" in form or "%Z" in form or form.endswith("Z")
    if form == "ISO8601":
        zoned = bool(text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d)", na=False).any())
    return pd.to_datetime(text, format=form, utc=zoned, errors=errors)


def reads(values: pd.Series, form: str) -> bool:
    return all(parse_dates(part, form, "coerce").notna().all() for part in (values[:50], values))
