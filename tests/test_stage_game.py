"""Both players learn from the game, and its gradients are right."""

import math

import numpy as np
import pytest
import torch
from helpers import banana, between_checks, normal_flow, quick_fit, take_slow_path
from scipy import integrate, special, stats

import triflow
from triflow.adversarial import stage_game
from triflow.adversarial.learners import Learner
from triflow.training import objectives
from triflow.training.last_phase.seating import Seating

TRAIN, VALID = banana(3000), banana(500, seed=1)


def live_weights(monkeypatch, **options):
    """The generator's and the critics' at each check, and not only the states that are kept.

    This is the path of torch's operations. ``test_kernels.py`` holds the kernels to the same steps.
    """
    states = []
    take_slow_path(monkeypatch)

    def record(block):
        critics = block.committee.learner if block.committee else block.game.learners[1]
        states.append((block.generator.values.clone(), critics.values.clone()))

    between_checks(monkeypatch, record)
    flow = quick_fit(TRAIN, steps=60, **options)
    return flow, *zip(*states, strict=True)


def without_gradient(loss):
    return lambda *arguments: 0 * loss(*arguments)


@pytest.mark.parametrize("critics", [1, 3])
@pytest.mark.parametrize("removed", [None, "generator_loss", "discriminator_loss"])
def test_nothing_is_learned_without_either_players_loss(removed, critics, monkeypatch):
    if removed:
        monkeypatch.setattr(stage_game, removed, without_gradient(getattr(stage_game, removed)))
    monkeypatch.setattr(Seating, "_invite", lambda *_: {})  # Guests are fitted outside the game.
    flow, generators, _ = live_weights(monkeypatch, critics=critics, validation=VALID)
    record = flow.history.stage(1)  # its list of scores leaves the stretch of the tails out
    gain = record.validation[record.steps.index(record.best_step)] - record.validation[0]
    assert gain < 1e-3 if removed else gain > 0.4
    if removed == "generator_loss":
        assert torch.equal(generators[0], generators[4])


@pytest.mark.parametrize(
    ("options", "moves"), [({"critics": 1}, False), ({}, False), ({"objective": "hybrid"}, True)]
)
def test_generator_stands_still_when_the_discriminator_is_one_half(options, moves, monkeypatch):
    monkeypatch.setattr(stage_game, "discriminator_logit", lambda critic, _: 0 * critic)
    _, generators, critics = live_weights(monkeypatch, **options)
    assert torch.equal(generators[0], generators[3]) != moves
    assert not torch.equal(critics[0], critics[3])


def test_critics_have_no_pull_from_values_that_the_discriminator_is_sure_of(monkeypatch):
    # A likelihood term would pull all the same. The critic's own draws get D = 1/2.
    def sure(critic, _):
        return torch.zeros_like(critic).index_fill(0, torch.tensor(0), 50)

    monkeypatch.setattr(stage_game, "discriminator_logit", sure)
    monkeypatch.setattr(Learner, "_add_prior", lambda *_: None)
    for critics in (1, 3):
        weights = live_weights(monkeypatch, critics=critics)[2]
        torch.testing.assert_close(weights[0], weights[3])


class NormalLaws:
    def __init__(self, means, scales):
        self.law = torch.distributions.Normal(means, scales)

    def log_prob(self, points):
        return self.law.log_prob(points[..., 0])

    def sample(self, noise):
        scores = torch.special.ndtri(noise.log_odds.sigmoid())
        return (self.law.loc + self.law.scale * scores)[..., None]


class KnownLaw:
    """A critic that has no network: x0 ~ N(1, 0.7^2), and x1 ~ N(sin(x0), 0.5^2)."""

    def given(self, batch):
        first = batch.x[:, 0].float()
        means = torch.stack([torch.ones_like(first), first.sin()])
        return NormalLaws(means[batch.stages], torch.tensor([[0.7], [0.5]])[batch.stages])


def test_a_critic_of_another_kind_teaches_the_generator(monkeypatch):
    def against_known_law(objective, feed, stages, layers):
        generator = stage_game.Player(Learner(layers, rows=None), game=1)
        return stage_game.StageGame(stages, generator, KnownLaw())

    monkeypatch.setattr(objectives, "stage_game", against_known_law)
    # This flow's margins and regression change nothing, so its points are the values themselves.
    flow = triflow.TriangularFlow(2, hidden_features=(16, 16), frequencies=0, seed=0)
    flow.coordinates.load_state_dict(
        normal_flow(np.zeros((2, 2)), [1, 1])[0].coordinates.state_dict()
    )
    flow.coordinates.calibrated.fill_(True)

    rng = np.random.default_rng(0)
    first = rng.normal(1, 0.7, 3000)
    x = np.c_[first, rng.normal(np.sin(first), 0.5)]
    # The training rows give only prefixes, and say nothing true of either column.
    prefixes = rng.uniform(-2, 4, (2000, 2))
    options = {"validation": x[:500], "critics": 1, "steps": 250, "progress": False}
    triflow.train(flow, prefixes, **options)
    truth = stats.norm.logpdf(x, np.c_[np.ones(3000), np.sin(first)], [0.7, 0.5]).mean(0)
    learned = flow.conditional_log_probs(x).mean(0)
    assert learned.tolist() == pytest.approx(truth, abs=0.01)


