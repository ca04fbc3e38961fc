"""The games, the schedules and the loop."""

import copy
import math
import signal

import numpy as np
import pytest
import torch
from helpers import banana, banana_log_density, quick_fit, random_flow, same_state, score, seeded
from scipy import integrate, special, stats

import triflow
from triflow.adversarial import stage_game
from triflow.cdfs import Spline
from triflow.training import loop
from triflow.training.optimizer import Learner

TRAIN, VALID, TEST = banana(3000), banana(500, seed=1), banana(5000, seed=2)


def layer_of(flow, stage):
    return torch.cat([parameter.detach()[stage].flatten() for parameter in flow.parameters()])


def before_each_update(monkeypatch, action):
    update = loop.Block._update

    def spied(block, *arguments):
        action(block)
        return update(block, *arguments)

    monkeypatch.setattr(loop.Block, "_update", spied)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"objective": "likelihood"},
        {"objective": "hybrid"},
        {"schedule": "sequential"},
        {"cdf": Spline()},
    ],
    ids=str,
)
def test_training_comes_close_to_the_true_density(options):
    flow = quick_fit(TRAIN, steps=300, **options)
    # The start is 0.9 nats away.
    assert 0 < banana_log_density(TEST).mean() - score(flow, TEST) < 0.05


@pytest.mark.parametrize(("objective", "moves"), [("adversarial", False), ("hybrid", True)])
def test_generator_stands_still_when_the_discriminator_is_one_half(objective, moves, monkeypatch):
    monkeypatch.setattr(stage_game, "discriminator_logit", lambda critic, _: 0 * critic)
    generators, critics = [], []

    def record(block):
        generators.append(block.objective.generator.values.clone())
        critics.append(block.objective.critic.values.clone())

    before_each_update(monkeypatch, record)
    flow = random_flow(2).requires_grad_(False)
    start = copy.deepcopy(flow)
    triflow.train(flow, TRAIN.astype("f4"), objective=objective, steps=100, progress=False)
    # The live weights, not only the state that validation kept.
    assert torch.equal(generators[0], generators[15]) != moves
    assert not torch.equal(critics[0], critics[15])
    assert same_state(flow.layers, start.layers) != moves


@pytest.mark.parametrize(
    ("mean", "scale"), [(0.3, 1.0), (2.0, 1.0), (0.0, 0.4), (0.0, 3.0), (-4.0, 0.5)], ids=str
)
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
    noise = torch.special.ndtri((torch.arange(50_000, dtype=torch.float64) + 0.5) / 50_000)
    values = torch.stack([noise, mean + scale * noise])[:, None]
    generator_density = -0.5 * ((values - parameters[0]) / parameters[1]) ** 2 - parameters[1].log()
    logit = stage_game.discriminator_logit(-0.5 * values**2, generator_density)
    loss = stage_game.generator_loss(logit, generator_density)
    loss.backward()
    slopes = (
        np.array(
            [
                divergence(mean + a, scale + b) - divergence(mean - a, scale - b)
                for a, b in 1e-3 * np.eye(2)
            ]
        )
        / 2e-3
    )
    extras = [pull_of_the_cap(lambda z: z / scale), pull_of_the_cap(lambda z: (z**2 - 1) / scale)]
    assert loss.item() == pytest.approx(divergence(mean, scale), rel=1e-3)
    assert parameters.grad.tolist() == pytest.approx(slopes + extras, rel=2e-3, abs=1e-5)
    assert parameters.grad.numpy() @ slopes > 0


def test_a_real_value_that_the_generator_has_lost_still_pulls():
    generator_density = torch.zeros(2, 1, 1, requires_grad=True)
    logit = torch.tensor([50.0, 0.0]).view(2, 1, 1)
    stage_game.generator_loss(logit, generator_density).backward()
    assert generator_density.grad.flatten().tolist() == pytest.approx([-1 / (4 * math.e), 0])


def test_sequential_stages_leave_all_other_layers_bit_identical(monkeypatch):
    flow, seen = random_flow(3), {}
    before_each_update(
        monkeypatch, lambda block: seen.setdefault(int(block.lineup.stages), copy.deepcopy(flow))
    )
    x = np.c_[TRAIN, banana(3000, seed=5)[:, 1]]
    triflow.train(flow, x, schedule="sequential", steps=40, progress=False)
    states = [seen[0], seen[1], seen[2], flow]
    for stage in range(3):
        before, after = states[stage : stage + 2]
        changed = [not torch.equal(layer_of(before, j), layer_of(after, j)) for j in range(3)]
        assert changed == [j == stage for j in range(3)]


