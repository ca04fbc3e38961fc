"""Sampling under torch.compile, torch.export and torch.func, held to plain calls."""

import functools

import numpy as np
import pytest
import torch
from helpers import SinhLogistic, quick_fit, random_flow, scramble, seeded, stretched
from torch.func import functional_call, grad, jacfwd, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import triflow
from triflow.cdfs import Spline
from triflow.supports import Periodic, Positive


def clustered():
    x, context = np.split(np.random.default_rng(0).normal(size=(400, 3)), [2], axis=1)
    x[:20, 0] += 1000
    flow = quick_fit(x, 1, context=context, objective="likelihood", hidden_features=[4, 4])
    assert flow.coordinates.margins.clustered
    return scramble(flow)


FLOWS = {
    "stretched": lambda: stretched(random_flow(2, 1, supports={0: Positive()}, order=[1, 0])),
    "sparse and periodic": lambda: scramble(
        triflow.TriangularFlow(2, 1, {1: Periodic(0, 6)}, parents={}, seed=0)
    ),
    "clustered": clustered,
    "spline": lambda: random_flow(2, 1, cdf=Spline()),
    "cube": lambda: scramble(triflow.TriangularFlow(2, 1, bound=5.0, seed=0)),
    "a user's family": lambda: random_flow(2, 1, cdf=SinhLogistic()),
}
CALLS = {
    "from_normal": lambda flow, z, context: flow.from_normal(z, context),
    "inverse_rosenblatt": lambda flow, z, context: flow.inverse_rosenblatt(z.sigmoid(), context),
    "rsample": lambda flow, z, context: flow.rsample((), context),
    "sample": lambda flow, z, context: flow.sample((), context),
    "sample_and_log_prob": lambda flow, z, context: with_log_prob(flow, context),
}
Z, CONTEXT = 1.5 * torch.randn(7, 2, generator=seeded()), torch.randn(7, 1, generator=seeded(1))
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def with_log_prob(flow, context):
    x, log_prob = flow.sample_and_log_prob((), context)
    return torch.cat([x, log_prob[..., None]], dim=-1)


class Sampler(torch.nn.Module):
    def __init__(self, flow, call):
        super().__init__()
        self.flow = flow
        self.call = CALLS[call]

    def forward(self, z, context):
        return self.call(self.flow, z, context)


@functools.cache
def flow_of(kind, dtype=torch.float32):
    return FLOWS[kind]().to(dtype)


def with_same_noise(function):
    def seeded_function(*arguments):
        torch.manual_seed(0)
        return function(*arguments)

    return seeded_function


def values_and_gradients(function, parameters):
    inputs = Z.clone().requires_grad_(), CONTEXT.clone().requires_grad_()
    x = with_same_noise(function)(*inputs)
    if not x.requires_grad:
        return [x]
    return [x, *torch.autograd.grad(x.sum(), [*inputs, *parameters], materialize_grads=True)]


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        ("stretched", "sample_and_log_prob"),
        ("sparse and periodic", "sample"),
        ("spline", "inverse_rosenblatt"),
    ],
)
def test_sampling_compiles_as_one_graph(kind, call):
    sampler = Sampler(flow_of(kind), call)
    parameters = list(sampler.parameters())
    torch.compiler.reset()
    compiled = torch.compile(sampler, fullgraph=True, backend="eager")
    expected = values_and_gradients(sampler, parameters)
    assert_close(values_and_gradients(compiled, parameters), expected, **CLOSE)


def test_an_exported_sampler_takes_any_number_of_rows_and_has_gradients():
    flow = stretched(random_flow(1, 1, supports=Positive())).requires_grad_(False)
    sampler = Sampler(flow, "sample_and_log_prob")
    rows = {0: torch.export.Dim("rows", min=2)}
    example = Z[:3].clone(), CONTEXT[:3].clone()
    program = torch.export.export(sampler, example, dynamic_shapes=(rows, rows)).module()
    assert_close(values_and_gradients(program, []), values_and_gradients(sampler, []), **CLOSE)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", FLOWS)
def test_vmap_gives_what_a_loop_gives(kind, call):
    sampler = Sampler(flow_of(kind), call)
    expected = torch.stack(list(map(with_same_noise(sampler), Z[:3], CONTEXT[:3])))
    mapped = with_same_noise(vmap(sampler, randomness="same"))
    assert_close(mapped(Z[:3], CONTEXT[:3]), expected, **CLOSE)


@pytest.mark.parametrize("call", ["sample", "rsample"])
def test_vmap_can_draw_different_noise_for_one_context(call):
    sampler = Sampler(flow_of("stretched"), call)
    x = vmap(lambda z: sampler(z, CONTEXT[0]), randomness="different")(torch.zeros(2000, 2))
    u = sampler.flow.rosenblatt(x, CONTEXT[0]).sort(0).values
    assert (u - torch.linspace(0, 1, 2000)[:, None]).abs().max() < 0.04


def test_vmap_runs_an_ensemble_and_gives_a_gradient_for_each_row():
    flows = flow_of("stretched"), scramble(FLOWS["stretched"]())
    samplers = [Sampler(flow, "from_normal") for flow in flows]
    first, _ = samplers
    ensemble = vmap(lambda state: functional_call(first, state, (Z, CONTEXT)))
    expected = torch.stack([sampler(Z, CONTEXT) for sampler in samplers])
    assert_close(ensemble(stack_module_state(samplers)), expected, **CLOSE)

    parameters = dict(first.named_parameters())
    gradient = grad(lambda state, *row: functional_call(first, state, row).sum())
    by_row = vmap(gradient, (None, 0, 0))(parameters, Z, CONTEXT)
    of_last_row = torch.autograd.grad(first(Z[-1], CONTEXT[-1]).sum(), list(parameters.values()))
    assert_close([rows[-1] for rows in by_row.values()], of_last_row, **CLOSE)


def differences(function, point, step=1e-5):
    steps = step * torch.eye(len(point), dtype=point.dtype)
    return torch.stack([function(point + h) - function(point - h) for h in steps], -1) / (2 * step)


@pytest.mark.parametrize("call", ["from_normal", "sample_and_log_prob"])
@pytest.mark.parametrize("kind", FLOWS)
def test_first_and_second_derivatives_match_differences(kind, call):
    sampler = Sampler(flow_of(kind, torch.float64), call)
    point = torch.tensor([1.9, -1.6, 0.4], dtype=torch.float64)  # These lie in stretched tails.
    function = with_same_noise(lambda point: sampler(point[:2], point[2:]))
    forward = functools.partial(jacfwd, randomness="same")
    slopes = differences(function, point)
    assert_close(jacrev(function)(point), slopes, **CLOSE)
    with torch.no_grad():  # That does not stop forward mode.
        assert_close(forward(function)(point), slopes, **CLOSE)

    def total(point):
        return function(point).sum()

    curvatures = differences(functools.partial(torch.autograd.functional.jacobian, total), point)
    assert_close(forward(grad(total))(point), curvatures, **CLOSE)
    assert_close(torch.autograd.functional.hessian(total, point), curvatures, **CLOSE)
