"""The critics that are no networks, against closed forms, scipy, scikit-learn and autograd."""

import numpy as np
import pytest
import torch
from helpers import seeded
from scipy import optimize, special, stats
from sklearn.linear_model import BayesianRidge

import triflow
from triflow import critics
from triflow.critics import NODES, Cases, Margin, gaussian_process, student
from triflow.critics.archimedean import Clayton, Gumbel

CHANCES = special.ndtr(NODES.numpy())
NORMAL = Margin(np.array([-8.0, 8.0]), np.array([-8.0, 8.0]))


def cases_of(inputs, levels, weights=None):
    inputs, levels = torch.as_tensor(inputs), torch.as_tensor(levels)
    weights = torch.ones_like(levels) if weights is None else weights
    margins = [NORMAL] * (inputs.shape[1] + 1)
    return Cases(inputs, levels, weights, torch.arange(len(levels)) % 5, margins)


def medians(quantiles):
    return quantiles[6:8].mean(0).numpy()


def spreads(quantiles):
    return ((quantiles[8] - quantiles[5]) / (NODES[8] - NODES[5])).numpy()


@pytest.mark.parametrize(
    ("law", "most"), [(stats.norm(3, 0.2), 0.001), (stats.t(4), 0.005), (stats.gumbel_r(), 0.003)]
)
def test_a_layer_can_state_a_law_from_its_quantiles(law, most):
    layers = triflow.TriangularFlow(1).layers
    quantiles = torch.tensor(law.ppf(CHANCES)).float()[:, None]
    outputs = critics.as_outputs(quantiles, layers.cdf.components, layers.networks.shape[-1])
    y = law.ppf((np.arange(20_000) + 0.5) / 20_000)
    laws = layers.conditionals(outputs.expand(-1, len(y))[None], [0], torch.zeros(1, len(y), 0))
    stated = laws.log_density(torch.tensor(y).float()[None, :, None])[0].numpy()
    assert -1e-4 < np.mean(law.logpdf(y) - stated) < most


def test_a_gap_between_two_modes_does_not_lengthen_the_tails_of_a_stated_law():
    layers = triflow.TriangularFlow(1).layers
    quantiles = (NODES + 5 * (NODES > 0.5)).float()[:, None]
    outputs = critics.as_outputs(quantiles, layers.cdf.components, layers.networks.shape[-1])
    y = torch.linspace(-40, NODES[0], 2000)
    laws = layers.conditionals(outputs.expand(-1, len(y))[None], [0], torch.zeros(1, len(y), 0))
    assert torch.trapezoid(laws.log_density(y[None, :, None])[0].exp(), y) < 4 * CHANCES[0]


def test_the_linear_model_agrees_with_bayesian_ridge_and_shrugs_off_an_outlier():
    rng = np.random.default_rng(0)
    x, new = rng.normal(size=(400, 6)), rng.normal(size=(50, 6))
    y = x[:, :3] @ [0.7, -0.4, 0.1] + 0.5 * rng.normal(size=400)
    means, deviations = BayesianRidge().fit(x, y).predict(new, return_std=True)
    y[0] = 30
    quantiles = critics.fit_linear(cases_of(x, y)).quantiles(torch.tensor(new))
    assert medians(quantiles) == pytest.approx(means, abs=0.12)
    assert spreads(quantiles) == pytest.approx(deviations, rel=0.12)


def test_the_linear_model_covers_new_rows_from_fifteen():
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        x = rng.normal(size=(215, 4))
        y = x @ rng.normal(size=4) / 2 + rng.normal(size=215) / 2
        quantiles = critics.fit_linear(cases_of(x[:15], y[:15])).quantiles(torch.tensor(x[15:]))
        covered.append(((quantiles[4].numpy() < y[15:]) & (y[15:] < quantiles[9].numpy())).mean())
    assert np.mean(covered) == pytest.approx(CHANCES[9] - CHANCES[4], abs=0.06)