def test_a_batched_stage_does_not_feel_the_others():
    # Huge gradients in the last stage would slow the first two, were clipping shared.
    flows = []
    for scale in (1, 1e4):
        flows.append(random_flow(3))
        x = np.c_[TRAIN, scale * banana(3000, seed=5)[:, 1]]
        triflow.train(flows[-1], x, steps=12, batch_size=64, progress=False)
    for stage in (0, 1):
        torch.testing.assert_close(layer_of(flows[0], stage), layer_of(flows[1], stage))
    assert not torch.equal(layer_of(flows[0], 1), layer_of(random_flow(3), 1))


def test_each_stage_stops_by_itself_and_keeps_its_best_state():
    def with_noise(x):
        return np.c_[x, np.random.default_rng(len(x)).normal(size=len(x))]

    valid = with_noise(VALID)
    flow = quick_fit(with_noise(TRAIN[:400]), steps=400, validation=valid, order=[0, 1, 2])
    _, curved, noise = flow.history.stages
    assert noise.steps[-1] < curved.steps[-1] <= 400
    kept = flow.conditional_log_probs(valid).mean(0)
    for stage in flow.history.stages:
        assert len(stage.steps) == len(stage.validation) == len(stage.generator_loss)
        assert kept[stage.column].item() == pytest.approx(stage.best_validation, abs=1e-4)
    assert curved.validation[curved.steps.index(curved.best_step)] == max(curved.validation)
    assert noise.validation[-1] < noise.best_validation - 1e-3


def test_training_again_keeps_the_margins_and_never_loses_ground():
    flow = quick_fit(TRAIN, steps=60, validation=VALID)
    before = copy.deepcopy(flow)
    triflow.train(flow, TRAIN[:100] + 1, validation=VALID, steps=40, progress=False)
    assert torch.equal(flow.coordinates.margins.centre, before.coordinates.margins.centre)
    assert torch.equal(flow.coordinates.regression, before.coordinates.regression)
    assert score(flow, VALID) >= score(before, VALID) - 1e-6


def test_train_calibrates_a_new_module():
    flow = triflow.TriangularFlow(2)
    history = triflow.train(flow, 1e6 + 100 * TRAIN, steps=5, progress=False)
    assert history is flow.history
    assert score(flow, 1e6 + 100 * TEST) + 2 * math.log(100) > -3.3


@pytest.mark.parametrize("schedule", ["batched", "sequential"])
def test_ctrl_c_keeps_the_best_state(schedule, monkeypatch):
    def interrupt(block):
        if block.step == 75 and block.lineup.stages[-1] == 1:
            signal.raise_signal(signal.SIGINT)

    before_each_update(monkeypatch, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(UserWarning, match="interrupted"):
        flow = quick_fit(TRAIN, validation=VALID, schedule=schedule)
    signal.signal(signal.SIGINT, previous)
    last = flow.history.stages[-1]
    assert flow.history.interrupted
    assert last.steps[-1] <= 75
    assert last.best_validation > last.validation[0] + 0.1
    assert score(flow, VALID) == pytest.approx(flow.history.best_validation, abs=1e-4)


def test_a_seed_repeats_the_fit_and_spares_the_global_state():
    state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, second, other = (quick_fit(TRAIN, steps=20, seed=seed) for seed in (1, 1, 2))
    assert same_state(first, second)
    assert not same_state(first, other)
    assert same_state(*(quick_fit(TRAIN, steps=5, seed=seeded()) for _ in range(2)))
    assert torch.equal(state[0], torch.get_rng_state())
    assert (state[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_fit_is_the_same_whatever_the_callers_modes(mode):
    with mode():
        flow = quick_fit(torch.from_numpy(TRAIN), steps=20)
    assert same_state(flow, quick_fit(TRAIN, steps=20))


@pytest.mark.parametrize("progress", [True, False])
def test_the_progress_bar_goes_to_standard_error(progress, capsys):
    triflow.fit(TRAIN, steps=20, progress=progress)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "100%" in printed.err if progress else printed.err == ""


def test_a_stage_with_a_gradient_that_is_not_finite_sits_the_batch_out():
    learner = Learner(random_flow(2).layers, rows=None)
    before = learner.values.clone()
    for parameter in learner.layers.parameters():
        parameter.grad = torch.ones_like(parameter)
        parameter.grad[0, 0] = math.inf
    learner.step(torch.full((2, 1), 0.01))
    assert torch.equal(learner.values[0], before[0])
    torch.testing.assert_close(learner.values[1], before[1] - 0.01)
