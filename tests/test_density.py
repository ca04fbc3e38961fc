"""Fits to log densities whose integrals and moments are known."""

import math

import numpy as np
import pytest
import torch
from helpers import every_family, orders, quick_table, random_flow, seeded, stretched
from scipy import stats
from torch.distributions import Gamma, Normal

import triflow
from triflow.supports import Interval, Periodic, Positive, Real
from triflow.training.density import pareto_k


def fit(log_density, features, **options):
    return triflow.fit_density(log_density, features, progress=False, **{"rounds": 0} | options)


def test_the_evidence_and_the_moments_are_found_on_a_support_and_far_from_zero():
    def log_density(x):
        return -5e4 + Gamma(2, 3).log_prob(x[:, 0]) + Normal(900 + x[:, 0], 0.5).log_prob(x[:, 1])

    state = torch.get_rng_state()
    flow = fit(log_density, 2, supports={"rate": Positive()}, names=["rate", "level"])
    assert torch.equal(state, torch.get_rng_state())
    assert flow.history.log_evidence == pytest.approx(-5e4, abs=0.005)
    assert flow.history.effective_share > 0.95
    assert flow.conditional("rate").cdf(0.5).item() == pytest.approx(
        stats.gamma.cdf(1.5, 2), abs=0.02
    )
    assert flow.conditional("level", {"rate": 1}).mean().item() == pytest.approx(901, abs=0.05)


def test_two_far_modes_get_their_shares_from_a_function_without_gradients():
    def log_density(x):
        low, high = (stats.norm.logpdf(x.numpy(), *mode).sum(1) for mode in ((-5, 0.3), (5, 0.6)))
        return torch.logaddexp(torch.tensor(low), torch.tensor(high) + math.log(3))

    flow = fit(log_density, 2)
    assert (flow.sample(20_000)[:, 0] < 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert flow.history.log_evidence == pytest.approx(math.log(4), abs=0.01)


def test_a_funnel_is_followed_into_its_neck():
    def funnel(x):
        return Normal(0, 3).log_prob(x[:, 0]) + Normal(0, (x[:, :1] / 2).exp()).log_prob(
            x[:, 1:]
        ).sum(1)

    flow = fit(funnel, 3)
    assert flow.history.effective_share > 0.8
    assert flow.conditional(0).cdf(-6).item() == pytest.approx(stats.norm.cdf(-2), rel=0.4)


def test_the_narrow_peak_of_a_frequency_is_found_among_its_aliases():
    rng = np.random.default_rng(0)
    t = torch.tensor(np.sort(rng.uniform(-1500, 1500, 30)))
    y = torch.sin(math.tau * 0.731 * t + 3.1) + torch.tensor(0.4 * rng.normal(size=30))

    def log_density(x):
        waves = torch.sin(math.tau * x[:, :1].double() * t + x[:, 1:])
        return -0.5 * ((y - waves) / 0.4).square().sum(1)

    flow = fit(log_density, 2, supports=[Interval(0, 5), Periodic(-math.pi, math.pi)])
    frequencies = 0.731 + 2e-6 * torch.arange(-100, 100).double()
    grid = torch.cartesian_prod(frequencies, math.tau / 200 * torch.arange(200).double())
    log_evidence = log_density(grid).logsumexp(0).item() + math.log(2e-6 * math.tau / 200)
    assert flow.history.log_evidence == pytest.approx(log_evidence, abs=0.02)


def test_a_narrow_peak_on_a_circle_is_found():
    flow = fit(lambda x: Normal(1, 1e-3).log_prob(x[:, 0]), 1, supports=Periodic(0, math.tau))
    assert flow.history.log_evidence == pytest.approx(0, abs=0.03)
    assert flow.history.effective_share > 0.4


def test_a_poor_fit_warns():
    with pytest.warns(UserWarning, match="fit to the density is poor"):
        fit(lambda x: -((x.norm(dim=1) - 2) ** 2) * 1e4, 2, steps=1, hidden_features=[4])


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_is_the_shape_of_the_weights_tail(shape):
    weights = stats.pareto(1 / shape).rvs(2**16, random_state=0)
    assert pareto_k(torch.tensor(weights).log()) == pytest.approx(shape, abs=0.12)


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        (lambda x: x.log().sum(1), r"gave nan at \[.*declare the columns' supports"),
        (lambda x: x.sum(), "one number a row"),
        (lambda x: x[:, 0] - math.inf, "-inf at nearly every point"),
        (lambda x: x.square().sum(1), "no finite integral"),
        (lambda x: -((x.double() - 0.7) / 1e-9).square().sum(1), "too narrow for torch.float32"),
        (Normal(0, 1), "must be a function"),
    ],
)
def test_a_bad_log_density_is_refused(log_density, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(log_density, 2)


@every_family
@pytest.mark.parametrize("gradients", [False, True])
def test_draws_come_with_their_own_density(cdf, gradients):
    flow = stretched(random_flow(3, 1, cdf=cdf, supports=[Positive(), Interval(-4, 4), Real()]))
    context = torch.randn(2, 1)
    with torch.set_grad_enabled(gradients):
        x, density = flow.sample_and_log_prob(100, context, seeded())
    assert torch.allclose(density, flow.log_prob(x, context), atol=2e-3)
    assert density.requires_grad == gradients


@torch.no_grad()
def test_so_do_those_of_a_tables_flow():
    flow = quick_table(orders()).flow
    x, density = flow.sample_and_log_prob(300, generator=seeded())
    assert torch.allclose(density, flow.log_prob(x), atol=2e-3)
