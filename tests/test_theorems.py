"""The results of Asatryan et al., against closed forms and scipy's quadrature."""

import math

import numpy as np
import pytest
import torch
from helpers import scramble, seeded
from scipy import integrate, stats
from torch.autograd.functional import jacobian

import triflow
from triflow import adversarial, theory
from triflow.diagnostics import js_divergence
from triflow.theory import Kink, Logistic, TwoModes, Waves


def cube_flow(features, bound, strength=0.3, **options):
    flow = triflow.TriangularFlow(features, bound=bound, seed=0, **options)
    return scramble(flow, strength).double()


def laws(features):
    made = [Waves(features), Kink(features, 0.5), Kink(features, 3), TwoModes(features)]
    return [*made, Logistic(features, 0.4), cube_flow(features, 6.0)]


def every_law(features):
    return pytest.mark.parametrize("law", laws(features), ids=lambda law: type(law).__name__)


@every_law(3)
def test_3_6_the_determinant_of_the_rosenblatt_map_is_the_density(law):
    for x in law.sample(5, generator=seeded()):
        matrix = jacobian(law.rosenblatt, x)
        assert not matrix.triu(1).any()
        torch.testing.assert_close(matrix.det().log(), law.log_prob(x))


@every_law(2)
def test_3_8_the_inverse_map_generates_the_law(law):
    u = torch.rand(40_000, 2, dtype=torch.float64)
    with torch.no_grad():
        x = law.inverse_rosenblatt(u)
        torch.testing.assert_close(law.rosenblatt(x), u)
        low, high = (0, 1) if law.supports[0].high == 1 else (-6, 6)
        axis = low + (high - low) * (torch.arange(480, dtype=torch.float64) + 0.5) / 480
        masses = law.log_prob(torch.cartesian_prod(axis, axis)).exp() * ((high - low) / 480) ** 2
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    expected = 40_000 * masses.view(12, 40, 12, 40).sum((1, 3)).numpy()
    counts, _ = np.histogramdd(x.numpy(), bins=12, range=[(low, high)] * 2)
    filled = expected > 10
    statistic = ((counts - expected)[filled] ** 2 / expected[filled]).sum()
    assert stats.chi2.sf(statistic, filled.sum()) > 1e-3


def test_the_logistic_law_is_scipys():
    x = np.linspace(-5, 5, 11)
    np.testing.assert_allclose(Logistic(scale=0.4).log_prob(x), stats.logistic(0, 0.4).logpdf(x))


DISCRIMINATORS = {
    "coupled": adversarial.CoupledDiscriminator,
    "pair": adversarial.PairDiscriminator,
    "network": lambda flow: adversarial.NetworkDiscriminator(flow, adversarial.mlp(1, (32, 32))),
}


@pytest.mark.parametrize("kind", DISCRIMINATORS)
def test_4_2_and_4_3_a_trained_discriminator_finds_the_ratio_and_the_value(kind):
    law, uniform = Waves(1), triflow.TriangularFlow(1, bound=20, hidden_features=[4])
    discriminator = DISCRIMINATORS[kind](uniform)
    real = law.sample(200_000).float()
    optimizer = torch.optim.Adam(discriminator.parameters(), lr=0.03)
    for step, rows in enumerate(real.split(1000)):
        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 200)
        optimizer.zero_grad()
        loss = adversarial.empirical_loss(discriminator(rows), discriminator(torch.rand(1000, 1)))
        (-loss).backward()
        optimizer.step()
    assert all(parameter.grad is None for parameter in uniform.parameters())

    def density(x):
        return 1 + 0.8 * np.cos(math.tau * x)

    def js_integrand(x):
        f = density(x)
        return (f * np.log(2 * f / (f + 1)) + np.log(2 / (f + 1))) / 2

    x = (torch.arange(2000)[:, None] + 0.5) / 2000
    with torch.no_grad():
        f = density(x[:, 0].numpy())
        assert abs(discriminator(x).sigmoid().numpy() - f / (f + 1)).mean() < 0.015
        # Evenly spaced noise makes the empirical loss the true one.
        value = adversarial.empirical_loss(
            discriminator(law.inverse_rosenblatt(x)), discriminator(x)
        )
    best_value = integrate.quad(js_integrand, 0, 1)[0] - math.log(2)
    assert best_value - 1e-3 < value < best_value + 1e-5


