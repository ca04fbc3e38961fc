"""Find rows that repeat a distinctive combination of values, such as a birth date with a height.

Such rows are about one person or one thing, although no column says so; ``keyless.py`` decides
which. The search starts from each column in turn, the *seed*, and adds the columns that repeat with
it. These are the combination's *traits*. Repeats are measured by their *crowding*: the sum of
m log m over the combinations, each with its m rows. A combination is distinctive if both hold:

1. Its crowding is far higher than with each column shuffled. Columns that are computed from
   coarser ones, as a product is, are left out of that test.
2. Other combinations seldom come close. Repeats by chance would come with near matches, and so
   would those of a column and a smooth function of it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from scipy.spatial import KDTree
from scipy.special import xlogy

from triflow.tables.privacy.codes import as_numbering, count_distinct, count_repeats, number_rows
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.privacy.profiles import Profile

# These two bound the time that the search takes.
_SEARCHED_ROWS = 2000
_MOST_TRAITS = 12

# The least crowding that matters is that of one person with five rows, less a rounding error.
_LEAST_CROWDING = xlogy(FEWEST_PERSONS, FEWEST_PERSONS) - 1e-9
_LEAST_GAIN = 1.02  # A further column must raise the crowding by more than noise does.

# Test 1 bounds the share of the crowding that chance explains, and test 2 the share of the repeats
# that are isolated, which is to have no near match. Chance gives a few repeats more easily than
# many, so both tests are stricter unless over ``_MOST_ROWS`` of the rows repeat.
_MOST_ROWS = 0.75
_MOST_BY_CHANCE, _LEAST_ISOLATED = 0.35, 0.5
_MOST_BY_CHANCE_IF_FEW, _LEAST_ISOLATED_IF_FEW = 0.1, 0.8
_MANY_VALUES = 30  # Among more values, a near match may be two ranks off, and otherwise one.

# A column counts as computed from others if they alone tell the first share of the combinations
# apart, and if its rank differs by less than the second share between rows that are neighbours in
# the others. An unrelated column's rank differs by a third.
_MOSTLY_FIXED, _SMOOTH = 0.8, 0.1
_NEARLY_ALL = 0.9  # A few typing errors must not hide that a column is constant within a person.

# A combination is a default value, not a person, if it has over this share of the rows, and over
# this many times as many as the median one.
_DEFAULT_SHARE, _DEFAULT_FACTOR = 0.1, 3


class Combination(NamedTuple):
    """A way in which rows repeat.

    Attributes:
        traits: The columns that are constant among the rows of one combination.
        numbers: The number of each row's combination ``(n,)``.
    """

    traits: list[Profile]
    numbers: np.ndarray

    @property
    def most_rows_repeat(self) -> bool:
        _, sizes = self.repeated()
        return bool(sizes.sum() > _MOST_ROWS * len(self.numbers))

    def repeated(self) -> tuple[np.ndarray, np.ndarray]:
        """Give the first row and the row count of each combination that several rows have."""
        _, first_rows, sizes = np.unique(self.numbers, return_index=True, return_counts=True)
        is_repeated = sizes > 1
        return first_rows[is_repeated], sizes[is_repeated]

    def is_named_by(self, traits: Sequence[Profile]) -> bool:
        """Say whether these traits alone tell nearly all the repeated combinations apart."""
        if not traits:
            return False
        first_rows, _ = self.repeated()
        return len(np.unique(_numbers_of(traits)[first_rows])) >= _NEARLY_ALL * len(first_rows)


def find_combinations(
    columns: Sequence[Profile], identifying: Collection[Profile]
) -> Iterator[Combination]:
    """Yield the distinctive combinations, of which no two have a column in common.

    One that grows from an ``identifying`` column, such as a birth date, need not pass the tests.
    """
    unused = [
        column
        for column in columns
        if column.distinct > 1 and count_repeats(column.codes) >= FEWEST_PERSONS - 1
    ]
    for seed in columns:
        is_trusted = seed in identifying
        has_enough_values = is_trusted or seed.distinct >= FEWEST_PERSONS
        if not (seed in unused and seed.is_ordered and has_enough_values):
            continue
        grown = _grow(seed, unused)
        if grown == [seed] and not is_trusted:  # No other column repeats with it.
            continue
        numbers = _with_defaults_split(_numbers_of(grown), seed)
        traits = [column for column in unused if is_constant_within(numbers, column.codes)]
        combination = Combination(traits, numbers)
        if seed in traits and (is_trusted or _is_distinctive(combination)):
            yield combination
            unused = [column for column in unused if column not in traits]


def is_constant_within(numbers: np.ndarray, codes: np.ndarray) -> bool:
    """Say whether codes ``(n,)`` change among rows of one number far less than they do shuffled."""
    combinations = count_distinct(numbers)
    repeats = len(numbers) - combinations

    def count_changes(codes: np.ndarray) -> int:
        pairs = np.sort(numbers.astype(np.int64) * (codes.max() + 2) + codes)
        return int(np.count_nonzero(np.diff(pairs))) + 1 - combinations

    # A shuffle changes at most every repeat, so most columns fail without one.
    if not repeats or (changes := count_changes(codes)) > (1 - _NEARLY_ALL) * repeats:
        return False
    shuffled = np.random.default_rng(0).permutation(codes)
    return changes <= (1 - _NEARLY_ALL) * count_changes(shuffled)


def _numbers_of(columns: Sequence[Profile]) -> np.ndarray:
    """Number the rows ``(n,)`` by their values in these columns."""
    return number_rows([column.codes for column in columns])


def _first_rows(columns: Sequence[Profile]) -> np.ndarray:
    """Give the first row of each combination of values in these columns."""
    _, first_rows = np.unique(_numbers_of(columns), return_index=True)
    return first_rows


def _crowding(numbers: np.ndarray) -> np.ndarray:
    """Give the crowding ``(k,)`` of each of k ways ``(k, n)`` to number the rows."""
    ordered = np.sort(numbers)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))  # Where each run of one number begins.
    sizes = np.diff(starts, append=ordered.size)
    ways, rows = ordered.shape
    return np.bincount(starts // rows, sizes * np.log(sizes), ways)


def _grow(seed: Profile, columns: list[Profile]) -> list[Profile]:
    """Starting from the seed, greedily add the column that most raises crowding above chance."""
    rng = np.random.default_rng(0)
    rows = np.flatnonzero(seed.is_informative)
    if len(rows) > _SEARCHED_ROWS:
        # Take all rows of some repeated values, since a random choice of rows would miss repeats.
        seed_codes = seed.codes[rows]
        counts = np.bincount(seed_codes)
        priority = rng.random(len(counts)) + (counts < 2)
        rows = rows[priority[seed_codes].argsort(kind="stable")[:_SEARCHED_ROWS]]
    real = np.array([column.codes[rows] for column in columns]) + 1  # (columns, rows)
    shuffled = rng.permuted(real, axis=1)
    base = real.max() + 1  # With it, ``number * base + code`` numbers each pair uniquely.

    start = columns.index(seed)
    chosen, to_beat = [start], _LEAST_CROWDING
    real_numbers = chance_numbers = real[start]
    while True:
        excess = _crowding(real_numbers * base + real) - _crowding(chance_numbers * base + shuffled)
        excess[chosen] = 0
        best, greatest = excess.argmax(), excess.max()
        if greatest <= to_beat:
            return [columns[index] for index in chosen]
        chosen.append(best)
        to_beat = _LEAST_GAIN * greatest
        real_numbers = number_rows([real_numbers, real[best]])
        chance_numbers = number_rows([chance_numbers, shuffled[best]])


def _with_defaults_split(numbers: np.ndarray, seed: Profile) -> np.ndarray:
    """Give a new number to each row with a default combination, or a zero or missing seed."""
    sizes = np.bincount(numbers)
    largest = max(_DEFAULT_SHARE * len(numbers), _DEFAULT_FACTOR * np.median(sizes))
    belongs_together = seed.is_informative & (sizes[numbers] <= largest)
    return as_numbering(np.where(belongs_together, numbers, -1))


def _is_distinctive(combination: Combination) -> bool:
    """Apply the two tests of the module's docstring to the traits with the most values."""
    traits = sorted(combination.traits, key=lambda trait: -trait.distinct)[:_MOST_TRAITS]
    sources = traits  # The loop leaves those traits that are not computed from the others.
    for trait in traits:
        others = [other for other in sources if other is not trait]
        if others and trait.is_ordered and _is_computed(trait, others):
            sources = others

    by_chance = _share_by_chance(sources)
    if combination.most_rows_repeat:
        return (
            by_chance <= _MOST_BY_CHANCE and _share_isolated(combination, traits) >= _LEAST_ISOLATED
        )
    if by_chance > _MOST_BY_CHANCE_IF_FEW or not any(trait.is_fine for trait in sources):
        return False
    return _share_isolated(combination, sources) >= _LEAST_ISOLATED_IF_FEW


