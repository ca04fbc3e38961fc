"""Tell numbers in text from categories, and refuse text that was meant as numbers or dates."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import pandas as pd

from triflow.tables.io import dates
from triflow.tables.kinds import how_to_declare

NUMBER = r"[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[iI]nf(?:inity)?)"
_CODE = r"0[0-9]+|[0-9]{16,}"  # a number would lose its zeros, or its last digits
_COMMA = r"[+-]?[0-9.]*[0-9],[0-9]+(?:[eE][+-]?[0-9]+)?"
_SIGNS = "$\xa2-\xa5\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20c0\ufdfc\uffe0-\uffe6"
_CURRENCY = (
    rf"[A-Z]{{0,2}}[{_SIGNS}]|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|AUD|CAD|BRL|SEK|NOK|DKK|PLN|"
    r"Rs\.?|Rp\.?|kr\.?|Fr\.|zł|[円元]"
)
_DIGITS = r"[+\u2212-]?\d(?:[\d\s.,'\u2019]*\d)?"
_DRESSED = (
    rf"[(<>~≤≥+\u2212-]?\s?(?:{_CURRENCY})?\s?{_DIGITS}\s?"
    rf"(?:{_CURRENCY}|[%‰)kKM-]|°[CF]?|\s[^\W\d]{{1,3}})?"
)
_WITH_UNIT = rf"^{_DIGITS}\s?([^\d\s.,+-][^\d]{{0,11}}[23]?)$"
_PLACEHOLDER = r"(?i)[^\w]*|n\.?/?[ad]\.?|nan|null|missing|unknown|unk|#\w[\w/]*[!?]?"
_LONGEST = 400  # no number has more characters
_FEW = 10  # so few distinct numbers make good categories


def canonical(cell: str) -> str:
    """One spelling for text that looks the same: composed letters, and plain single spaces."""
    visible = cell.replace("\u200b", "").replace("\ufeff", "").replace("\0", "")
    return " ".join(unicodedata.normalize("NFC", visible).split())


def matches(text: pd.Series, pattern: str) -> pd.Series:
    """Which cells are this pattern, spaces aside."""
    short = text.astype(object).where(text.str.len() <= _LONGEST, "long text")
    return short.str.strip().str.fullmatch(pattern).astype(bool)


def is_number(text: pd.Series) -> pd.Series:
    return matches(text, NUMBER)


def is_code(text: pd.Series) -> pd.Series:
    return matches(text, _CODE)


def are_plainly_words(sample: Sequence[str]) -> bool:
    """Whether a random sample of a column shows that ``check_not_numbers`` would let it pass."""
    counts = Counter(cell[:_LONGEST] for cell in sample)
    numeric = re.compile(f"{NUMBER}|{_DRESSED}|{_COMMA}")
    words = [cell for cell in counts if not (numeric.fullmatch(cell) or dates.has_date_shape(cell))]
    units = Counter(found[1] for cell in words if (found := re.match(_WITH_UNIT, cell[:40])))
    return (
        len(words) > 1
        and sum(counts[word] for word in words) > 0.9 * len(sample)
        and max(units.values(), default=0) <= max(_FEW / 2, 0.2 * len(counts))
        and not all(re.fullmatch(_PLACEHOLDER, word) for word in words)
    )


def check_not_numbers(name: Any, text: pd.Series) -> None:
    """Refuse text, with no missing cells, that was meant as numbers or dates."""
    counts = text.value_counts()
    values = pd.Series(counts.index, index=counts.index, dtype=object)
    plain, days = is_number(values), dates.is_date(values)
    numeric = (plain | _is_dressed(values) | matches(values, _COMMA)) & ~days
    otherwise = f"If it is a category, pass {how_to_declare(name, 'category')}"
    if plain.all():
        if len(values) > _FEW and not is_code(values).any():
            raise ValueError(
                f"column {name!r} holds numbers as text, such as {values.iloc[0]!r}; pass "
                f"{how_to_declare(name, 'number')}. {otherwise}"
            )
        return
    strays = values[~(numeric | days)]
    for alike, meant in ((numeric & ~is_code(values), "numbers"), (days, "dates")):
        many = alike.sum() > _FEW and counts[alike].sum() >= 0.2 * len(text)
        most = min(max(2, 0.02 * len(text)), counts[alike].sum() / 4)
        marked = alike.sum() > 1 and matches(strays, _PLACEHOLDER).all()
        one_word = alike.sum() >= 5 and len(strays) == 1 and matches(strays, r"\D+").all()
        if many or marked or one_word or (alike.any() and counts[strays].sum() <= most):
            odd = values[~(plain if meant == "numbers" else days)]
            raise ValueError(f"{explain(name, text, odd, meant)}. {otherwise}")


def explain(name: Any, text: pd.Series, odd: pd.Series, meant: str) -> str:
    """Why these odd values of a column are no numbers or dates, and the cure."""
    cells = text[text.isin(odd)]
    cell, where = cells.iloc[0], f"{text.index.name or 'row'} {cells.index[0]}"
    cure = f"correct the cell, or if it marks a missing value, pass --missing {cell[:40]!r}"
    if matches(cells, _COMMA).all():
        cure = "for a decimal comma pass --decimal ',', or else --thousands ','"
    elif matches(cells.iloc[:1], f"{_DRESSED}|{_WITH_UNIT}").all():
        cure = "remove units and currency signs, and check --decimal and --thousands"
    if len(cells) == 1 and cells.index[0] == text.index[0]:
        cure += "; for a row of units or a second header pass --skip-after-header 1"
    return f"column {name!r} holds {meant}, but {where} has {cell[:40]!r}; {cure}"


def _is_dressed(values: pd.Series) -> pd.Series:
    """Numbers with a sign or a unit. Any unit counts if many share it, unlike the A of 12A."""
    units = values.str[:40].str.extract(_WITH_UNIT)[0]
    shared = units.value_counts()
    common = shared.index[(shared > _FEW) & (shared > 0.3 * len(values))].difference(["th"])
    return matches(values, _DRESSED) | units.isin(common)
