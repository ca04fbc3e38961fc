"""The kernels against torch's operations, which are the definition."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import (
    orders,
    quick_fit,
    quick_table,
    random_flow,
    same_state,
    scramble,
    seeded,
    stretched,
    take_slow_path,
    visits,
)

import triflow
from triflow import kernels
from triflow.adversarial.stage_game import StageGame
from triflow.cdfs import Mixture
from triflow.cdfs.functions import Noise
from triflow.flow import stepping
from triflow.flow.inputs import as_context
from triflow.flow.sweep import Sweep
from triflow.kernels import networks
from triflow.kernels.simd import Kernel
from triflow.supports import Periodic, Positive
from triflow.tables.rules.applying.ruled import ruled_columns
from triflow.training import fused

pytestmark = pytest.mark.skipif(not kernels.applies(), reason="needs the kernels")
ROWS = 331  # not a whole number of blocks, and more than a group


def table_flow():
    flow = scramble(quick_table(orders(), objective="likelihood").flow, 0.05)
    ruled = ruled_columns(flow.types)
    assert any(column.has_extra_features for column in flow.types)
    for feature in ("lows", "highs", "formula", "base", "cases", "shifted"):
        assert any(getattr(column.relations, feature) for column in ruled), feature
    return stretched(flow)


SPARSE = {"parents": {1: [0], 2: [1], 3: [0, 2]}, "supports": {2: Periodic(-6, 6)}}
SHAPES = {
    "stretched": lambda: stretched(random_flow(3, 1, order=[2, 0, 1])),
    "one column": lambda: random_flow(1, cdf=Mixture(1)),
    "sparse and periodic": lambda: scramble(triflow.TriangularFlow(4, 2, seed=0, **SPARSE)),
    "odd widths": lambda: scramble(
        triflow.TriangularFlow(25, hidden_features=(7,), cdf=Mixture(5), seed=0)
    ),
    "table": table_flow,
}


@pytest.fixture(scope="module", params=SHAPES)
def flow(request):
    return SHAPES[request.param]()


def on_both_paths(function):
    """Its result by the kernels, which it must call, and by torch's operations."""
    names, run = [], Kernel.__call__
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Kernel, "__call__", lambda name, *rest: names.append(name) or run(name, *rest)
        )
        fast, count = function(), len(names)
        take_slow_path(patch)
        slow = function()
    assert len(names) == count > 0
    return fast, slow


def assert_same_draws(draw):
    """Every row of the kernels must be torch's, for the same noise or for that noise nudged.

    Rounding can move a draw to the next component or cell, but only where a nudge does so too.
    """
    fast, slow = on_both_paths(draw)
    complete = stepping.complete
    candidates = [slow]
    for nudge in (-1e-5, 1e-5):

        def nudged(coordinates, layers, draft, nudge=nudge):
            noise = draft.noise
            noise = noise._replace(picks=noise.picks + nudge, log_odds=noise.log_odds + nudge)
            return complete(coordinates, layers, draft._replace(noise=noise))

        with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
            take_slow_path(patch)
            patch.setattr(stepping, "complete", nudged)
            candidates.append(draw())
    matched = torch.isclose(fast, torch.stack(candidates), 1e-3, 1e-3, equal_nan=True).all(2).any(0)
    assert matched.all(), (fast[~matched], slow[~matched])
    return fast


def context_for(flow):
    return torch.randn(ROWS, flow.context, generator=seeded()) if flow.context else None


def test_a_seed_gives_the_same_draws_and_densities_on_either_path(flow):
    context = context_for(flow)
    x = assert_same_draws(
        lambda: flow.sample(() if flow.context else ROWS, context, generator=seeded())
    )
    x[:20], x[20:40, -1] = x[:20] * 30, x[40:60, -1]  # far, impossible, and against the rules
    densities = on_both_paths(lambda: flow.conditional_log_probs(x, context))
    torch.testing.assert_close(*densities, atol=3e-4, rtol=1e-4)


