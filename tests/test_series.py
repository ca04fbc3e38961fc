"""Series against processes whose laws are known in closed form."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import reloaded
from scipy import signal, stats

import triflow
from triflow.series.lags import Lags
from triflow.series.memory import Memory, Smoother
from triflow.series.outlook import is_harmful

MATRIX = np.array([[0.8, 0.0], [0.5, 0.3]])
ERRORS = stats.multivariate_normal(cov=[[1, 0.6], [0.6, 1]])


def fit(x, context=None, steps=150, **options):
    return triflow.fit_series(x, context, steps=steps, progress=False, critics=1, **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def autoregression(length, weight=0.8, seed=0):
    return signal.lfilter([1], [1, -weight], noise(length, seed=seed))


@pytest.fixture(scope="module")
def x():
    rows = ERRORS.rvs(6000, 0)
    for t in range(1, len(rows)):
        rows[t] += MATRIX @ rows[t - 1]
    return rows


@pytest.fixture(scope="module")
def model(x):
    return fit(x[:4000])


@pytest.fixture(scope="module")
def shops():
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=250)
    frames = []
    for name, size in (("north", 100), ("south", 1000)):
        is_weekend = days.day_of_week >= 5
        sales = size * (1 + 0.5 * is_weekend + 0.03 * rng.standard_normal(len(days)))
        sky = np.where(autoregression(len(days), seed=size) > 0, "sun", "rain")
        columns = {"sales": sales.round(2), "returns": rng.poisson(1 + 4 * is_weekend), "sky": sky}
        frames.append(pd.DataFrame({"shop": name, "day": days, "floor": size // 10, **columns}))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def shop_model(shops):
    return fit(shops, time="day", groups="shop")


def test_smoothers_are_lags_and_pandas_moving_means():
    values = noise(300, 1)
    memory = Memory([Smoother.lag(1), Smoother.lag(7), Smoother.mean(4), Smoother(7, 0.5)], 1, 1)
    recalled, series = memory.run(np.zeros(300, int), values)[200:, :, 0], pd.Series(values[:, 0])
    by_phase = series.groupby(series.index % 7).transform(lambda s: s.ewm(alpha=0.5).mean())
    means = series.ewm(alpha=0.25).mean()
    expected = np.c_[series.shift(1), series.shift(7), means.shift(1), by_phase.shift(7)]
    assert np.allclose(recalled, expected[200:], atol=1e-6)


def test_seasons_and_far_lags_are_found_and_noise_has_none():
    hours = np.arange(5000)
    waves = np.sin(2 * np.pi * hours / 24) + (hours % 168 >= 120) * np.cos(2 * np.pi * hours / 24)
    assert Lags.found([waves[:, None] + 0.3 * noise(5000, 1)]).seasons == [24, 168]
    assert (
        9 in Lags.found([signal.lfilter([1], [1, -0.3, *[0] * 7, -0.3], noise(5000))[:, None]]).lags
    )
    for seed in range(5):
        found = Lags.found([noise(1000, 3, seed=seed).cumsum(0)])
        assert (found.lags, found.seasons) == ([1, 2, 3], [])


def test_the_likelihood_is_near_that_of_the_true_process(model, x):
    truth = ERRORS.logpdf(x[4000:] - x[3999:-1] @ MATRIX.T)
    assert -0.01 < truth.mean() - model.log_prob(x)[4000:].mean() < 0.03


def test_a_rows_term_ignores_later_rows_and_integrates_to_one():
    walk = 100 * np.exp(0.1 * noise(600).cumsum())
    model = fit(walk, steps=30)
    assert "(log)" in str(model)
    assert torch.allclose(model.log_prob(walk)[:50], model.log_prob(walk[:50]))
    grid = walk[29] * np.exp(np.linspace(-1.5, 1.5, 801))
    copies = np.c_[np.tile(walk[:30], (len(grid), 1)), grid]
    terms = model.log_prob(copies.ravel(), groups=np.arange(len(grid)).repeat(31))[30::31]
    cdf = torch.cumulative_trapezoid(terms.exp(), torch.from_numpy(grid)).numpy()
    assert cdf[-1] == pytest.approx(1, abs=2e-3)
    drawn = model.forecast(walk[:30], 1, 4000, seed=0).ravel()
    assert stats.kstest(drawn, lambda v: np.interp(v, grid[1:], cdf)).pvalue > 0.01


def test_paths_have_the_true_means_and_covariances_across_columns_and_times(model, x):
    history = x[: 4000 + x[4000:, 0].argmax() + 1]
    paths = model.forecast(history, 20, 3000, seed=0).numpy()
    assert paths.shape == (3000, 20, 2)
    mean, covariance = history[-1], np.zeros((2, 2))
    for step in range(20):
        mean, covariance = MATRIX @ mean, MATRIX @ covariance @ MATRIX.T + ERRORS.cov
        assert np.allclose(paths[:, step].mean(0), mean, atol=0.45)
        assert np.allclose(np.cov(paths[:, step].T), covariance, rtol=0.25)
    assert np.corrcoef(paths[:, -1, 0], paths[:, -2, 0])[0, 1] == pytest.approx(0.8, abs=0.05)


def test_quantiles_are_those_of_the_same_paths(model, x, tmp_path):
    paths = model.forecast(x, 5, 101, seed=1)
    chart = tmp_path / "fan.png"
    bands = model.forecast(x, 5, 101, seed=1, quantiles=[0, 0.5, 1], chart=chart)
    assert torch.equal(bands, paths.sort(0).values[[0, 50, 100]])
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert len(model.fan_chart(x, 5, 20).axes) == 2


def test_a_random_walk_is_followed_to_levels_and_sizes_that_training_never_saw():
    sizes = np.exp(autoregression(2000, 0.98, seed=3) / 10)
    model = fit((sizes * noise(2000)).cumsum() - 5)
    model.outlook = None
    history = 1000 + 30 * noise(1000, seed=1).cumsum()
    ends = model.forecast(history, 16, 2000, seed=0)[:, -1, 0]
    assert ends.median() == pytest.approx(history[-1], abs=30)
    assert ends.std() == pytest.approx(30 * 4, rel=0.3)


def test_a_law_that_bends_with_the_last_value_is_learned():
    x, errors = np.zeros(4000), 0.2 * noise(4000)
    for t in range(1, len(x)):
        x[t] = 1 - 1.5 * abs(x[t - 1]) + errors[t] if abs(x[t - 1]) < 1.5 else errors[t]
    model = fit(x[:3000], steps=600)
    # The best line is more than a nat short.
    assert stats.norm(0, 0.2).logpdf(errors[3000:]).mean() - model.log_prob(x)[3000:].mean() < 0.2


def test_heavy_tails_do_not_make_paths_explode():
    jumps = np.random.default_rng(0).standard_t(1.2, 1500)
    model = fit(jumps, steps=60)
    for history in (jumps, jumps[:30]):
        assert model.forecast(history, 200, 200, seed=0).abs().max() < 20 * abs(jumps).max()


def test_a_counter_goes_on_counting_and_leaves_the_other_columns_alone():
    x = np.c_[2.5 * np.arange(200), noise(200).cumsum()]
    ends = fit(x).forecast(x, 16, 500, seed=0)[:, -1]
    assert ends[:, 0].median() == pytest.approx(2.5 * 215, abs=2.5)
    assert ends[:, 0].std() < 15
    assert ends[:, 1].std() == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize("seed", [2, 3])
def test_a_total_with_plateaus_goes_on_rising(seed):
    totals = np.random.default_rng(seed).poisson(0.2, 300).cumsum()
    ends = fit(totals).forecast(totals, 100, 300, seed=0)[:, -1]
    assert ends.median() - totals[-1] == pytest.approx(20, abs=10)


def test_a_context_that_is_known_ahead_moves_the_forecast():
    offers = (noise(900, seed=1) > 1).astype(float)
    sales = autoregression(900) + 10 * offers
    model = fit(sales, offers)
    paths = model.forecast(sales, 3, 500, context=np.r_[offers, 0, 1, 0], seed=0)
    level = sales[-1] - 10 * offers[-1]
    assert np.allclose(paths.mean(0)[:, 0], level * 0.8 ** np.arange(1, 4) + [0, 10, 0], atol=0.5)
    with pytest.raises(ValueError, match="needs 903: those of the history, and then 3 more"):
        model.forecast(sales, 3, context=np.zeros(3))
    with pytest.raises(ValueError, match="context is missing"):
        model.log_prob(sales)


def test_holes_count_for_nothing_and_those_at_the_end_widen_a_forecast(x):
    gappy = np.where(np.random.default_rng(0).random((3000, 2)) < 0.1, np.nan, x[:3000])
    model = fit(triflow.Observed(gappy))
    terms = model.log_prob(gappy)
    assert terms.isfinite().all()
    assert (terms[np.isnan(gappy).all(1)] == 0).all()
    paths = model.forecast(np.r_[x[:500], np.full((3, 2), np.nan)], 1, 2000, seed=0)[:, 0, 0]
    assert paths.mean() == pytest.approx(0.8**4 * x[499, 0], abs=0.3)
    assert paths.var() == pytest.approx((1 - 0.64**4) / 0.36, rel=0.25)


def test_an_outlook_is_rejected_only_if_it_moves_paths_away_from_the_truth():
    right, truth = noise(30, 64, 40, 1), noise(30, 40, 1, seed=1)
    drift = np.broadcast_to(0.1 * np.arange(40)[:, None], right.shape)
    assert is_harmful(right, drift, truth)
    assert not is_harmful(right + drift, -drift, truth)


def test_the_outlook_has_the_true_far_law_and_keeps_the_ranks_of_paths(monkeypatch):
    monkeypatch.setattr("triflow.series.fitting.numbers.is_harmful", lambda *_: False)
    x = autoregression(3000)
    model = fit(x)
    moved = model.forecast(x, 300, 400, seed=0)
    assert moved[:, 100:190].std() == pytest.approx(1 / 0.6, rel=0.15)
    model.outlook = None
    plain = model.forecast(x, 300, 400, seed=0)
    assert torch.equal(moved[:, 0], plain[:, 0])
    assert not torch.equal(moved[:, 1], plain[:, 1])
    assert torch.equal(moved[:, :190].argsort(0), plain[:, :190].argsort(0))


def test_the_last_phase_plays_on_generated_histories(monkeypatch):
    from triflow.series import paths
    from triflow.training.last_phase import prefixes

    generated, pools = [], []
    generate, locate = paths.generated_contexts, prefixes.locate
    monkeypatch.setattr(
        paths, "generated_contexts", lambda *a: generated.append(generate(*a)) or generated[0]
    )
    monkeypatch.setattr(prefixes, "locate", lambda *a, **k: pools.append(a[2]) or locate(*a, **k))
    triflow.fit_series(autoregression(200), steps=60, progress=False)
    is_generated = torch.cdist(pools[0].float(), generated[0], p=math.inf).amin(1) == 0
    assert 0.4 < is_generated.double().mean() < 0.9  # A path's first context is a real one.


def test_a_frame_gives_frames_with_its_columns_kinds_and_seasons(shop_model, shops):
    paths = shop_model.forecast(shops, 7, 200, seed=0)
    assert [*paths] == ["shop", "path", "step", "day", "floor", "sales", "returns", "sky"]
    assert paths[[*shops]].dtypes.equals(shops.dtypes)
    assert paths.day.unique().tolist() == [*pd.date_range("2024-09-07", periods=7)]
    assert paths.groupby("shop").floor.unique().map(list).tolist() == [[10], [100]]
    assert paths.sales.equals(paths.sales.round(2))
    means = paths.groupby(["shop", paths.day.dt.day_of_week >= 5])[["sales", "returns"]].mean()
    assert np.allclose(means.sales, [100, 150, 1000, 1500], rtol=0.05)
    assert np.allclose(means.returns, [1, 5, 1, 5], atol=1)
    stays = paths.sky == paths.sky.shift()
    assert stays[paths.step > 1].mean() == pytest.approx(1 - math.acos(0.8) / math.pi, abs=0.1)


def test_rows_are_sorted_and_a_skipped_time_is_a_hole(shop_model, shops):
    shuffled = shops.sample(frac=1, random_state=0)
    assert torch.allclose(
        shop_model.log_prob(shuffled), shop_model.log_prob(shops)[[*shuffled.index]]
    )
    blank = shops.copy()
    blank.loc[100, ["sales", "returns", "sky"]] = np.nan
    kept = [*shops.index.drop(100)]
    assert torch.allclose(shop_model.log_prob(shops.loc[kept]), shop_model.log_prob(blank)[kept])


def test_a_saved_model_gives_the_same_answers(shop_model, shops, tmp_path):
    loaded = reloaded(shop_model, tmp_path)
    assert torch.equal(loaded.log_prob(shops), shop_model.log_prob(shops))
    assert loaded.forecast(shops, 3, 5, seed=0).equals(shop_model.forecast(shops, 3, 5, seed=0))
    assert str(loaded) == str(shop_model)


def test_diagnose_passes_the_true_process_and_names_a_column_that_changed(model, x):
    assert triflow.diagnose(model, x[4000:4500], training=x[:4000]).passed
    changed = x[4000:4500].copy()
    changed[1:, 1] += 0.8 * changed[:-1, 0] * np.sign(noise(499))
    assert triflow.diagnose(model, changed, training=x[:4000]).retrain[0] == 1


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2020-01-31", periods=42, freq="ME"),
        pd.date_range("2020-01-01", periods=42, freq="QS"),
        pd.date_range("2024-01-04", periods=42, freq="B"),
        pd.date_range("2024-10-25 10:00", periods=42, freq="h", tz="Europe/Berlin"),
        pd.date_range("2024-02-20 08:00", periods=42, freq="D", tz="Europe/Berlin"),
        pd.Index(pd.date_range("2024-01-01", periods=42, freq="W").strftime("%d/%m/%Y")),
        pd.Index(pd.date_range("2024-01-01", periods=42).date),
        pd.Index(pd.date_range("2024-01-01", periods=42).strftime("%Y%m%d").astype(int)),
        pd.to_timedelta(np.arange(42), "min"),
        pd.Index(np.arange(1980, 2022)),
        pd.Index((0.1 * np.arange(42)).round(1)),
    ],
    ids=lambda times: str(times[1]),
)
def test_times_go_on_in_their_own_calendar(times):
    frame = pd.DataFrame({"when": times[:40], "y": noise(40)})
    model = fit(frame, time="when", steps=1, objective="likelihood")
    assert model.forecast(frame, 2, 1).when.equals(pd.Series(times[40:]))


def test_irregular_times_are_drawn_too():
    gaps = np.random.default_rng(0).exponential(2, 600)
    frame = pd.DataFrame({"t": gaps.cumsum(), "y": autoregression(600)})
    paths = fit(frame, time="t", steps=60).forecast(frame, 5, 400, seed=0)
    steps = np.diff(paths.t.to_numpy().reshape(400, 5), prepend=frame.t.iloc[-1])
    assert steps.min() > 0
    assert steps.mean() == pytest.approx(2, rel=0.2)


def test_bad_input_is_refused_with_its_cause(shop_model, shops, model, x):
    cases = [
        (
            lambda: fit(shops, time="day"),
            "250 times are repeated .* rows 0 and 250; .* pass groups",
        ),
        (lambda: fit(shops, time="date"), "time names 'date', which is not in x"),
        (lambda: fit(shops.assign(day=shops.day.shift()), time="day"), "no time in row 0"),
        (lambda: fit(shops, groups="shop"), "'day' holds times; pass time='day'"),
        (lambda: fit(shops.set_index(["shop", "day"])), "name its levels"),
        (lambda: fit(x, rules=["0 <= 1"]), "no rule can hold"),
        (lambda: fit(x[:10]), "number of rows"),
        (lambda: fit(noise(5, 30, 2)), r"shape \(T, d\)"),
        (lambda: fit(np.r_[x[:50], [[np.inf, 0]]]), "inf"),
        (lambda: shop_model.forecast(shops[:253], 1), "of 'south' is too short: its length is 3"),
        (lambda: shop_model.forecast(pd.concat([shops, shops[:1]]), 1), "repeated"),
        (lambda: shop_model.forecast(shops.drop(columns="sky"), 1), r"lacks the columns \['sky'\]"),
        (
            lambda: shop_model.forecast(shops.assign(day=shops.day + pd.Timedelta("1h")), 1),
            "between",
        ),
        (lambda: shop_model.sample(3), "at least 10 groups"),
        (lambda: model.forecast(x[:, :1], 1), "1 columns, and the model has 2"),
        (lambda: model.forecast(x, 0), "steps"),
        (lambda: model.forecast(x, 1, quantiles=[5]), r"must lie in \[0, 1\]"),
    ]
    for call, message in cases:
        with pytest.raises(ValueError, match=message):
            call()
