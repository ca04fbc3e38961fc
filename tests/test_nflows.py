"""The map as an nflows transform, inside the real library."""

import torch
from helpers import random_flow
from nflows.distributions import StandardNormal
from nflows.flows import Flow
from nflows.transforms import CompositeTransform, ReversePermutation
from torch.autograd.functional import jacobian

from triflow.interop.nflows import TriangularTransform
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