def curve(rows, seed):
    x = np.random.default_rng(seed).normal(size=(rows, 4))
    return x[:, :3], np.sin(2 * x[:, 0]) * x[:, 1], 0.1 * x[:, 3]


def test_the_process_finds_a_curve_and_its_noise():
    x, means, noise = curve(400, 0)
    new, new_means, _ = curve(500, 1)
    quantiles = critics.fit_gaussian_process(cases_of(x, means + noise)).quantiles(
        torch.tensor(new)
    )
    assert np.median(abs(medians(quantiles) - new_means)) < 0.04
    assert np.median(spreads(quantiles)) == pytest.approx(0.11, abs=0.02)


def test_the_process_finds_errors_that_grow_with_an_input():
    x, means, noise = curve(600, 0)
    guest = critics.fit_gaussian_process(cases_of(x, means + 2 * np.exp(x[:, 2] / 2) * noise))
    new = torch.tensor([[0.3, 0.3, -1.0], [0.3, 0.3, 1.0]]).double()
    assert spreads(guest.quantiles(new)) == pytest.approx(0.2 * np.exp([-0.5, 0.5]), rel=0.25)


@pytest.fixture
def kernel_and_cases():
    x, means, noise = curve(60, 0)
    weights = 0.5 + torch.rand(60, generator=seeded()).double()
    rates = 0.3 + torch.rand(2, 3, generator=seeded())
    kernel = gaussian_process._Kernel(rates, torch.tensor([0.7, 0.2, 0.4, 0.1]))
    return kernel, cases_of(x, means + noise, weights)


def test_the_kernels_gradient_is_autograds(kernel_and_cases):
    kernel, cases = kernel_and_cases
    logs = torch.cat([kernel.rates.flatten(), kernel.variances]).log().double().requires_grad_()
    smooth_rates, rough_rates, (smooth, rough, linear, noise) = logs.exp().tensor_split([3, 6])
    gaps = cases.inputs[:, None] - cases.inputs
    covariance = (
        smooth * (-(gaps * smooth_rates).square().sum(2) / 2).exp()
        + rough * (-(gaps * rough_rates).norm(dim=2)).exp()
        + linear / 3 * cases.inputs @ cases.inputs.T
        + (noise / cases.weights).diag()
    )
    law = torch.distributions.MultivariateNormal(torch.zeros(60).double(), covariance)
    (-2 * law.log_prob(cases.levels)).backward()
    gradient = gaussian_process._gradient(kernel, cases)
    assert gradient.tolist() == pytest.approx(logs.grad.tolist(), rel=0.01, abs=0.03)


def test_the_process_predicts_a_fold_as_a_fit_without_it_would(kernel_and_cases):
    kernel, cases = kernel_and_cases
    fit = gaussian_process._Process.of
    refitted = cases.held_out(lambda others, inputs: fit(kernel, others).predict(inputs))
    torch.testing.assert_close(fit(kernel, cases).held_out(cases), refitted, atol=2e-3, rtol=0)


@pytest.mark.parametrize("freedom", [2.0, 4.7, 1000.0])
def test_students_law_is_scipys(freedom):
    scores = torch.linspace(-6, 6, 101).double()
    x = student.from_scores(scores, freedom)
    assert x.numpy() == pytest.approx(
        stats.t.ppf(special.ndtr(scores.numpy()), freedom), 2e-3, 1e-4
    )
    assert student.to_scores(x, freedom).numpy() == pytest.approx(scores.numpy(), abs=1e-9)
    assert student.log_density(x, freedom).numpy() == pytest.approx(stats.t.logpdf(x, freedom))


JOINT_CDFS = {
    Clayton: lambda u: (u.pow(-2).sum() - len(u) + 1) ** -0.5,
    Gumbel: lambda u: (-u.log().norm()).exp(),
}


