"""Divergences, against closed forms and scipy's quadrature."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch.distributions import Independent, MultivariateNormal, Normal, Uniform

from triflow.diagnostics import js_divergence, js_lower_bound, kl_divergence
from triflow.theory import TwoModes, Waves


def shifted_normals(features, distance):
    identity, mean = torch.eye(features).double(), torch.zeros(features).double()
    shifted = mean + distance / math.sqrt(features)
    return MultivariateNormal(mean, identity), MultivariateNormal(shifted, identity)


def true_js(distance):
    def integrand(y):
        p, q = stats.norm.pdf(y), stats.norm.pdf(y, distance)
        return p * np.log(2 * p / (p + q))

    return integrate.quad(integrand, -12, 12)[0]


@pytest.mark.parametrize("features", [1, 2, 3])
def test_quadrature(features):
    p, q = shifted_normals(features, 1.5)
    box = [(-8, 9)] * features
    assert js_divergence(p, q, box=box) == pytest.approx((true_js(1.5), 0), abs=1e-7)
    assert kl_divergence(p, q, box=box) == pytest.approx((1.5**2 / 2, 0), abs=1e-7)


@pytest.mark.parametrize(
    ("divergence", "truth"), [(js_divergence, true_js(1)), (kl_divergence, 0.5)]
)
def test_monte_carlo_errors_are_standard_errors(divergence, truth):
    (p, q), state = shifted_normals(6, 1.0), torch.get_rng_state()
    estimates = [divergence(p, q, samples=1000, seed=seed) for seed in range(200)]
    scores = np.array([(value - truth) / error for value, error in estimates])
    assert abs(scores.mean()) < 0.25
    assert scores.std() == pytest.approx(1, abs=0.15)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("box", [None, [(0, 4)]])
def test_supports_that_differ(box):
    narrow, wide, apart = (Uniform(*ends, validate_args=False) for ends in [(0, 1), (0, 2), (3, 4)])
    assert js_divergence(narrow, apart, box=box).value == pytest.approx(math.log(2))
    assert kl_divergence(narrow, wide, box=box).value == pytest.approx(math.log(2))
    assert kl_divergence(wide, narrow, box=box) == (math.inf, 0)


def test_the_two_methods_agree_on_a_reference_law():
    p, q = TwoModes(2), Independent(Normal(torch.zeros(2).double(), 1.2), 1)
    value, error = js_divergence(p, q, samples=20_000)
    assert js_divergence(p, q, box=[(-8, 8)] * 2).value == pytest.approx(value, abs=4 * error)


@pytest.mark.parametrize(
    ("box", "message"),
    [([(0, 0.5)], "p integrates to 0.5"), ([(0, 1)] * 4, "Monte Carlo"), ([(0, np.inf)], "finite")],
)
def test_a_box_that_would_give_a_wrong_value_is_refused(box, message):
    with pytest.raises(ValueError, match=message):
        js_divergence(Waves(1), Waves(1), box=box)


@pytest.mark.parametrize("distance", [0.0, 1.5])
def test_the_held_out_bound_is_close_below_the_truth(distance):
    p, q = shifted_normals(2, distance)
    value, error = js_lower_bound(p.sample((3000,)), q.sample((2000,)))
    assert true_js(distance) - 0.01 - 3 * error <= value <= true_js(distance) + 3 * error + 1e-12
    assert error < 0.015
