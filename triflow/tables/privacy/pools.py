"""Protect the persons who have a rare category.

The schema calls ``pool_rare`` as it fits a column, which merges all rare categories into one, the
*pool*. That is not enough where the pool itself is small: a layer that learned "(other)" from one
person would give that person's other cells with it. So before training, ``disguise`` replaces the
categories of a small pool's rows.
"""

import numpy as np
import pandas as pd

from triflow.tables.privacy.persons import FEWEST_PERSONS, Persons

POOL = "(other)"
# Without a pool, only a value with less than this share of the rows is disguised. In a small table,
# a commoner value matters too much to the model.
_RARE_SHARE = 0.02


def pool_rare(cells: pd.Series, persons: Persons) -> tuple[pd.Series, str | None]:
    """Put ``POOL`` in place of each category that fewer than five persons have.

    It gives the n cells, and the name of the pool, or None if they need none.

    Examples:
        >>> cells, _ = pool_rare(pd.Series([*"aaaaabc"]), Persons())
        >>> cells.tolist()[-3:]
        ['a', '(other)', '(other)']
    """
    codes, categories = pd.factorize(cells)
    is_rare = persons.count(codes, len(categories)) < FEWEST_PERSONS
    if not is_rare.any() and POOL not in [*categories]:
        return cells, None
    pooled = np.isin(codes, np.flatnonzero(is_rare))
    if cells.dtype == "category":
        # The dtype must not list the rare levels either. Beside the pool, the others become text.
        cells = cells.mask(pooled).cat.remove_unused_categories().cat.rename_categories(str)
        cells = cells.cat.set_categories([*dict.fromkeys([*cells.cat.categories, POOL])])
    return cells.mask(pooled, POOL), POOL


def disguise(
    values: np.ndarray, pool: int | None, persons: Persons, rng: np.random.Generator
) -> np.ndarray:
    """Give each row of a small pool the category of a random other row.

    Args:
        values: The codes ``(n,)`` of a column's categories as floats, with NaN where missing.
        pool: The code of the pool. None is for a column that is never pooled, such as a boolean,
            in which each rare value is a pool of its own.
        persons: The person behind each row. A pool of fewer than five persons is small.
        rng: Chooses the other rows.
    """
    codes, rows = np.unique(values, return_counts=True)
    _, holders = persons.count_values(values)
    is_rare = np.isfinite(codes) & (rows < _RARE_SHARE * len(values))
    is_pool = is_rare if pool is None else codes == pool
    hidden = np.isin(values, codes[is_pool & (holders < FEWEST_PERSONS)])
    disguised = values.copy()
    if not hidden.all():
        disguised[hidden] = rng.choice(values[~hidden], hidden.sum())
    return disguised
