"""The column protocol: one sweep for every type of column, and wrappers that restrict one."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import reloaded, scramble, seeded, stretched, take_slow_path
from scipy import stats

import triflow
from triflow.cdfs.functions import Noise
from triflow.columns.mixed import Mixed
from triflow.columns.segments import Segments
from triflow.flow.sweep import Sweep
from triflow.supports import Periodic, Positive, Real
from triflow.tables.rules.applying.relations import ABSENT, Case, Cases, Form, Relations
from triflow.tables.rules.applying.ruled import Ruled
from triflow.tables.rules.applying.timed import Timed

NUMBERS = [math.nan, *range(10)]
# All rows that the columns of `counts` could hold, whatever their rules.
ROWS = torch.cartesian_prod(*torch.tensor([NUMBERS] * 2).double(), torch.arange(3.0).double())
NO_CONTEXT = torch.zeros(len(ROWS), 0).double()


def digit(column):
    """The whole numbers 0 to 9, with a spike at 5, or missing."""
    margin = Segments([0, 1, 9], [0, 8, 9], [1, 8, 1], [-1000, -1.3, 1.3, 1000])
    shares = [0.2, 0.7, 0.1]
    return Mixed(column=column, shares=shares, segments=margin, frequencies=2, flags=[], heaps=[5])


@pytest.fixture(scope="module")
def counts():
    """Column 0 is at most column 1, which comes first, and is missing where that is 0."""
    key = Form([1], [1.0])
    relations = Relations(highs=[key], cases=[Cases(key, [1.0], [ABSENT, Case(), Case()])])
    label = Mixed(column=2, shares=[0, 0, 0.5, 0.3, 0.2], segments=None, frequencies=0, flags=[])
    types = [Timed(Ruled(digit(0), relations), [(1, 10.0), (0, 1.0)], [7.0, 30.0]), digit(1), label]
    flow = triflow.TriangularFlow(3, supports=types, order=[1, 0, 2], seed=0)
    flow.coordinates.double()
    return stretched(scramble(flow)).requires_grad_(False)


@pytest.fixture(params=["kernels", "torch"])
def either_path(request, monkeypatch):
    if request.param == "torch":
        take_slow_path(monkeypatch)
    with torch.no_grad():
        yield


@pytest.mark.usefixtures("either_path")
def test_probabilities_sum_to_one_on_the_rows_that_keep_the_rules(counts):
    probabilities = counts.log_prob(ROWS).exp()
    breaks = (ROWS[:, 0] > ROWS[:, 1]) | ((ROWS[:, 1] == 0) & ~ROWS[:, 0].isnan())
    assert torch.equal(probabilities == 0, breaks)
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("inverted", [False, True])
def test_draws_follow_those_probabilities(counts, inverted):
    n = 20_000
    uniform = torch.rand(n, 3, generator=seeded(), dtype=torch.float64)
    x = counts.inverse_rosenblatt(uniform) if inverted else counts.sample(n, generator=seeded())
    digits = torch.tensor([33.0, 3.0, 1.0]).double()
    index = ((x + torch.tensor([1, 1, 0])).nan_to_num(0) @ digits).long()
    observed = index.bincount(minlength=len(ROWS)).numpy()
    expected = n * counts.log_prob(ROWS).exp().numpy()
    possible = expected > 0
    assert not observed[~possible].any()
    chi_square = np.sum((observed - expected)[possible] ** 2 / expected[possible])
    assert stats.chi2.sf(chi_square, possible.sum() - 1) > 1e-3


@torch.no_grad()
def test_a_columns_law_is_the_running_sum_of_its_probabilities(counts):
    x = torch.tensor([[value, 7.0, 0.0] for value in range(10)]).double()
    joint = counts.conditional_log_probs(x)[:, 0].exp()
    law = Sweep(counts.coordinates, counts.layers).law(0, x, NO_CONTEXT[:10])
    cdf = joint.cumsum(0) / joint.sum()
    torch.testing.assert_close(law.log_odds(x[:, 0]).sigmoid(), cdf, atol=1e-5, rtol=0)
    torch.testing.assert_close(law.log_present.exp(), joint.sum().expand(10), atol=1e-5, rtol=0)
    middles = (cdf - joint / joint.sum() / 2)[:8]
    assert law.take(torch.arange(8)).quantile(middles.logit()).tolist() == [*range(8)]


@pytest.mark.usefixtures("either_path")
def test_a_cell_that_is_present_is_drawn_so_unless_a_rule_makes_it_missing(counts):
    x = torch.tensor([[math.nan, 7.0, 0.0], [math.nan, 0.0, 0.0]]).double().repeat(100, 1)
    fixed = torch.tensor([False, True, False]).expand_as(x)
    noise = Noise.fresh((3, len(x)), torch.zeros(1), seeded())
    sweep = Sweep(counts.coordinates, counts.layers)
    swept = sweep.run(NO_CONTEXT[: len(x)], noise, [False] * 3, x, fixed, ~fixed)
    assert swept.values[:, 0].isnan().tolist() == [False, True] * 100
    missing = counts.conditional_log_probs(x)[0, 0].exp().item()
    assert swept.log_probs[:2, 0].exp().tolist() == pytest.approx([1 - missing, 1], abs=1e-5)


@pytest.mark.usefixtures("either_path")
def test_a_sweep_scores_fixed_cells_in_the_datas_units_and_order():
    supports = [Positive(), Periodic(0, 6), Real()]
    flow = stretched(scramble(triflow.TriangularFlow(3, 0, supports, order=[2, 0, 1], seed=0)))
    x = flow.sample(50, generator=seeded())
    x[0, 0] = -1
    noise = Noise.fresh((2, 50), x, seeded())
    sweep = Sweep(flow.coordinates, flow.layers)
    fixed = torch.ones(50, 3, dtype=torch.bool)
    swept = sweep.run(x[:, :0], noise, [False, False], x, fixed, ~fixed)
    expected = flow.conditional_log_probs(x).index_fill(1, torch.tensor(1), 0)  # the third stage
    torch.testing.assert_close(swept.log_probs.float(), expected, atol=1e-4, rtol=1e-4)
    assert swept.log_probs[0, 0] == -math.inf


def test_wrapped_columns_survive_a_file_a_copy_and_a_pickle(counts, tmp_path):
    twins = reloaded(counts, tmp_path), copy.deepcopy(counts), pickle.loads(pickle.dumps(counts))
    for twin in twins:
        assert torch.equal(twin.log_prob(ROWS), counts.log_prob(ROWS))


@pytest.mark.usefixtures("either_path")
def test_columns_with_outcomes_take_an_empty_batch(counts):
    nothing = counts.sample(0)
    assert counts.log_prob(nothing).shape == (0,)
    assert counts.from_normal(counts.to_normal(nothing)).shape == (0, 3)


def test_a_lookup_restricts_alike_alone_and_beside_one_that_says_nothing():
    key = Form([1], [1.0])
    cases = [ABSENT, Case(2.5, 6.0), Case.of(3.0), Case(shift=2.0)]
    lookup, silent = Cases(key, [1.0, 2.0], cases), Cases(key, [], [Case(), Case()])
    x = torch.tensor([[0.0] * 5, [0, 1, 2, math.nan, math.inf]]).double()
    alone, beside = (
        Ruled(digit(0), Relations(cases=lookups)).restriction(x)
        for lookups in ([lookup], [lookup, silent])
    )
    torch.testing.assert_close(alone, beside, rtol=0, atol=0)
    # The outcomes are missing, the body and the spike at 5.
    assert alone.allowed.T.tolist() == [[1, 0, 0], [1, 1, 1], [0, 1, 0], [1, 1, 1], [1, 1, 1]]
    assert alone.low[1:].tolist() == [3, 3, 2, 0]
    assert alone.high[1:].tolist() == [6, 3, 11, 9]
