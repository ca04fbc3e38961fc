"""The families on their own, against scipy and nflows."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from nflows.transforms.splines import rational_quadratic_spline
from scipy import special, stats

from triflow import modes
from triflow.cdfs import Mixture, Spline
from triflow.cdfs.normal import log_odds_to_normal, normal_to_log_odds
from triflow.cdfs.roots import find_by_digits


def test_mixture_matches_scipy():
    weights, locations = np.array([0.2, 0.8]), np.array([-1.0, 0.5])
    parameters = torch.tensor([*np.log(weights), *locations, 0, 0])[:, None]
    y = torch.linspace(-4, 4, 41, dtype=torch.float64)
    parts = stats.logistic(locations, np.exp(-1.3))
    np.testing.assert_allclose(
        Mixture(2).log_density(y, parameters).exp(), parts.pdf(y[:, None]) @ weights
    )
    np.testing.assert_allclose(
        Mixture(2).log_odds(y, parameters).sigmoid(), parts.cdf(y[:, None]) @ weights
    )


def test_spline_matches_nflows():
    spline = Spline(6)
    parameters = torch.randn(spline.size, 200, dtype=torch.float64)
    y = torch.linspace(-3.99, 3.99, 200, dtype=torch.float64)
    positions, heights, slopes = spline.knots(parameters)
    expected, log_slope = rational_quadratic_spline(
        y,
        positions.diff(dim=0).log().T,
        heights.diff(dim=0).log().T,
        slopes.expm1().log().T,
        **{"left": -4, "right": 4, "bottom": -10, "top": 10},
        **{"min_bin_width": 0, "min_bin_height": 0, "min_derivative": 0},
    )
    torch.testing.assert_close(spline.log_odds(y, parameters), expected)
    torch.testing.assert_close(spline.quantile(expected, parameters), y)
    density = torch.from_numpy(stats.logistic.logpdf(expected)) + log_slope
    torch.testing.assert_close(spline.log_density(y, parameters), density)


def test_spline_at_zero_parameters_is_logistic():
    y = torch.linspace(-9, 9, 37, dtype=torch.float64)
    density = Spline().log_density(y, torch.zeros(Spline().size, 1, dtype=torch.float64))
    np.testing.assert_allclose(density, stats.logistic(scale=0.4).logpdf(y))


def test_mixture_inverse_crosses_an_empty_valley(dtype):
    # Modes at -100 and 100, of standard deviation 0.01.
    parameters = torch.tensor([0, 0, -100, 100, -2.9, -2.9], dtype=dtype, requires_grad=True)
    u = torch.tensor([1e-6, 0.25, 0.4999, 0.5, 0.5001, 0.75, 1 - 1e-6], dtype=dtype)
    y = Mixture(2).quantile(u.logit(), parameters[:, None])
    y.sum().backward()
    assert (y.diff() > 0).all()
    assert y.abs().max() < 100.1
    np.testing.assert_allclose(y.detach()[[1, 5]], [-100, 100], atol=1e-4)
    assert parameters.grad.isfinite().all()


@pytest.mark.parametrize("cdf", [Mixture(), Mixture(1), Spline(), Spline(1)], ids=repr)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("on_host", [True, False], ids=["by Newton", "by digits"])
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), size=st.floats(0, 30), reach=st.floats(0, 300))
def test_quantile_is_the_root_to_rounding(cdf, precision, on_host, seed, size, reach):
    generator = torch.Generator().manual_seed(seed)
    parameters = size * torch.randn(cdf.size, 200, generator=generator, dtype=precision)
    target = reach * torch.rand(200, generator=generator, dtype=precision) ** 3
    target[::2] *= -1
    with mock.patch.object(modes, "on_host", return_value=on_host):
        y = cdf.quantile(target, parameters)
    eps = torch.finfo(precision).eps
    nudge, slack = 16 * eps * (y.abs() + 4), 100 * eps * (1 + target.abs() + size)
    assert (cdf.log_odds(y - nudge, parameters) <= target + slack).all()
    assert (cdf.log_odds(y + nudge, parameters) >= target - slack).all()


def test_the_search_by_digits_finds_roots_of_any_size_in_any_bracket(dtype):
    roots = torch.tensor([-1e30, -3.7, -1e-20, 0, 1e-30, 0.1, 5e11, np.nan], dtype=dtype)
    ends = torch.full_like(roots, torch.inf)
    found = find_by_digits(lambda y: 2 * y, (), 2 * roots, -ends, ends)
    np.testing.assert_allclose(found, roots, rtol=2 * torch.finfo(dtype).eps)


def test_normal_scores_match_scipy_far_into_the_tails(dtype):
    z = torch.tensor([-300, -40, -12.5, -8, -1, 0, 1e-3, 5.5, 12, 13, 2000], dtype=dtype)
    log_odds = special.log_ndtr(z.double().numpy()) - special.log_ndtr(-z.double().numpy())
    eps = 20 * torch.finfo(dtype).eps
    np.testing.assert_allclose(normal_to_log_odds(z), log_odds, rtol=eps, atol=eps)
    back = log_odds_to_normal(torch.from_numpy(log_odds).to(dtype))
    np.testing.assert_allclose(back, z, rtol=eps, atol=eps)
