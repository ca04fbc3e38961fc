"""Find the rows of one person where no key column links them, for ``people.py``.

``combinations.py`` finds rows that repeat a distinctive combination of values. This module decides
which combinations are people's, and which are about things such as products or days. In doubt they
are taken for people's, since that mistake exposes nobody. A combination's *traits* are its columns,
and a *fine* column has more than a few distinct values.
"""

from collections.abc import Collection, Sequence

from triflow.tables.privacy import headings
from triflow.tables.privacy.combinations import Combination, find_combinations
from triflow.tables.privacy.identifiers import MAJORITY, SHORT_LIST
from triflow.tables.privacy.keys import fixes_a_trait
from triflow.tables.privacy.profiles import Profile

_MOST_SEARCHED = 64  # The search takes a time that grows with the square of the column count.


def combinations_of_people(
    columns: Sequence[Profile], declared: Collection[Profile]
) -> list[Combination]:
    """Find the repeated combinations that stand for persons.

    Args:
        columns: The modelled columns. Only ``_MOST_SEARCHED`` are searched, personal ones first.
        declared: The columns whose kind the user has declared. They may be labels of things.
    """
    searched = sorted(columns, key=lambda column: not column.heading.is_personal)[:_MOST_SEARCHED]
    lasting = [column for column in searched if column.heading.has(headings.LASTING)]
    identifying = {column for column in searched if _identifies_alone(column, lasting)}
    return [
        combination
        for combination in find_combinations(searched, identifying)
        if not _is_of_named_things(combination, declared)
        and (identifying.intersection(combination.traits) or _could_single_out(combination))
    ]


def _identifies_alone(column: Profile, lasting: Sequence[Profile]) -> bool:
    """Say whether a column is a birth date, or a fine number that determines a trait like sex.

    Neither tells persons apart if the table has nearly every value of its range.
    """
    if column.heading.has(headings.BIRTH) and column.holds_dates:
        return not (column.is_fine and column.is_consecutive)
    is_fine_number = column.is_ordered and column.is_fine
    return is_fine_number and fixes_a_trait(column.codes, lasting) and not column.is_consecutive


def _could_single_out(combination: Combination) -> bool:
    """Say whether a combination could single out a person.

    That takes two fine columns. One will do beside another column, if most rows repeat or a column
    is personal. Columns of things do not count, so a state and its tax rate are not enough.
    """
    traits = [trait for trait in combination.traits if not _names_things(trait)]
    fine = sum(trait.is_fine and not _holds_words(trait) for trait in traits)
    if fine == 1 and len(traits) > 1:
        return combination.most_rows_repeat or any(trait.heading.is_personal for trait in traits)
    return fine > 1


def _is_of_named_things(combination: Combination, declared: Collection[Profile]) -> bool:
    """Say whether a column names what the rows are about, such as a product, a town or a day."""
    traits = combination.traits
    personal = [trait.heading for trait in traits if trait.heading.is_personal]

    # Clothes have a gender, but no product has a birth date.
    goods = [trait for trait in traits if trait.heading.is_about(headings.GOODS)]
    if combination.is_named_by(goods):
        return not any(heading.has(headings.BIRTH) for heading in personal)
    # A postcode or a job title can stand for a person, and then goes with a person's traits.
    if len(personal) > 1 or any(heading.has(headings.PRIVATE) for heading in personal):
        return False
    if combination.is_named_by([*filter(_names_things, traits)]):
        return True
    labels = (trait for trait in traits if trait in declared or _holds_words(trait))
    return not personal and any(combination.is_named_by([label]) for label in labels)


def _names_things(column: Profile) -> bool:
    """Say whether a column's values stand for things. Days or years do if they are consecutive."""
    if column.heading.is_personal:
        return False
    if column.heading.has(headings.TIMES) or column.holds_dates:
        return column.is_consecutive
    return column.heading.is_about(headings.THINGS)


def _holds_words(column: Profile) -> bool:
    """Say whether a column is text with few distinct values, or mostly without digits."""
    if not column.holds_objects or column.holds_dates:
        return False
    values = column.cells.dropna().drop_duplicates().astype(str)
    return column.distinct <= SHORT_LIST or values.str.contains(r"\d").mean() < MAJORITY