def test_the_inverse_is_the_same_on_either_path(flow, dtype):
    z = 1.5 * torch.randn(ROWS, flow.features, dtype=dtype).clamp(-4, 4)
    assert_same_draws(lambda: flow.from_normal(z, context_for(flow)))


def test_the_cdfs_are_the_same_on_either_path():
    flow = SHAPES["stretched"]()
    x, context = torch.randn(ROWS, 3, generator=seeded()), context_for(flow)
    x[:40] *= torch.logspace(0, 8, 40)[:, None]
    torch.testing.assert_close(
        *on_both_paths(lambda: flow.to_normal(x, context)), atol=2e-4, rtol=2e-4
    )


def test_far_quantiles_are_the_same_on_either_path():
    flow = random_flow(1)
    z = torch.linspace(-40, 40, ROWS).double()
    levels = on_both_paths(lambda: flow.from_normal(z).asinh())
    torch.testing.assert_close(*levels, atol=1e-4, rtol=1e-4)


def clustered_flow():
    """It has a far cluster in a column, and a bounded column."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 4)).cumsum(1) + 500 * (rng.random((600, 4)) < [0, 0, 0.2, 0])
    x[:, 3] = np.exp(rng.normal(size=600))
    flow = quick_fit(x[:, 1:], 1, context=x[:, :1], supports={2: Positive()})
    assert flow.coordinates.margins.clustered
    return scramble(flow, 0.05)


def grown_flow():
    return scramble(triflow.TriangularFlow(4, 1, grown_from=[2], order=[1, 0, 3, 2], seed=0))


SMOOTH = {
    **{name: build for name, build in SHAPES.items() if name != "table"},
    "sparse": lambda: scramble(triflow.TriangularFlow(4, 2, seed=0, parents=SPARSE["parents"])),
    "clustered": clustered_flow,
    "grown": grown_flow,
}
CALLS = {
    "density": lambda flow, x, z, context: flow.conditional_log_probs(x, context),
    "cdf": lambda flow, x, z, context: flow.to_normal(x, context),
    "inverse": lambda flow, x, z, context: flow.from_normal(z, context).asinh(),
    "scored draws": lambda flow, x, z, context: torch.column_stack(
        flow.sample_and_log_prob(() if flow.context else ROWS, context, seeded())
    ).asinh(),
}


def gradients_on_both_paths(flow, call, order=1):
    """Each path's gradients of a weighted sum of results, in the inputs and the parameters."""
    context = context_for(flow)
    x = flow.sample(() if flow.context else ROWS, context, generator=seeded(3))
    z = 1.5 * torch.randn(x.shape, generator=seeded(4))
    z[0] = 11  # The kernels take this one in logs.
    leaves = [tensor.requires_grad_() for tensor in (x, z, context) if tensor is not None]
    leaves += flow.parameters()

    @torch.enable_grad()
    def gradients():
        result = call(flow, x, z, context)
        loss = (result * torch.randn(result.shape, generator=seeded(5))).sum()
        if order == 2:
            first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            loss = sum(gradient.square().sum() for gradient in first)
        return torch.autograd.grad(loss, leaves, materialize_grads=True)

    return zip(*on_both_paths(gradients), strict=True)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("shape", SMOOTH)
def test_the_backward_pass_is_autograds(shape, call):
    if (shape, call) == ("sparse and periodic", "cdf"):
        pytest.skip("the kernels have no CDF on the circle")
    for fast, slow in gradients_on_both_paths(SMOOTH[shape](), CALLS[call]):
        assert (fast - slow).norm() <= 5e-3 * slow.norm() + 1e-5


@pytest.mark.parametrize("call", ["density", "scored draws"])
def test_second_derivatives_are_autograds(call):
    for fast, slow in gradients_on_both_paths(SMOOTH["stretched"](), CALLS[call], order=2):
        assert (fast - slow).norm() <= 5e-3 * slow.norm() + 1e-5


