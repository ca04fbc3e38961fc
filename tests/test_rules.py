"""What holds in every real row holds in every sample, whatever the networks' weights are."""

import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_table, scramble, take_slow_path
from scipy import stats

import triflow
from triflow.columns import broad_log_densities
from triflow.tables import building
from triflow.tables.rules.applying.wrapper import mixed_of, relations_of

ROWS, START = 600, pd.Timestamp("2020-01-01")
KINDS = {}


def kind(*rules):
    """Registers a function that gives a table, a check of its rows, and a condition."""
    return lambda function: KINDS.setdefault(function.__name__, (function, rules))


def days(counts):
    return pd.to_timedelta(counts, "D")


def seconds(counts):
    return pd.to_timedelta(counts, "s")


@kind("b >= a")
def order_of_floats(rng):
    a, b = np.sort(rng.random((2, ROWS)), 0)
    return {"a": a, "b": b}, lambda x: x.a <= x.b, {"b": 0.2}


@kind("age >= worked + 18", "worked >= here")
def orders_with_an_offset_and_against_the_frames_order(rng):
    age = rng.integers(18, 60, ROWS)
    worked = (age - 18 - rng.poisson(2, ROWS) * rng.integers(0, 3, ROWS)).clip(0)
    columns = {"here": rng.integers(0, worked + 1), "age": age, "worked": worked}
    return columns, lambda x: (x.here <= x.worked) & (x.worked + 18 <= x.age), {"worked": 3}


@kind("total == fare + tip - rebate + 2")
def a_total_in_front(rng):
    rebate, tip, fare = rng.gamma([[1], [2], [9]], size=(3, ROWS)).round(1)
    columns = {"total": (fare + tip - rebate + 2).round(1), "rebate": rebate, "tip": tip}
    return (
        columns | {"fare": fare},
        lambda x: abs(x.fare + x.tip - x.rebate + 2 - x.total) < 1e-9,
        {"total": 12.3},
    )


@kind("a + b + c == 1")
def shares_in_float32(rng):
    columns = dict(zip("abc", rng.dirichlet([1, 2, 3], ROWS).T.astype("float32"), strict=True))
    return columns, lambda x: (abs(x.sum(axis=1) - 1) < 1e-5) & (x >= 0).all(axis=1), {"c": 0.25}


@kind("c == a + b")
def a_sum_that_skips_missing_terms(rng):
    a, b = rng.gamma(2, 5, (2, ROWS)).round()
    b[rng.random(ROWS) < 0.7] = np.nan
    return (
        {"a": a, "b": b, "c": np.nansum([a, b], 0)},
        lambda x: x.c == x.a + x.b.fillna(0),
        {"c": 20},
    )


@kind("tax == 0.08 * a + 0.08 * b")
def a_rounded_tax(rng):
    a, b = rng.gamma(2, 50, (2, ROWS)).round(2)
    columns = {"a": a, "b": b, "tax": (0.08 * (a + b)).round(2)}
    return columns, lambda x: abs(0.08 * (x.a + x.b) - x.tax) < 0.00501, {"tax": 15.0}


@kind("k_0 + k_1 + k_2 + k_3 + k_4 == 1", "m_1 + m_2 + m_3 <= 1")
def one_hot_groups(rng):
    whole = pd.get_dummies(rng.choice(5, ROWS, p=[0.5, 0.2, 0.2, 0.09, 0.01]), prefix="k")
    short = pd.get_dummies(rng.integers(0, 4, ROWS), prefix="m", drop_first=True, dtype=int)
    return (
        whole.join(short),
        lambda x: (x.filter(like="k").sum(axis=1) == 1) & (x.filter(like="m").sum(axis=1) <= 1),
        {"k_0": True, "m_3": 1},
    )


@kind("near(end, start)", "end >= start + 5 minutes", "end <= start + 40 minutes")
def close_times(rng):
    start = START + seconds(rng.integers(0, 10**8, ROWS))
    return (
        {"start": start, "end": start + seconds(rng.integers(300, 2400, ROWS))},
        lambda x: (x.end - x.start).dt.total_seconds().between(300, 2400),
        {"end": pd.Timestamp("2021-03-04 00:10")},
    )


