"""Fits to rows with holes, censored values and errors, against the laws that made those rows."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import same_state, seeded
from scipy import stats

import triflow
from triflow import Observed
from triflow.columns.ranges import censored_alike
from triflow.supports import Periodic, Positive
from triflow.training.incomplete.deconvolution import HOLE, deconvolved

NAN = math.nan


def fit(seen, context=None, **options):
    options = {"critics": 1, "steps": 500, "progress": False} | options
    return triflow.fit(seen, context, **options).requires_grad_(False)


def line(rows, seed=0):
    """x is standard normal, and y is x plus an error of 0.5."""
    x, errors = np.random.default_rng(seed).normal(size=(2, rows))
    return np.c_[x, x + 0.5 * errors]


def parabola(rows, seed=0):
    x, errors = np.random.default_rng(seed).normal(size=(2, rows))
    return np.c_[x, x**2 + 0.15 * errors]


def divergence_from_line(flow):
    rows = line(5000, seed=1)
    truth = stats.multivariate_normal(cov=[[1, 1], [1, 1.25]]).logpdf(rows).mean()
    return truth - flow.log_prob(rows).mean().item()


def test_censored_lifetimes_give_the_true_survival_curves():
    rng = np.random.default_rng(0)
    dose = rng.uniform(-1, 1, 3000)
    lifetime, follow_up = np.exp(dose) * rng.weibull(1.5, 3000), rng.uniform(0, 2, 3000)
    seen = Observed.censored(np.minimum(lifetime, follow_up), lifetime < follow_up)
    doses, times = np.array([-0.7, 0, 0.7]), np.array([[0], [0.3], [0.8], [1.5]])
    law = fit(seen, dose, critics=5).conditional(0, context=doses)
    survival = np.exp(-((times / np.exp(doses)) ** 1.5))
    np.testing.assert_allclose(1 - law.cdf(times), survival, atol=0.05)
    assert not law.cdf(0.0).any()


def hidden_where_y_is_high(rows):
    is_hidden = np.random.default_rng(2).random(len(rows)) < stats.norm.cdf(rows[:, 1])
    return Observed(np.where(is_hidden[:, None] & [True, False], NAN, rows))


def in_bins(rows):
    low = np.floor(rows / 1.5) * 1.5
    return Observed(rows * NAN, low, low + 1.5)


def with_error_bars(rows):
    rng = np.random.default_rng(2)
    noise = rng.uniform(0.2, 0.9, rows.shape)
    return Observed(rows + noise * rng.normal(size=rows.shape), noise=noise)


def noisy_and_censored(rows):
    readings = rows + 0.5 * np.random.default_rng(2).normal(size=rows.shape)
    return Observed(np.where(readings < -0.5, NAN, readings), high=-0.5, noise=0.5)


@pytest.mark.parametrize(
    ("observe", "order"),
    [
        (hidden_where_y_is_high, [0, 1]),
        (hidden_where_y_is_high, [1, 0]),
        (lambda rows: Observed(np.where(rows < [0, -9], NAN, rows), high=0), [0, 1]),
        (lambda rows: Observed(np.where(rows > 0.5, NAN, rows), low=0.5), [0, 1]),
        (in_bins, [0, 1]),
        (with_error_bars, [0, 1]),
        (noisy_and_censored, [0, 1]),
    ],
    ids=["early holes", "late holes", "limit", "ceilings", "bins", "errors", "errors and limit"],
)
def test_the_law_of_the_true_values_is_found(observe, order):
    most = 0.12 if observe is noisy_and_censored else 0.05  # There, little is seen of one side.
    assert divergence_from_line(fit(observe(line(2000)), order=order)) < most


def test_close_columns_that_are_both_censored_keep_their_spread():
    x, error = line(1500).T
    rows = np.c_[x, x + 0.02 * (error - x)]
    draws = fit(Observed(np.where(rows < 0, NAN, rows), high=0)).sample(20_000)
    assert draws[:, 0].quantile(0.1).item() == pytest.approx(stats.norm.ppf(0.1), abs=0.4)
    assert draws.diff().abs().median() < 0.02


def test_a_sharp_line_stays_sharp_within_bounds():
    rng = np.random.default_rng(0)
    x = rng.uniform(5, 100, 400)
    rows = np.c_[x, 3 * x + rng.normal(size=400)]
    rows[:100, 0] = rows[-100:, 1] = NAN
    x, y = fit(Observed(rows), supports=Positive()).sample(5000).T
    assert (y - 3 * x).abs().median() < 1.5 * stats.norm.ppf(0.75)


def test_a_category_keeps_its_effect_on_a_noisy_column():
    rng, effects = np.random.default_rng(0), np.array([0, 1, -0.5])
    group = rng.integers(3, size=1500)
    readings = effects[group] + 0.4 * rng.normal(size=1500) + 0.7 * rng.normal(size=1500)
    frame = pd.DataFrame({"group": np.array([*"abc"])[group], "y": readings})
    model = triflow.fit_table(Observed(frame, noise={"y": 0.7}), steps=400, progress=False)
    means = model.sample(10_000, seed=0).groupby("group").y.mean()
    np.testing.assert_allclose(means, effects, atol=0.15)


def test_noise_is_taken_out_of_a_curve():
    noisy = parabola(3000) + 0.35 * np.random.default_rng(2).normal(size=(3000, 2))
    rows = parabola(5000, seed=1)
    truth = stats.norm.logpdf(rows[:, 0]) + stats.norm.logpdf(rows[:, 1], rows[:, 0] ** 2, 0.15)
    # A fit that ignores the noise is off by 1 nat.
    assert truth.mean() - fit(Observed(noisy, noise=0.35)).log_prob(rows).mean() < 0.3


@pytest.mark.parametrize("outlier", [0, 1e9])
def test_a_narrow_law_is_found_under_wide_noise(outlier):
    rng = np.random.default_rng(0)
    readings = np.r_[0.5 * rng.normal(size=5000) + rng.normal(size=5000), outlier]
    low, high = fit(Observed(readings, noise=1)).conditional(0).interval(0.6827)
    assert (high - low).item() / 2 == pytest.approx(0.5, abs=0.1)


def test_weights_reach_the_draws_of_noisy_values():
    rng, sides = np.random.default_rng(0), np.tile([-0.5, 0.5], 1500)
    flow = fit(Observed(sides + rng.normal(size=3000), noise=1), weights=1e-6 + (sides > 0))
    assert flow.conditional(0).mean().item() == pytest.approx(0.5, abs=0.1)


def test_draws_of_a_mixture_follow_the_exact_posterior():
    """Two clusters at (-3, -3) and (3, 3), with unit errors in x, and holes in y."""
    rng = np.random.default_rng(0)
    side = rng.choice([-3.0, 3.0], (4000, 1))
    values = torch.tensor(side + rng.normal(size=(4000, 2)) * [math.sqrt(2), 1])
    variances = torch.tensor([1.0, 0.0], dtype=torch.float64).repeat(4000, 1)
    values[:1000, 1], variances[:1000, 1] = 0, HOLE
    draws = deconvolved(values, variances, torch.ones(4000).double(), 4, seeded()).numpy() - side
    errors = draws[:, 1000:, 0] - (values[1000:, 0].numpy() - side[1000:, 0]) / 2
    assert errors.var() == pytest.approx(0.5, rel=0.15)
    assert np.median(abs(draws[:, :1000, 1])) == pytest.approx(stats.norm.ppf(0.75), rel=0.15)
    np.testing.assert_allclose(draws[0, 1000:, 1] + side[1000:, 0], values[1000:, 1], atol=1e-5)


def test_a_draw_within_a_censored_range_is_shown_as_that_range():
    censored, exact = [1.0, 9.0, 8.0, 0.0], [1.0, 1.0, 0.0, 0.0]
    inside, outside = [4.0, 0.0, 0.0, 0.0], [0.5, 0.0, 0.0, 0.0]
    points = torch.tensor([[censored, exact], [inside, inside], [outside, outside]])
    expected = [[censored, exact], [censored, inside], [outside, outside]]
    assert censored_alike(points).tolist() == expected


ROWS = np.c_[line(200), np.random.default_rng(3).normal(size=200)]
HOLES = np.where(np.random.default_rng(4).random(ROWS.shape) < 0.2, NAN, ROWS)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    options = {"steps": 1200, "critics": 3, "schedule": ["batched", "batched"]}
    saving = {"checkpoint": triflow.Checkpoint(tmp_path / "run", seconds=1e-9)}
    state = torch.get_rng_state()
    stopped = fit(Observed(HOLES), callbacks=[lambda p: p.step > 120], **options, **saving)
    assert stopped.history.interrupted
    assert same_state(fit(Observed(HOLES), **options, **saving), fit(Observed(HOLES), **options))
    assert state.equal(torch.get_rng_state())


@pytest.mark.parametrize(
    "options",
    [
        {"validation": Observed(HOLES[:30])},
        {"validation": ROWS[:30]},
        {"weights": np.arange(200) % 3, "groups": np.arange(200) // 4},
        {"order": "auto", "parents": "auto"},
        {"schedule": "sequential", "objective": "likelihood"},
        {"schedule": ["batched", "joint"], "batch_size": 16},
        {"cdf": triflow.cdfs.Spline()},
        {"supports": {1: Periodic(-6, 6)}},
    ],
    ids=lambda options: ", ".join(options),
)
def test_other_options_combine_with_incomplete_rows(options):
    draws = fit(Observed(HOLES), steps=10, **options).sample(2000)
    assert draws[:, 0].std().item() == pytest.approx(1, abs=0.25)


def test_a_flow_grows_and_trains_on_with_incomplete_frames():
    frame = pd.DataFrame(HOLES, columns=["x", "y", "z"])
    first = fit(Observed(frame[["x"]]), steps=10)
    seen = Observed(frame[["z", "y", "x"]].assign(id=np.arange(200) // 2), high={"z": 5})
    grown = triflow.grow(first, seen, groups="id", steps=10, progress=False)
    assert grown.names == ("x", "z", "y")
    assert grown.marginal(1).log_prob(ROWS[:, 0]).equal(first.log_prob(ROWS[:, 0]))
    triflow.train(grown, seen, groups="id", steps=10, progress=False)
    assert np.corrcoef(grown.sample(2000).T)[0, 2] == pytest.approx(1.25**-0.5, abs=0.06)


def test_exact_validation_rows_may_differ_from_the_training_rows_in_being_incomplete():
    flow = fit(ROWS, validation=Observed(HOLES[:30]), steps=10)
    assert math.isfinite(flow.history.best_validation)


def test_noisy_readings_below_zero_leave_the_law_positive():
    rng = np.random.default_rng(0)
    readings = rng.exponential(size=3000) + 0.5 * rng.normal(size=3000)
    draws = fit(Observed(readings, noise=0.5), supports=Positive()).sample(20_000)[:, 0]
    assert stats.kstest(draws, "expon").statistic < 0.06


def test_a_network_learns_lifetimes_from_items_but_not_with_drawn_cells():
    items = torch.randn(200, 5)
    seen = Observed.censored(ROWS[:, 0], ROWS[:, 2] > 0)
    flow = fit(seen, items, embedding=torch.nn.Linear(5, 2), steps=10)
    assert flow.log_prob(seen, items).isfinite().all()
    with pytest.raises(ValueError, match="only a last column may be censored"):
        fit(Observed(HOLES), items, embedding=torch.nn.Linear(5, 2))


def mostly_below_a_limit(x):
    return Observed(np.where(x < 0.84, NAN, x), high=0.84)


def above_a_far_limit(x):
    return Observed(np.where(np.arange(len(x)) % 5, x, NAN), low=-1e6)


def partly_drowned_in_noise(x):
    noise = np.where(np.arange(len(x)) % 3, 0.1, 1e4)
    return Observed(x + noise * np.random.default_rng(1).normal(size=len(x)), noise=noise)


@pytest.mark.parametrize(
    "observe", [mostly_below_a_limit, above_a_far_limit, partly_drowned_in_noise]
)
def test_cells_that_say_little_give_a_normal_law_no_heavy_tails(observe):
    seen = observe(np.random.default_rng(0).normal(size=1000))
    draws = triflow.fit(seen, steps=20, progress=False).sample(2000, seed=0)
    assert np.quantile(draws, [0.1, 0.9]) == pytest.approx([-1.28, 1.28], abs=0.5)
    assert draws.abs().max() < 30


def test_a_series_of_lifetimes_may_be_censored_at_zero():
    lifetime, end = np.random.default_rng(0).exponential(5, size=(2, 300))
    seen = Observed.censored(pd.Series(np.minimum(lifetime, end).astype(int)), lifetime < end)
    median = triflow.fit(seen, steps=20, progress=False).conditional(0).quantile(0.5)
    assert median.item() == pytest.approx(5 * math.log(2), abs=1.5)
