"""Every family, in both dtypes, against quadrature, autograd and scipy."""

import numpy as np
import pytest
import torch
from helpers import every_family, random_flow, scramble, seeded
from scipy import integrate, stats
from torch.autograd.functional import jacobian
from torch.func import functional_call

import triflow
from triflow.supports import Interval, Positive, Real

pytestmark = every_family
MIXED = [Real(), Positive(), Interval(-2, 5)]


def tolerance(dtype):
    return 2e-4 if dtype == torch.float32 else 1e-10


@pytest.mark.parametrize(
    "support", [*MIXED, Interval(3, np.inf), Interval(-np.inf, 3)], ids=lambda s: repr(s)
)
def test_cdf_is_the_integral_of_a_density_that_integrates_to_one(cdf, dtype, support):
    flow = random_flow(1, dtype=dtype, cdf=cdf, supports=support).requires_grad_(False)
    x = support.from_line(torch.linspace(-5, 5, 40_001, dtype=dtype).sinh())
    x = x.clamp(*support.interior(dtype)).unique()
    mass = integrate.cumulative_trapezoid(flow.log_prob(x).exp().double(), x.double(), initial=0)
    assert mass[-1] == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(flow.rosenblatt(x)[:, 0], mass, atol=1e-3)


def test_density_integrates_to_one_in_two_dimensions_of_unequal_scale(cdf, dtype):
    scales = torch.tensor([1e-3, 500.0])
    flow = triflow.TriangularFlow(2, cdf=cdf, order=[1, 0], hidden_features=(16, 16, 16), seed=0)
    flow.calibrate(torch.randn(500, 2) @ torch.tensor([[1, 0.5], [0, 1]]) * scales)
    flow = scramble(flow).to(dtype).requires_grad_(False)
    first, second = torch.linspace(-6, 6, 601, dtype=dtype).sinh() * scales[:, None]
    grid = torch.stack(torch.meshgrid(first, second, indexing="ij"), dim=-1)
    mass = torch.trapezoid(torch.trapezoid(flow.log_prob(grid).exp(), second), first)
    assert mass.item() == pytest.approx(1, abs=2e-3)


def test_round_trips(cdf, dtype):
    flow = random_flow(3, 2, dtype, cdf=cdf, supports=MIXED, order=[2, 0, 1])
    u, context = torch.rand(500, 3, dtype=dtype), torch.randn(500, 2, dtype=dtype)
    close = {"atol": tolerance(dtype), "rtol": tolerance(dtype)}
    x = flow.inverse_rosenblatt(u, context)
    torch.testing.assert_close(flow.rosenblatt(x, context), u, **close)
    z = torch.from_numpy(stats.norm.ppf(u.double())).to(dtype)
    torch.testing.assert_close(flow.from_normal(z, context), x, **close)
    close["atol"] *= 10
    torch.testing.assert_close(flow.to_normal(x, context), z, **close)


def test_jacobian_is_triangular_with_the_density_as_its_determinant(cdf, dtype):
    order = [2, 0, 1]
    flow = random_flow(3, 1, dtype, cdf=cdf, supports=MIXED, order=order)
    context = torch.tensor([0.3], dtype=dtype)
    for x in flow.inverse_rosenblatt(0.05 + 0.9 * torch.rand(5, 3), context).detach():
        full = jacobian(lambda row: flow.rosenblatt(row, context), x)
        ordered = full[order][:, order]
        assert not ordered.triu(1).any()
        assert ordered[tuple(torch.tril_indices(3, 3))].all()
        close = {"atol": tolerance(dtype), "rtol": 0}
        torch.testing.assert_close(flow.log_prob(x, context), ordered.det().log(), **close)
        torch.testing.assert_close(
            flow.conditional_log_probs(x, context), full.diagonal().log(), **close
        )


@pytest.mark.parametrize("method", ["sample", "rsample"])
def test_samples_follow_the_density(cdf, dtype, method):
    flow = random_flow(3, 1, dtype, cdf=cdf, supports=MIXED, order=[1, 2, 0]).requires_grad_(False)
    x = getattr(flow, method)(20_000, [0.7], generator=seeded())
    assert x.dtype == dtype
    # The CDFs are checked against the density above; uniform on the cube means the same law.
    u = flow.rosenblatt(x, [0.7]).numpy()
    assert min(stats.kstest(column, "uniform").pvalue for column in u.T) > 1e-3
    counts, _ = np.histogramdd(u, bins=5, range=[(0, 1)] * 3)
    assert stats.chisquare(counts.ravel()).pvalue > 1e-3


