"""The search for rules screens a wide table in bulk, and loses no rule by that."""

import itertools

import numpy as np
import pandas as pd
import pytest

import triflow
from triflow.tables import design
from triflow.tables.rules.kinds import empty_cells, order, pairs
from triflow.tables.rules.kinds.edge_screen import may_be_bounded
from triflow.tables.rules.kinds.edges import lower_bound
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.search import find_rules

ROWS = 1000


def search(frame, monkeypatch, groups=False):
    """Give the rules that a fit finds, without going on to build a flow."""

    def stop_after(*arguments):
        raise StopIteration(find_rules(*arguments))

    monkeypatch.setattr(design, "find_rules", stop_after)
    with pytest.raises(StopIteration) as stopped:
        triflow.fit_table(frame, groups=groups, progress=False)
    return stopped.value.value


@pytest.mark.parametrize("bits_at_once", [1, 2**28], ids=["a word at a time", "all at once"])
def test_empty_cells_are_those_of_the_cross_tables(bits_at_once, monkeypatch):
    monkeypatch.setattr(empty_cells, "_BITS_AT_ONCE", bits_at_once)
    rng = np.random.default_rng(0)
    sizes = [150, 3, 2, 59, 64, 300, 64]
    states = [rng.integers(size, size=200) for size in sizes]
    weights = [np.bincount(rows, minlength=size) for rows, size in zip(states, sizes, strict=True)]
    expected = np.zeros((7, 7))
    for a, b in itertools.permutations(range(7), 2):
        is_empty = pd.crosstab(states[a], states[b]) == 0
        expected[a, b] = weights[a][is_empty.index] @ is_empty.values @ weights[b][is_empty.columns]
    assert (empty_cells.weight_of_empty_cells(states, weights) == expected).all()


@pytest.mark.parametrize("groups", [False, np.arange(ROWS) // 3], ids=["rows", "persons"])
def test_the_screen_passes_every_difference_that_has_a_bound(groups, monkeypatch):
    rng = np.random.default_rng(0)
    base, is_zero = rng.uniform(20, 80, ROWS), rng.random(ROWS) < 0.2
    frame = pd.DataFrame(
        {
            "base": base.round(2),
            "whole": base.round(),
            "flat": base + rng.uniform(-7, 9, ROWS),
            "sharp": (base.round(2) - 3.3 + rng.poisson(3, ROWS) * 2.1).round(2),
            "fading": (base - rng.gamma(3, 3, ROWS)).round(1),
            "holes": np.where(rng.random(ROWS) < 0.6, np.nan, base + rng.uniform(-9, 5, ROWS)),
            "zeros": np.where(is_zero, 0, base.round()),
            "same zeros": np.where(is_zero, 0, base.round() - 4 + rng.poisson(2, ROWS) * 3),
            **{f"blurred {i}": base + rng.normal(0, 8, ROWS) for i in range(4)},
        }
    )
    survey = search(frame, monkeypatch, groups).survey
    indices = np.array([*itertools.combinations(range(frame.shape[1]), 2)])
    differences = [Linear.of(frame.columns[b]) - Linear.of(frame.columns[a]) for a, b in indices]
    has_bound = np.array([[bool(lower_bound(survey, e)) for e in (d, -d)] for d in differences])
    passes = may_be_bounded(survey, indices)
    assert has_bound.sum() > 10
    assert passes[has_bound].all()
    assert passes[~has_bound].mean() < 0.2


def test_rules_are_found_among_many_related_columns_with_few_tries(monkeypatch):
    rng = np.random.default_rng(0)
    levels = rng.normal(size=(ROWS, 1)) + rng.normal(size=(ROWS, 120))
    counts = pd.DataFrame(rng.poisson(np.exp(1 + levels[:, :60] / 4))).add_prefix("count")
    frame = counts.join(pd.DataFrame(levels[:, 60:].round(3)).add_prefix("size"))
    frame["shop"] = rng.choice([*"abcdefghijklmnop"], ROWS)
    frame["is_open"] = (frame.shop < "f") & (rng.random(ROWS) < 0.5)
    frame["town"] = frame.shop.map(lambda shop: "xyz"[ord(shop) % 3])
    frame["price"] = (frame.shop.map(ord) ** 2 + rng.normal(size=ROWS)).round(2)
    frame["more"] = frame.count7 + rng.poisson(1, ROWS)

    tries = []
    cross_table = pairs._cross_table
    monkeypatch.setattr(order, "lower_bound", lambda *a: tries.append(0) or lower_bound(*a))
    monkeypatch.setattr(pairs, "_cross_table", lambda *a: tries.append(1) or cross_table(*a))
    found = {rule.text for rule in search(frame, monkeypatch).rules}
    planted = {"pairs(shop, is_open)", "town == lookup(shop)", "near(price, shop)"}
    assert found == planted | {"more >= count7"}
    bounds, cross_tables = np.bincount(tries)
    assert bounds < 125
    assert cross_tables < 20 * 65
