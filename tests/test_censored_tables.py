"""Censored and noisy cells of tables: as text in files and frames, and stated by ``Observed``."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import triflow
from triflow import Observed, fit_table
from triflow.cli import main
from triflow.supports import Interval
from triflow.tables import Number, read_table

N = 1500
RNG = np.random.default_rng(0)
X, ERROR = RNG.normal(size=(2, N))
LEAD = np.exp(0.6 * X + 0.8 * ERROR).round(2)  # Its logarithm is standard normal.
SITE = RNG.choice(["north", "south"], N)
QUICK = {"steps": 1, "progress": False, "seed": 0}


def written(values, low=0.6, high=4):
    return [f"<{low}" if v < low else f">{high}" if v > high else str(v) for v in values]


LAB = pd.DataFrame({"lead": written(LEAD), "x": X, "site": SITE})
BELOW, ABOVE = LEAD < 0.6, LEAD > 4
PLAIN = LAB.assign(lead=LEAD).head(200)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def model():
    return fit_table(LAB, progress=False, seed=0)


# Reading


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n< 0.5,1\n0.7,2\n≥90,3\n=<-1,4\n", ["<0.5", 0.7, ">=90", "<=-1"]),
        ("a;b\n<0,5;1\n7;2\n>1.000,5;3\n≤\xa02;4\n", ["<0.5", 7.0, ">1000.5", "<=2"]),
        ('a,b\n">1,000",1.5\n"2,500",2\n8,3\n', [">1000", 2500, 8]),
    ],
)
def test_limits_are_read_in_the_spelling_of_their_file(tmp_path, text, expected):
    path = tmp_path / "lab.csv"
    path.write_text(text, encoding="utf-8")
    assert read_table(path)["a"].tolist() == expected


def test_a_workbook_has_numbers_beside_limits_with_a_decimal_comma(tmp_path):
    pd.DataFrame({"a": [0.7, "<0,5", 1.25, "> 90"]}).to_excel(tmp_path / "lab.xlsx", index=False)
    assert read_table(tmp_path / "lab.xlsx")["a"].tolist() == [0.7, "<0.5", 1.25, ">90"]


@pytest.mark.parametrize(
    ("cell", "cure"), [("<LOD", "write the limit as a number"), ("ND", "row 7 has 'ND'")]
)
def test_a_word_among_limits_is_the_cell_that_is_named(cell, cure):
    with pytest.raises(ValueError, match=cure):
        fit_table(LAB.assign(lead=LAB.lead.mask(LAB.index == 7, cell)), **QUICK)


def test_classes_stay_categories_unless_they_are_declared_numbers(rng):
    classes = {
        "income": ["<=50K", ">50K"],
        "age": ["<18", "18-30", ">65"],
        "test": [">7", ">8", "Norm"],
        "half": ["<38", ">=38"],
        "children": ["0", "1", "2", ">2"],
    }
    frame = pd.DataFrame({name: rng.choice(labels, 200) for name, labels in classes.items()})
    with pytest.warns(UserWarning, match="'children' has a few recurring numbers and limits"):
        drawn = fit_table(frame, **QUICK).sample(300, seed=0)
    assert {name: {*drawn[name]} for name in drawn} == {n: {*c} for n, c in classes.items()}

    counts = fit_table(frame[["children"]], kinds={"children": "number"}, **QUICK).sample(300)
    assert counts.children.min() == 0
    assert counts.children.max() > 2
    labelled = fit_table(LAB[["lead"]].head(50), kinds={"lead": "category"}, **QUICK)
    assert "<0.6" in {*labelled.sample(50, seed=0).lead}


# Fitting, against closed forms


def test_a_censored_log_normal_is_learned_beyond_both_limits(model):
    drawn = model.sample(40_000, seed=0)
    levels = np.array([0.02, 0.1, 0.2, 0.5, 0.95, 0.99])
    assert np.log(drawn.lead.quantile(levels)).to_numpy() == pytest.approx(
        stats.norm.ppf(levels), abs=0.2
    )
    uncensored, _ = np.polyfit(X, np.log(LEAD), 1)
    assert np.polyfit(drawn.x, np.log(drawn.lead), 1)[0] == pytest.approx(uncensored, abs=0.06)
    assert drawn.lead.min() > 0
    assert (drawn.lead == drawn.lead.round(2)).all()
    assert (drawn.lead == 0.6).mean() < 0.02
    assert f"{(BELOW | ABOVE).mean():.1%} were censored" in model.summary.support["lead"]
    assert model.flow.names[-1] == "lead"


def test_a_tobit_slope_is_not_flattened():
    limit = 1.0  # All exact values are positive, but the true ones are not.
    y = pd.Series(1 + 2 * X + ERROR)
    seen = Observed(pd.DataFrame({"x": X, "y": y.where(y > limit)}), high={"y": limit})
    drawn = fit_table(seen, progress=False, seed=0).sample(20_000, seed=0)
    assert np.polyfit(drawn.x, drawn.y, 1) == pytest.approx([2, 1], abs=0.15)
    assert drawn.y.notna().all()


def test_noise_is_taken_out_of_the_variance_and_scored_as_a_convolution(rng):
    frame = pd.DataFrame({"a": (X + ERROR).round(1), "b": 2 * X + rng.normal(size=N)})
    fitted = fit_table(Observed(frame, noise=pd.Series({"a": 1.0})), progress=False, seed=0)
    assert fitted.summary.kind["a"] == "continuous"
    covariance = fitted.sample(20_000, seed=0).cov().to_numpy()
    assert covariance == pytest.approx(np.array([[1, 2], [2, 5]]), rel=0.15)

    readings = pd.DataFrame({"a": [-2.0, 0.0, 2.0]})
    log_densities = fitted.marginal_log_prob(Observed(readings, noise=1.0))
    assert log_densities.numpy() == pytest.approx(stats.norm(0, 2**0.5).logpdf(readings.a), abs=0.2)
    means = fitted.conditional("b", Observed(readings, noise=1.0)).mean()
    assert means.numpy() == pytest.approx(readings.a, abs=0.25)


def test_lifetimes_in_whole_days_outlast_their_censoring(rng):
    days, watched = np.ceil(rng.exponential(5, N)), rng.integers(1, 12, N)
    times = pd.Series(pd.to_timedelta(np.minimum(days, watched), "D"), name="life")
    seen = Observed.censored(times, days <= watched)
    fitted = fit_table(seen, progress=False, seed=0)
    drawn = fitted.sample(20_000, seed=0).life.dt.days
    lives = stats.CensoredData.right_censored(times.dt.days, days > watched)
    kaplan_meier = stats.ecdf(lives).sf
    for day in (2, 6, 10):
        assert (drawn > day).mean() == pytest.approx(kaplan_meier.evaluate(day), abs=0.03)
    filled = fitted.impute(seen, seed=0).life
    assert ((filled > times) == (days > watched)).all()


def test_a_column_that_is_known_only_in_intervals_is_continuous():
    floors = pd.DataFrame({"a": np.floor(2 * X)})
    drawn = fit_table(Observed(floors * np.nan, floors, floors + 1), **QUICK).sample(5000, seed=0)
    assert drawn.a.std() == pytest.approx(2, abs=0.15)
    assert drawn.a.nunique() > 4900


def test_whole_numbers_below_one_are_zero_and_declared_bounds_hold(rng):
    counts = rng.poisson(np.exp(1.5 + X[:300]))
    frame = pd.DataFrame({"n": written(counts, 1, 20), "t": written(LEAD[:300] - 0.3)})
    fitted = fit_table(frame, kinds={"n": Number(high=25), "t": Number(low=-math.inf)}, **QUICK)
    filled = fitted.impute(frame, seed=0)
    assert (filled.n[counts == 0] == 0).all()
    assert filled.n[counts > 20].between(21, 25).all()
    assert filled.n.dtype.kind == "i"
    assert filled.t.min() < 0
    smooth = fit_table(frame[["n"]], kinds={"n": "continuous"}, **QUICK).impute(frame, seed=0)
    assert smooth.n[counts == 0].between(0, 1, "neither").all()


def test_no_rule_is_about_guessed_values_but_one_may_say_that_none_exists():
    tested = SITE == "north"
    frame = LAB.assign(lead=LAB.lead.where(tested), cap=np.where(BELOW, 0.6, LEAD + 1))
    fitted = fit_table(frame, **QUICK)
    assert [rule for rule in fitted.rules if "lead" in rule] == ["pairs(lead, site)"]
    assert fitted.log_prob(frame.head(100)).isfinite().all()
    assert (fitted.impute(frame.head(100), seed=0).lead.notna() == tested[:100]).all()
    with pytest.raises(ValueError, match="'lead', which has censored or noisy cells"):
        fit_table(frame, rules=["cap >= lead"], **QUICK)


def test_training_and_growing_take_censored_and_noisy_cells():
    fitted = fit_table(PLAIN, **QUICK)
    fitted.train(LAB.head(200), validation=LAB.iloc[200:260], **QUICK)
    seen = Observed(LAB.head(200).assign(z=ERROR[:200]), noise={"z": 0.3})
    grown = fitted.grow(seen, weights=np.arange(200) % 3, **QUICK)
    assert "100.0% were noisy" in grown.summary.support["z"]
    assert grown.log_prob(seen).isfinite().all()


def test_holes_beside_limits_are_kept_unless_they_are_unknown(rng):
    holed = LAB.head(400).mask(rng.random((400, 3)) < 0.2)
    recorded = fit_table(holed, **QUICK)
    assert recorded.sample(2000, seed=0).lead.isna().mean() == pytest.approx(0.2, abs=0.06)
    assert fit_table(Observed(holed), **QUICK).sample(500, seed=0).notna().all(axis=None)
    rows, complete = holed.head(20), recorded.complete
    assert torch.equal(recorded.log_prob(Observed(rows)), complete.marginal_log_prob(rows))
    means = recorded.conditional("x", Observed(rows)).mean()
    assert torch.equal(means, complete.conditional("x", rows).mean())


# Queries


def test_a_range_has_the_probability_of_the_values_in_it(model):
    row = LAB.head(1)
    cells = pd.concat([row] * 60).assign(lead=np.arange(1, 61) / 100)
    masses = model.log_prob(cells).exp()
    limits = pd.concat([row] * 2).assign(lead=["<0.6", "≤ 0,6"])
    expected = torch.stack([masses[:-1].sum(), masses.sum()]).log()
    assert torch.allclose(model.log_prob(limits), expected, atol=1e-4)
    stated = Observed(row.assign(lead=np.nan), high={"lead": 0.6})
    assert float(model.log_prob(stated)) == pytest.approx(float(expected[1]), abs=1e-4)
    terms = model.conditional_log_probs(limits)
    assert terms.sum(axis=1).to_numpy() == pytest.approx(expected.numpy(), abs=1e-4)
    assert terms.x.iloc[0] == pytest.approx(model.conditional_log_probs(cells).x.iloc[0], abs=1e-4)

    alone = model.marginal_log_prob(pd.DataFrame({"lead": ["<0.6", ">4"]})).exp()
    assert alone.numpy() == pytest.approx([BELOW.mean(), ABOVE.mean()], abs=0.03)


def test_a_noisy_reading_of_a_rounded_column_has_a_density_in_its_units(model):
    cells = pd.concat([LAB.head(1)] * 300).assign(lead=np.arange(1, 301) / 100)
    expected = model.log_prob(cells).exp().numpy() @ stats.norm(cells.lead, 0.2).pdf(1.004)
    noisy = Observed(LAB.head(1).assign(lead=1.004), noise={"lead": 0.2})
    assert float(model.log_prob(noisy).exp()) == pytest.approx(expected, rel=0.15)


def test_a_range_is_evidence_on_the_rest_of_its_row(model):
    limit = math.log(0.595)
    expected = -0.6 * stats.norm.pdf(limit) / stats.norm.cdf(limit)  # A truncated normal's mean.
    row = pd.DataFrame({"lead": ["<0.6"], "site": "north"})
    for given in (row, {"lead": "<0.6"}, {"lead": Interval(0, 0.59)}):
        assert float(model.conditional("x", given).mean()) == pytest.approx(expected, abs=0.1)
    filled = model.impute(pd.concat([row] * 1000).assign(x=np.nan), seed=0)
    assert filled.x.mean() == pytest.approx(expected, abs=0.12)


def test_imputation_fills_ranges_and_changes_nothing_else(model):
    filled = model.impute(LAB, seed=0)
    assert filled.lead[BELOW].between(0.01, 0.59).all()
    assert (filled.lead[ABOVE] > 4).all()
    assert (filled.lead == LEAD)[~BELOW & ~ABOVE].all()
    assert filled.x.equals(LAB.x)
    assert model.impute(LAB.head(50), ["x"], seed=0).equals(LAB.head(50))


def test_a_range_outside_the_support_is_impossible_and_stays(model):
    rows = LAB.head(2).assign(lead=["<-1", "<0.6"])
    with pytest.warns(UserWarning, match="1 of 2 rows have -inf"):
        assert model.log_prob(rows).isfinite().tolist() == [False, True]
    with pytest.warns(UserWarning, match="such as '<-1'"):
        first, second = model.impute(rows, seed=0).lead
    assert first == "<-1"
    assert 0 < second < 0.6


def test_a_narrow_range_on_a_grid_is_one_value_or_impossible(rng):
    counts = pd.DataFrame({"n": rng.poisson(3, 200)}).mask(ERROR[:200, None] > 1)
    fitted = fit_table(counts, **QUICK).complete
    rows = pd.DataFrame({"n": [np.nan]})
    three = Observed(rows, 2.5, 3.5)
    assert float(fitted.log_prob(three)) == pytest.approx(float(fitted.log_prob(rows.fillna(3))))
    assert fitted.rosenblatt(three, seed=0).equals(fitted.rosenblatt(rows.fillna(3), seed=0))
    with pytest.warns(UserWarning, match="have -inf"):
        assert fitted.log_prob(Observed(rows, 2.2, 2.4)).isneginf().all()


def test_the_other_questions_draw_or_weigh_the_true_value(model):
    rows = LAB.head(300)
    assert stats.kstest(model.rosenblatt(rows, seed=0).lead, "uniform").pvalue > 0.01
    assert (model.blame(rows.head(5)).lead[(BELOW | ABOVE)[:5]] == 0).all()
    assert model.counterfactual(rows, do={"x": 0.0}).lead.gt(0).all()


def test_every_command_works_on_a_file_with_limits(tmp_path, capsys):
    data, later, saved, out = (tmp_path / n for n in ("a.csv", "b.csv", "m.triflow", "out.csv"))
    german = LAB.assign(lead=LAB.lead.str.replace(".", ","))
    german.head(400).to_csv(data, sep=";", decimal=",", index=False)
    german.iloc[400:500].to_csv(later, sep=";", decimal=",", index=False)

    def run(*arguments):
        assert not main([*map(str, arguments)])

    run("fit", data, "-o", saved, "--steps", 1, "--seed", 0)
    assert "were censored" in str(triflow.load(saved))
    run("sample", saved, "-n", 50, "--given", "lead=<0.6", "-o", out)
    assert read_table(out).lead.between(0.01, 0.59).all()
    run("impute", saved, later, "-o", out)
    assert ((read_table(out).lead < 0.6) == BELOW[400:500]).all()
    count = (BELOW | ABOVE)[400:500].sum()
    assert f"Filled {count} of {count} missing or censored cells" in capsys.readouterr().err
    run("score", saved, later, "-o", out)
    assert np.isfinite(read_table(out).log_prob).all()
    run("predict", saved, later, "--column", "x", "-o", tmp_path / "out.parquet")
    predicted = read_table(tmp_path / "out.parquet")
    assert predicted.lead.tolist() == LAB.lead[400:500].tolist()
    run("report", saved, later, "--training", data, "-o", tmp_path / "report.html")
    assert "Some real cells are censored" in (tmp_path / "report.html").read_text()


def test_diagnose_passes_a_true_model_and_fails_one_that_misses_the_censored_share(model):
    drawn = model.sample(500, seed=1)
    assert triflow.diagnose(model, drawn.assign(lead=written(drawn.lead))).passed
    shifted = drawn.assign(lead=written((drawn.lead / 2).round(2)))
    assert "lead" in triflow.diagnose(model, shifted).retrain


# Bad input

HOLED = PLAIN.mask(np.arange(600).reshape(200, 3) % 7 == 0)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (Observed(PLAIN, noise=0.1), {}, "'site' cannot have limits or noise"),
        (Observed(PLAIN, high={"site": 1}), {}, "'site' cannot have limits or noise"),
        (Observed(HOLED, low=0), {}, "'site' cannot have limits or noise"),
        (Observed(PLAIN, noise={"x": 1}), {"kinds": {"x": "category"}}, "'x' cannot have limits"),
        (Observed(PLAIN.assign(day=pd.Timestamp(2024, 1, 1)), noise={"day": 1}), {}, "a duration"),
        (Observed(HOLED, low={"x": 2}, high={"x": 1}), {}, "above high"),
        (Observed(PLAIN, noise={"x": -1}), {}, "not negative"),
        (Observed(PLAIN, noise={"y": 1}), {}, "noise names 'y'"),
        (Observed(PLAIN, noise={"x": [1, 2]}), {}, "has 2 values"),
        (Observed(PLAIN, noise={"x": pd.Timedelta("1h")}), {}, "must be numbers"),
        (Observed(PLAIN, noise={"x": 1}), {"kinds": {"x": "integer"}}, "can have no step"),
        (Observed(PLAIN.assign(x=np.nan)), {}, "'x' of .* is never seen"),
        (PLAIN.assign(x="<1"), {"kinds": {"x": "number"}}, "'x' of .* is never seen"),
        (LAB, {"kinds": {"lead": Number(high=4)}}, "leave no value"),
        (LAB[["x"]], {"context": LAB[["lead"]]}, "a context, a set and do need exact values"),
    ],
)
def test_bad_limits_and_errors_are_refused(rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_table(rows, **options, **QUICK)
