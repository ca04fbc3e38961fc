"""The one evidence type against normal laws, and the keywords that flows and tables share."""

import inspect
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import normal_flow, quick_table, random_flow, seeded
from scipy import stats

import triflow
from triflow.flow.sweep import Sweep
from triflow.inference.evidence import Evidence, Factor, ValueSet
from triflow.inference.posterior import Posterior
from triflow.inference.sampler import DISTINCT, Weights
from triflow.supports import Interval

FLOW, COVARIANCE = normal_flow([[0, 0], [0.8, 0]], [1, 0.6])
QUERIES = ["sample", "conditional", "impute", "marginal_log_prob", "blame", "counterfactual"]


def posterior_of(flow, evidence):
    contexts = torch.zeros(len(evidence), 0, dtype=torch.float64)
    return Posterior(Sweep(flow.coordinates, flow.layers), evidence, contexts, seeded())


def test_evidence_on_one_cell_combines_by_intersection():
    observed = Evidence.observed(torch.tensor([[1.0], [5.0], [np.nan]]), torch.tensor(True))
    assert observed.fixed.all()
    assert observed.within(0, 0, 2).contradictory.tolist() == [False, True, True]
    assert observed.within(0, 0, 2, may_be_missing=True).fixed[:, 0].tolist() == [True, False, True]

    no_width = Evidence.unknown(1, 1).within(0, low=3).within(0, high=3)
    assert no_width.fixed.item()
    assert no_width.values.item() == 3

    def among(evidence, *values):
        choices = ValueSet(torch.tensor(values).double(), torch.ones(1, len(values)).bool())
        return evidence.among(0, choices, may_be_missing=True)

    both = among(among(Evidence.unknown(1, 1), 1, 2), 2, 3)
    candidates = torch.tensor([[1, 2, 3, np.nan]]).double()
    assert both.allows(0, candidates).tolist() == [[False, True, False, True]]
    only_missing = among(both, 1)
    assert only_missing.fixed.item()
    assert only_missing.values.isnan().item()


@pytest.mark.parametrize(("column", "error"), [(0, 1e-4), (1, 0.03)], ids=["exact", "particles"])
def test_each_row_has_bounds_of_its_own(column, error):
    low = torch.tensor([-np.inf, 0.5, 3.0, 1.0]).double()
    high = torch.tensor([-1.0, 0.7, np.inf, 1.0]).double()
    posterior = posterior_of(FLOW, Evidence.unknown(4, 2).within(column, low, high))
    truth = stats.norm.cdf(high) - stats.norm.cdf(low)
    truth[3] = stats.norm.pdf(1)
    assert posterior.log_marginals().numpy() == pytest.approx(np.log(truth), abs=error)
    drawn = posterior.draw_each(2000, DISTINCT).rows[..., column]
    assert ((drawn >= low) & (drawn <= high)).all()
    assert stats.kstest(drawn[:, 2], stats.truncnorm(3, np.inf).cdf).pvalue > 0.003


def test_a_factor_tilts_the_law():
    def tilt(rows):
        return Weights(1.5 * rows[:, 1], torch.zeros(len(rows)))

    evidence = replace(Evidence.unknown(1, 2), factors=(Factor([1], tilt),))
    posterior = posterior_of(FLOW, evidence)
    assert posterior.log_marginals().item() == pytest.approx(1.5**2 / 2, abs=0.03)
    means = posterior.draw_each(4000, DISTINCT).rows[:, 0].mean(0)
    assert means.numpy() == pytest.approx(1.5 * COVARIANCE[1], abs=0.06)


def test_a_cell_may_lie_in_a_range_or_be_missing():
    rng = np.random.default_rng(0)
    x = pd.Series(rng.normal(size=500)).mask(rng.random(500) < 0.3)
    flow = quick_table(x.to_frame("x")).flow.requires_grad_(False)
    plain = flow.sample(50_000, seed=0)
    truth = (plain.isnan() | (plain >= 1)).double().mean().item()
    evidence = Evidence.unknown(1, 1).within(0, low=1, may_be_missing=True)
    estimate = posterior_of(flow, evidence).log_marginals().exp().item()
    assert estimate == pytest.approx(truth, abs=0.015)


def test_a_far_outlier_has_a_low_marginal_and_is_no_violation():
    flow = random_flow(2).requires_grad_(False)
    x = torch.tensor([[0.0, 1e30]]).double()
    assert flow.marginal_log_prob(x).item() == pytest.approx(flow.log_prob(x).item(), rel=1e-4)


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    x = rng.normal(size=300)
    return quick_table(pd.DataFrame({"x": x, "y": x + rng.normal(size=300)}))


@pytest.mark.parametrize("name", QUERIES)
def test_flows_and_tables_take_the_same_keywords(name, model):
    of_flow, of_table = (
        {*inspect.signature(getattr(owner, name)).parameters} for owner in (FLOW, model)
    )
    assert of_flow - {"x"} == of_table - {"frame", "identifiers"}