def test_second_derivatives_follow_the_parameters_of_a_functional_call():
    flow, x = random_flow(2), torch.randn(50, 2, generator=seeded())

    @torch.enable_grad()
    def meta_gradient():
        names, start = zip(*flow.named_parameters(), strict=True)
        moved = [1.3 * tensor for tensor in start]
        loss = torch.func.functional_call(flow, dict(zip(names, moved, strict=True)), x).mean()
        first = torch.autograd.grad(loss, moved, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), start)
        return torch.cat([gradient.flatten() for gradient in second])

    torch.testing.assert_close(*on_both_paths(meta_gradient), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda flow: flow.coordinates.spread.data.mul_(2),
        lambda flow: setattr(flow.coordinates.margins, "shift", torch.ones(2)),
        lambda flow: setattr(flow.layers.networks.biases[-1], "data", torch.ones(2, 38, 1)),
        lambda flow: flow.load_state_dict(scramble(random_flow(2), 0.5).state_dict(), assign=True),
        lambda flow: flow.coordinates.double().spread.mul_(2),
    ],
)
def test_the_kernels_follow_every_change_of_a_flow(change):
    flow, x = random_flow(2), torch.randn(20, 2, generator=seeded())
    before = flow.log_prob(x)
    change(flow)
    fast, slow = on_both_paths(lambda: flow.log_prob(x))
    torch.testing.assert_close(fast, slow, atol=1e-3, rtol=1e-4)
    assert not fast.float().allclose(before)


def test_known_cells_get_the_same_weights_on_either_path(flow):
    context = as_context(flow, context_for(flow)).expand(ROWS, -1).to(flow.dtype)
    x = flow.sample(() if flow.context else ROWS, context_for(flow), generator=seeded())
    fixed, present = torch.rand(2, *x.shape) < 0.4
    sweep = Sweep(flow.coordinates, flow.layers)
    noise, inverted = Noise.fresh(x.T.shape, torch.zeros(1), None), [True, False] * 20

    def complete():
        swept = sweep.run(context, noise, inverted[: flow.features], x, fixed, present)
        return torch.cat([swept.values, swept.log_probs], dim=1).double()

    assert_same_draws(complete)


@pytest.mark.parametrize("data", ["flow", "table", "censored"])
@pytest.mark.parametrize(
    "options",
    [{"objective": "likelihood"}, {"objective": "hybrid"}, {"critics": 1}, {"critics": 3}],
    ids=str,
)
def test_a_step_has_autograds_gradient_and_torchs_update(options, data, monkeypatch):
    """At each check of a fit, one step from the same state, in which the players differ."""
    play, compared = fused._play_in_kernel, []

    def both(game, pool, places, rates, noise):
        states = [[learner.values, learner.average, learner.moments] for learner in game.learners]
        for values, _, moments in states:
            values += 0.02 * torch.randn_like(values) * (values != 0)
            moments[0] = 0  # so that it shows this gradient alone
        tensors = [tensor for state in states for tensor in state]
        before, results = [tensor.clone() for tensor in tensors], []
        for step in (type(game).play, play):
            loss = step(game, pool, places[:1], rates[:1], noise)
            changes = [tensor - saved for tensor, saved in zip(tensors, before, strict=True)]
            results.append([loss, *changes] if isinstance(game, StageGame) else changes)
            for tensor, saved in zip(tensors, before, strict=True):
                tensor.copy_(saved)
            for learner in game.learners:
                learner.steps -= 1
        if game.learners[0].steps:
            compared.extend(float((a - b).norm() / a.norm()) for a, b in zip(*results, strict=True))
        return play(game, pool, places, rates, noise)

    monkeypatch.setattr(fused, "_play_in_kernel", both)
    options |= {
        "batch_size": ROWS,
        "hidden_features": (13, 40),
        "callbacks": [lambda p: p.step > 10],
    }
    if data == "table":
        quick_table(orders(), 100, **options)
    elif data == "censored":
        x = np.random.default_rng(0).normal(size=(600, 2)).cumsum(1)
        low = np.where(x[:, 1] > 0, 0, -1 - (x[:, 1] < -1) * 1e9)
        high = np.where(x[:, 1] > 0, np.inf, np.ceil(x[:, 1]).clip(-1))
        x[::2, 1] = np.nan
        quick_fit(triflow.Observed(x, {1: low}, {1: high}), 100, **options)
    else:
        z = np.random.default_rng(0).normal(size=(600, 5))
        quick_fit(z[:, 1:].cumsum(1) % 12 - 6, 100, context=z[:, :1], **SPARSE, **options)
    assert len(compared) >= 4
    assert max(compared) < 0.01