NORMALS = [(0.3, 1.0), (2.0, 1.0), (0.0, 0.4), (0.0, 3.0), (-4.0, 0.5)]
SCORES = torch.special.ndtri((torch.arange(50_000, dtype=torch.float64) + 0.5) / 50_000)


def normal_log_density(y, mean, scale):
    return torch.distributions.Normal(mean, scale).log_prob(y)


def slopes_of(function, mean, scale):
    steps = 1e-3 * np.eye(2)
    return (
        np.array([function(mean + a, scale + b) - function(mean - a, scale - b) for a, b in steps])
        / 2e-3
    )


@pytest.mark.parametrize("generator", [(0.0, 1.0), (0.5, 1.5), (-3.0, 0.7)], ids=str)
@pytest.mark.parametrize(("mean", "scale"), NORMALS, ids=str)
def test_the_discriminators_gradient_agrees_with_quadrature(mean, scale, generator):
    y = np.linspace(-25, 25, 20_001)

    def cross_entropy(mean, scale):
        logit = stats.norm.logpdf(y, mean, scale) - stats.norm.logpdf(y, *generator)
        real, fake = stats.norm.pdf(y), stats.norm.pdf(y, *generator)
        return -integrate.simpson(
            real * special.log_expit(logit) + fake * special.log_expit(-logit), x=y
        )

    parameters = torch.tensor([mean, scale], dtype=torch.float64, requires_grad=True)
    values = torch.stack([SCORES, mean + scale * SCORES])[:, None]
    density = normal_log_density(values, *parameters)
    logit = stage_game.discriminator_logit(density, normal_log_density(values, *generator))
    stage_game.discriminator_loss(logit, density, 1.0).backward()
    expected = slopes_of(cross_entropy, mean, scale)
    assert parameters.grad.tolist() == pytest.approx(expected, rel=2e-3, abs=2e-4)


@pytest.mark.parametrize(("mean", "scale"), NORMALS, ids=str)
def test_generator_loss_and_gradient_agree_with_quadrature_far_from_the_optimum_too(mean, scale):
    def integral(function):
        return integrate.quad(function, -25, 25, points=[0, mean], limit=200)[0]

    def divergence(mean, scale):
        def integrand(y):
            p, q = stats.norm.pdf(y), stats.norm.pdf(y, mean, scale)
            return (special.rel_entr(p, (p + q) / 2) + special.rel_entr(q, (p + q) / 2)) / 2

        return integral(integrand)

    def pull_of_the_cap(score):
        """Where D is above its cap, the pull -1 / 2e replaces (1 - D) log 2(1 - D)."""

        def integrand(y):
            p, q = stats.norm.pdf(y), stats.norm.pdf(y, mean, scale)
            rest = q / (p + q)
            extra = -1 / (2 * math.e) - special.xlogy(rest, 2 * rest)
            return (p + q) / 2 * extra * score((y - mean) / scale) * (rest < 1 / (2 * math.e))

        return integral(integrand)

    parameters = torch.tensor([mean, scale], dtype=torch.float64, requires_grad=True)
    values = torch.stack([SCORES, mean + scale * SCORES])[:, None]
    density = normal_log_density(values, *parameters)
    logit = stage_game.discriminator_logit(normal_log_density(values, 0.0, 1.0), density)
    loss = stage_game.generator_loss(logit, density)
    loss.backward()
    slopes = slopes_of(divergence, mean, scale)
    extras = [pull_of_the_cap(lambda z: z / scale), pull_of_the_cap(lambda z: (z**2 - 1) / scale)]
    assert loss.item() == pytest.approx(divergence(mean, scale), rel=1e-3)
    assert parameters.grad.tolist() == pytest.approx(slopes + extras, rel=2e-3, abs=1e-5)
    assert parameters.grad.numpy() @ slopes > 0


def test_a_value_that_the_generator_has_lost_still_pulls():
    generator_density = torch.zeros(2, 1, 1, requires_grad=True)
    logit = torch.tensor([50.0, 0.0]).view(2, 1, 1)
    stage_game.generator_loss(logit, generator_density).backward()
    assert generator_density.grad.flatten().tolist() == pytest.approx([-1 / (4 * math.e), 0])