@pytest.mark.parametrize("name", QUERIES)
@pytest.mark.parametrize("is_table", [False, True], ids=["flow", "table"])
def test_a_seed_or_a_generator_repeats_each_query(name, is_table, model):
    frame = pd.DataFrame({"x": [np.nan, 0.3], "y": [1.0, 0.5]})
    arguments = {
        "sample": (3, *[None] * (not is_table), {"y": 1.0}),
        "conditional": ("y",),
        "counterfactual": (frame[1:], {"x": 1.0}),
    }.get(name, (frame,))

    def ask(**options):
        answer = getattr(model if is_table else model.flow, name)(*arguments, **options)
        return np.asarray(answer.mean() if name == "conditional" else answer)

    assert np.array_equal(ask(seed=3), ask(seed=3))
    assert np.array_equal(ask(generator=seeded(3)), ask(generator=seeded(3)))
    if name != "counterfactual":  # A continuous cell keeps its rank without a draw.
        assert not np.array_equal(ask(seed=3), ask(seed=4))
        assert not np.array_equal(ask(generator=seeded(3)), ask(generator=seeded(4)))


def test_positional_calls_keep_their_meaning(model):
    flow, context = random_flow(2, 1), [0.5]
    x = torch.tensor([[np.nan, 1.0]])
    by_name = flow.sample(n=4, context=context, given={0: 1.0}, qmc=True, generator=seeded())
    assert torch.equal(flow.sample(4, context, {0: 1.0}, True, seeded()), by_name)
    by_name = flow.impute(x=x, context=context, n=3, generator=seeded())
    assert torch.equal(flow.impute(x, context, 3, seeded()), by_name)
    by_name = flow.conditional(column=0, given={1: 1.0}, context=context).mean()
    assert torch.equal(flow.conditional(0, {1: 1.0}, context).mean(), by_name)

    frame = pd.DataFrame({"x": [np.nan, 0.3], "y": [1.0, np.nan]})
    assert model.sample(4, {"y": 1.0}, 7).equals(model.sample(n=4, given={"y": 1.0}, seed=7))
    by_name = model.impute(frame=frame, columns=["x"], seed=7)
    assert model.impute(frame, ["x"], 7).equals(by_name)


def test_a_flow_fills_only_the_columns_that_are_asked_for():
    x = torch.tensor([[np.nan, np.nan], [np.nan, 2.0]]).double()
    filled = FLOW.impute(x, columns=[0], n=2000, seed=0)
    assert filled[:, 0, 1].isnan().all()
    assert filled[..., 0].mean(0).tolist() == pytest.approx([0, 1.6], abs=0.06)
    with pytest.raises(ValueError, match="leave n out"):
        FLOW.impute(x, n=2, point=True)


def test_no_rows_give_no_answers(model):
    frame = model.sample(0, {"y": 1.0})
    for owner, rows in ((model, frame), (model.flow, frame.to_numpy())):
        assert owner.impute(rows).shape == owner.impute(rows, point=True).shape == (0, 2)
        assert owner.blame(rows).shape == owner.counterfactual(rows, {"x": 1.0}).shape == (0, 2)
        assert owner.marginal_log_prob(rows).shape == (0,)
        assert owner.conditional("x", rows).mean().shape == (0,)


def test_a_law_leaves_out_a_column_that_no_row_can_have():
    rng = np.random.default_rng(0)
    year, size = rng.integers(2015, 2020, 400), rng.normal(size=400)
    frame = pd.DataFrame({"year": year, "size": size, "price": size + rng.normal(size=400)})
    model = triflow.fit_table(frame, kinds={"year": "category"}, steps=1, progress=False)
    next_year = frame[:5].assign(year=2020)
    with pytest.warns(UserWarning, match="'year' holds a value .* in 5 rows") as caught:
        law = model.conditional("price", next_year)
    assert caught[0].filename == __file__
    assert torch.equal(law.mean(), model.conditional("price", next_year[["size"]]).mean())
    with pytest.raises(ValueError, match="2020 in column 'year', which is outside its support"):
        model.conditional("price", next_year[["year"]])


@pytest.fixture(scope="module")
def carried():
    """A model with a copy, a lookup, a copy of a date with missing cells, and an empty column."""
    rng = np.random.default_rng(0)
    kind, count = pd.Series(rng.choice([*"abcd"], 400)), rng.integers(0, 30, 400)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 90, 400), "D")
    frame = pd.DataFrame({"kind": kind, "count": count, "day": day.where(rng.random(400) < 0.8)})
    length = kind.map({"a": 1.5, "b": 2.5, "c": 2.5})
    return quick_table(frame.assign(left=10 - 3 * count, length=length, again=frame.day, no=np.nan))


@pytest.mark.parametrize(
    ("given", "source", "values"),
    [
        ({"left": Interval(-3, 4)}, "count", {2, 3, 4}),
        ({"left": Interval(-3, 4), "count": Interval(3, 9)}, "count", {3, 4}),
        ({"left": {-2, 1}}, "count", {3, 4}),
        ({"length": None}, "kind", {"d"}),
        ({"length": {2.5, None}}, "kind", {"b", "c", "d"}),
        ({"length": Interval(2, 3), "kind": {"a", "b"}}, "kind", {"b"}),
        ({"again": "2024-02-01"}, "day", {pd.Timestamp("2024-02-01")}),
    ],
)
def test_evidence_on_a_carried_part_is_evidence_on_its_source(carried, given, source, values):
    assert {*carried.sample(100, given, seed=0)[source]} == values


def test_a_range_of_a_copy_must_hold_its_given_source(carried):
    with pytest.raises(ValueError, match="impossible"):
        carried.sample(5, {"left": Interval(-3, 4), "count": 20})


def test_a_column_that_never_had_a_value_has_no_law(carried):
    with pytest.raises(ValueError, match="no value in training"):
        carried.conditional("no")
