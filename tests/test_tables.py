"""Table models: exact probabilities, faithful cells, conditions, recipes and files."""

import datetime
import itertools
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from helpers import quick_table as quick
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, spatial, stats

import triflow
from triflow import Stages
from triflow.tables import Category, Number, Time
from triflow.tables.margins.column_types import find_preference
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import find_range
from triflow.tables.schema.parts import Part

ODD_WORDS = ["NA", "007", "=1+1", "<b>", "東京"]


def shop(n, seed=0):
    rng = np.random.default_rng(seed)
    kind = rng.choice(ODD_WORDS, n, p=[0.4, 0.3, 0.2, 0.09, 0.01])
    size = rng.normal(size=n) + 2 * (kind == "007")
    return pd.DataFrame(
        {
            "kind": kind,
            "size": size,
            "refund": rng.lognormal(3, 1, n) * (rng.random(n) > 0.9),
            "price": np.exp(2 + 0.5 * size + 0.2 * rng.normal(size=n)).round(2).clip(max=30),
            "day": rng.integers(1, 32, n),
            "items": rng.poisson(np.exp(0.4 * size)),
            "note": np.where(
                rng.random(n) < np.where(size > 2, 0.1, 0.9), np.nan, size + rng.normal(size=n)
            ),
            "member": rng.random(n) < stats.norm.cdf(size),
        }
    )


@pytest.fixture(scope="module")
def model():
    return quick(shop(4000), 400, critics=1)


def test_samples_keep_point_masses_rounding_ranges_and_missing_values(model):
    real, drawn = shop(20_000, 1), model.sample(20_000, seed=0)
    pd.testing.assert_series_equal(drawn.dtypes, real.dtypes)
    assert set(drawn.kind) == set(ODD_WORDS)
    assert (drawn.refund.min(), drawn.price.max()) == (0, 30)
    assert (drawn.price == drawn.price.round(2)).all()
    assert set(drawn.day) == set(range(1, 32))
    assert drawn["items"].min() == 0
    assert drawn.drop(columns="note").notna().all(axis=None)
    for share in (
        lambda x: x.refund == 0,
        lambda x: x.price == 30,
        lambda x: x.note.isna(),
        lambda x: x.note[x["size"] > 2.3].isna(),
        lambda x: x.member[x["size"] < -0.5],
    ):
        assert share(drawn).mean() == pytest.approx(share(real).mean(), abs=0.04)


def test_residuals_of_its_own_samples_are_uniform_and_real_rows_pass(model):
    u = model.rosenblatt(model.sample(20_000, seed=0), seed=1)
    assert min(stats.kstest(u[name], "uniform").pvalue for name in u) > 1e-3
    assert triflow.diagnose(model, shop(500, 2), training=shop(4000)).passed
    doubled = shop(500, 2).assign(items=lambda x: 2 * x["items"])
    assert triflow.diagnose(model, doubled).retrain[0] == "items"


def test_absurd_or_impossible_rows_fail_the_diagnosis(model):
    for name, value in (("size", -999.0), ("price", 31.0)):
        rows = shop(300, 2)
        rows.loc[:5, name] = value
        result = triflow.diagnose(model, rows)
        assert not result.passed
        assert name in [*result.retrain, *result.impossible]


def test_imputation_goes_on_without_a_cell_that_it_cannot_use(model):
    rows = shop(20, 4).assign(size=np.nan)
    rows.loc[3, ["kind", "price"]] = "new", 31.0
    with pytest.warns(UserWarning, match="it is not used") as caught:
        filled = model.impute(rows, ["size"], seed=0)
    assert len(caught) == 2
    assert filled["size"].notna().all()
    pd.testing.assert_frame_equal(filled.drop(columns="size"), rows.drop(columns="size"))


def test_probabilities_sum_to_one_and_are_the_frequencies_of_samples():
    frame = shop(600)[["member", "items"]].assign(word=lambda x: x["items"].map({0: "a", 1: "b"}))
    model = quick(frame, 40, kinds={"items": Number(0, 40)}, drop_rules="all")
    rows = itertools.product([False, True], range(41), ["a", "b", None])
    rows = pd.DataFrame(rows, columns=frame.columns)
    p = model.log_prob(rows).exp().numpy()
    assert p.sum() == pytest.approx(1, abs=1e-5)
    counts = model.sample(50_000, seed=0).fillna("-").value_counts()
    counts = counts.reindex(pd.MultiIndex.from_frame(rows.fillna("-")), fill_value=0)
    assert (abs(counts - 50_000 * p) <= 4 * (50_000 * p) ** 0.5 + 2).all()


