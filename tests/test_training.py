"""The objectives, the schedules and the loop."""

import copy
import dataclasses
import inspect
import math
import signal

import numpy as np
import pytest
import torch
from helpers import (
    banana,
    banana_log_density,
    between_checks,
    quick_fit,
    random_flow,
    same_state,
    score,
    seeded,
)

import triflow
from triflow.adversarial.learners import Learner, orthogonalised
from triflow.cdfs import Spline
from triflow.tables import TableModel
from triflow.training import Options

TRAIN, VALID, TEST = banana(3000), banana(500, seed=1), banana(5000, seed=2)


def layer_of(flow, stage):
    return torch.cat([parameter.detach()[stage].flatten() for parameter in flow.parameters()])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"critics": 1},
        {"objective": "likelihood"},
        {"objective": "hybrid"},
        {"schedule": "sequential", "critics": 2},
        {"cdf": Spline(), "critics": 2},
    ],
    ids=str,
)
def test_training_comes_close_to_the_true_density(options):
    flow = quick_fit(TRAIN, steps=300, **options)
    # The start is 0.9 nats away.
    assert 0 < banana_log_density(TEST).mean() - score(flow, TEST) < 0.05


def test_sequential_stages_leave_all_other_layers_bit_identical(monkeypatch):
    flow, seen = random_flow(3), {}
    between_checks(
        monkeypatch, lambda block: seen.setdefault(int(block.stages), copy.deepcopy(flow))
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
    flow = quick_fit(with_noise(TRAIN[:400]), steps=400, validation=valid, critics=1)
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
        if block.step >= 70 and block.stages[-1] == 1:
            signal.raise_signal(signal.SIGINT)

    between_checks(monkeypatch, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.warns(UserWarning, match="interrupted"):
        flow = quick_fit(TRAIN, validation=VALID, schedule=schedule)
    signal.signal(signal.SIGINT, previous)
    last = flow.history.stages[-1]
    assert flow.history.interrupted
    assert last.steps[-1] < 90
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


def test_an_orthogonalised_step_keeps_its_directions_and_evens_their_sizes():
    left, right = (torch.linalg.qr(torch.randn(size, 8))[0] for size in (20, 12))
    step = (left * torch.logspace(0, -1, 8)) @ right.T
    evened = orthogonalised(step[None], 2.0)[0]
    sizes = left.T @ evened @ right
    torch.testing.assert_close(sizes, sizes.diag().diag())
    assert sizes.diag().max() / sizes.diag().min() < 2
    assert evened.norm().item() == pytest.approx(2 * step.norm().item(), rel=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        triflow.fit,
        triflow.train,
        triflow.grow,
        triflow.fit_table,
        TableModel.train,
        TableModel.grow,
        triflow.fit_multiscale,
    ],
    ids=lambda function: function.__qualname__,
)
def test_each_option_is_in_the_signature_and_the_help(function):
    parameters = inspect.signature(function).parameters
    assert "options" not in parameters
    for option in dataclasses.fields(Options):
        assert parameters[option.name].default == option.default
        assert f" {option.name}: " in function.__doc__


def test_the_objective_the_seed_and_progress_can_be_positional(capsys):
    flow = triflow.fit(TRAIN, None, 0.2, None, "likelihood", 3, False, steps=5)
    named = quick_fit(TRAIN, 5, validation=0.2, objective="likelihood", seed=3)
    assert same_state(flow, named)
    triflow.train(flow, TRAIN, None, 0.2, None, "hybrid", 4, False, steps=5)
    triflow.train(named, TRAIN, validation=0.2, objective="hybrid", seed=4, progress=False, steps=5)
    assert same_state(flow, named)
    assert capsys.readouterr().err == ""
