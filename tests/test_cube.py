"""Flows on the unit cube."""

import numpy as np
import pytest
import torch
from helpers import quick_fit, same_state, score, scramble, seeded
from scipy import integrate, stats

import triflow
from triflow.cdfs import Bernstein
from triflow.theory import Waves


@pytest.fixture(params=[{"bound": 4.0}, {"cdf": Bernstein(7)}], ids=["bounded", "free"])
def flow(request, dtype):
    built = triflow.TriangularFlow(2, 1, order=[1, 0], hidden_features=[8], seed=0, **request.param)
    return scramble(built, 0.4).to(dtype)


def test_the_cdf_is_the_integral_of_the_density(flow):
    first, x = flow.marginal(1).requires_grad_(False), torch.linspace(0, 1, 4001, dtype=flow.dtype)
    mass = integrate.cumulative_trapezoid(first.log_prob(x, [0.5]).exp().double(), x, initial=0)
    assert mass[-1] == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(first.rosenblatt(x, [0.5])[:, 0], mass, atol=1e-5)


def test_the_generator_is_a_bijection_of_the_closed_cube(flow):
    u = (1.2 * torch.rand(500, 2, dtype=flow.dtype) - 0.1).clamp(0, 1)
    x = flow.inverse_rosenblatt(u, [0.5])
    torch.testing.assert_close(flow.rosenblatt(x, [0.5]), u, atol=1e-5, rtol=0)
    torch.testing.assert_close(x[u % 1 == 0], u[u % 1 == 0], atol=1e-5, rtol=0)
    x.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in flow.parameters())
    assert flow.log_prob([[1.01, 0.5]], [0.5]).isneginf()


def test_samples_follow_the_density(flow):
    u = flow.rosenblatt(flow.sample(10_000, [0.5], generator=seeded()), [0.5]).detach()
    assert min(stats.kstest(column, "uniform").pvalue for column in u.T) > 1e-3


def test_a_model_file_keeps_the_bound(flow, tmp_path):
    flow.save(tmp_path / "model")
    loaded = triflow.load(tmp_path / "model")
    assert loaded.cdf == flow.cdf
    assert same_state(loaded, flow)


def test_the_family_passes_gradcheck():
    family = Bernstein(5, floor=0.3, ceiling=2.0)
    y = torch.randn(4, dtype=torch.float64).tanh().requires_grad_()
    parameters = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    for method in (family.log_density, family.log_odds, family.quantile):
        assert torch.autograd.gradcheck(method, (y, parameters))


def test_a_bounded_flow_learns_a_law_within_its_bound_from_a_context():
    law = Waves(2)
    x, test = law.sample(4000, generator=seeded()), law.sample(10_000, generator=seeded(1))
    flow = quick_fit(x[:, 1], context=1e4 * x[:, 0], bound=10, steps=300, critics=1)
    truth = (law.log_prob(test) - Waves(1).log_prob(test[:, 0])).mean()
    assert truth - score(flow, test[:, 1], 1e4 * test[:, 0]) < 0.02
