"""Contours and failure probabilities, against closed forms in normal scores."""

import numpy as np
import pytest
import torch
from helpers import random_flow
from scipy import stats

from triflow import TriangularFlow
from triflow.reliability import contour, failure_probability
from triflow.supports import Positive


def identity_flow(features):
    flow = TriangularFlow(features)
    flow.from_normal = lambda z, _: z
    return flow


@pytest.mark.parametrize("features", [2, 4])
def test_a_contour_is_the_sphere_of_the_right_radius_and_stays_in_the_support(features):
    flow, context = random_flow(features, 1, supports=Positive()), torch.tensor([[0.0], [1.0]])
    points = contour(flow, 1e-7, 50, context)
    assert points.shape == (50, 2, features)
    assert (points > 0).all()
    radii = flow.to_normal(points, context).detach().norm(dim=-1)
    np.testing.assert_allclose(radii, stats.norm.isf(1e-7), rtol=1e-3)


def test_a_plane_contour_is_closed_and_reaches_the_first_columns_quantile():
    flow = random_flow(2, dtype=torch.float64)
    points = contour(flow, 1e-3)
    assert torch.equal(points[0], points[-1])
    assert flow.rosenblatt(points[points[:, 0].argmax()])[0].item() == pytest.approx(0.999)


@pytest.mark.parametrize(
    ("features", "margin", "truth"),
    [
        (10, lambda z: 5 - z.sum(1) / 10**0.5, stats.norm.sf(5)),
        (2, lambda z: 4.5 - z.abs().amax(1), 1 - (1 - 2 * stats.norm.sf(4.5)) ** 2),
        (3, lambda z: 30 - z.square().sum(1), stats.chi2.sf(30, 3)),
        (2, lambda z: (3.5 - z[:, 0]).ceil(), stats.norm.sf(3.5)),
        (1, lambda z: z[:, 0] - 1, stats.norm.cdf(1)),
    ],
    ids=["plane", "four regions", "shell", "steps", "likely"],
)
def test_a_failure_probability_is_right_within_its_standard_error(features, margin, truth):
    flow = random_flow(features)
    value, error = failure_probability(flow, lambda x: margin(flow.to_normal(x)), n=20_000)
    assert abs(value - truth) < 3.5 * error
    assert error < 0.05 * truth


def test_a_certain_or_nearly_certain_failure_has_no_chance_above_one():
    flow = random_flow(2)
    assert failure_probability(flow, lambda x: -1 - x.square().sum(1), 2000) == (1, 0)
    value, error = failure_probability(flow, lambda x: flow.to_normal(x)[:, 0] - 2.8, 5000)
    assert abs(value - stats.norm.cdf(2.8)) < 3.5 * error
    assert value + 2 * error < 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda flow: contour(flow, 0.9), "probability must lie"),
        (lambda flow: failure_probability(flow, lambda x: x[:, 0] > 3), "must be a margin"),
        (lambda flow: failure_probability(flow, lambda x: x[:, 0].log()), "holds nan"),
        (lambda flow: failure_probability(flow, lambda x: x[:5]), "must have shape"),
        (lambda flow: failure_probability(flow, lambda x: 1 + x**2), "no failure was found"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(random_flow(1))


@pytest.mark.parametrize("unit", [1e-3, 1e4])
@pytest.mark.parametrize("join", [lambda m: m.amin(1), lambda m: m], ids=["least", "each"])
def test_a_series_system_does_not_depend_on_its_margins_units(unit, join):
    flow, truth = random_flow(3), stats.norm.sf([6, 5, 5.2]).sum()

    def margins(x):
        z = flow.to_normal(x)
        return join(torch.stack([6 - z[:, 0], unit * (5 - z[:, 1]), (5.2 + z[:, 2]) / unit], 1))

    value, error = failure_probability(flow, margins, n=20_000)
    assert abs(value - truth) < 3.5 * error < 0.1 * truth


def test_a_corner_that_the_draws_cannot_cover_is_refused():
    flow = identity_flow(10)

    def margin(z):  # the corner has 250 times the chance of the plane
        return torch.minimum(6.5 + z[:, 0], 1e4 * (1 - z).amax(1))

    with pytest.raises(ValueError, match="effective failures"):
        failure_probability(flow, margin, n=5000)


def test_a_likelier_plane_that_the_units_hide_is_found_among_thirty_columns():
    def margin(z):
        return torch.minimum(6 - z[:, 0], 1e3 * (5 - z[:, 1:].sum(1) / 29**0.5))

    truth = stats.norm.sf([5, 6]).sum()
    value, error = failure_probability(identity_flow(30), margin, n=20_000)
    assert abs(value - truth) < 3.5 * error < 0.15 * truth


def test_the_default_dtype_may_be_float64():
    torch.set_default_dtype(torch.float64)
    try:
        value, error = failure_probability(identity_flow(2), lambda z: 4 - z[:, 0], n=5000)
    finally:
        torch.set_default_dtype(torch.float32)
    assert abs(value - stats.norm.sf(4)) < 3.5 * error


def test_a_formula_need_not_hold_far_beyond_any_likely_row():
    flow = random_flow(1)
    value, error = failure_probability(flow, lambda x: 3.5 - (flow.to_normal(x) + 9).sqrt())
    assert abs(value - stats.norm.sf(3.5**2 - 9)) < 3.5 * error
