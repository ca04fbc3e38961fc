"""The module's contract: shapes, order, contexts, chunks, copies and devices."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import banana, every_family, quick_fit, random_flow, same_state, seeded
from scipy import stats

import triflow
from triflow.flow import module
from triflow.supports import Interval, Positive, Real

POINT_METHODS = [
    "conditional_log_probs",
    "rosenblatt",
    "to_normal",
    "inverse_rosenblatt",
    "from_normal",
]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(module, "scoring_chunk", lambda *_: 7)
    monkeypatch.setattr(module, "sampling_chunk", lambda *_: 7)


@every_family
@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 0), (4, 2)], ids=str)
def test_every_method_takes_any_batch_shape(cdf, batch):
    flow = random_flow(3, cdf=cdf, supports=[Real(), Positive(), Interval(0, 1)])
    points = torch.rand(*batch, 3)
    assert flow(points).shape == flow.log_prob(points).shape == batch
    for method in POINT_METHODS:
        assert getattr(flow, method)(points).shape == (*batch, 3)
    assert flow.sample(batch).shape == flow.rsample(batch).shape == (*batch, 3)


def test_samples_with_contexts_have_the_shapes_of_torch_distributions():
    flow = random_flow(3, 2)
    assert flow.sample(5, torch.zeros(2)).shape == (5, 3)
    assert flow.sample(5, torch.zeros(4, 2)).shape == (5, 4, 3)
    assert flow.sample((6, 5), torch.zeros(1, 4, 2)).shape == (6, 5, 1, 4, 3)
    assert flow.sample(0, torch.zeros(4, 2)).shape == (0, 4, 3)
    assert flow.sample(5, torch.zeros(0, 2)).shape == (5, 0, 3)


def test_a_flat_array_is_many_points_of_a_one_column_flow():
    flow, x = random_flow(1), torch.randn(6)
    assert torch.equal(flow.log_prob(x), flow.log_prob(x[:, None]))


def test_only_rsample_has_gradients():
    flow, context = random_flow(2, 1), torch.ones(1, requires_grad=True)
    assert not flow.sample(10, context).requires_grad
    flow.rsample(10, context).sum().backward()
    assert all(tensor.grad.any() for tensor in (context, *flow.parameters()))


@pytest.mark.parametrize("method", ["log_prob", *POINT_METHODS])
@pytest.mark.parametrize("gradients", [False, True])
def test_chunks_and_broadcasting_keep_rows_aligned(method, gradients, small_chunks):
    function = getattr(random_flow(2, 1, torch.float64), method)
    points, context = torch.rand(5, 1, 2), torch.randn(4, 1)
    with torch.set_grad_enabled(gradients):
        together = function(points, context)
    apart = torch.stack([torch.stack([function(p[0], c) for c in context]) for p in points])
    torch.testing.assert_close(together, apart)
    assert together.requires_grad == gradients


def test_no_pass_sees_more_rows_than_a_chunk():
    flow, widths = random_flow(2, supports={1: Positive()}), []  # Torch applies such margins.
    flow.coordinates.margins.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    with torch.no_grad():
        flow.log_prob(flow.sample(100_000))
    assert sum(widths) == 100_000
    assert max(widths) <= 16_384


def test_marginal_is_the_integral_over_the_later_columns():
    supports = [Real(), Real(), Positive()]
    flow = random_flow(3, 1, torch.float64, supports=supports, order=[2, 0, 1])
    marginal = flow.marginal(2)
    assert (marginal.order, marginal.supports) == ((1, 0), (Real(), Positive()))
    grid = torch.linspace(-8, 8, 4001, dtype=torch.float64).sinh()
    rows = torch.stack([torch.full_like(grid, 0.4), grid, torch.full_like(grid, 1.7)], dim=1)
    integral = torch.trapezoid(flow.log_prob(rows, [0.2]).exp(), grid)
    assert marginal.log_prob([0.4, 1.7], [0.2]).exp().item() == pytest.approx(integral.item(), 1e-4)
    assert same_state(flow.marginal(3), flow)


def test_marginal_is_a_copy():
    flow = random_flow(3)
    before = copy.deepcopy(flow)
    for tensor in flow.marginal(2).state_dict().values():
        tensor.zero_()
    assert same_state(flow, before)


def test_each_layer_has_its_own_parameters():
    flow = random_flow(4, order=[3, 1, 0, 2])
    flow.conditional_log_probs(torch.randn(20, 4))[:, 0].sum().backward()
    for parameter in flow.parameters():
        assert parameter.grad.flatten(1).any(1).tolist() == [False, False, True, False]


def test_values_on_and_beyond_a_bound(dtype):
    flow = random_flow(2, dtype=dtype, supports=[Positive(), Interval(0.1, 0.7)])
    rows = [[1, 0.3], [0, 0.1], [1, 0.7], [-1, 0.3], [1, 0.71], [np.inf, 0.3]]
    x = torch.tensor(rows, dtype=dtype, requires_grad=True)
    log_prob = flow.log_prob(x)
    assert log_prob[:3].isfinite().all()
    assert log_prob[3:].isneginf().all()
    torch.testing.assert_close(log_prob[0], flow.log_prob(x[0]))
    log_prob[:3].sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *flow.parameters()))
    u = flow.rosenblatt(x)
    assert [u[1, 0], u[1, 1], u[2, 1], u[3, 0], u[4, 1], u[5, 0]] == [0, 0, 1, 0, 1, 1]
    assert not flow.to_normal(x).isnan().any()


def test_a_generator_repeats_samples_and_spares_the_global_state():
    flow, state = random_flow(2), torch.get_rng_state()
    for draw in (flow.sample, flow.rsample):
        assert torch.equal(draw(50, generator=seeded(3)), draw(50, generator=seeded(3)))
        assert not torch.equal(draw(50, generator=seeded(3)), draw(50, generator=seeded(4)))
    flow.marginal(1)
    assert torch.equal(state, torch.get_rng_state())


def through_state_dict(flow):
    fresh = triflow.TriangularFlow(flow.features)
    fresh.load_state_dict(flow.state_dict())
    return fresh


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda flow: pickle.loads(pickle.dumps(flow)),
    "state_dict": through_state_dict,
    "double": lambda flow: copy.deepcopy(flow).double(),
    "float": lambda flow: copy.deepcopy(flow).float(),
    "to": lambda flow: copy.deepcopy(flow).to("cuda" if torch.cuda.is_available() else "cpu"),
}


@pytest.fixture(scope="module")
def timestamps():
    x = banana(500) + np.array([1.7e9 + 37, 0])
    return quick_fit(x, steps=30, order=[1, 0]), x[:50]


@pytest.mark.parametrize("name", COPIES)
def test_copies_agree_in_every_method(name, timestamps):
    flow, x = timestamps
    twin = COPIES[name](flow)
    u = 0.01 + 0.98 * torch.rand(50, 2, dtype=torch.float64)
    for method in ["log_prob", *POINT_METHODS]:
        points = u if method in ("inverse_rosenblatt", "from_normal") else x
        ours, theirs = getattr(flow, method)(points), getattr(twin, method)(points).cpu()
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    if name != "float":
        for samples in (twin.sample(2000), twin.rsample(2000)):
            first = flow.rosenblatt(samples).detach()[:, 0]
            assert stats.kstest(first, "uniform").pvalue > 1e-4
    assert twin.marginal(1).log_prob(x[:, 1]).isfinite().all()


def test_scoring_never_leaves_the_flows_device():
    # The meta device holds no values, so any tensor made on the CPU by mistake is an error.
    flow = random_flow(2, 1, supports=[Positive(), Real()]).to("meta")
    for method in (flow.log_prob, flow.to_normal):
        assert method(np.ones((4, 2)), np.ones(1)).is_meta
    assert flow.sample(4, np.ones(1)).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_family
def test_training_and_sampling_on_a_gpu(cdf, tmp_path):
    x = torch.from_numpy(banana(3000)).cuda()
    flow = quick_fit(x, cdf=cdf, weights=torch.ones(3000, device="cuda"))
    assert flow.log_prob(x).mean() > -2.35
    for generator in (seeded(), torch.Generator("cuda").manual_seed(0)):
        samples = flow.sample(5000, generator=generator)
        assert samples.is_cuda
        assert stats.kstest(flow.rosenblatt(samples).detach().cpu()[:, 1], "uniform").pvalue > 1e-4
    flow.save(tmp_path / "model")
    assert same_state(triflow.load(tmp_path / "model", cdf=cdf), flow.cpu())


def test_density_runs_under_vmap_and_compiles_as_one_graph():
    flow, x = random_flow(2, 1, supports=[Real(), Positive()]), torch.rand(9, 2)
    context = torch.randn(9, 1)
    expected = flow(x, context)
    torch.testing.assert_close(torch.vmap(flow)(x, context), expected)
    torch.testing.assert_close(
        torch.compile(flow, fullgraph=True, backend="eager")(x, context), expected
    )


def test_a_thousand_columns():
    flow = triflow.TriangularFlow(1000)
    with torch.no_grad():
        assert flow.log_prob(flow.sample(2)).isfinite().all()


def test_import_changes_no_global_setting_and_loads_no_plotting():
    program = """
import sys, numpy, torch
def settings():
    return (torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(),
            torch.get_rng_state().tolist(), numpy.geterr(),
            torch.distributions.Distribution._validate_args)
before = settings()
from triflow import *
assert settings() == before
assert not {"matplotlib", "nflows"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
