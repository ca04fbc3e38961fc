"""Queries on incomplete rows against closed forms, and the refusal of bad ones."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_fit, random_flow
from scipy import integrate

import triflow
from triflow import Observed
from triflow.supports import Periodic, Positive

NAN = math.nan
GRID = torch.linspace(-12, 12, 24_001, dtype=torch.float64)


def normal_density(error, deviation):
    return (-((error / deviation) ** 2) / 2).exp() / (deviation * math.sqrt(math.tau))


@pytest.fixture(scope="module")
def pair():
    """A flow of two columns, and its density on the grid where the second is 0.4."""
    flow = random_flow(2, dtype=torch.float64).requires_grad_(False)
    return flow, flow.log_prob(torch.stack([GRID, torch.full_like(GRID, 0.4)], 1)).exp()


def chance_below(limit, deviation):
    return torch.special.ndtr((limit - GRID) / deviation)


@pytest.mark.parametrize(
    ("seen", "likelihood"),
    [
        (Observed([NAN, 0.4]), 1.0),
        (Observed([NAN, 0.4], low=0.3), GRID > 0.3),
        (Observed([NAN, 0.4], low=-1, high=[0.2, None]), (GRID > -1) & (GRID < 0.2)),
        (Observed([0.7, 0.4], noise=[0.01, 0]), normal_density(GRID - 0.7, 0.01)),
        (Observed([0.7, 0.4], noise={0: 0.4}), normal_density(GRID - 0.7, 0.4)),
        (Observed([0.7, 0.4], noise=[50, 0]), normal_density(GRID - 0.7, 50)),
        (Observed([NAN, 0.4], high=-0.2, noise=[0.5, 0]), chance_below(-0.2, 0.5)),
    ],
    ids=["hole", "above", "between", "fine", "noisy", "vague", "noisy and censored"],
)
def test_the_likelihood_and_the_draws_are_those_of_quadrature(pair, seen, likelihood):
    flow, density = pair
    joint = density * likelihood
    total = torch.trapezoid(joint, GRID)
    assert flow.log_prob(seen).item() == pytest.approx(total.log().item(), abs=0.04)
    mean = torch.trapezoid(joint * GRID, GRID) / total
    deviation = (torch.trapezoid(joint * (GRID - mean) ** 2, GRID) / total).sqrt()
    draws = flow.impute(seen, n=2000, seed=0)
    assert (draws[:, 1] == 0.4).all()
    assert abs(draws[:, 0].mean() - mean) < 0.1 * deviation
    assert draws[:, 0].std().item() == pytest.approx(deviation.item(), rel=0.1)


def test_a_range_or_an_error_below_the_resolution_is_all_but_a_point():
    flow = random_flow(2).requires_grad_(False)
    density = flow.log_prob([0.3, 0.4]).item()
    narrow = Observed([NAN, 0.4], low=0.3, high=0.3 + 1e-8)
    assert flow.log_prob(narrow).item() == pytest.approx(density + math.log(1e-8), abs=1e-3)
    assert flow.impute(narrow).tolist() == pytest.approx([0.3, 0.4])
    precise = Observed(torch.tensor([0.3, 0.4]), noise=1e-12)
    assert flow.log_prob(precise).item() == pytest.approx(density, abs=1e-3)


def test_a_noisy_reading_may_lie_outside_the_support():
    flow = random_flow(1, dtype=torch.float64, supports=Positive()).requires_grad_(False)

    def joint(x):
        return (flow.log_prob([x]).exp() * normal_density(torch.tensor(x + 0.3), 0.2)).item()

    seen = Observed([-0.3], noise=0.2)
    total, _ = integrate.quad(joint, 0, 3)
    assert flow.log_prob(seen).item() == pytest.approx(math.log(total), abs=0.04)
    assert (flow.impute(seen, n=100, seed=0) > 0).all()


def test_a_law_given_a_noisy_reading_is_that_of_quadrature(pair):
    flow, _ = pair
    first = GRID[::20]
    means = torch.as_tensor(flow.conditional(1, {0: first}).mean())
    weights = flow.marginal(1).log_prob(first).detach().exp() * normal_density(first - 1, 0.5)
    law = flow.conditional(1, Observed([[1.0, 99.0]], noise=0.5))
    assert float(law.mean()) == pytest.approx(float(weights @ means / weights.sum()), abs=0.06)


def test_a_censored_lifetime_has_the_exact_survival_and_its_gradient():
    flow, time = random_flow(1, 2, torch.float64), torch.linspace(-1, 1, 300, dtype=torch.float64)
    context = torch.randn(300, 2, dtype=torch.float64)
    ours = flow.log_prob(Observed.censored(time, np.zeros(300)), context)
    survival = (1 - flow.rosenblatt(time, context)[:, 0]).log()
    torch.testing.assert_close(ours, survival)
    bias = flow.layers.networks.biases[-1]
    gradient, exact = (torch.autograd.grad(total.mean(), bias)[0] for total in (ours, survival))
    assert (gradient - exact).norm() < 0.1 * exact.norm()


def test_limits_follow_the_names_of_a_frame():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    flow, rows = quick_fit(frame, 1), pd.DataFrame({"b": [NAN, 0.0], "a": [NAN, NAN]})
    for high in ([-1, None], {"b": -1}, pd.Series({"b": -1}), pd.DataFrame({"b": [-1, -1]})):
        draws = flow.impute(Observed(rows, high=high), n=50, seed=0)
        assert draws[:, 0, 1].max() <= -1 < draws[:, 0, 0].max()


X = np.random.default_rng(0).normal(size=(50, 2))
HOLES = np.where(np.arange(50)[:, None] % 5 == [0, 1], NAN, X)


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        (lambda: Observed(HOLES, low=1, high=[2, 0]), r"low holds 1.0 in row 0, column 1.*above"),
        (lambda: Observed(HOLES, noise=[0.1, -0.1]), r"noise holds -0.1 .* not negative"),
        (lambda: Observed(HOLES, low=[1, 2, 3]), r"low has shape \(3,\)"),
        (lambda: Observed(HOLES, low=math.inf), "no value lies beyond"),
        (lambda: Observed(X * [1, NAN]), "column 1 of x is never seen"),
        (lambda: Observed(X * [1, NAN], high=X), "column 1 of x is never seen"),
        (lambda: Observed(HOLES * [1, 0]), "column 1 of x could be .*0.0 in every row"),
        (lambda: Observed(X * [1, math.inf]), "write NaN, with a limit"),
        (lambda: Observed.censored(X[:, 0], np.full(50, 2)), "event holds 2"),
        (lambda: Observed.censored(X[:, 0], [True]), "event must have the shape of time"),
        (lambda: Observed.censored(HOLES[:, 0], np.ones(50)), "time holds nan"),
        (lambda: Observed.censored(pd.Series(HOLES[:, 0]), np.ones(50)), "time is missing"),
        (lambda: HOLES, r"Observed\(x\)"),
    ],
)
def test_bad_readings_are_refused_before_training(seen, message):
    with pytest.raises(ValueError, match=message):
        triflow.fit(seen(), callbacks=[pytest.fail])


def test_a_range_outside_the_support_is_refused():
    with pytest.raises(ValueError, match="outside the column's support"):
        triflow.fit(Observed(abs(HOLES), high=0), supports=Positive())


def test_a_call_that_needs_exact_rows_says_so():
    flow = triflow.TriangularFlow(2)
    for call in (flow.rosenblatt, flow.calibrate):
        with pytest.raises(TypeError, match="impute"):
            call(Observed(HOLES))


def test_none_and_na_are_holes():
    flow, frame = triflow.TriangularFlow(2), pd.DataFrame(HOLES[:3])
    expected = flow.marginal_log_prob(Observed(HOLES[:3]))
    for rows in (frame.astype("Float64"), frame.astype(object).where(frame.notna(), None).values):
        assert torch.equal(flow.marginal_log_prob(Observed(rows)), expected)


def test_equal_limits_give_the_value():
    filled = triflow.TriangularFlow(2).impute(Observed([NAN, 0.25], low=0.5, high=0.5))
    assert filled.tolist() == [0.5, 0.25]


@pytest.mark.parametrize("stated", [{"noise": 0.3}, {"low": -1, "high": 1}])
def test_errors_and_ranges_that_go_around_a_circle_are_refused(stated):
    seen, circle = Observed(HOLES[:, 0] % 24, **stated), Periodic(0, 24)
    with pytest.raises(ValueError, match="circle"):
        triflow.fit(seen, supports=circle, callbacks=[pytest.fail])
    with pytest.raises(ValueError, match="circle"):
        triflow.TriangularFlow(1, supports=circle).log_prob(seen)


def test_a_row_outside_the_support_scores_minus_infinity_and_cannot_be_imputed():
    flow = random_flow(1, supports=Positive())
    scores = flow.log_prob(Observed([NAN, -1.0, NAN], high=[-1, None, 1]))
    assert scores.isneginf().tolist() == [True, True, False]
    (gradient,) = torch.autograd.grad(scores[2], flow.layers.networks.biases[-1])
    assert gradient.isfinite().all()
    with pytest.raises(ValueError, match="no value within"):
        flow.impute(Observed([NAN, 1.0], high=0))
