"""Find persons without a key, for ``people.py``.

``combinations.py`` finds rows that repeat a distinctive combination of values. This module decides
which of those are people's, and which are about things such as products or days. Where nothing
says, they are taken for people's, since that mistake gives nobody away.
"""

from collections.abc import Collection, Sequence

from triflow.tables.privacy import headings
from triflow.tables.privacy.combinations import Combination, find_combinations
from triflow.tables.privacy.identifiers import MANY, MOST
from triflow.tables.privacy.keys import fixes_a_trait
from triflow.tables.privacy.profiles import Profile

_MOST_SEARCHED = 64  # The search takes a time that grows with the square of the column count.


def combinations_of_people(
    columns: Sequence[Profile], declared: Collection[Profile]
) -> list[Combination]:
    """Find the repeated combinations that stand for persons.

    Args:
        columns: Those that are modelled. Of a wide table, the personal ones are searched, and then
            the first ones.
        declared: Those that the user has declared, and that may therefore name things.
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
    """Say whether it is a birth date, or a fine number that fixes a lasting trait such as sex.

    Neither tells persons apart if the table has nearly every value of its range.
    """
    if column.heading.has(headings.BIRTH) and column.holds_dates:
        return not (column.is_fine and column.counts_up)
    is_fine_number = column.is_ordered and column.is_fine
    return is_fine_number and fixes_a_trait(column.codes, lasting) and not column.counts_up


def _could_single_out(combination: Combination) -> bool:
    """Say whether it could single out a person: by two fine columns, or by one and further signs.

    One number that repeats within a place, as a state's tax rate does, is not enough.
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
    """Say whether its values stand for things. Days or years do, if few in their range lack."""
    if column.heading.is_personal:
        return False
    if column.heading.has(headings.TIMES) or column.holds_dates:
        return column.counts_up
    return column.heading.is_about(headings.THINGS)


def _holds_words(column: Profile) -> bool:
    """Say whether it is text that is a short list, or that has words and no codes."""
    if not column.holds_objects or column.holds_dates:
        return False
    values = column.cells.dropna().drop_duplicates().astype(str)
    return column.distinct <= MANY or values.str.contains(r"\d").mean() < MOST