def test_the_start_keeps_the_missing_share_of_a_column_with_a_point_mass():
    frame = shop(3000).assign(first=np.random.default_rng(0).normal(size=3000))[["first", "refund"]]
    model = quick(frame.assign(refund=frame.refund.mask(frame.index % 4 == 0)), 1)
    assert model.sample(10_000, seed=0).refund.isna().mean() == pytest.approx(0.25, abs=0.02)


def test_a_point_mass_a_density_and_missing_add_up_to_one():
    amount = shop(3000).refund.mask(lambda x: x.index % 4 == 0)
    model, x = quick(amount.to_frame(), 20), np.geomspace(1e-6, 1e5, 100_001)
    p = model.log_prob(pd.DataFrame({"refund": [np.nan, 0, *x]})).exp().numpy()
    assert p[:2] == pytest.approx([0.25, 0.675], abs=0.02)
    assert p[:2].sum() + integrate.trapezoid(p[2:], x) == pytest.approx(1, abs=1e-3)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.integers(-3000, 3000), st.integers(1, 30)), min_size=1, max_size=40),
    st.booleans(),
)
def test_a_margin_holds_its_values_and_gives_only_possible_ones(runs, continuous):
    values = np.repeat(*np.array(runs).T) * (0.37 if continuous else 1.0)
    span = find_range(values, Part("x", step=0 if continuous else None))
    training = np.delete(values, slice(None, None, 6))
    preference = find_preference(training, span, Part("x"))
    margin = fit_segments(training, np.ones(len(training)), span, preference)
    values = torch.tensor(values)
    cells = margin.encode(values)
    assert (np.diff(margin.edges) > 0).all()
    assert cells.log_size.isfinite().all()
    np.testing.assert_allclose(margin.decode((cells.lower + cells.upper) / 2), values, atol=1e-6)
    drawn = margin.decode(torch.linspace(-12, 12, 999).double())
    assert margin.encode(drawn).log_size.isfinite().all()
    assert (drawn.diff() >= 0).all()


def every_dtype(n=300):
    rng = np.random.default_rng(0)

    def pick(values, dtype=None):
        return pd.Series(values, dtype=dtype).sample(n, replace=True, random_state=rng).array

    days = pd.date_range("2020-01-01", periods=400)
    return pd.DataFrame(
        {
            "uint8": pick(range(200, 256), "uint8"),
            "Int64": pick([1, 2, None, 99], "Int64"),
            "float32": rng.normal(size=n).round(2).astype("float32"),
            "tiny": 1e-8 * rng.normal(size=n),
            "boolean": pick([True, False, None], "boolean"),
            "flag": pd.Series(pick([True, False, None], object), dtype=object),
            "ordered": pd.Categorical(pick([*"SML"]), [*"SMLX"], ordered=True),
            "binned": pd.cut(rng.normal(size=n), [-9, 0, 1, 9]),
            "zoned": pick(
                [*pd.date_range("2021-03-01", periods=2000, freq="h", tz="Europe/Paris"), None]
            ),
            "weekdays": pick(pd.bdate_range("2020-01-01", periods=300)),
            "monthly": pick(pd.date_range("2000-01-31", periods=90, freq="ME")),
            "date": pick(days.date),
            "text date": pick(days.strftime("%d/%m/%Y")),
            "clock": pick([datetime.time(h, m) for h in range(9, 17) for m in (0, 30)]),
            "duration": pick(pd.to_timedelta(range(500), unit="min")),
            "decimal": pick([Decimal(cents) / 100 for cents in range(100, 900)]),
            "constant": "same",
            "pi": np.pi,
            "empty": np.nan,
            7: rng.normal(size=n),
        }
    )


def test_every_dtype_comes_back_and_survives_the_file(tmp_path):
    frame = every_dtype()
    fitted = quick(frame)
    fitted.save(tmp_path / "model")
    model = triflow.load(tmp_path / "model")
    drawn = model.sample(3000, seed=0)
    pd.testing.assert_frame_equal(drawn, fitted.sample(3000, seed=0))
    pd.testing.assert_series_equal(drawn.dtypes, frame.dtypes)
    pd.testing.assert_series_equal(model.sample(0).dtypes, frame.dtypes)
    for name in ("Int64", "boolean", "flag", "ordered", "binned", "clock", "constant", "pi"):
        assert set(drawn[name].dropna()) == set(frame[name].dropna())
    for name in ("date", "text date", "decimal"):
        assert type(drawn[name][0]) is type(frame[name][0])
    assert drawn.weekdays.dt.day_of_week.max() == 4
    assert drawn.monthly.dt.is_month_end.all()
    assert (drawn.zoned.dropna().dt.minute == 0).all()
    assert model.log_prob(frame).isfinite().all()
    assert model.log_prob(drawn).isfinite().all()
    assert len(str(model).splitlines()) == 1 + frame.shape[1]
    condition = frame.iloc[[5]].drop(columns=7).to_dict("list")
    fixed = model.sample(1, condition).drop(columns=7)
    pd.testing.assert_frame_equal(fixed, frame.iloc[[5]].drop(columns=7).reset_index(drop=True))


