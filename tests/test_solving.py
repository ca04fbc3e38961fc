"""Evidence on a total, against sums over the model's own probabilities and its plain draws."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table

ROWS = 600


def with_total(terms, decimals=None):
    """A model of these terms and their total, which skips missing values."""
    frame = pd.DataFrame(terms)
    total = frame.sum(axis=1)
    frame["total"] = total if decimals is None else total.round(decimals)
    model = quick_table(frame, order=[*frame])
    assert any(rule.startswith("total ==") for rule in model.rules)
    return model


def rows_with_total(model, total, **values):
    """All rows with this total and these values of some terms, each with its probability."""
    rows = pd.DataFrame(itertools.product(*values.values()), columns=[*values], dtype=float)
    (other,) = {*model.summary.index} - {*values, "total"}
    rows[other] = (total - rows.sum(axis=1)).round(2)
    rows = rows.assign(total=total)[rows[other] >= 0]
    return rows.assign(p=model.log_prob(rows).exp().numpy())


def mostly_zero(rng, share, scale):
    return rng.exponential(scale, ROWS) * (rng.random(ROWS) > share)


@pytest.mark.filterwarnings("ignore:.*log_prob -inf")
def test_a_law_given_a_total_sums_to_one_although_a_term_is_often_zero():
    rng = np.random.default_rng(0)
    terms = {"fare": rng.gamma(4, 3, ROWS).round(2), "tip": mostly_zero(rng, 0.5, 2).round(2)}
    model = with_total(terms, 2)
    rows = rows_with_total(model, 15.0, tip=np.arange(1501) / 100)
    # With many rows each gets few particles, of which next to none would hit a tip of 0 by luck.
    estimates = model.marginal_log_prob(pd.DataFrame({"total": [15.0] * 200})).numpy()
    assert np.sqrt(np.mean((estimates - np.log(rows.p.sum())) ** 2)) < 0.1
    masses = model.conditional("fare", {"total": 15.0}).log_prob(rows.fare.to_numpy()).exp()
    assert masses.sum().item() == pytest.approx(1, abs=0.03)
    assert masses[0].item() == pytest.approx(rows.p[0] / rows.p.sum(), abs=0.02)


@pytest.mark.filterwarnings("ignore:.*log_prob -inf")
def test_several_terms_can_be_at_their_point_masses():
    rng = np.random.default_rng(0)
    fare, extra = rng.gamma(4, 60, ROWS).round(), rng.choice([0, 5, 10], ROWS)
    model = with_total({"fare": fare, "extra": extra, "tip": mostly_zero(rng, 0.6, 40).round()})
    rows = rows_with_total(model, 300, extra=range(11), tip=range(301))
    estimate = model.marginal_log_prob(pd.DataFrame({"total": [300]})).item()
    assert estimate == pytest.approx(np.log(rows.p.sum()), abs=0.04)
    drawn = model.sample(3000, {"total": 300}, seed=0)
    for event in ("tip == 0", "tip == 0 & extra == 5", "tip > 50"):
        truth = rows.query(event).p.sum() / rows.p.sum()
        assert drawn.eval(event).mean() == pytest.approx(truth, abs=0.03)


@pytest.mark.filterwarnings("ignore:.*log_prob -inf")
@pytest.mark.parametrize("order", [["bonus", "pay"], ["pay", "bonus"]], ids="-".join)
def test_a_missing_term_that_the_total_skips_is_a_point_mass(order):
    rng = np.random.default_rng(0)
    bonus = np.where(rng.random(ROWS) < 0.6, np.nan, rng.gamma(2, 100, ROWS).round())
    terms = {"pay": rng.gamma(9, 300, ROWS).round(), "bonus": bonus}
    model = with_total({name: terms[name] for name in order})
    rows = rows_with_total(model, 2800, bonus=[np.nan, *range(2801)])
    estimates = model.marginal_log_prob(pd.DataFrame({"total": [2800] * 200})).numpy()
    assert np.sqrt(np.mean((estimates - np.log(rows.p.sum())) ** 2)) < 0.1
    drawn = model.sample(2000, {"total": 2800}, seed=0)
    assert drawn.bonus.isna().mean() == pytest.approx(rows.p[0] / rows.p.sum(), abs=0.04)


def test_an_unrounded_term_keeps_its_point_mass_given_the_total():
    rng = np.random.default_rng(0)
    model = with_total({"fare": rng.gamma(4, 3, ROWS), "tip": mostly_zero(rng, 0.5, 2)})
    plain = model.sample(100_000, seed=0)
    truth = (plain.tip[plain.total.between(14.8, 15.2)] == 0).mean()
    drawn = model.sample(2000, {"total": 15.0}, seed=0)
    assert (drawn.tip == 0).mean() == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize("structural", [False, True])
def test_a_term_stays_missing_if_the_others_make_up_the_total(structural):
    rng = np.random.default_rng(0)
    bonus = np.where(rng.random(ROWS) < 0.045, np.nan, rng.integers(100, 200, ROWS))
    model = with_total({"pay": rng.gamma(9, 300, ROWS).round(), "bonus": bonus})
    rows = pd.DataFrame({"pay": 2500, "bonus": np.nan, "total": [2500, 2650]})
    filled = model.impute(rows, seed=0, structural=structural)
    assert filled.bonus.fillna(-1).tolist() == [-1, 150]
