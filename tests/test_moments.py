"""The moments of a layer's law, against closed forms and integrals of its quantile function."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_table, random_flow, scramble, seeded, stretched
from scipy import stats
from torch.special import ndtr

from triflow import TriangularFlow
from triflow.cdfs import Spline
from triflow.cdfs.moments import LEFT_OUT, moments_on_line
from triflow.inference.conditional.methods import OfLayer
from triflow.supports import Interval, Periodic, Positive

LOCATIONS = torch.tensor([0.0, 0.37, -2.9, 1.234567, 40.0], dtype=torch.float64)
SCALES = torch.tensor([1.0, 0.2, 0.6, 1e-6, 0.03], dtype=torch.float64)


def normal_cdf(points, rows):
    return ndtr((points - LOCATIONS[rows]) / SCALES[rows])


def assert_close(mean, deviation, true_mean, true_deviation, error=3e-4):
    true_deviation = np.asarray(true_deviation)
    assert (abs(np.asarray(mean) - np.asarray(true_mean)) <= error * true_deviation).all()
    assert np.asarray(deviation) == pytest.approx(true_deviation, rel=error)


def test_wide_narrow_and_distant_laws_have_their_lognormal_moments():
    mean, variance = moments_on_line(normal_cdf, torch.exp, LOCATIONS.exp())
    true_mean = (LOCATIONS + SCALES**2 / 2).exp()
    assert_close(mean, variance.sqrt(), true_mean, true_mean * (SCALES**2).expm1().sqrt())


@pytest.mark.parametrize("step", [0.03, 0.3, 1.7])
def test_rounded_values_have_the_moments_of_their_sum(step):
    def rounded(points):
        return 1e9 + (points / step).floor()

    mean, variance = moments_on_line(normal_cdf, rounded, rounded(LOCATIONS))
    counts = torch.arange(-400, 1500).double()
    masses = ndtr((step * counts[:, None] - LOCATIONS) / SCALES).diff(dim=0)
    true_mean = counts[:-1] @ masses
    true_variance = (masses * (counts[:-1, None] - true_mean).square()).sum(0)
    assert np.allclose(mean - 1e9, true_mean, atol=1e-3 * true_variance.sqrt() + 1e-6, rtol=0)
    assert np.allclose(variance.sqrt(), true_variance.sqrt(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("index", [0.7, 1.5, 3.0])
def test_a_pareto_tail_counts_up_to_its_last_billionth(index):
    def pareto(points):
        return (-points).sigmoid() ** (-1 / index)

    def moment(order):
        power = 1 - order / index
        return ((1 - LEFT_OUT) ** power - LEFT_OUT**power) / power

    centre = pareto(torch.zeros(1).double())
    mean, variance = moments_on_line(lambda points, _: points.sigmoid(), pareto, centre)
    assert mean.item() == pytest.approx(moment(1), rel=1e-3)
    assert variance.item() == pytest.approx(moment(2) - moment(1) ** 2, rel=1e-3)


def test_a_wild_tail_does_not_blur_the_mean_of_the_bulk():
    def skewed_cauchy(points):
        return points.sinh() + (2 * points).clamp(0, 0.6)

    centre = torch.zeros(1).double()
    mean, _ = moments_on_line(lambda points, _: points.sigmoid(), skewed_cauchy, centre)
    # The odd term has no mean, and the other's is an integral of the logistic tail.
    assert mean.item() == pytest.approx(2 * np.log(2 / (1 + np.exp(-0.3))), abs=1e-3)


def test_a_faint_narrow_mode_is_found_wherever_it_lies():
    places, share = 8 * torch.rand(300, generator=seeded()).double() - 4, 0.02

    def cdf(points, rows):
        return (1 - share) * ndtr(points / 0.3) + share * ndtr((points - places[rows]) / 1e-7)

    mean, variance = moments_on_line(cdf, lambda points: points, torch.zeros_like(places))
    true_variance = (1 - share) * (0.3**2 + share * places**2)
    assert_close(mean, variance.sqrt(), share * places, true_variance.sqrt(), 1e-3)


def assert_integrates_its_quantiles(law, error):
    assert [type(method) for _, method in law.served] == [OfLayer]
    scores = torch.linspace(-1, 1, 6001, dtype=torch.float64) * stats.norm.isf(LEFT_OUT)
    weights = ndtr(scores).diff()
    values = law.quantile(ndtr((scores[1:] + scores[:-1]) / 2))
    mean = weights @ values / weights.sum()
    assert_close(law.mean(), law.std(), mean, (weights @ (values - mean).square()).sqrt(), error)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"supports": {1: Positive()}},
        {"supports": {1: Interval(2, 3)}},
        {"cdf": Spline()},
        {"bound": 5},
    ],
    ids=["line", "positive", "interval", "spline", "cube"],
)
def test_a_flows_moments_are_those_of_its_quantiles(options):
    flow = stretched(random_flow(2, dtype=torch.float64, **options))
    law = flow.conditional(1, {0: [0.05, 0.4, 0.9]})
    assert_integrates_its_quantiles(law, 5e-4)
    alone = flow.conditional(1, {0: [0.4]})
    assert alone.mean().item() == pytest.approx(law.mean()[1].item(), abs=1e-9)


def test_a_periodic_columns_moments_are_those_of_its_quantiles():
    flow = scramble(TriangularFlow(2, supports={1: Periodic(0, 24)}, seed=0)).double()
    assert_integrates_its_quantiles(flow.conditional(1, {0: [-1.0, 0.4]}), 5e-4)


def test_a_tables_moments_keep_to_point_masses_holes_and_rules():
    rng, rows = np.random.default_rng(0), 900
    start = rng.normal(50, 10, rows).round(1)
    limit = rng.integers(20, 400, rows)
    frame = pd.DataFrame(
        {
            "start": start,
            "limit": limit,
            "end": (start + rng.exponential(0.8, rows)).round(1),
            "used": np.minimum(rng.integers(0, 200, rows), limit),
            "tip": rng.choice([0, 5, 1, np.nan], rows) * rng.gamma(2, size=rows) ** (limit % 2),
        }
    )
    model = quick_table(frame, order=[*frame])
    scramble(model.flow, 0.1)
    assert model.flow.types[2].is_restricted
    assert model.flow.types[3].is_restricted
    assert model.flow.types[4].heaps
    for index in (2, 3, 4):
        law = model.conditional(frame.columns[index], frame.iloc[:3, :index])
        assert_integrates_its_quantiles(law, 2e-3)