def test_inverse_passes_gradcheck_in_u_context_and_parameters(cdf):
    flow = triflow.TriangularFlow(2, 1, MIXED[:2], cdf=cdf, hidden_features=[3, 3], frequencies=1)
    flow = scramble(flow, 0.3).double()
    flow.forward = flow.inverse_rosenblatt
    names = [name for name, _ in flow.named_parameters()]

    def inverse(u, context, *parameters):
        return functional_call(flow, dict(zip(names, parameters, strict=False)), (u, context))

    u = (0.1 + 0.8 * torch.rand(3, 2, dtype=torch.float64)).requires_grad_()
    context = torch.randn(3, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(inverse, (u, context))
    assert torch.autograd.gradcheck(inverse, (u, context, *flow.parameters()), fast_mode=True)
    assert torch.autograd.gradgradcheck(inverse, (u, context), fast_mode=True)


def test_normal_scores_pass_gradcheck_also_at_zero(cdf):
    flow = random_flow(2, dtype=torch.float64, cdf=cdf)
    z = torch.tensor([[0.0, 0.0], [-1.5, 6.0]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(flow.from_normal, z)
    assert torch.autograd.gradcheck(flow.to_normal, flow.from_normal(z).detach().requires_grad_())


@pytest.mark.parametrize("distance", [50, 1e4, 1e30])
def test_a_batch_far_out_has_finite_densities_and_gradients(cdf, dtype, distance):
    flow = random_flow(3, 1, dtype, cdf=cdf)
    x = (distance * torch.randn(64, 3, dtype=dtype).sign()).requires_grad_()
    context = torch.full((1,), distance, dtype=dtype)
    log_prob = flow.log_prob(x, context)
    log_prob.sum().backward()
    assert log_prob.isfinite().all()
    assert flow.to_normal(x, context).isfinite().all()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *flow.parameters()))


def test_extreme_u_give_finite_monotone_values_inside_the_support(cdf, dtype):
    flow = random_flow(3, dtype=dtype, cdf=cdf, supports=MIXED)
    for column, support in enumerate(MIXED):
        u = torch.full((7, 3), 0.5, dtype=dtype)
        u[:, column] = torch.tensor([0, 1e-30, 1e-12, 0.3, 0.5, 1 - 1e-7, 1], dtype=dtype)
        x = flow.inverse_rosenblatt(u)
        assert flow.log_prob(x).isfinite().all()
        assert (x[:, column].diff() >= 0).all()
        assert support.low < x[0, column] < x[-1, column] < support.high


@pytest.mark.parametrize("size", [8.0, 13.0])
def test_large_normal_scores_survive_a_round_trip(cdf, dtype, size):
    flow = triflow.TriangularFlow(2, cdf=cdf, seed=0)
    flow = scramble(flow, 0.01).to(dtype)
    z = size * torch.tensor([[1, 1], [1, -1], [-1, 0], [0, -1]], dtype=dtype)
    torch.testing.assert_close(flow.to_normal(flow.from_normal(z)), z, atol=2e-3, rtol=0)


def test_inverse_is_finite_and_monotone_with_parameters_times_twenty(cdf, dtype):
    flow = scramble(triflow.TriangularFlow(2, cdf=cdf, seed=0), 0.01).to(dtype)
    for parameter in flow.requires_grad_(False).parameters():
        parameter *= 20
    if not isinstance(cdf, triflow.cdfs.Mixture | triflow.cdfs.Spline):
        flow.layers.networks.weights[-1] /= 1e4  # this family does not bound its own parameter
    for column in range(2):
        u = torch.full((501, 2), 0.4, dtype=dtype)
        u[:, column] = torch.linspace(0, 1, 501)
        x = flow.inverse_rosenblatt(u)
        assert x.isfinite().all()
        assert (x[:, column].diff() >= 0).all()
    assert flow.sample(1000).isfinite().all()