@kind("checkout == nights * 1 day + checkin")
def nights(rng):
    checkin, count = START + days(rng.integers(0, 900, ROWS)), 1 + rng.poisson(2, ROWS)
    columns = {"checkin": checkin, "checkout": checkin + days(count), "nights": count}
    return columns, lambda x: x.checkout - x.checkin == days(x.nights), {"checkout": "2021-03-04"}


@kind("shipped >= ordered")
def working_days(rng):
    dates, index = pd.bdate_range(START, periods=600), rng.integers(0, 580, ROWS)
    return (
        {"ordered": dates[index], "shipped": dates[index + rng.poisson(2, ROWS)]},
        lambda x: (x.shipped >= x.ordered) & (x.shipped.dt.day_of_week < 5),
        {"shipped": dates[300]},
    )


@kind("left >= hired", "status == lookup(left)")
def far_dates_that_may_be_missing(rng):
    hired, left = (START - days(ago) for ago in np.sort(rng.integers(0, 6000, (2, ROWS)), 0)[::-1])
    left = left.where(rng.random(ROWS) < 0.6)
    return (
        {"left": left, "hired": hired, "status": np.where(left.isna(), "here", "gone")},
        lambda x: ~(x.left < x.hired) & (x.left.isna() == (x.status == "here")),
        {"hired": "2018-03-04", "status": "gone"},
    )


@kind("month == lookup(date)", "year == lookup(date)")
def fields_of_a_date(rng):
    date = START + days(rng.integers(0, 1400, ROWS))
    return (
        {"month": date.month_name(), "date": date, "year": date.year},
        lambda x: (x.month == x.date.dt.month_name()) & (x.year == x.date.dt.year),
        {"month": "May"},
    )


@kind("price == lookup(product)", "price >= paid")
def a_list_price(rng):
    prices = pd.Series(rng.gamma(3, 10, 30).round(2), [f"p{i}" for i in range(30)])
    price = prices.iloc[np.arange(ROWS) % 30]
    paid = (price * rng.uniform(0.5, 1.3, ROWS).clip(max=1)).round(2)
    return (
        {"paid": paid.to_numpy(), "product": price.index, "price": price.to_numpy()},
        lambda x: (x["product"].map(prices) == x.price) & (x.paid <= x.price),
        {"price": prices.p3},
    )


@kind("pairs(school, track)")
def pairs_of_whole_numbers(rng):
    school = rng.integers(0, 12, ROWS)
    columns = {"school": 101 + school, "track": (5 * school + 4 * rng.integers(0, 3, ROWS)) % 13}
    return columns, lambda x: ((x.track - 5 * (x.school - 101)) % 13).isin([0, 4, 8]), {"track": 3}


@kind("pairs(kind, joint)", "joint >= income")
def a_value_that_a_category_rules_out(rng):
    income, other = rng.gamma([[4], [2]], 100, (2, ROWS)).round()
    single = rng.random(ROWS) < 0.6
    columns = {"kind": np.where(single, "single", "joint"), "income": income}
    return (
        columns | {"joint": np.where(single, np.nan, income + other)},
        lambda x: (x.joint.isna() == (x.kind == "single")) & ~(x.joint < x.income),
        {"joint": 700},
    )


def made(name):
    columns, holds, given = KINDS[name][0](np.random.default_rng(0))
    return pd.DataFrame(columns), holds, given


def untrained(frame, **options):
    model = quick_table(frame, 1, objective="likelihood", **options)
    scramble(model.flow, 0.03)
    return model


