"""The fused kernels against torch's operations, which gradients always use."""

import shutil

import pytest
import torch
from helpers import random_flow, scramble, seeded
from scipy import stats

import triflow
from triflow import native
from triflow.cdfs import Mixture
from triflow.columns.laws import LIMITS
from triflow.native import library, networks

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs a compiler with OpenMP")
ROWS = 1031  # not a whole number of blocks


def stretched(flow):
    """With tails that begin early, so that many rows lie in them."""
    stretch = flow.coordinates.margins.stretch
    stretch.knots[:] = torch.linspace(1, 3, 9)[:, None, None]
    stretch.images[:] = 1 + (stretch.knots - 1) ** 1.2 * torch.tensor([[0.7], [1.5]])
    return flow


SHAPES = {
    "stretched": lambda: stretched(random_flow(3, 1, order=[2, 0, 1])),
    "default": lambda: random_flow(4, 2, order=[2, 0, 3, 1]),
    "one column": lambda: random_flow(1, cdf=Mixture(1)),
    "odd widths": lambda: scramble(
        triflow.TriangularFlow(25, hidden_features=(7,), cdf=Mixture(5), seed=0)
    ),
}


@pytest.fixture
def calls(monkeypatch):
    names, call = [], networks._call
    monkeypatch.setattr(networks, "_call", lambda *given: names.append(given[0]) or call(*given))
    return names


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernels_give_torchs_results(shape, dtype, calls):
    flow = SHAPES[shape]()
    z = 2 * torch.randn(ROWS, flow.features, dtype=dtype).clamp(-4, 4)
    context = torch.randn(ROWS, flow.context) if flow.context else None
    x = flow.from_normal(z, context)
    density = flow.log_prob(x, context)
    assert not calls
    with torch.no_grad():
        fused = flow.from_normal(z, context)
        torch.testing.assert_close(flow.log_prob(x, context), density, atol=2e-4, rtol=1e-5)
    assert set(calls) == {"run_flow"}
    torch.testing.assert_close(fused.asinh(), x.asinh(), atol=1e-3, rtol=0)
    errors = [(flow.to_normal(rows, context) - z).abs().mean() for rows in (fused, x)]
    assert errors[0] < 2 * errors[1] + 1e-6


def test_one_fused_network_gives_torchs_outputs(calls):
    own, inputs = SHAPES["odd widths"]().layers.networks, torch.randn(6, ROWS)
    with torch.no_grad():
        fused = own.forward_some([3], inputs)
    torch.testing.assert_close(fused, own.forward_some([3], inputs))
    assert calls == ["run_network"]


@pytest.mark.parametrize("flags", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors_give_the_same_rows(flags, monkeypatch):
    if "AVX" not in torch.backends.cpu.get_cpu_capability():
        pytest.skip("these are x86 flags")
    flow = SHAPES["default"]()
    wide = flow.sample(ROWS, [0.0, 1.0], generator=seeded())
    monkeypatch.setattr(library, "_FLAGS", f"{library._FLAGS} {flags}")
    narrow = library.library.__wrapped__()
    monkeypatch.setattr(library, "library", lambda: narrow)
    torch.testing.assert_close(
        flow.sample(ROWS, [0.0, 1.0], generator=seeded()), wide, atol=1e-3, rtol=1e-3
    )


@torch.no_grad()
def test_wild_parameters_and_far_tails_give_a_finite_monotone_inverse():
    flow = scramble(triflow.TriangularFlow(1, seed=0), strength=1.5)
    for reach in (9, 30):
        x = flow.from_normal(torch.linspace(-reach, reach, ROWS))[:, 0]
        assert x.isfinite().all()
        assert (x.diff() >= -1e-5 * x[1:].abs()).all()


def test_without_a_compiler_torch_draws_the_same_law(monkeypatch):
    flow = random_flow(2)
    fused = flow.sample(20_000, generator=seeded())
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(networks, "library", library.library.__wrapped__)
    with torch.no_grad():
        assert not native.available(flow.layers.networks, fused.T)
    plain = flow.sample(20_000, generator=seeded(1))
    assert stats.ks_2samp(fused[:, 1], plain[:, 1]).pvalue > 0.01


@pytest.mark.parametrize(("components", "rows"), [(12, 64), (1, 5), (5, 37)])
def test_the_training_density_and_its_gradients_are_autograds(components, rows):
    outputs = 2 * torch.randn(4, 2 + 3 * components, rows)
    y, pulls = torch.randn(2, 3, 4, rows) * torch.tensor([1.0, 3, 300])[:, None, None]
    parameters = outputs.transpose(0, 1)[2:].requires_grad_()
    fused = native.mixture_log_density(y.requires_grad_(), parameters, LIMITS)
    plain = Mixture(components).log_density(y.double(), parameters.double()[:, None]).float()
    torch.testing.assert_close(fused, plain, atol=1e-5, rtol=1e-5)
    gradients = (torch.autograd.grad(result, (y, parameters), pulls) for result in (fused, plain))
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)
