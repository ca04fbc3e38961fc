"""Ordinary data that break density models. All fits use the default objective."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import banana, banana_log_density, quick_fit, quick_table, same_state, score, seeded
from scipy import stats

import triflow
from triflow.cdfs import Mixture, Spline
from triflow.rows import RowSource
from triflow.supports import Interval, Positive
from triflow.training.split import hold_out

TRAIN, TEST = banana(2000), banana(4000, seed=1)
EARLY = 40  # steps that make nearly all of the gain, before rounding has had time to grow


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def plain_score():
    return score(quick_fit(TRAIN, EARLY, objective="likelihood"), TEST)


@pytest.mark.parametrize(
    ("scale", "shift", "precision"),
    [
        ([1e-8, 1e9], 0, "f8"),
        ([1e-8, 1e9], 0, "f4"),
        ([1, 1], 1.7e9, "f8"),
        ([1e-90, 1e90], 0, "f8"),
    ],
)
def test_units_do_not_change_the_fit(scale, shift, precision, plain_score):
    train, test = ((x * scale + shift).astype(precision) for x in (TRAIN, TEST))
    flow = quick_fit(train, EARLY, objective="likelihood")
    assert score(flow, test) + np.log(scale).sum() == pytest.approx(plain_score, abs=0.001)
    samples = flow.sample(4000, generator=seeded()).numpy()
    assert samples.dtype == precision
    assert stats.kstest((samples[:, 0] - shift) / scale[0], "norm").statistic < 0.04


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_one_column_with_two_modes(shape, rng):
    x = rng.choice([-3, 3], 2000) + 0.5 * rng.normal(size=2000)
    samples = quick_fit(x.reshape(shape)).sample(10_000, generator=seeded())[:, 0].numpy()
    truth = lambda y: (stats.norm.cdf(y, -3, 0.5) + stats.norm.cdf(y, 3, 0.5)) / 2  # noqa: E731
    assert stats.kstest(samples, truth).statistic < 0.04
    assert (abs(samples) < 1).mean() < 0.005


def test_far_narrow_modes_have_a_finite_monotone_inverse(rng):
    x = np.repeat([-100, 100], 1000) + 0.01 * rng.normal(size=2000)
    flow = quick_fit(x.astype("f4"), steps=600)
    quantiles = flow.inverse_rosenblatt(torch.linspace(0, 1, 1001)).detach()[:, 0]
    assert quantiles.isfinite().all()
    assert (quantiles.diff() >= 0).all()
    np.testing.assert_allclose(quantiles[[250, 750]], [-100, 100], atol=0.05)


@pytest.mark.parametrize("columns", [1, 3, 22])
def test_thirty_rows_do_not_collapse(columns, rng):
    flow = triflow.fit(rng.normal(size=(30, columns)), progress=False)
    fresh = rng.normal(size=(2000, columns))
    assert (stats.norm.logpdf(fresh).sum(1).mean() - score(flow, fresh)) / columns < 0.25


@pytest.mark.parametrize("columns", [1, 2])
def test_the_first_column_follows_the_context(columns, rng):
    context, x = rng.normal(size=2000), 0.1 * rng.normal(size=(2000, columns))
    x[:, 0] += 3 * context
    flow = quick_fit(x, steps=100, context=context)
    contexts = torch.linspace(-2, 2, 10_000)[:, None]
    error = flow.sample(2, contexts, generator=seeded())[..., 0] - 3 * contexts[:, 0]
    assert error.mean().abs() < 0.02
    assert error.std() == pytest.approx(0.1, rel=0.15)


def test_a_context_acts_nonlinearly_beside_a_constant_one():
    def contexts(x):
        return np.c_[x[:, 0], np.full(len(x), 7.0)]

    valid = banana(300, seed=2)
    flow = quick_fit(
        TRAIN[:, 1], context=contexts(TRAIN), validation=(valid[:, 1], contexts(valid))
    )
    truth = stats.norm.logpdf(TEST[:, 1], TEST[:, 0] ** 2, 0.5).mean()
    assert truth - score(flow, TEST[:, 1], contexts(TEST)) < 0.06


@pytest.mark.parametrize("cdf", [Mixture(), Spline()], ids=repr)
@pytest.mark.parametrize(
    ("law", "low", "high"),
    [(stats.cauchy, 318 / 2, 318 * 2), (stats.norm, 3.09 * 0.9, 3.09 * 1.1)],
    ids=["cauchy", "normal"],
)
def test_tails_are_as_heavy_as_the_data(cdf, law, low, high):
    flow = quick_fit(
        law.rvs(size=20_000, random_state=0), steps=600, cdf=cdf, objective="likelihood"
    )
    lower, upper = flow.inverse_rosenblatt([0.001, 0.999])[:, 0]
    assert low < upper < high
    assert low < -lower < high


@pytest.mark.parametrize("column", [0, 1])
def test_a_sentinel_leaves_the_other_rows_well_fitted(column):
    x = TRAIN.copy()
    x[::100, column] = 9999
    flow = quick_fit(x, steps=800, critics=1)
    assert banana_log_density(TEST).mean() - score(flow, TEST) < 0.15
    assert flow.log_prob(x).isfinite().all()
    assert flow.sample(10_000).isfinite().all()


def test_tied_values_give_no_spikes(rng):
    x = rng.binomial(4, 0.5, size=3000)
    flow = quick_fit(x, steps=400)
    masses = stats.binom.pmf(range(5), 4, 0.5)
    np.testing.assert_allclose(flow.log_prob(range(5)).detach().exp(), masses, atol=0.05)
    rounded = flow.sample(20_000, generator=seeded()).round()
    np.testing.assert_allclose(
        [(rounded == k).double().mean() for k in range(5)], masses, atol=0.03
    )


def test_training_values_may_lie_on_a_bound(rng):
    def rows(n):
        return np.c_[rng.exponential(size=n).round(1), rng.uniform(size=n)]

    x = rows(2000)
    x[:2, 1] = 0, 1
    flow = quick_fit(x, supports=[Positive(), Interval(0, 1)])
    assert score(flow, rows(4000)) == pytest.approx(-1, abs=0.06)
    samples = flow.sample(50_000)
    assert (samples > 0).all()
    assert (samples[:, 1] < 1).all()


def test_weight_two_is_like_a_repeated_row():
    right = TRAIN[:, 0] > 0
    weighted = quick_fit(TRAIN, weights=1 + right, validation=0.2)
    repeated = quick_fit(np.r_[TRAIN, TRAIN[right]], validation=0.2)
    for flow in (weighted, repeated):
        share_below = flow.rosenblatt([-0.5, 0])[0].item()
        assert share_below == pytest.approx(stats.norm.cdf(-0.5) / 1.5, abs=0.025)
    assert score(weighted, TEST) == pytest.approx(score(repeated, TEST), abs=0.03)


def test_weight_zero_removes_a_row_altogether():
    x = abs(TRAIN)
    with_outlier = quick_fit(
        np.r_[[[-1e12, 1e12]], x], steps=20, weights=np.r_[0, np.ones(2000)], supports=Positive()
    )
    assert same_state(with_outlier, quick_fit(x, steps=20, supports=Positive()))


def test_copies_of_a_row_stay_on_one_side_of_the_split():
    training, validation = hold_out(RowSource.checked(np.tile(TRAIN, (3, 1)), None), 0.2, seeded())
    assert len(training) + len(validation) == 6000
    assert len(validation) == pytest.approx(1200, rel=0.15)
    assert not torch.isin(validation[:].x[:, 0], training[:].x[:, 0]).any()


def test_a_thousand_heavy_tailed_rows_start_with_a_heavy_tail(rng):
    flows = (quick_fit(rng.standard_t(3, 1000), steps=1) for _ in range(9))
    quantile = np.median([flow.inverse_rosenblatt([0.999]).item() for flow in flows])
    assert 0.7 < quantile / stats.t(3).ppf(0.999) < 1.6


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_values_that_differ_by_a_rounding_error_give_no_spikes(precision, rng):
    x = rng.normal(1000, 0.5, 3000).round(1).astype(precision)
    x[::50] = np.nextafter(x[::50], np.inf)
    flow = quick_fit(x, 100, objective="likelihood")
    assert score(flow, x) == pytest.approx(-stats.norm(scale=0.5).entropy(), abs=0.05)


def with_values(x, *runs):
    values = np.concatenate(runs)
    return np.r_[values, x[len(values) :]]


Z = np.random.default_rng(0).normal(size=600)
TWO_CLUSTERS = with_values(Z, Z[:20] / 100 - 50, Z[:20] / 100 + 50).astype(np.float32)


@pytest.mark.parametrize(
    ("x", "weights"),
    [
        (with_values(Z, np.full(20, -1e20), Z[:20] / 100 + 50), None),
        (with_values(Z, np.full(20, -np.finfo(float).max)), None),
        (TWO_CLUSTERS, with_values(np.full(600, 1e-12), np.arange(1, 41))),
        (TWO_CLUSTERS, with_values(np.ones(600), np.full(20, 1e-80))),
    ],
    ids=["a cluster of one value", "the lowest float", "a weightless bulk", "a weightless cluster"],
)
def test_degenerate_clusters_keep_their_shares(x, weights):
    flow = quick_fit(x, 5, weights=weights, objective="likelihood")
    assert flow.log_prob(x).isfinite().all()
    drawn = flow.sample(20_000, generator=seeded())[:, 0].numpy()
    for side in (-1, 1):
        share = np.average(side * x > 25, weights=weights)
        assert np.mean(side * drawn > 25) == pytest.approx(share, rel=0.3, abs=1e-3)


@pytest.mark.parametrize("kind", ["fit", "grow", "table", "density"])
def test_no_fit_returns_a_model_that_cannot_score_its_rows(kind, monkeypatch):
    x = banana(100)
    first = quick_fit(x[:, 0], 1)
    monkeypatch.setattr(
        "triflow.training.run.match_tails", lambda coordinates, *_: coordinates.spread.fill_(np.nan)
    )
    fits = {
        "fit": lambda: quick_fit(x, 1),
        "grow": lambda: triflow.grow(first, x, steps=1, progress=False),
        "table": lambda: quick_table(pd.DataFrame(x.round(1))),
        "density": lambda: triflow.fit_density(lambda x: -x.square().sum(1), 1, progress=False),
    }
    with pytest.raises(
        ValueError, match=r"in row \d+, column .*; the fitted model cannot score it"
    ):
        fits[kind]()