@pytest.mark.parametrize("name", KINDS)
def test_a_rule_is_found_and_holds_in_samples_conditions_and_imputations(name, tmp_path):
    frame, holds, given = made(name)
    untrained(frame).save(tmp_path / "model")
    model = triflow.load(tmp_path / "model")
    for text in KINDS[name][1]:
        assert text in model.rules
        assert text in str(model)
        assert model.summary.rules.str.contains(text, regex=False).any()
    incomplete = frame[:12].mask(np.eye(12, frame.shape[1], dtype=bool))
    for rows in (
        model.sample(3000, seed=0),
        model.sample(30, given, 0),
        model.impute(incomplete, seed=0),
    ):
        assert holds(rows).all()
        assert model.log_prob(rows).isfinite().all()
    assert model.log_prob(frame).isfinite().all()

    shuffled = frame.apply(lambda cells: cells.sample(frac=1, random_state=len(cells.name)).array)
    shuffled.iloc[:, 0] = frame.iloc[::-1, 0].array
    with pytest.warns(UserWarning, match="-inf"):
        assert model.log_prob(shuffled[~holds(shuffled)]).isinf().all()


@pytest.mark.parametrize("name", ["nights", "a_rounded_tax", "close_times", "a_list_price"])
def test_the_text_of_a_rule_declares_it_and_drops_it(name):
    frame, holds, _ = made(name)
    texts = [*KINDS[name][1]]
    declared = untrained(frame, rules=texts, drop_rules="all")
    assert sorted(declared.rules) == sorted(texts)
    assert holds(declared.sample(500, seed=0)).all()
    dropped = untrained(frame, drop_rules=texts)
    assert not {*texts} & {*dropped.rules}
    assert not holds(dropped.sample(500, seed=0)).all()


@pytest.fixture(scope="module")
def small():
    """A model with four kinds of rule, a point mass and missing values, and all of its rows."""
    rng = np.random.default_rng(0)
    a = rng.integers(0, 5, 900)
    b = np.where(rng.random(900) < 0.7, 4, rng.integers(0, 7, 900)).clip(min=a)
    frame = pd.DataFrame(
        {"a": a, "b": b, "c": a + b, "d": a + rng.integers(0, 3, 900)}, dtype=float
    )
    frame["word"] = np.where(a < 2, rng.choice([*"xy"], 900), rng.choice([*"yz"], 900))
    frame[["b", "c"]] = frame[["b", "c"]].mask(rng.random((900, 2)) < 0.2)
    model = untrained(frame, rules=["near(d, a)"], order=[*"abcd"])
    assert {"b >= a", "c == a + b", "pairs(a, word)"} <= {*model.rules}
    assert mixed_of(model.flow.types[1]).heaps
    values = range(5), [*range(7), np.nan], [*range(12), np.nan], range(-1, 8), "xyz"
    rows = pd.DataFrame(itertools.product(*values), columns=frame.columns).astype(
        {"a": float, "d": float}
    )
    with pytest.warns(UserWarning, match="-inf"):
        return model, rows, model.log_prob(rows).exp().numpy()


def flow_rows(model, frame):
    return model.codec.rows_of(model.schema.encode(frame))


def fits_law(drawn, rows, probabilities):
    counts = drawn.fillna(-9).value_counts().reindex(pd.MultiIndex.from_frame(rows.fillna(-9)))
    counts, expected = counts.fillna(0).to_numpy(), len(drawn) * probabilities / probabilities.sum()
    assert counts[probabilities > 0].sum() == len(drawn)
    common = expected > 5
    grouped = [np.append(cells[common], cells[~common].sum() + 1) for cells in (counts, expected)]
    return stats.chisquare(*grouped).pvalue > 1e-3


@pytest.mark.parametrize("path", ["kernels", "torch"])
def test_probabilities_sum_to_one_and_are_those_of_the_samples(small, path, monkeypatch):
    model, rows, probabilities = small
    if path == "torch":
        take_slow_path(monkeypatch)
        assert model.log_prob(rows[probabilities > 0]).exp().numpy() == pytest.approx(
            probabilities[probabilities > 0], rel=1e-3
        )
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    assert fits_law(model.sample(20_000, seed=0), rows, probabilities)
    assert fits_law(model.sample(2**13, seed=0, qmc=True), rows, probabilities)