def _is_computed(trait: Profile, others: list[Profile]) -> bool:
    """Say whether the trait is roughly a smooth function of the other columns."""
    rows = _first_rows(others)
    if len(rows) < _MOSTLY_FIXED * count_distinct(_numbers_of([trait, *others])):
        return False
    points = np.column_stack([scipy.stats.rankdata(other.codes[rows]) for other in others])
    _, neighbours = KDTree(points).query(points[:_SEARCHED_ROWS], k=[2])  # The first is itself.
    ranks = scipy.stats.rankdata(trait.codes[rows])
    steps = abs(ranks[:_SEARCHED_ROWS, None] - ranks[neighbours])
    return steps.mean() < _SMOOTH * len(rows)


def _share_by_chance(traits: list[Profile]) -> float:
    """Give the ratio of the columns' crowding when shuffled to their real crowding.

    It is 1 if the difference is less than one person with five rows would make.
    """
    rng = np.random.default_rng(0)
    shuffled = number_rows([rng.permutation(trait.codes) for trait in traits])
    crowding, by_chance = _crowding(np.stack([_numbers_of(traits), shuffled]))
    return by_chance / crowding if crowding - by_chance >= _LEAST_CROWDING else 1.0


def _share_isolated(combination: Combination, traits: list[Profile]) -> float:
    """Give the share of the repeats whose combination no other one nearly matches."""
    first_rows, sizes = combination.repeated()
    points = np.column_stack([trait.codes / _match_radius(trait) for trait in traits])
    tree = KDTree(points[_first_rows(traits)])
    asked = points[first_rows[:_SEARCHED_ROWS]]
    distances, _ = tree.query(asked, k=[2], p=np.inf, distance_upper_bound=1)
    return np.average(np.isinf(distances.ravel()), weights=sizes[:_SEARCHED_ROWS] - 1)


def _match_radius(trait: Profile) -> float:
    """Give the difference of codes below which two values nearly match."""
    if not trait.is_ordered or trait.distinct <= 2:  # Only equal values match.
        return 0.5
    return 2.5 if trait.distinct > _MANY_VALUES else 1.5
