"""Columns with several precisions, dates with seasons, and tails that end at a bound."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_table, reloaded, scramble, take_slow_path
from scipy import stats

from triflow.columns.segments import Segments
from triflow.tables import Number
from triflow.tables.margins.grids import find_range
from triflow.tables.schema.parts import Part


def drawn_from(cells, count=20_000, **options):
    return quick_table(pd.DataFrame({"x": cells}), **options).sample(count, seed=0).x


def is_multiple(values, step):
    return np.abs(values / step - np.round(values / step)) < 1e-6


def test_a_cell_is_as_wide_as_the_bonuses_of_its_grids():
    margin = Segments(
        [-130, 36], [34, 250], [83, 108], [-1, 0, 2], grids=[10, 50], bonuses=[[3, 0], [20, 7]]
    )
    values = np.arange(-130.0, 251, 2)
    sizes = np.where(values < 36, 1 + 3 * (values % 10 == 0) + 20 * (values % 50 == 0), 0)
    later = np.where(values >= 36, 1 + 7 * (values % 50 == 0), 0)
    widths = sizes / sizes.sum() + 2 * later / later.sum()
    cells = margin.encode(torch.from_numpy(values))
    np.testing.assert_allclose(cells.upper, widths.cumsum() - 1, atol=1e-12)
    np.testing.assert_allclose(cells.log_size.exp(), widths)
    for within in (0.001, 0.5, 0.999):
        assert margin.decode(cells.lower + within * cells.width).tolist() == values.tolist()


@pytest.mark.parametrize("path", ["kernels", "torch"])
def test_probabilities_on_several_grids_sum_to_one_and_are_those_of_samples(
    path, monkeypatch, tmp_path
):
    rng = np.random.default_rng(0)
    steps = rng.choice([1, 10, 50], 900)
    frame = pd.DataFrame({"x": (rng.uniform(100, 7900, 900) / steps).round() * steps - 1})
    model = reloaded(quick_table(frame, kinds={"x": Number(0, 8000)}), tmp_path)
    assert model.flow.types[0].segments.grids.tolist() == [10, 50]
    scramble(model.flow, 0.03)
    if path == "torch":
        take_slow_path(monkeypatch)
    values = np.arange(8001.0)
    probabilities = model.log_prob(pd.DataFrame({"x": values})).exp().numpy()
    assert probabilities.sum() == pytest.approx(1, abs=1e-4)
    counts = np.bincount(model.sample(100_000, seed=0).x.astype(int), minlength=8001)
    common = probabilities > 1e-4
    expected = counts[common].sum() * probabilities[common] / probabilities[common].sum()
    assert stats.chisquare(counts[common], expected).pvalue > 1e-3
    law = model.conditional("x")
    np.testing.assert_allclose(law.cdf(values[:, None])[:, 0], probabilities.cumsum(), atol=1e-4)


@pytest.mark.parametrize(
    ("coarse", "share", "decimals"), [(1, 0.7, 2), (500, 0.3, 0), (0.01, 0.95, 14), (1, 0.3, 14)]
)
def test_each_precision_keeps_its_share(coarse, share, decimals):
    rng = np.random.default_rng(0)
    x = rng.gamma(5, 400 * coarse, 1500)
    x = np.where(rng.random(1500) < share, (x / coarse).round() * coarse, x).round(decimals)
    drawn = drawn_from(x)
    assert is_multiple(drawn, coarse).mean() == pytest.approx(share, abs=0.035)
    assert stats.ks_2samp(drawn, x).statistic < 0.03


@pytest.mark.parametrize("case", ["99 cents", "float32", "few halves"])
def test_other_roundings_keep_their_share(case):
    rng = np.random.default_rng(0)
    x, odd = rng.gamma(3, 1000, 800), np.arange(800) % 10 == 0
    if case == "99 cents":
        drawn = drawn_from(np.where(odd, x, x.round() - 0.01).round(2))
        assert is_multiple(drawn + 0.01, 1).mean() == pytest.approx(0.9, abs=0.03)
    elif case == "float32":
        drawn = drawn_from(x.round(2).astype("float32"))
        assert (drawn == drawn.astype(float).round(2).astype("float32")).all()
    else:
        drawn = drawn_from((x[:60] / 200).round() + odd[:60] / 2)
        assert is_multiple(drawn, 1).mean() == pytest.approx(0.9, abs=0.06)


def test_only_infants_have_fractional_ages():
    rng = np.random.default_rng(0)
    ages = np.r_[rng.gamma(4, 8, 900).round().clip(1), (rng.integers(1, 12, 30) / 12).round(2)]
    frame = pd.DataFrame({"age": rng.permutation(ages), "other": rng.normal(size=930)})
    model = quick_table(frame)
    drawn = model.sample(20_000, seed=0).age
    assert (drawn[drawn > 1] % 1 != 0).mean() < 0.005
    assert (drawn < 1).mean() == pytest.approx(30 / 930, abs=0.012)
    assert (model.impute(frame[:9].assign(age=np.nan), point=True).age % 1 == 0).all()
    assert model.log_prob(frame[:1].assign(age=41.37)).isfinite().all()


def test_three_significant_digits_stay_three():
    x = [float(f"{value:.3g}") for value in np.random.default_rng(0).lognormal(3, 1.5, 3000)]
    drawn = drawn_from(x)
    assert np.mean([float(f"{value:.3g}") == value for value in drawn]) > 0.98


def test_times_of_day_keep_their_quarters_of_an_hour():
    rng = np.random.default_rng(0)
    seconds = rng.integers(0, 86_400 * 30, 600)
    seconds -= seconds % 900 * (rng.random(600) < 0.8)
    drawn = drawn_from(pd.to_datetime(seconds, unit="s"))
    assert (drawn == drawn.dt.floor("15min")).mean() == pytest.approx(0.8, abs=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_a_point_mass_at_a_round_number_is_no_precision(seed):
    rng = np.random.default_rng(seed)
    x = np.where(rng.random(800) < 0.4, rng.choice([0, 100], 800), rng.gamma(3, 50, 800).round(2))
    assert not len(quick_table(pd.DataFrame({"x": x})).flow.types[0].segments.grids)


@pytest.mark.parametrize("monthly", [False, True])
def test_winter_stays_winter_over_a_century(monthly):
    rng = np.random.default_rng(0)
    starts = pd.to_datetime([f"{year}-11-01" for year in rng.integers(1920, 2020, 300)])
    days = starts + pd.to_timedelta(rng.integers(0, 120, 300), "D")
    drawn = drawn_from(days.to_period("M").to_timestamp() if monthly else days)
    assert drawn.dt.month.between(4, 9).mean() < 0.02
    assert drawn.dt.year.between(1920, 2020).mean() > 0.98
    assert stats.ks_2samp(drawn.dt.year, days.year).statistic < 0.06


def test_a_gentle_season_is_kept_with_the_working_days():
    rng = np.random.default_rng(0)
    days = pd.bdate_range("1980-01-01", "2019-12-31")
    weights = 1 + 0.6 * np.cos(2 * np.pi * np.asarray(days.day_of_year) / 365)
    drawn = drawn_from(days[rng.choice(len(days), 3000, p=weights / weights.sum())])
    expected = np.bincount(days.quarter, weights)[1:] / weights.sum()
    assert np.bincount(drawn.dt.quarter)[1:] / len(drawn) == pytest.approx(expected, abs=0.025)
    assert drawn.dt.day_of_week.max() == 4


def test_a_column_before_a_long_record_keeps_its_season():
    rng = np.random.default_rng(0)
    days = pd.Timestamp("1950-01-01") + pd.to_timedelta(rng.integers(0, 25_000, 1000), "D")
    heat = rng.normal(-10 * np.cos(2 * np.pi * np.asarray(days.day_of_year) / 365), 3).round(1)
    model = quick_table(pd.DataFrame({"heat": heat, "day": days}), 150, objective="likelihood")
    drawn = model.sample(5000, seed=0)
    assert drawn.heat[drawn.day.dt.month == 7].mean() == pytest.approx(9.6, abs=2)


@pytest.mark.parametrize("decimals", [5, 16], ids=["rounded", "with a point mass"])
@pytest.mark.parametrize("sign", [1, -1])
def test_draws_do_not_pile_up_at_a_bound(sign, decimals):
    rng = np.random.default_rng(0)
    sizes = np.exp(np.where(rng.random(2000) < 0.35, 2, 5.8) + 1.2 * rng.normal(size=2000))
    sizes[:3], sizes[3:60] = [0.02, 0.06, 0.07], 50
    drawn = sign * drawn_from(sign * sizes.round(decimals), 200_000)
    # An even density below the least value would put one draw there.
    assert (drawn < 0.02 / 100).sum() <= 5


def test_values_are_rounded_exactly_onto_a_grid_that_misses_zero():
    """A rounding error would give a margin two segments for one value, and fail the fit."""
    span = find_range(np.arange(2.0, 99, 4), Part("x"))
    x = np.random.default_rng(0).normal(0, 20, 1000)
    assert span.floor(x).tolist() == [4 * math.floor((value - 2) / 4) + 2 for value in x]
    assert span.ceil(x).tolist() == [4 * math.ceil((value - 2) / 4) + 2 for value in x]