def mixed_derivative(family, u, count):
    """That of the copula with a Kendall's tau of 1/2, in its first ``count`` arguments."""
    u = u.clone().requires_grad_()
    value = JOINT_CDFS[family](u)
    for place in range(count):
        value = torch.autograd.grad(value, u, create_graph=True)[0][place]
    return value.item()


@pytest.mark.parametrize("family", JOINT_CDFS)
@pytest.mark.parametrize("parents", [[-3.5], [0.3, -1.0], [3.0, 3.4, 2.5]], ids=str)
def test_an_archimedean_law_is_the_derivative_of_its_copula(family, parents):
    count, scores = len(parents), torch.tensor(parents).double()
    copula, given = family(0.5, count), torch.special.ndtr(scores)
    of_parents = mixed_derivative(family, given, count)
    for chance, quantile in zip(CHANCES, copula.quantiles(scores[None]), strict=True):
        u = torch.cat([given, torch.special.ndtr(quantile)])
        reached = mixed_derivative(family, u, count) / of_parents
        assert special.ndtri(reached) == pytest.approx(special.ndtri(chance), abs=0.03)
        density = mixed_derivative(family, u, count + 1) / of_parents
        assert copula.log_density(u.log()[None]).exp().item() == pytest.approx(density, rel=1e-6)


def test_a_fitted_copula_knows_students_law_far_beyond_the_rows():
    x = stats.multivariate_t([0, 0], [[1, 0.6], [0.6, 1]], df=3, seed=0).rvs(4000)
    scores = special.ndtri(stats.t.cdf(x, 3))
    guest = critics.fit_copula(cases_of(scores[:, :1], scores[:, 1]))
    far = stats.t.ppf(1e-5, 3)
    law = stats.t(4, 0.6 * far, np.sqrt((3 + far**2) / 4 * 0.64))
    quantiles = guest.quantiles(torch.tensor([[special.ndtri(1e-5)]]))[:, 0].numpy()
    assert law.cdf(stats.t.ppf(special.ndtr(quantiles), 3)) == pytest.approx(CHANCES, abs=0.03)


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1), (1, -1)], ids=str)
def test_a_fitted_copula_finds_the_corner_in_which_claytons_extremes_meet(signs):
    rng = np.random.default_rng(0)
    u = (1 + rng.exponential(size=(2000, 2)) / rng.gamma(0.5, size=(2000, 1))) ** -0.5
    scores = special.ndtri(u) * signs
    guest = critics.fit_copula(cases_of(scores[:, :1], scores[:, 1]))
    parents = np.array([-4.5, 4.5])
    truth = special.ndtri((special.ndtr(parents) ** -2 * (0.5 ** (-2 / 3) - 1) + 1) ** -0.5)
    found = medians(guest.quantiles(torch.tensor(signs[0] * parents)[:, None]))
    assert signs[1] * found == pytest.approx(truth, abs=0.08)


def test_a_margin_gives_normal_scores():
    levels = torch.tensor(np.random.default_rng(0).gumbel(size=5000))
    margin = Margin.of(levels, torch.ones_like(levels), torch.zeros(0, 2), torch.zeros(0, 2))
    scores = torch.linspace(-2, 2, 9).double()
    quantiles = torch.tensor(stats.gumbel_r.ppf(special.ndtr(scores.numpy())))
    assert margin.to_scores(quantiles).numpy() == pytest.approx(scores.numpy(), abs=0.07)


def test_stacking_finds_the_likeliest_weights():
    rng = np.random.default_rng(0)
    y = rng.normal(np.where(rng.random(500) < 0.3, 2, 0))
    densities, weights = stats.norm.pdf(y, [[0], [2], [-9]]), rng.uniform(0.5, 1.5, 500)
    best = optimize.minimize_scalar(
        lambda share: -np.log([1 - share, share, 0] @ densities) @ weights, bounds=(0, 1)
    ).x
    found = critics.stack(
        torch.tensor(densities).log(), torch.tensor(weights), torch.zeros(3).double()
    )
    assert found.tolist() == pytest.approx([1 - best, best, 0], abs=1e-3)