@pytest.mark.parametrize("given", [{"c": 6}, {"d": 3}, {"c": 5, "d": 2}, {"c": 5, "b": 3}], ids=str)
def test_a_solved_condition_follows_the_models_own_probabilities(small, given):
    model, rows, probabilities = small
    fitting = (rows[[*given]] == pd.Series(given)).all(axis=1).to_numpy()
    drawn = pd.concat([model.sample(500, given, seed) for seed in range(4)])
    assert fits_law(drawn, rows, probabilities * fitting)


def test_residuals_are_uniform_and_rise_with_the_value(small):
    model = small[0]
    drawn = model.sample(5000, seed=0)
    u = model.rosenblatt(drawn, seed=0)
    assert min(stats.kstest(u[name], "uniform").pvalue for name in u) > 1e-3
    ranges = u.b[drawn.a == 1].groupby(drawn.b).agg(["min", "max"]).to_numpy().ravel()
    assert (np.diff(ranges) >= 0).all()
    rows = model.flow.inverse_rosenblatt(u.to_numpy()).detach()
    same = np.isclose(rows, flow_rows(model, drawn), equal_nan=True).all(1)
    assert same.mean() > 0.999


def test_a_cut_density_integrates_to_one():
    model = untrained(made("order_of_floats")[0])
    assert mixed_of(model.flow.types[1]).ends[1] == 1
    edges = 1 - np.geomspace(0.4, 1e-9, 20_000)  # its margin's segments crowd towards 1
    rows = pd.DataFrame({"a": 0.6, "b": (edges[1:] + edges[:-1]) / 2})
    assert np.exp(model.conditional_log_probs(rows).b) @ np.diff(edges) == pytest.approx(
        1, abs=2e-3
    )


def test_a_declared_formula_may_round_its_halves_either_way():
    price = np.random.default_rng(0).integers(100, 9000, ROWS) / 100
    frame = pd.DataFrame({"price": price, "tax": (0.05 * price).round(2)})
    model = untrained(frame, rules=["tax == 0.05 * price"])
    drawn = model.sample(2000, seed=0)
    assert (drawn.tax - 0.05 * drawn.price).abs().max() < 0.00501
    assert model.log_prob(frame).isfinite().all()


def test_training_finds_the_law_up_to_the_edge():
    """On the triangle, b is uniform between a and 1."""
    a, b = np.sort(np.random.default_rng(0).random((2, 4000)), 0)
    drawn = quick_table(pd.DataFrame({"a": a, "b": b}), 200).sample(20_000, seed=0)
    within = (drawn.b - drawn.a) / (1 - drawn.a)
    assert (within < 0.02).mean() == pytest.approx(0.02, abs=0.005)
    assert stats.kstest(within, "uniform").statistic < 0.03


def test_a_trips_length_follows_its_distance_and_a_place_its_town():
    rng = np.random.default_rng(0)
    frame = made("close_times")[0].assign(town=rng.choice([*"abcdefgh"], ROWS))
    frame["km"] = (frame.end - frame.start).dt.total_seconds() / 200 * rng.lognormal(0, 0.2, ROWS)
    frame["north"] = (3 * frame.town.map(ord) + 0.03 * rng.normal(size=ROWS)).round(5)
    drawn = quick_table(frame, 50).sample(5000, seed=0)
    ours, real = (
        (x.end - x.start).dt.total_seconds().corr(x.km, "spearman") for x in (drawn, frame)
    )
    assert ours == pytest.approx(real, abs=0.04)
    assert (drawn.north - 3 * drawn.town.map(ord)).abs().max() < 0.5


@pytest.mark.parametrize("seed", range(3))
def test_rules_that_hold_by_accident_rule_out_few_new_rows(seed):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(5400, 1)) + rng.normal(size=(5400, 24)) * np.geomspace(0.1, 1, 24)
    frame = pd.DataFrame((z + rng.normal(size=24)).round(2)).add_prefix("x")
    for name in frame.columns[1::2]:
        frame[name] = pd.qcut(frame[name], 6, labels=False).map(dict(enumerate("uvwxyz")))
    with np.errstate(all="ignore"), pytest.warns(UserWarning, match="-inf"):
        scores = untrained(frame[:400]).log_prob(pd.concat([frame[400:], frame[:1].assign(x1="?")]))
    assert scores[:-1].isinf().double().mean() < 0.005


