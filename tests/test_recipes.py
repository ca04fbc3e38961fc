"""Control of single stages, growth, repair and the cycle."""

import copy

import numpy as np
import pytest
import torch
from helpers import banana, quick_fit, random_flow, same_state, score, seeded
from scipy import stats

import triflow
from triflow import Cycle, Stages
from triflow.supports import Positive


def chain(n, seed=0):
    x = banana(n, seed)
    noise = np.random.default_rng(seed + 100).normal(size=(n, 2))
    third = np.sin(2 * x[:, 0]) + 0.2 * noise[:, 0]
    return np.column_stack([x, third, np.exp(third + 0.1 * noise[:, 1])])


TRAIN, TEST = chain(1500), chain(1500, seed=1)


@torch.no_grad()
def conditionals(flow, x=TEST):
    return flow.conditional_log_probs(x[:, : flow.features])


def test_only_the_named_stages_change():
    flow = triflow.TriangularFlow(4, order=[0, 2, 1, 3], seed=0)
    flow.calibrate(TRAIN)
    before = conditionals(flow)
    history = triflow.train(flow, TRAIN, schedule=Stages([1, 2]), steps=120, progress=False)
    after = conditionals(flow)
    assert [stage.column for stage in history.stages] == [2, 1]
    assert torch.equal(after[:, [0, 3]], before[:, [0, 3]])
    assert ((after - before).mean(0)[[1, 2]] > 0.2).all()


def test_blocks_budgets_and_objectives_follow_the_schedule():
    seen = []
    schedule = [Stages([0, 1, 2], block=2, steps=20), Stages([3], objective="likelihood", steps=30)]
    flow = quick_fit(TRAIN, schedule=schedule, callbacks=[seen.append], critics=2)
    assert list(dict.fromkeys(progress.columns for progress in seen)) == [(0, 1), (2,), (3,)]
    assert sorted(column for progress in seen for column in progress.finished) == [0, 1, 2, 3]
    assert max(stage.steps[-1] for stage in flow.history.stages[:3]) <= 20
    # The loss of a game is a divergence, below log 2. That of the likelihood stage is an entropy.
    assert flow.history.stage(0).generator_loss[-1] < 0.1
    assert flow.history.stage(3).generator_loss[-1] > 0.7


def test_after_a_stage_the_leading_columns_are_the_final_model():
    marginals = []

    def keep(progress):
        if progress.finished == (1,):
            marginals.append(progress.flow.marginal(2))

    flow = quick_fit(TRAIN[:, :3], steps=40, schedule="sequential", callbacks=[keep])
    assert same_state(marginals[0].layers, flow.marginal(2).layers)
    low, high = np.quantile(TRAIN[:, :2], [0.02, 0.98], axis=0)  # the tails are matched at the end
    x = TRAIN[((TRAIN[:, :2] > low) & (TRAIN[:, :2] < high)).all(1), :2]
    assert torch.equal(marginals[0](x), flow.marginal(2)(x))


def test_a_callback_can_end_the_run():
    flow = quick_fit(TRAIN, callbacks=[lambda progress: progress.step >= 20])
    assert flow.history.interrupted
    assert flow.history.stages[0].steps[-1] == 20


def test_generated_prefixes_train_one_stage_through_the_joint_game():
    flow = triflow.TriangularFlow(3, seed=0)
    flow.calibrate(TRAIN[:, :3])
    before = conditionals(flow)
    schedule = Stages([1], prefixes="generated", steps=120)
    triflow.train(flow, TRAIN[:, :3], schedule=schedule, progress=False)
    after = conditionals(flow)
    assert torch.equal(after[:, [0, 2]], before[:, [0, 2]])
    assert (after - before)[:, 1].mean() > 0.05


def test_the_plot_has_each_stages_curve():
    history = quick_fit(TRAIN, steps=20).history
    curves = [list(axes.lines[0].get_ydata()) for axes in history.plot().axes]
    assert curves == [stage.validation for stage in history.stages]


