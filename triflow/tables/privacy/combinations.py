"""Find rows that repeat a distinctive combination of values, such as a birth date with a height.

Such rows are about one person or one thing, although no column says so. The search starts from each
column in turn, the *seed*, and adds the columns that repeat with it. Repeats are measured by their
*crowding*: the sum of m log m over the combinations, each with its m rows. Two things must hold.

1. The columns crowd far more than they do when each is shuffled. Columns that are computed from
   coarser ones, as a product is, are left out of that test.
2. Other combinations seldom come close. Repeats by chance would come with near matches, and so
   would those of a column and a smooth function of it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree
from scipy.special import xlogy
from scipy.stats import rankdata

from triflow.tables.privacy.persons import FEWEST_PERSONS

_SEARCHED_ROWS = 2000
_MOST_TRAITS = 12  # that the test for near matches reads
_LEAST_CROWDING = xlogy(FEWEST_PERSONS, FEWEST_PERSONS) - 1e-9  # one person's five rows
# The most of the crowding that chance may explain, and the least of the repeats that stand alone:
# where most combinations repeat, and where few do.
_BY_CHANCE, _STANDING_ALONE = 0.35, 0.5
_FEW_BY_CHANCE, _FEW_STANDING_ALONE = 0.1, 0.8
_MOSTLY_FIXED = 0.8  # of the combinations are still told apart without a computed column
_SMOOTH = 0.1  # of all ranks, between neighbours; an unrelated column moves by a third
_MOST_ROWS = 0.75  # the share that counts as most
_NEARLY = 0.9  # a few typing errors do not hide that a column is constant within a person
_FEW_VALUES = 7  # a column with no more is coarse, as a scale or a weekday is
_MANY_VALUES = 30  # among more, a near match may be two places off
_LARGEST_PERSON = 0.1  # of the rows; more rows with one combination share a default value


class Coded(NamedTuple):
    """A column's values as codes from 0, or -1 where missing.

    Attributes:
        is_ordered: Whether neighbouring codes stand for neighbouring values.
        is_telling: For each row, whether its value could be distinctive, which zero cannot.
    """

    codes: np.ndarray
    is_ordered: bool
    is_telling: np.ndarray

    @property
    def is_fine(self) -> bool:
        return bool(self.codes.max() + 1 > _FEW_VALUES)


class Combination(NamedTuple):
    """The columns that are constant among its rows, and a number for each row's combination."""

    traits: list[Any]
    numbers: np.ndarray


def find_combinations(
    columns: Mapping[Any, Coded], identifying: Sequence[Any]
) -> Iterator[Combination]:
    """No two have a column in common. ``identifying`` columns need not stand alone."""
    left = {name: column for name, column in columns.items() if _varies_and_repeats(column.codes)}
    for seed in [*left]:
        if seed not in left or not left[seed].is_ordered:
            continue
        has_enough_values = seed in identifying or left[seed].codes.max() + 1 >= FEWEST_PERSONS
        if not (has_enough_values and left[seed].is_telling.any()):
            continue
        names = _grown_from(seed, left)
        if len(names) == 1 and seed not in identifying:
            continue
        numbers = _without_defaults(number_rows([left[n].codes for n in names]), left[seed])
        traits = [name for name in left if is_constant_within(numbers, left[name].codes)]
        chosen = [left[name] for name in traits]
        if seed in traits and (seed in identifying or _is_distinctive(numbers, chosen)):
            yield Combination(traits, numbers)
            left = {name: column for name, column in left.items() if name not in traits}


def number_rows(codes: Sequence[np.ndarray]) -> np.ndarray:
    """A number from 0 for each row, which only rows with the same codes in all columns share."""
    numbers = np.zeros(len(codes[0]), dtype=np.int64)
    for column in codes:
        numbers = pd.factorize(numbers * (column.max() + 2) + column + 1)[0]
    return numbers


def tell_apart(codes: Sequence[np.ndarray], numbers: np.ndarray) -> bool:
    """Whether these columns, which are constant within a combination, differ between nearly all."""
    first_rows = _repeated_rows(numbers)
    found = number_rows([column[first_rows] for column in codes]).max() + 1
    return bool(found >= _NEARLY * len(first_rows))


def most_repeat(numbers: np.ndarray) -> bool:
    """Whether most rows share their number with another."""
    return bool((np.bincount(numbers)[numbers] > 1).mean() > _MOST_ROWS)


def _varies_and_repeats(codes: np.ndarray) -> bool:
    distinct = codes.max() + 1
    return bool(1 < distinct <= (codes >= 0).sum() - (FEWEST_PERSONS - 1))


def _grown_from(seed: Any, columns: Mapping[Any, Coded]) -> list[Any]:
    """The seed with the columns that raise its crowding the most above chance, if any do."""
    rng, names = np.random.default_rng(0), [*columns]
    # The rows of some of the seed's values, as a random choice of rows would miss their repeats.
    rows, seed_codes = np.flatnonzero(columns[seed].is_telling), columns[seed].codes
    if len(rows) > _SEARCHED_ROWS:
        repeats = np.bincount(seed_codes[rows])
        priority = rng.random(len(repeats)) + (repeats < 2)
        rows = rows[priority[seed_codes[rows]].argsort(kind="stable")[:_SEARCHED_ROWS]]
    real = np.array([columns[name].codes[rows] + 1 for name in names])
    shuffled, base = rng.permuted(real, axis=1), real.max() + 1
    chosen, best = [names.index(seed)], _LEAST_CROWDING
    real_numbers = chance_numbers = real[chosen[0]]
    while True:
        crowding = _crowding(real_numbers * base + real)
        by_chance = _crowding(chance_numbers * base + shuffled)
        excess = crowding - by_chance
        excess[chosen] = 0
        if excess.max() <= best:
            return [names[place] for place in chosen]
        chosen.append(place := int(excess.argmax()))
        best = excess.max() * 1.02  # a further column must gain more than noise
        real_numbers = number_rows([real_numbers, real[place]])
        chance_numbers = number_rows([chance_numbers, shuffled[place]])