@pytest.mark.parametrize("shape", [1, 2, 3])
def test_an_order_is_found_also_where_the_gaps_fade_towards_zero(shape):
    rng = np.random.default_rng(0)
    a, gap = rng.gamma([[4], [shape]], 400, (2, 1000)).round()
    start = START + seconds(rng.integers(0, 10**7, 1000))
    frame = pd.DataFrame({"a": a, "b": a + gap, "start": start, "end": start + seconds(gap[::-1])})
    assert {"b >= a", "end >= start"} <= {*untrained(frame).rules}


def test_a_lookup_keeps_no_entry_that_few_rows_hold(tmp_path):
    day = np.r_[np.arange(200) % 20, 30, 30, 31]
    rate = 1000 + 37 * (day**2 % 41)
    frame = pd.DataFrame({"date": START + days(day), "rate": rate})
    model = untrained(frame.assign(x=np.arange(203) % 7 + 0.5))
    assert "rate == lookup(date)" in model.rules
    (cases,) = relations_of(model.flow.types[model.flow.names.index("rate")]).cases
    assert {case.low for case in cases.cases} - {None} <= {*rate[:200], 1.0}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start >= end", r"broken by 600 of 600 rows(?s:.*)start +end\n0 +202"),
        ("end >= begin", "names 'begin', which is not among"),
        ("end >= start + 5", "needs a unit"),
        ("end >= 2020", "compares a time with a number"),
        ("km * km >= 0", "is not linear"),
        ("km / 0 >= 0", "is not linear"),
        ("word >= km", "for categories use lookup or pairs"),
        ("word == lookup(km)", "a number that repeats"),
        ("near(one, km)", "has only one value"),
        ("km != 3", "is not understood"),
        ("km >= " + "(" * 3000, "is not understood"),
        ("km >= open('made', 'w')", "names 'open'"),
        ("km.km >= 0", "is not understood|is not among"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_rule_is_refused_with_its_cause(text, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = made("close_times")[0].assign(km=np.arange(ROWS) / 7, word=[*"abc"] * 200, one=1)
    with pytest.raises(ValueError, match=cause):
        quick_table(frame, rules=[text])
    assert not [*tmp_path.iterdir()]


def test_declared_rules_need_no_evidence_and_hold_in_any_order():
    rng = np.random.default_rng(0)
    low, more = rng.integers(1, 30, (2, 15))
    frame = pd.DataFrame({"low price": low, 7: low + more, "more": more, "x": 5.5 + rng.random(15)})
    rules = ["`7` == low price + more", "0 < low price < 2 * more + 30", "x > 5"]
    for order in itertools.permutations(frame.columns[:3]):
        drawn = untrained(frame, rules=rules, order=order).sample(1000, seed=0)
        assert (drawn[7] == drawn["low price"] + drawn.more).all()
        assert drawn["low price"].between(0, 2 * drawn.more + 30, "neither").all()
        assert (drawn.x > 5).all()


def test_a_condition_that_breaks_a_rule_names_it():
    model = untrained(made("close_times")[0])
    with pytest.raises(ValueError, match=r"breaks a rule: .*end >= start"):
        model.sample(1, {"start": "2021-03-04 10:00", "end": "2021-03-03 10:00"})


def test_a_grown_column_keeps_its_rules_with_the_old_ones():
    frame, holds, _ = made("a_total_in_front")
    old = untrained(frame[["rebate", "tip", "fare"]])
    grown = old.grow(frame, steps=1, progress=False)
    assert holds(grown.sample(500, seed=0)).all()
    assert torch.equal(
        grown.flow.marginal(3).log_prob(flow_rows(old, frame)),
        old.flow.log_prob(flow_rows(old, frame)),
    )


def test_a_near_column_is_judged_by_its_distance_in_a_diagnosis():
    rng = np.random.default_rng(0)
    start = rng.integers(0, 10**6, ROWS)
    flow = untrained(pd.DataFrame({"a": start, "b": start + rng.poisson(30, ROWS)})).flow
    x = torch.tensor([[1e3, 9e5], [1e3 + 30, 9e5 + 30]], dtype=torch.float64)
    broad = broad_log_densities(flow.types, x, x)[1]
    assert broad[0] == broad[1] > -6


def test_a_time_that_a_later_category_rules_out_is_not_filled():
    rng = np.random.default_rng(0)
    left = rng.random(ROWS) < 0.5
    times = (START + seconds(rng.integers(0, 10**7, ROWS))).where(left)
    frame = pd.DataFrame({"left_at": times, "status": np.where(left, "gone", "here")})
    model = untrained(frame, order=["left_at"])
    filled = model.impute(frame[:40].assign(left_at=pd.NaT), seed=0)
    assert filled.left_at.notna().tolist() == left[:40].tolist()


def test_a_flag_is_no_rounded_sum_of_other_columns():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(0, 2, 500), "b": rng.integers(0, 2, 500)})
    frame["c"] = rng.integers(0, 2, 500)
    frame["size"] = 100 * frame.a + 100 * frame.b + rng.integers(0, 20, 500)
    frame["a"] = frame.pop("a")
    model = quick_table(frame)
    assert not [rule for rule in model.rules if "==" in rule and "lookup" not in rule]
    assert {*model.sample(5000, seed=0).a} == {0, 1}