@pytest.mark.parametrize(
    ("old", "new"),
    [(None, None), (None, {2: [0], 3: [2]}), ({}, None), ({1: [0]}, "auto")],
    ids=["dense", "then sparse", "sparse first", "found"],
)
def test_growing_leaves_the_old_conditionals_bit_identical(old, new, tmp_path):
    flow = quick_fit(TRAIN[:, :2], steps=30, parents=old)
    supports = [triflow.supports.Real(), Positive()]
    grown = triflow.grow(
        flow,
        TRAIN,
        supports=supports,
        parents=new,
        objective="likelihood",
        steps=120,
        progress=False,
    )
    grown.save(tmp_path / "grown")
    for model in (grown, triflow.load(tmp_path / "grown"), grown.marginal(3)):
        assert torch.equal(conditionals(model)[:, :2], conditionals(flow))
    assert conditionals(grown)[:, 2].mean() > stats.norm(0, 0.2).entropy() * -1 - 0.2
    assert (grown.sample(100)[:, 3] > 0).all()
    assert torch.allclose(grown.from_normal(grown.to_normal(TEST)), torch.tensor(TEST), atol=1e-2)


def test_a_broken_stage_is_repaired_alone():
    flow = quick_fit(TRAIN[:, :3], steps=60, objective="likelihood")
    good = conditionals(flow)
    with torch.no_grad():
        flow.layers.networks.weights[1][1] *= -5
    assert conditionals(flow)[:, 1].mean() < good[:, 1].mean() - 1
    schedule = Stages([1], restart=True, objective="likelihood", steps=100)
    triflow.train(flow, TRAIN[:, :3], schedule=schedule, progress=False)
    assert torch.equal(conditionals(flow)[:, [0, 2]], good[:, [0, 2]])
    assert conditionals(flow)[:, 1].mean() > good[:, 1].mean() - 0.05


def test_a_restart_that_does_worse_keeps_the_old_layer():
    flow = quick_fit(TRAIN[:, :2], steps=60, objective="likelihood")
    old = copy.deepcopy(flow)
    triflow.train(flow, TRAIN[:, :2], schedule=Stages([1], restart=True, steps=2), progress=False)
    assert same_state(flow.layers, old.layers)
    assert same_state(flow.coordinates, old.coordinates)


def test_a_cycle_between_normal_laws_is_the_known_affine_map():
    rng = np.random.default_rng(0)
    first, second = np.array([[1, 0], [0.8, 0.6]]), np.array([[2, 0], [-1, 0.5]])
    source = quick_fit(rng.normal(size=(8000, 2)) @ first.T, steps=20)
    target = quick_fit(rng.normal(size=(8000, 2)) @ second.T + 5, steps=20)
    z = rng.normal(size=(200, 2))
    moved = Cycle(source, target)(z @ first.T).detach().numpy()
    assert np.abs(moved - (z @ second.T + 5)).mean() < 0.08


def test_a_cycle_is_invertible_and_changes_density_by_its_jacobian():
    source = random_flow(3, dtype=torch.float64)
    target = random_flow(3, dtype=torch.float64, supports=Positive())
    cycle, x = Cycle(source, target), source.sample(20, generator=seeded())
    assert torch.allclose(cycle.inverse(cycle(x)), x, atol=1e-8)
    jacobian = torch.autograd.functional.jacobian(cycle, x[0])
    assert score(source, x[0]) == pytest.approx(score(target, cycle(x[0])) + jacobian.logdet())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quick_fit(TRAIN, schedule=Stages([4])), "must be among"),
        (lambda: quick_fit(TRAIN, schedule=Stages([])), "lists no columns"),
        (lambda: Stages(prefixes="fake"), "prefixes must be one of"),
        (lambda: triflow.grow(random_flow(4), TRAIN), "and then new ones"),
        (lambda: triflow.grow(random_flow(2), TRAIN, schedule=Stages([0])), "only new columns"),
        (lambda: Cycle(random_flow(2), random_flow(3)), "same features"),
        (lambda: Cycle(*[random_flow(1, supports=Positive())] * 2)([-1.0]), "has no image"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
