"""Ranges, interventions, marginals and blame, against normal laws."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import normal_flow, orders, quick_table, random_flow, scramble, seeded
from scipy import stats

import triflow
from triflow.supports import Interval, Positive

# The first column confounds the effect of the second on the third. The last stands aside.
EFFECTS = [[0, 0, 0, 0], [0.8, 0, 0, 0], [0.5, 0.4, 0, 0], [0.9, 0, 0, 0]]
FLOW, COVARIANCE = normal_flow(EFFECTS, [1, 0.6, 0.3, 0.2], parents=[[], [0], [0, 1], [0]])


@pytest.mark.parametrize(("column", "low", "high"), [(0, 5, np.inf), (1, 1, 1.01), (2, -6, -4.5)])
def test_a_range_gives_the_truncated_law_and_moves_the_other_columns(column, low, high):
    x = FLOW.sample(2000, given={column: Interval(low, high)}, generator=seeded()).numpy()
    deviation = COVARIANCE[column, column] ** 0.5
    truth = stats.truncnorm(low / deviation, high / deviation, scale=deviation)
    assert stats.kstest(x[:, column], truth.cdf).statistic < 0.045
    slopes = COVARIANCE[column] / deviation**2
    assert abs(x.mean(0) - slopes * truth.mean()).max() < 0.06
    assert len(np.unique(x, axis=0)) > 1950


def test_a_range_goes_with_values_contexts_and_sobol_points():
    flow = random_flow(3, 1, supports={1: Positive()}, order=[1, 2, 0])
    given, context = {1: Interval(-5, 0.1), 2: Interval(0, 1)}, torch.tensor([[0.0], [-1.0]])
    plain = flow.sample(200_000, context, generator=seeded())
    x = flow.sample(1500, context, given, generator=seeded())
    for row, draws in enumerate(plain.unbind(1)):
        inside = draws[(draws[:, 1] <= 0.1) & (draws[:, 2] >= 0) & (draws[:, 2] <= 1)]
        assert min(stats.ks_2samp(x[:, row], inside).pvalue) > 0.001
    assert (flow.sample(8, context, {1: Interval(9, 10)}, qmc=True)[..., 1] >= 9).all()


def test_an_intervention_leaves_the_ancestors_alone():
    x = FLOW.sample(20_000, do={1: 2.0}, generator=seeded())
    assert x.mean(0).tolist() == pytest.approx([0, 2, 0.8, 0], abs=0.03)
    assert x[:, 2].var() == pytest.approx(0.5**2 + 0.3**2, rel=0.04)
    seen = FLOW.sample(2000, given={2: 1.8}, do={1: 2.0}, generator=seeded())
    assert seen[:, 0].mean() == pytest.approx(0.5 / (0.5**2 + 0.3**2), abs=0.05)


def test_a_counterfactual_keeps_each_rows_own_noise():
    x = FLOW.sample(50, generator=seeded())
    rows = FLOW.counterfactual(x, {1: x[:, 1] + 1})
    assert torch.equal(rows[:, [0, 3]], x[:, [0, 3]])
    assert torch.allclose(rows[:, 2], x[:, 2] + 0.4, atol=1e-4)
    flow = random_flow(3, order=[2, 0, 1])
    x = flow.sample(50)
    assert torch.allclose(flow.counterfactual(x, {0: x[:, 0]}), x, atol=1e-3)


def test_a_row_with_missing_cells_is_scored_by_its_marginal():
    x = FLOW.sample(60, generator=seeded()).numpy()
    x[np.random.default_rng(0).random(x.shape) < 0.4] = np.nan
    scores = FLOW.marginal_log_prob(x).numpy()
    for row, score in zip(x, scores, strict=True):
        seen = ~np.isnan(row)
        truth = 0
        if seen.any():
            truth = stats.multivariate_normal(cov=COVARIANCE[seen][:, seen]).logpdf(row[seen])
        assert score == pytest.approx(truth, abs=1e-4 if seen[:2].all() else 0.1)
    flow = random_flow(2, supports=Positive())
    x = torch.tensor([[0.5, 2.0], [-1.0, 1.0]])
    assert torch.allclose(flow.marginal_log_prob(x), flow.log_prob(x))


def test_a_point_imputation_is_the_conditional_mean():
    x = FLOW.sample(100, generator=seeded())
    filled = FLOW.impute(x.index_fill(1, torch.tensor([0, 2]), np.nan), point=True)
    seen = COVARIANCE[np.ix_([1, 3], [1, 3])]
    means = x[:, [1, 3]].numpy() @ np.linalg.solve(seen, COVARIANCE[[1, 3]])
    assert abs(filled.numpy() - means).mean(0).max() < 0.04


def test_the_stray_cell_is_blamed_and_not_its_children():
    chain = [[0.95 * (j == i - 1) for j in range(5)] for i in range(5)]
    flow, _ = normal_flow(chain, [1, 0.3, 0.3, 0.3, 0.3])
    x, culprits = flow.sample(40, generator=seeded()), torch.arange(40) % 4
    x[range(40), culprits] -= 2.5 * x[range(40), culprits].sign()
    shares = flow.blame(x)
    assert torch.allclose(shares.sum(1), torch.ones(40).double())
    assert (shares.argmax(1) == culprits).float().mean() > 0.94
    assert (flow.to_normal(x).abs().argmax(1) == culprits).float().mean() < 0.7


@pytest.fixture(scope="module")
def model():
    model = quick_table(orders())
    scramble(model.flow, 0.02)
    return model


@pytest.fixture(scope="module")
def plain(model):
    return model.sample(40_000, seed=0)


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("due", Interval(10, 12)),
        ("paid", Interval(4, np.inf)),
        ("floor", Interval(9700, 9800)),
        ("heavier", Interval(-np.inf, -1)),
        ("till", {"p", "s"}),
        ("items", {2, 7}),
    ],
)
def test_a_tables_range_or_set_gives_the_rows_that_filtering_would(model, plain, name, condition):
    rows, cells = model.sample(600, {name: condition}, seed=1), plain[name]
    if isinstance(condition, set):
        filtered = plain[cells.isin(condition)]
        assert {*rows[name]} == condition
    else:
        filtered = plain[cells.between(condition.low, condition.high)]
        assert rows[name].between(condition.low, condition.high).all()
    numbers = ["weight", "paid", "items", "due", "floor"]
    assert min(stats.ks_2samp(rows[numbers], filtered[numbers]).pvalue) > 0.001
    assert model.log_prob(rows).isfinite().all()


def test_a_total_can_be_asked_to_lie_far_in_its_tail(model, plain):
    low = 1.5 * plain.due.quantile(0.9999)
    rows = model.sample(50, {"due": Interval(low, np.inf)}, seed=0)
    assert (rows.due >= low).all()
    assert np.allclose(rows.due, rows.paid + rows["items"])


def test_a_tables_interventions_follow_its_rules(model):
    rows, plain = model.sample(2000, do={"items": 8}, seed=0), model.sample(2000, seed=1)
    assert np.allclose(rows.due, rows.paid + 8)
    assert stats.ks_2samp(rows.weight, plain.weight).pvalue > 0.001
    set_total = model.sample(2000, do={"due": 50.0}, seed=0)
    assert stats.ks_2samp(set_total.paid, plain.paid).pvalue > 0.001

    real = plain[:200].assign(note="kept").set_axis(range(5, 205))
    changed = model.counterfactual(real, {"items": 8})
    assert np.allclose(changed.due, real.paid + 8)
    same = ["shop", "weight", "paid", "time", "note"]
    pd.testing.assert_frame_equal(changed[same], real[same])
    pd.testing.assert_frame_equal(
        model.counterfactual(real, {"items": real["items"]}), real, atol=1e-3
    )


def test_a_counterfactual_keeps_the_name_of_a_rare_category_that_stays():
    kinds = ["a", "b"] * 30 + ["rare"]
    frame = pd.DataFrame({"size": np.arange(61) % 5, "kind": kinds})
    model = quick_table(frame)
    scramble(model.flow, 0.3)
    changed = model.counterfactual(frame, {"size": [*(frame["size"][:60] + 2) % 5, 0]})
    assert changed.kind[60] == "rare"
    assert changed.kind.tolist() != kinds


def test_a_tables_marginals_are_the_shares_of_its_samples(model, plain):
    rows = pd.DataFrame({"till": ["p", "q", None], "due": [None, 3.0, 5.0]})
    events = [(plain.till == "p"), (plain.till == "q") & (plain.due == 3), plain.due == 5]
    truth = [event.mean() for event in events]
    assert model.marginal_log_prob(rows).exp().tolist() == pytest.approx(truth, rel=0.12)


def test_a_cell_that_breaks_rules_or_its_support_is_blamed(model):
    rows = model.sample(3, {"town": "x"}, seed=0)
    rows.loc[0, "weight"], rows.loc[1, "paid"], rows.loc[2, "returned"] = -1e4, -3.0, 20
    assert model.blame(rows).idxmax(axis=1).tolist() == ["weight", "paid", "returned"]


def test_a_point_imputation_keeps_the_rules(model):
    rows = model.sample(40, seed=0)
    holes = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.2)
    filled = model.impute(holes, point=True, seed=0)
    assert model.log_prob(filled).isfinite().all()
    assert filled[["shop", "weight", "paid", "items", "due"]].notna().all(axis=None)
    pd.testing.assert_frame_equal(filled.where(holes.notna()), holes, check_dtype=False)


def test_a_row_that_nothing_completes_keeps_its_missing_cells_and_spares_the_others():
    rng = np.random.default_rng(0)
    parts = rng.integers(0, 5, (2, 400))
    model = quick_table(pd.DataFrame({"a": parts[0], "b": parts[1], "total": parts.sum(0)}))
    rows = pd.DataFrame({"a": [1, 0], "b": np.nan, "total": [3, 8]})
    for point in (False, True):
        with pytest.warns(UserWarning, match="such as row 1; their cells stay missing"):
            assert model.impute(rows, seed=0, point=point).b.fillna(-1).tolist() == [2, -1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"till": set()}}, "empty set"),
        ({"given": {"till": {"p", "z"}}}, "'z' in column 'till'"),
        ({"given": {"till": Interval(0, 1)}}, "needs a column of numbers"),
        ({"given": {"time": {pd.NaT}}}, "needs categories"),
        ({"given": {"paid": Interval(-2, -1)}}, "support"),
        ({"given": {"paid": Interval(1.01, 1.02)}}, "support"),
        ({"given": {"due": Interval(0, 3), "items": Interval(5, 8)}}, "break a rule of 'due'"),
        ({"given": {"returned": Interval(4, 9), "items": 2}}, "break a rule"),
        ({"given": {"items": 3}, "do": {"items": 3}}, "either observed or set"),
        ({"do": {"items": Interval(1, 2)}}, "belongs in given"),
        ({"do": {"item": 3}}, "do names 'item'"),
    ],
)
def test_a_bad_range_set_or_intervention_is_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.sample(5, **options)


def test_a_flow_refuses_the_same():
    flow = triflow.TriangularFlow(2, supports=Positive())
    with pytest.raises(ValueError, match="outside its support"):
        flow.sample(5, given={1: Interval(-2, -1)})
    with pytest.raises(ValueError, match="either observed or set"):
        flow.sample(5, given={1: Interval(1, 2)}, do={1: 1.0})
    with pytest.raises(TypeError, match="no categories"):
        flow.sample(5, given={1: {1, 2}})


def test_filling_a_missing_cell_does_not_make_the_row_like_those_that_have_the_value():
    rng = np.random.default_rng(0)
    wind = rng.normal(size=2000)
    gust = np.where(rng.logistic(size=2000) < 2 * wind - 1, wind + rng.normal(size=2000), np.nan)
    model = quick_table(pd.DataFrame({"wind": wind, "gust": gust}), drop_rules="all")
    filled = model.impute(pd.DataFrame(np.nan, range(2000), ["wind", "gust"]), seed=0)
    assert filled.gust.notna().all()
    assert filled.wind.mean() == pytest.approx(wind.mean(), abs=0.1)


@pytest.mark.parametrize(("factor", "decimals"), [(1, 0), (1, 2), (-2, 0), (3, None)])
def test_a_source_is_solved_for_on_its_own_grid(factor, decimals):
    rng = np.random.default_rng(0)
    count = rng.normal(0, 300, 500).round()
    reading = factor * count + rng.normal(0, 4, 500)
    reading = reading if decimals is None else reading.round(decimals)
    frame = pd.DataFrame({"count": count, "reading": reading})
    rule = f"near(reading, {factor} * count)"
    model = quick_table(frame, order=[*frame], rules=[rule], drop_rules="all")
    rows = pd.DataFrame({"count": count[0] + np.arange(-40, 41), "reading": reading[0]})
    joints = model.log_prob(rows)
    estimate = model.marginal_log_prob(rows[["reading"]][:1]).item()
    assert estimate == pytest.approx(joints.logsumexp(0).item(), abs=0.03)
    drawn = model.sample(2000, {"reading": reading[0]}, seed=0)["count"]
    shares = drawn.value_counts(normalize=True).reindex(rows["count"], fill_value=0)
    assert abs(shares.cumsum().to_numpy() - joints.softmax(0).cumsum(0).numpy()).max() < 0.04


def test_the_marginal_of_a_reading_integrates_a_continuous_source():
    rng = np.random.default_rng(0)
    size = rng.normal(0, 300, 500)
    frame = pd.DataFrame({"size": size, "reading": 5 * size + rng.normal(0, 4, 500)})
    model = quick_table(frame, order=[*frame], rules=["near(reading, 5 * size)"], drop_rules="all")
    rows = pd.DataFrame({"size": size[0] + np.arange(-8, 8, 0.02), "reading": frame.reading[0]})
    truth = model.log_prob(rows).logsumexp(0).item() + np.log(0.02)
    assert model.marginal_log_prob(rows[["reading"]][:1]).item() == pytest.approx(truth, abs=0.03)


def test_missing_cells_in_a_code_and_its_flags_are_filled():
    codes = np.random.default_rng(0).integers(0, 5, 600)
    frame = pd.DataFrame({f"is{k}": (codes == k).astype(int) for k in range(4)})
    frame = frame.assign(last=(codes == 4).astype(int), code=codes)
    rules = ["code == 4 - 4 * is0 - 3 * is1 - 2 * is2 - is3", "last == 1 - is0 - is1 - is2 - is3"]
    model = quick_table(frame, order=[*frame], rules=rules, drop_rules="all")
    rows = frame[:20].assign(is0=np.nan, is3=np.nan)
    assert (model.impute(rows, seed=0) == frame[:20]).all(axis=None)


@pytest.mark.parametrize("decimals", [None, 1])
def test_the_law_of_a_total_of_continuous_terms_is_normalised(decimals):
    a, b = np.random.default_rng(0).normal(size=(2, 500))
    total = a + 4 * b if decimals is None else (a + 4 * b).round(decimals)
    frame = pd.DataFrame({"a": a, "b": b, "total": total})
    model = quick_table(frame, order=[*frame], rules=["total == a + 4 * b"], drop_rules="all")
    points = torch.arange(-200, 201).double()[:, None] / 10
    masses = model.conditional("total").log_prob(points).exp() * (0.1 if decimals is None else 1)
    assert masses.sum().item() == pytest.approx(1, abs=0.02)


def test_a_missing_cell_that_a_lookup_demands_does_not_stop_the_others_from_being_filled():
    rng = np.random.default_rng(0)
    visit = pd.Series(rng.choice(["first", "second", "none"], 300))
    frame = pd.DataFrame({"visit": visit, "room": visit.map({"first": "a", "second": "b"})})
    model = quick_table(frame.assign(size=rng.normal(size=300)))
    filled = model.impute(frame[:20].assign(size=np.nan, room=None), seed=0)
    assert filled["size"].notna().all()
    assert filled.room.fillna("").tolist() == frame.room[:20].fillna("").tolist()