def test_4_3_at_the_best_discriminator_the_value_is_js_less_log_2():
    p, q = Logistic(scale=1.0), TwoModes()
    u = (torch.arange(200_000, dtype=torch.float64) + 0.5) / 200_000
    logits = [
        p.log_prob(x) - q.log_prob(x) for x in (p.inverse_rosenblatt(u), q.inverse_rosenblatt(u))
    ]
    expected = js_divergence(p, q, box=[(-30, 30)]).value - math.log(2)
    assert adversarial.empirical_loss(*logits).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("strength", [0.3, 30.0])
@pytest.mark.parametrize(("features", "bound"), [(1, 1.5), (2, 3.0), (3, 1000.0)])
def test_3_12_any_parameters_keep_density_and_discriminator_in_bounds(
    features, bound, strength, dtype
):
    flow = cube_flow(features, bound, strength).to(dtype)
    x = (1.2 * torch.rand(3000, features, dtype=dtype) - 0.1).clamp(0, 1)
    discriminator = adversarial.PairDiscriminator(flow)
    for parameter in discriminator.fake.requires_grad_(False).parameters():
        parameter.neg_()
    density, judged = flow.log_prob(x).exp(), discriminator(x).double().sigmoid()
    lowest = 1 / (math.factorial(features) * bound**features)
    assert lowest * 0.9999 <= density.min() < density.max() <= bound * 1.0001
    least = 1 / (1 + math.factorial(features) * bound ** (features + 1))
    assert least * 0.9999 <= judged.min() < judged.max() <= 1 - least * 0.9999
    assert np.exp(theory.log_density_bounds(bound, features)) == pytest.approx([lowest, bound])
    assert np.exp(theory.log_discriminator_bounds(bound, features)) == pytest.approx(
        [least, 1 - least]
    )


def test_constants_stay_finite_where_the_factorial_overflows():
    expected = -math.log(math.factorial(1000)) - 1001 * math.log(10)
    assert theory.log_discriminator_bounds(10, 1000) == pytest.approx((expected, 0))
    tail = theory.log_sampling_error_tail(10, 10, 1000, k=600, alpha=1, gamma=1, delta=0.1)
    assert math.isfinite(tail[0])
    assert tail[1] == -math.inf


def test_5_2_and_5_3_are_the_papers_formulas():
    space = {"bound": 1.1, "features": 2, "k": 2, "alpha": 0.5, "gamma": 0.05}
    mean = 0.05 * 1.1**12 / math.sqrt(400)
    assert math.exp(theory.log_expected_sampling_error(400, **space)) == pytest.approx(mean)
    probability = math.exp(-(0.05**2) * 1.1**24 * 400**0.4 / math.log(1 + 2 * 1.1**3) ** 2)
    tail = theory.log_sampling_error_tail(400, **space, delta=0.2)
    assert np.exp(tail) == pytest.approx([2 * mean * 400**0.2, probability])
    with pytest.raises(ValueError, match="k > 1 - alpha"):
        theory.log_expected_sampling_error(400, **space | {"k": 1})


def test_the_smoothness_condition_is_strict_and_the_bound_grows():
    assert [theory.is_smooth_enough(d, k=1, alpha=1) for d in (1, 2)] == [True, False]
    assert theory.growing_bound(1000, beta=2) == pytest.approx(math.log(1000) ** 2)


