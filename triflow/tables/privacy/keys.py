"""Find the columns that identify people, for ``people.py``.

A column does so in one of three ways: by its own name and values (see ``identifiers.py``), as a
label whose rows share a personal trait, or as an alias that maps one to one onto another key.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from triflow.tables.privacy import headings
from triflow.tables.privacy.codes import FEWEST_MATCHES, count_repeats, decides
from triflow.tables.privacy.identifiers import PERSON_KEY, SHORT_LIST, UNKNOWN_KEY, identifies
from triflow.tables.privacy.profiles import Profile

# A key *fixes* a trait if the rows with one key agree in it, as a patient's rows do in sex. That
# counts only if over this share of the rows repeat a key, and if the repeats would agree by luck
# with a probability below exp(-14), which is about one in a million.
_LEAST_REPEATED_SHARE = 0.4
_LOG_LUCK = -14


def identifying_columns(
    columns: Sequence[Profile], traits: Sequence[Profile]
) -> dict[Profile, str]:
    """Give each identifying column with its reason. ``traits`` are columns like sex or age."""
    reasons = {}
    for column in columns:
        reason = identifies(column.name, column.cells.dropna())
        if (
            reason in (None, UNKNOWN_KEY)
            and _is_label(column)
            and fixes_a_trait(column.codes, traits)
        ):
            reason = PERSON_KEY
        # Whoever made a column a pandas categorical has said that its codes are categories.
        is_listed = isinstance(column.cells.dtype, pd.CategoricalDtype) and not column.heading.key
        if reason and not (is_listed and reason == UNKNOWN_KEY):
            reasons[column] = reason

    for key in [*filter(links_rows, reasons)]:
        for column in columns:
            if column not in reasons and _is_alias(column, key, reasons[key]):
                reasons[column] = f"another name for {key.name!r}"
    return reasons


def links_rows(identifier: Profile) -> bool:
    """Say whether an identifying column shows that several rows are one person's.

    A shop's phone number is left out too, but the shop's rows are no one person's.
    """
    return count_repeats(identifier.codes) > 0 and not identifier.heading.has(headings.GOODS)


def fixes_a_trait(key: np.ndarray, traits: Sequence[Profile]) -> bool:
    """Say whether the rows with one code ``(n,)`` share one of the traits, and not by luck."""
    repeats = count_repeats(key)
    if repeats <= _LEAST_REPEATED_SHARE * len(key):
        return False
    for trait in traits:
        if decides(key, trait.codes):
            shares = trait.cells.value_counts(normalize=True).to_numpy(float)
            probability_of_agreement = shares @ shares
            if repeats * np.log(probability_of_agreement) < _LOG_LUCK:
                return True
    return False


def _is_label(column: Profile) -> bool:
    """Say whether a column has many labels, and no name that rules out that they are persons."""
    heading = column.heading
    if heading.has(headings.MEASURES, headings.TIMES, headings.TRAITS):
        return False
    if heading.is_about(headings.THINGS) or column.distinct <= SHORT_LIST or column.holds_dates:
        return False
    return column.holds_objects or (column.cells.dtype.kind in "iu" and _holds_codes(column))


def _is_alias(column: Profile, key: Profile, reason: str) -> bool:
    """Say whether a column maps one to one onto a key. Shops, dates and measurements never do."""
    if column.heading.is_about(headings.GOODS) or column.holds_dates:
        return False
    if column.holds_numbers and (reason == UNKNOWN_KEY or not _holds_codes(column)):
        return False
    if column.distinct < FEWEST_MATCHES:
        return False
    return decides(key.codes, column.codes) and decides(column.codes, key.codes)


def _holds_codes(numbers: Profile) -> bool:
    """Say whether numbers are whole and consecutive, as labels are and measurements are not."""
    if numbers.heading.has(headings.MEASURES, headings.TIMES):
        return False
    return not (numbers.cells.dropna() % 1).any() and numbers.is_consecutive
