"""Periodic columns."""

import numpy as np
import pytest
import torch
from helpers import quick_fit, score, scramble, seeded
from scipy import integrate, stats

import triflow
from triflow.cdfs import Mixture, Spline
from triflow.supports import Periodic, Real

DEGREES = Periodic(0, 360)


def test_the_cdf_is_the_integral_of_the_density_and_samples_follow_it(dtype):
    flow = scramble(triflow.TriangularFlow(1, supports=DEGREES, seed=0), 0.2).to(dtype)
    flow.requires_grad_(False)
    x = torch.linspace(0, 360, 20_001, dtype=dtype)
    mass = integrate.cumulative_trapezoid(flow.log_prob(x).exp().double(), x, initial=0)
    assert mass[-1] == pytest.approx(1, abs=1e-4)
    np.testing.assert_allclose(flow.rosenblatt(x)[:, 0], mass, atol=1e-4)
    draws = flow.sample(5000, generator=seeded())[:, 0]
    assert stats.kstest(draws, lambda y: np.interp(y, x, mass)).pvalue > 0.01
    assert flow.log_prob([[361.0]]) == -np.inf


@pytest.mark.parametrize("cdf", [Mixture(), Spline(4)], ids=str)
@pytest.mark.parametrize("parents", [None, {1: [0], 2: [1]}], ids=["dense", "sparse"])
def test_the_joint_density_and_its_slope_are_continuous_across_the_seam(cdf, parents, tmp_path):
    flow = triflow.TriangularFlow(3, 0, [Real(), DEGREES, Real()], None, parents, cdf=cdf, seed=0)
    angle = 360 * torch.rand(500, 1)
    flow.calibrate(
        torch.cat([angle, angle, angle], 1) + torch.randn(500, 3) * torch.tensor([50, 0, 50])
    )
    scramble(flow).double().save(tmp_path / "flow")
    flow = triflow.load(tmp_path / "flow")
    x = flow.sample(50, generator=seeded())
    assert torch.allclose(flow.from_normal(flow.to_normal(x)), x, atol=1e-5)
    sides = x.repeat(2, 1, 1)
    sides[..., 1] = torch.tensor([[1e-7], [360 - 1e-7]], dtype=torch.float64)
    density = flow.log_prob(sides.requires_grad_())
    (slope,) = torch.autograd.grad(density.sum(), sides)
    assert torch.allclose(*density, atol=1e-4)
    assert torch.allclose(*slope, atol=1e-4)
    jacobian = torch.autograd.functional.jacobian(flow.rosenblatt, x[0])
    assert score(flow, x[0]) == pytest.approx(jacobian.logdet().item())


def test_a_mode_on_the_seam_and_a_column_that_follows_it_are_learned():
    rng = np.random.default_rng(0)
    angle = rng.vonmises(0, 3, size=6000)
    x = np.column_stack([np.degrees(angle) % 360, np.sin(angle) + 0.2 * rng.normal(size=6000)])
    flow = quick_fit(x[:3000], supports=[DEGREES, Real()], critics=2)
    truth = stats.vonmises(3).logpdf(angle) + stats.norm(np.sin(angle), 0.2).logpdf(x[:, 1])
    assert score(flow, x[3000:]) > truth[3000:].mean() - np.log(180 / np.pi) - 0.05
    west = flow.sample(500, given={1: -0.7}, generator=seeded())[:, 0]
    assert (west > 180).float().mean() > 0.95