def test_copies_and_lookups_are_carried_along():
    frame = shop(500)[["kind", "size"]]
    frame = frame.assign(
        length=frame.kind.str.len(), inches=2.54 * frame["size"] + 1, again=frame.kind
    )
    model = quick(frame)
    assert model.flow.names == ("kind", "size")
    drawn = model.sample(300, {"length": 3, "inches": 3.54}, seed=0)
    assert set(drawn.kind) == {"007", "<b>"}
    assert (drawn.again == drawn.kind).all()
    np.testing.assert_allclose(drawn["size"], 1)
    with pytest.warns(UserWarning, match="column 'inches'"):
        assert model.log_prob(frame.assign(inches=0.0)).isinf().all()


def test_a_long_list_of_categories_keeps_its_shares_and_its_effect():
    rng = np.random.default_rng(0)
    town, income = rng.integers(400, size=8000), rng.normal(size=400)
    frame = pd.DataFrame(
        {"income": income[town] + 0.3 * rng.normal(size=8000), "town": [f"t{t}" for t in town]}
    )
    drawn = quick(frame, 100, objective="likelihood").sample(20_000, seed=0)
    assert drawn.town.nunique() > 395
    assert np.corrcoef(drawn.income, income[drawn.town.str[1:].astype(int)])[0, 1] > 0.85


def test_identifiers_and_free_text_are_named_and_never_stored(tmp_path):
    frame = shop(300)[["size", "price"]].assign(
        row=range(300),
        customerId=np.arange(300) ** 3,
        email=[f"user{i}@example.org" for i in range(300)],
    )
    with pytest.warns(UserWarning, match="is left out") as caught:
        model = quick(frame)
    assert [str(warning.message).split("'")[1] for warning in caught] == [
        "row",
        "customerId",
        "email",
    ]
    assert list(model.sample(2)) == ["size", "price"]
    model.save(tmp_path / "model")
    header = safetensors.safe_open(tmp_path / "model", "pt").metadata()["triflow"]
    assert "example.org" not in header
    assert sum(json.dumps(value) in header for value in frame["size"]) <= 4  # the extremes


def test_scoring_matches_names_and_says_what_is_impossible(model):
    frame = shop(50, 3)
    assert torch.equal(model.log_prob(frame.iloc[:, ::-1].assign(extra=1)), model.log_prob(frame))
    frame.loc[3, "kind"] = "new"
    with pytest.warns(UserWarning, match="1 of 50 rows .* column 'kind' .* 'new'"):
        assert model.log_prob(frame).isinf().nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    "condition", [{"kind": "東京"}, {"price": 25.01}, {"note": 3.0}, {"note": None}], ids=str
)
@pytest.mark.filterwarnings("ignore:.*log_prob -inf")  # a rule may bar the condition
def test_a_condition_gives_n_rows_that_follow_the_models_own_probabilities(model, condition):
    drawn = model.sample(1500, condition, seed=0)
    expected = pd.DataFrame(condition, range(1500)).astype(drawn[[*condition]].dtypes)
    pd.testing.assert_frame_equal(drawn[[*condition]], expected)
    prior = model.sample(30_000, {"kind": "東京"} if "kind" in condition else None, seed=1)
    weights = np.exp(model.conditional_log_probs(prior.assign(**condition))[[*condition]]).iloc[
        :, 0
    ]
    assert drawn["size"].mean() == pytest.approx(
        np.average(prior["size"], weights=weights), abs=0.1
    )
    assert drawn["size"].nunique() > 1400


def test_imputation_fills_only_the_missing_values_from_the_other_cells(model):
    truth = shop(150, 4).set_axis([5] * 150)
    incomplete = truth.assign(size=truth["size"].mask(np.arange(150) % 2 == 0))
    filled = model.impute(incomplete, ["size"], seed=0)
    pd.testing.assert_frame_equal(filled.drop(columns="size"), truth.drop(columns="size"))
    assert (filled["size"][1::2] == truth["size"][1::2]).all()
    assert np.corrcoef(filled["size"][::2], truth["size"][::2])[0, 1] > 0.7
    assert model.impute(incomplete[:20], seed=0).notna().all(axis=None)