def _crowding(numbers: np.ndarray) -> np.ndarray:
    """For each row of ``(k, n)``: the sum of m log m, over the counts m of its distinct numbers."""
    ordered = np.sort(numbers, axis=1)
    is_first = np.ones(ordered.shape, dtype=bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_first)
    counts = np.diff(starts, append=is_first.size)
    return np.bincount(starts // ordered.shape[1], counts * np.log(counts), len(ordered))


def _without_defaults(numbers: np.ndarray, seed: Coded) -> np.ndarray:
    """Rows that share only a default, a zero or a hole get numbers of their own."""
    sizes = np.bincount(numbers)
    largest = max(_LARGEST_PERSON * len(numbers), 3 * np.median(sizes))
    together = seed.is_telling & (sizes[numbers] <= largest)
    return pd.factorize(np.where(together, numbers, -1 - np.arange(len(numbers))))[0]


def _repeated_rows(numbers: np.ndarray) -> np.ndarray:
    """The first row of each number that several rows have."""
    _, first_rows, counts = np.unique(numbers, return_index=True, return_counts=True)
    return first_rows[counts > 1]


def is_constant_within(numbers: np.ndarray, codes: np.ndarray) -> bool:
    """Whether it changes within a combination far less often than it would by chance."""
    repeats = len(numbers) - numbers.max() - 1
    changes = number_rows([numbers, codes]).max() - numbers.max()
    by_chance = number_rows([numbers, np.random.default_rng(0).permutation(codes)]).max()
    by_chance -= numbers.max()
    return bool(repeats and changes <= (1 - _NEARLY) * by_chance)


def _is_distinctive(numbers: np.ndarray, traits: list[Coded]) -> bool:
    """Chance gives some repeats more easily than many, so those need stronger evidence."""
    finest_first = sorted(traits, key=lambda trait: -trait.codes.max())[:_MOST_TRAITS]
    needed = _without_computed(finest_first)
    by_chance = _chance_share(needed)
    if most_repeat(numbers):
        return by_chance <= _BY_CHANCE and _share_alone(numbers, finest_first) >= _STANDING_ALONE
    if by_chance > _FEW_BY_CHANCE or not any(trait.is_fine for trait in needed):
        return False
    return _share_alone(numbers, needed) >= _FEW_STANDING_ALONE


def _without_computed(finest_first: list[Coded]) -> list[Coded]:
    """The columns without those that follow smoothly from the others, as a product does."""
    needed = [*finest_first]
    for trait in finest_first:
        others = [other for other in needed if other is not trait]
        if others and trait.is_ordered and _follows(trait, others):
            needed = others
    return needed


def _follows(trait: Coded, others: list[Coded]) -> bool:
    """Whether the others mostly fix it, and it has a like value where theirs are alike."""
    first_rows = np.unique(number_rows([other.codes for other in others]), return_index=True)[1]
    combinations = number_rows([column.codes for column in (trait, *others)]).max() + 1
    if len(first_rows) < _MOSTLY_FIXED * combinations:
        return False
    points = np.stack([rankdata(other.codes[first_rows]) for other in others], axis=1)
    neighbours = KDTree(points).query(points[:_SEARCHED_ROWS], 2)[1][:, 1]
    ranks = rankdata(trait.codes[first_rows])
    steps = abs(ranks[:_SEARCHED_ROWS] - ranks[neighbours])
    return bool(steps.mean() < _SMOOTH * len(ranks))


def _chance_share(traits: list[Coded]) -> float:
    """The share of the columns' crowding that they would have if they were independent."""
    rng, real = np.random.default_rng(0), [trait.codes for trait in traits]
    shuffled = [rng.permutation(codes) for codes in real]
    crowding, by_chance = _crowding(np.stack([number_rows(real), number_rows(shuffled)]))
    return float(by_chance / crowding) if crowding - by_chance >= _LEAST_CROWDING else 1.0


def _share_alone(numbers: np.ndarray, traits: list[Coded]) -> float:
    """The share of the repeats that are of a combination which no other one nearly matches."""
    repeated = _repeated_rows(numbers)[:_SEARCHED_ROWS]
    first_rows = np.unique(number_rows([trait.codes for trait in traits]), return_index=True)[1]
    points = np.stack([trait.codes / _reach(trait) for trait in traits], axis=1)
    tree = KDTree(points[first_rows])
    distances = tree.query(points[repeated], 2, p=np.inf, distance_upper_bound=1)[0]
    repeats = np.bincount(numbers)[numbers[repeated]] - 1
    return float(repeats[np.isinf(distances[:, 1])].sum() / repeats.sum())


def _reach(trait: Coded) -> float:
    """A near match differs by fewer codes than this."""
    distinct = trait.codes.max() + 1
    if not trait.is_ordered or distinct <= 2:
        return 0.5
    return 2.5 if distinct > _MANY_VALUES else 1.5