def test_flags_that_make_up_a_number_stay_exclusive():
    rng = np.random.default_rng(0)
    waves, school = rng.integers(0, 5, (2, 600))
    flags = {f"wave{k}": (waves == k).astype(int) for k in range(1, 5)}
    products = {f"{name}_school": flag * (school + 8) for name, flag in flags.items()}
    frame = pd.DataFrame({**flags, "year": 72 + 2 * waves, **products})
    rows = quick_table(frame.assign(pay=rng.normal(size=600))).sample(5000, seed=0)
    assert rows[[*flags]].sum(axis=1).max() == 1
    assert ((rows.wave2_school > 0) == rows.wave2).all()


def test_a_rounded_remainder_stays_within_its_own_range():
    rng = np.random.default_rng(0)
    used, left = rng.integers(0, 40, 500), rng.geometric(0.15, 500) - 1
    minutes = 60 * (used + left) + rng.integers(-29, 30, 500)
    frame = pd.DataFrame({"used": used, "minutes": minutes, "left": left})
    model = quick_table(
        frame, order=[*frame], drop_rules="all", rules=["left == minutes / 60 - used"]
    )
    assert model.sample(5000, seed=0).left.min() == 0
    assert model.log_prob(frame).isfinite().all()


def test_an_order_with_a_looked_up_column_restricts_the_other():
    rng = np.random.default_rng(0)
    age = rng.integers(20, 50, 1500)
    wed = rng.integers(15, age + 1)
    frame = pd.DataFrame({"wed": wed, "early": wed < 20, "square": age**2, "age": age})
    model = quick_table(frame.assign(pay=rng.normal(size=1500)), rules=["age == lookup(square)"])
    rows = model.sample(5000, seed=0)
    assert {"early == lookup(wed)", "age >= wed"} <= {*model.rules}
    assert (rows.age >= rows.wed).all()


@pytest.mark.parametrize("rows", [14, 39])
def test_an_exact_sum_needs_few_rows(rows):
    rng = np.random.default_rng(0)
    a, b, other = rng.gamma(3, 10, (3, rows)).round(2)
    frame = pd.DataFrame({"a": a, "other": other, "b": b, "total": (a + b).round(2)})
    drawn = quick_table(frame).sample(500, seed=0)
    np.testing.assert_allclose(drawn.total, drawn.a + drawn.b)