@pytest.mark.parametrize("data", ["flow", "table"])
def test_the_last_phase_takes_the_same_steps_on_either_path(data, monkeypatch):
    play, errors = fused._play_in_kernel, []

    def both(game, pool, places, rates, noise):
        if pool.tabulation and len(pool.tabulation.outputs):
            (learner,), results = game.learners, []
            learner.values += 0.02 * torch.randn_like(learner.values) * (learner.values != 0)
            for step in (type(game).play, play):
                learner.moments[0] = 0  # so that it shows this gradient alone
                loss = step(game, pool, places[:1], 0 * rates[:1], noise)
                results.append([loss, learner.moments[0].clone()])
            errors.extend(float((a - b).norm() / a.norm()) for a, b in zip(*results, strict=True))
        return play(game, pool, places, rates, noise)

    monkeypatch.setattr(fused, "_play_in_kernel", both)
    if data == "table":
        quick_table(visits(), 9, hidden_features=(13, 40))
    else:
        quick_fit(np.random.default_rng(0).standard_t(3, size=(300, 3)).cumsum(1), 9)
    assert len(errors) >= 4
    assert max(errors) < 0.01


def test_held_out_rows_get_the_same_scores_on_either_path():
    def opening_scores():
        with torch.enable_grad():
            history = quick_table(orders(), critics=2).history
        return [stage.validation[0] for stage in history.stages]

    fast, slow = on_both_paths(opening_scores)
    assert fast == pytest.approx(slow, abs=1e-4)


def test_the_thread_count_changes_no_result():
    x, flows = np.random.default_rng(0).normal(size=(300, 3)).cumsum(1), []
    start = quick_fit(x, 1)
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            flows.append(start.marginal(3))
            triflow.train(flows[-1], x, steps=20, progress=False)
        draws = flows[0].sample(20_000, generator=seeded())
    finally:
        torch.set_num_threads(1)
    assert same_state(*(flow.layers for flow in flows))
    torch.testing.assert_close(draws, flows[0].sample(20_000, generator=seeded()))


@torch.no_grad()
def test_wild_parameters_and_far_tails_give_a_finite_monotone_inverse():
    flow = scramble(triflow.TriangularFlow(1, seed=0), strength=1.5)
    for reach in (9, 30):
        x = flow.from_normal(torch.linspace(-reach, reach, ROWS))[:, 0]
        assert x.isfinite().all()
        assert (x.diff() >= -1e-5 * x[1:].abs()).all()


@pytest.mark.parametrize("mask", [torch.zeros(4, dtype=torch.float64), torch.zeros(4, 4)[:, 0]])
def test_a_tensor_that_a_kernel_would_misread_is_refused(mask):
    with pytest.raises(TypeError, match=r"needs contiguous torch\.float32"):
        networks.Layers(mask=mask)


def test_the_version_names_the_path():
    assert kernels.describe_path().endswith(" kernels")
    command, off = [sys.executable, "-m", "triflow", "--version"], {"TRIFLOW_KERNELS": "off"}
    printed = subprocess.check_output(command, env=os.environ | off, text=True)
    assert " ".join(printed.split()).endswith("(slow path: TRIFLOW_KERNELS is off)")