def test_recipes_go_by_name(tmp_path):
    frame, quiet = shop(500), {"steps": 30, "progress": False, "objective": "likelihood"}
    graph = {"price": ["size"], "size": ["kind"]}
    small = triflow.fit_table(frame[["price", "size", "kind"]], parents=graph, **quiet)
    assert small.flow.names == ("kind", "size", "price")
    before = small.conditional_log_probs(frame)
    assert small.conditional_log_probs(frame.assign(kind="NA")).price.equals(before.price)

    grown = small.grow(frame, checkpoint=tmp_path / "run", **quiet)
    pd.testing.assert_frame_equal(grown.conditional_log_probs(frame)[[*before]], before, atol=1e-4)
    before = grown.conditional_log_probs(frame)
    history = grown.train(frame, schedule=Stages(["member"], restart=True), **quiet)
    assert [stage.column for stage in history.stages] == ["member"]
    assert (
        grown.conditional_log_probs(frame)
        .drop(columns="member")
        .equals(before.drop(columns="member"))
    )
    sparse = quick(frame, order="auto", parents="auto").flow
    assert sparse.parents[sparse.names.index("day")] == ()


def test_kinds_overrule_what_is_inferred():
    frame = shop(200)[["day", "items", "kind", "size"]].assign(when="01/02/2020")
    kinds = {
        "day": "category",
        "items": "continuous",
        "size": Number(-4, 6),
        "when": Time("%d/%m/%Y"),
    }
    model = quick(frame, kinds=kinds | {"kind": Category(ODD_WORDS)})
    assert model.summary.kind.tolist() == [
        "category",
        "continuous",
        "ordered category",
        "continuous",
        "constant",
    ]
    assert model.summary.support["size"] == "-4 to 6"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.sample(2, {"price": 31}), "31 in column 'price'.*outside its support"),
        (lambda m: m.sample(2, {"day": 1.5}), "1.5 in column 'day'"),
        (lambda m: m.sample(2, {"size": None}), "None in column 'size'"),
        (lambda m: m.sample(2, {"kind": "new"}), "'new' in column 'kind'"),
        (lambda m: m.sample(2, {"colour": 1}), "'colour', which is not among"),
        (lambda m: m.log_prob(shop(5).drop(columns="day")), r"lacks the columns \['day'\]"),
        (lambda _: quick(shop(5)), "rows must be at least 10"),
        (lambda _: quick(shop(50).to_numpy()), "must be a pandas DataFrame"),
        (lambda _: quick(shop(50).assign(size=np.inf)), "'size' holds inf"),
        (lambda _: quick(shop(50), kinds={"size": Number(low=0)}), "within"),
        (lambda _: quick(shop(50), kinds={"size": "float"}), "the kind of 'size' must be"),
        (lambda _: quick(shop(50), schedule="joint"), "no gradient"),
        (
            lambda _: quick(shop(50), parents={"day": ["size"], "size": ["day"]}),
            "cycle, size -> day",
        ),
        (lambda _: quick(shop(50).astype({"size": str})), "numbers as text"),
        (lambda _: quick(shop(50).assign(x=[*range(49), "oops"])), "row 49 has 'oops'"),
        (lambda _: quick(shop(50).assign(x=["01/02/2020", "03/04/2020"] * 25)), "could be"),
        (lambda _: quick(pd.DataFrame(np.zeros((10, 2001)))), "2,001 columns"),
        (
            lambda _: quick(pd.DataFrame({"x": range(20_001)}), kinds={"x": "category"}),
            "limit is 20,000",
        ),
    ],
)
def test_errors_name_the_cause(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_repeated_rows_are_not_memorised():
    rows, fresh = (pd.DataFrame(np.random.default_rng(n).normal(size=(n, 4))) for n in (60, 2000))
    with pytest.warns(UserWarning, match="360 rows repeat 60 combinations"):
        model, nearest = quick(pd.concat([rows] * 6), 300), spatial.KDTree(rows).query
    drawn = model.sample(2000, seed=0)
    assert not drawn[0].isin(rows[0]).any()
    # With copies on both sides of the split, these are about 0.6 and 16.
    assert np.median(nearest(drawn)[0]) / np.median(nearest(fresh)[0]) > 0.8
    assert model.log_prob(rows).mean() - model.log_prob(fresh).mean() < 4