def test_a_few_odd_totals_leave_the_others_exact():
    rng = np.random.default_rng(0)
    goods, freight = rng.gamma([[3], [2]], [[300], [40]], (2, ROWS)).round(2)
    odd = (rng.random(ROWS) < 0.05) * rng.uniform(-0.4, 0.4, ROWS)
    total = (goods + freight).round(2) + odd
    drawn = quick_table(pd.DataFrame({"total": total, "goods": goods, "freight": freight}))
    errors = drawn.sample(5000, seed=0).eval("total - goods - freight").abs()
    assert (errors < 1e-9).mean() == pytest.approx(0.95, abs=0.025)


def test_a_near_relation_that_would_hide_round_values_is_not_kept():
    rng = np.random.default_rng(0)
    price = rng.uniform(50, 5000, ROWS).round(2)
    paid = price + rng.normal(0, 20, ROWS)
    paid = np.where(rng.random(ROWS) < 0.9, paid.round(), paid.round(2))
    model = quick_table(pd.DataFrame({"price": price, "paid": paid}), order=["price"])
    assert not model.rules
    assert (model.sample(5000, seed=0).paid % 1 == 0).mean() == pytest.approx(0.9, abs=0.04)


def test_two_near_sums_keep_each_column_and_its_point_mass():
    rng = np.random.default_rng(0)
    loan, paid, interest = rng.gamma([[4], [2], [2]], [[5000], [300], [100]], (3, ROWS)).round(2)
    paid = np.where(rng.random(ROWS) < 0.06, loan, paid)
    odd = (rng.random((2, ROWS)) < 0.05) * rng.uniform(-0.004, 0.004, (2, ROWS))
    balance, total = (loan - paid + 100 * abs(odd[0])).round(2), (paid + interest).round(2) + odd[1]
    columns = {"loan": loan, "balance": balance, "total": total, "paid": paid, "interest": interest}
    frame = pd.DataFrame(columns)
    drawn = quick_table(frame, 100, objective="likelihood").sample(5000, seed=0)
    for name in frame:
        assert stats.ks_2samp(drawn[name], frame[name]).statistic < 0.07
    assert (drawn.balance == 0).mean() == pytest.approx(0.06, abs=0.03)
    for error in ("loan - balance - paid", "total - paid - interest"):
        assert (drawn.eval(error).abs() < 0.0051).mean() > 0.9


def test_a_formula_on_a_very_fine_grid_scores_its_own_rows():
    year, month = np.random.default_rng(0).integers([[2000], [1]], [[2016], [13]], (2, ROWS))
    frame = pd.DataFrame({"year": year, "month": month, "date": year + (month - 1) / 12})
    model = quick_table(frame)
    assert model.log_prob(frame).isfinite().all()
    assert model.sample(500, seed=0).eval("date - year - (month - 1) / 12").abs().max() < 1e-7


