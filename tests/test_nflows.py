"""The map as an nflows transform, inside the real library."""

import torch
from helpers import random_flow
from nflows.distributions import StandardNormal
from nflows.flows import Flow
from nflows.transforms import CompositeTransform, ReversePermutation
from torch.autograd.functional import jacobian

import triflow
from triflow.interop.nflows import NFlow, TriangularTransform
from triflow.supports import Positive


def test_log_determinants_are_autograds_in_both_directions():
    transform = TriangularTransform(random_flow(3, dtype=torch.float64, order=[1, 2, 0]))
    point = torch.randn(1, 3, dtype=torch.float64)
    for direction in (transform.forward, transform.inverse):
        matrix = jacobian(lambda row, run=direction: run(row)[0], point)[0, :, 0]
        torch.testing.assert_close(direction(point)[1][0], matrix.det().log())


def test_an_nflows_flow_around_it_has_the_same_density():
    flow = random_flow(2, 1, supports=Positive())
    transform = CompositeTransform([TriangularTransform(flow), ReversePermutation(2)])
    wrapped = Flow(transform, StandardNormal([2]))
    x, context = torch.rand(20, 2), torch.randn(20, 1)
    x[0, 0] = -1
    torch.testing.assert_close(wrapped.log_prob(x, context), flow.log_prob(x, context))
    samples, log_prob = wrapped.sample_and_log_prob(5, context)
    torch.testing.assert_close(
        log_prob, flow.log_prob(samples, context[:, None]), atol=1e-4, rtol=0
    )
    assert set(wrapped.parameters()) == set(flow.parameters())


def test_an_nflows_script_changes_only_the_line_that_builds_the_model():
    model = NFlow(triflow.TriangularFlow(2, context=3), torch.nn.Linear(1, 3))
    assert isinstance(model, Flow)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(100):
        context = torch.randn(128, 1)
        optimizer.zero_grad()
        loss = -model.log_prob(inputs=context + 0.3 * torch.randn(128, 2), context=context).mean()
        loss.backward()
        optimizer.step()

    context = torch.tensor([[-1.0], [0.0], [1.0]], requires_grad=True)
    samples = model.sample(500, context)
    assert samples.shape == (3, 500, 2)
    assert (samples.mean(1) - context).abs().max() < 0.25
    (slope,) = torch.autograd.grad(samples[1].mean(), context)
    assert 0.7 < slope[1] < 1.3
    samples, log_prob = model.sample_and_log_prob(4, context)
    again = model.log_prob(samples.flatten(0, 1), context.repeat_interleave(4, dim=0))
    torch.testing.assert_close(log_prob.flatten(), again, atol=1e-3, rtol=0)
    assert model.transform_to_noise(samples[:, 0], context).shape == (3, 2)
    assert NFlow(random_flow(2)).sample(7, batch_size=3).shape == (7, 2)