@pytest.mark.parametrize("sigma", [0.2, 0.4, 50.0])
def test_3_5_a_wrapped_point_mass_attains_the_floor(sigma):
    x = theory.add_wrapped_noise(torch.full((400_000,), 0.9, dtype=torch.float64), sigma, seed=0)
    density, _ = np.histogram(x, bins=25, range=(0.02, 1.02), density=False)
    floor = math.exp(theory.log_wrapped_density_floor(sigma, 1))
    assert 0 <= x.min() < x.max() <= 1
    assert density[9] / 16_000 == pytest.approx(floor, rel=0.05)  # the bin around 0.4
    assert density[:24].min() / 16_000 > 0.95 * floor
    assert theory.log_wrapped_density_floor(sigma, 3) == pytest.approx(
        3 * math.log(floor), abs=1e-9
    )


def test_the_wrapped_floor_is_finite_for_little_noise():
    expected = math.log(2) + stats.norm(0, 1e-3).logpdf(0.5)
    assert theory.log_wrapped_density_floor(1e-3, 1) == pytest.approx(expected)


@pytest.mark.parametrize(("k", "alpha"), [(1, 1.0), (1, 0.5), (2, 1.0)])
def test_holder_norm_approaches_the_true_one_from_below(k, alpha):
    # Derivatives of the inverse CDF of 1 + 0.8 cos(2 pi x), by the inverse function rule.
    x = np.linspace(0, 1, 2001)
    u, f = x + 0.8 * np.sin(math.tau * x) / math.tau, 1 + 0.8 * np.cos(math.tau * x)
    derivatives = [x, 1 / f, 0.8 * math.tau * np.sin(math.tau * x) / f**3][: k + 1]
    rises = abs(np.subtract.outer(derivatives[k], derivatives[k]))
    quotients = rises / (abs(np.subtract.outer(u, u)) + np.eye(2001)) ** alpha
    norm = max(abs(values).max() for values in derivatives) + quotients.max()
    assert 0.95 * norm < theory.holder_norm(Waves(1), k, alpha, points=20_000, step=5e-4) < norm


def test_the_identity_has_the_norm_of_the_far_corner():
    flow = triflow.TriangularFlow(3, bound=5).double()
    assert theory.holder_norm(flow, k=2, step=0.01).item() == pytest.approx(math.sqrt(3), rel=0.02)


def test_the_penalty_makes_the_generator_smoother():
    x, norms = Waves(1).sample(2000, generator=seeded()), []
    for penalty in (None, theory.HolderPenalty(weight=0.01, allowed=5)):
        flow = triflow.fit(x, bound=20, penalty=penalty, steps=100, progress=False, critics=1)
        norms.append(theory.holder_norm(flow).item())
        assert flow.log_prob(x).mean() > 0.05  # a uniform law scores 0, and the truth 0.18
    assert norms[1] < 8 < 16 < norms[0]


BAD_CALLS = [
    (lambda: triflow.TriangularFlow(2, bound=1), "bound must lie strictly between 1"),
    (lambda: triflow.TriangularFlow(2, bound=5, cdf=triflow.cdfs.Spline()), "needs cdf=Bernstein"),
    (lambda: triflow.TriangularFlow(1, 0, triflow.supports.Real(), bound=5), "unit cube"),
    (lambda: triflow.fit(torch.randn(50, 2), bound=5), "outside the column's support"),
    (lambda: theory.holder_norm(triflow.TriangularFlow(1)), "unbounded support"),
    (lambda: theory.holder_norm(triflow.TriangularFlow(1, bound=5), k=3), "flow.double"),
    (lambda: theory.holder_norm(Waves(1), alpha=2), "alpha must be at most 1"),
    (lambda: theory.add_wrapped_noise([0.5, 2], 0.1), "unit cube"),
    (lambda: Waves(2).inverse_rosenblatt([0.5, 2]), "u holds 2"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[row[1] for row in BAD_CALLS])
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