@pytest.mark.parametrize(
    ("towns_a_region", "rules"),
    [(2, []), (6, ["region == lookup(county)", "county == lookup(town)"])],
    ids=["a copy", "a lookup"],
)
def test_a_looked_up_column_can_be_the_source_of_another(towns_a_region, rules):
    town = pd.Series(np.random.default_rng(0).integers(0, 12, ROWS))
    frame = pd.DataFrame({"town": town, "county": town // 2, "region": town // towns_a_region})
    frame = "n" + frame.astype(str)
    drawn = untrained(frame, rules=rules).sample(500, seed=0)
    assert {*drawn.value_counts().index} == {*frame.value_counts().index}


@pytest.mark.parametrize("rounding", [np.floor, np.ceil])
def test_a_formula_may_round_down_or_up(rounding):
    minutes = np.random.default_rng(0).integers(0, 3000, ROWS)
    model = untrained(pd.DataFrame({"minutes": minutes, "hours": rounding(minutes / 60)}))
    drawn = model.sample(2000, seed=0)
    assert "hours == minutes / 60" in model.rules
    assert drawn.hours.equals(rounding(drawn.minutes / 60))


def test_a_lookup_does_not_keep_the_first_rows_rare_value():
    product = np.r_[99, np.arange(200) % 10]
    frame = pd.DataFrame({"product": [f"p{code}" for code in product], "price": 7 + product**2})
    model = untrained(frame)
    assert model.rules == ["price == lookup(product)"]
    (cases,) = relations_of(model.flow.types[1]).cases
    assert {case.low for case in cases.cases} - {None} == {*frame.price[1:]}


def test_designing_a_table_changes_none_of_its_arguments(monkeypatch):
    """The end is given another calendar, and the rare towns other codes."""
    frame = made("close_times")[0].assign(town=[f"t{row % 90}" for row in range(ROWS)])
    design_table, calls = building.design_table, []

    def spied(*arguments):
        before = copy.deepcopy(arguments[:3])
        calls.append((before, arguments[:3], design_table(*arguments)))
        return calls[0][-1]

    monkeypatch.setattr(building, "design_table", spied)
    quick_table(frame)
    (((schema, parts, sample), (same_schema, same_parts, same_sample), design),) = calls
    assert design.schema.columns["end"].calendar != schema.columns["end"].calendar
    assert design.schema.columns["town"].levels != schema.columns["town"].levels
    assert (same_schema.to_config(), same_parts) == (schema.to_config(), parts)
    np.testing.assert_array_equal(same_sample.values, sample.values)
    np.testing.assert_array_equal(design.sample.values, design.schema.encode(frame))


def test_a_declared_rule_may_bound_a_constant_and_a_base_may_have_a_duration():
    frame = made("close_times")[0].assign(refund=0)
    rules = ["near(end, start + 20 minutes)", "refund >= 0"]
    model = untrained(frame, rules=rules, drop_rules="all")
    assert model.rules == rules
    drawn = model.sample(2000, seed=0)
    ours, real = ((rows.end - rows.start).dt.total_seconds() for rows in (drawn, frame))
    assert stats.ks_2samp(ours, real).statistic < 0.15


def test_most_rows_pay_their_products_list_price_exactly():
    """The centre of a product is then its list price, and not the mean of what was paid."""
    rng = np.random.default_rng(0)
    prices = pd.Series(rng.gamma(3, 20, 60).round(2)).add_prefix("p")
    listed = prices.sample(2000, replace=True, random_state=0)
    paid = listed.where(rng.random(2000) < 0.85, (listed * rng.uniform(0.7, 1, 2000)).round(2))
    model = quick_table(paid.rename_axis("product").reset_index(name="paid"), groups=False)
    drawn = model.sample(3000, seed=0)
    assert (drawn.paid == drawn["product"].map(prices)).mean() == pytest.approx(0.85, abs=0.04)


def test_a_column_takes_no_base_that_would_cost_it_a_point_mass():
    rng = np.random.default_rng(0)
    loan = rng.uniform(5000, 40_000, 1500).round(2)
    balance = np.where(rng.random(1500) < 0.06, 0, loan - rng.gamma(2, 50, 1500)).round(2)
    model = quick_table(pd.DataFrame({"loan": loan, "balance": balance}), order=["loan"])
    assert (model.sample(4000, seed=0).balance == 0).mean() == pytest.approx(0.06, abs=0.025)


def test_the_base_of_a_near_sum_spares_the_column_with_a_point_mass():
    """The balance is the wider column, but as a distance it would never come out as exactly 0."""
    rng = np.random.default_rng(0)
    loan = rng.uniform(5000, 40_000, 1500).round(2)
    is_repaid, has_fee = rng.random((2, 1500)) < 0.06
    paid = np.where(is_repaid, loan, loan * rng.uniform(0, 0.3, 1500)).round(2)
    balance = (loan - paid + (has_fee & ~is_repaid) * rng.random(1500)).round(2)
    frame = pd.DataFrame({"loan": loan, "balance": balance, "paid": paid})
    model = quick_table(frame, order=["loan"])
    assert "near(paid, loan - balance)" in model.rules
    assert (model.sample(4000, seed=0).balance == 0).mean() == pytest.approx(0.06, abs=0.025)
