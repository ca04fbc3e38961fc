"""The kernels against torch's operations, which are the definition."""

import logging
import os
import shutil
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
)

import triflow
from triflow import native
from triflow.adversarial.stage_game import StageGame
from triflow.cdfs import Mixture
from triflow.cdfs.functions import Noise
from triflow.flow import stepping
from triflow.flow.inputs import as_context
from triflow.flow.sweep import Sweep
from triflow.native import calls, library
from triflow.supports import Periodic
from triflow.tables.rules.applying.ruled import ruled_columns
from triflow.training import fused

# Where a compiler is present, a missing library is a failure, and not a reason to skip.
pytestmark = pytest.mark.skipif(
    not (native.applies() or shutil.which("cc")) or os.environ.get("TRIFLOW_KERNELS") == "off",
    reason="needs the kernels",
)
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


@pytest.fixture(params=["widest", "default"])
def vectors(request, monkeypatch):
    if request.param == "default":
        kernels = library.find_kernels()._replace(vectors="default")
        monkeypatch.setattr(library, "find_kernels", lambda: kernels)


def on_both_paths(function):
    """Its result by the kernels, which it must call, and by torch's operations."""
    names, run = [], native.run
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "run", lambda name, *rest: names.append(name) or run(name, *rest))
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


@pytest.mark.usefixtures("vectors")
def test_a_seed_gives_the_same_draws_and_densities_on_either_path(flow):
    context = context_for(flow)
    x = assert_same_draws(
        lambda: flow.sample(() if flow.context else ROWS, context, generator=seeded())
    )
    x[:20], x[20:40, -1] = x[:20] * 30, x[40:60, -1]  # far, impossible, and against the rules
    densities = on_both_paths(lambda: flow.conditional_log_probs(x, context))
    torch.testing.assert_close(*densities, atol=3e-4, rtol=1e-4)


@pytest.mark.usefixtures("vectors")
def test_the_inverse_is_the_same_on_either_path(flow, dtype):
    z = 1.5 * torch.randn(ROWS, flow.features, dtype=dtype).clamp(-4, 4)
    assert_same_draws(lambda: flow.from_normal(z, context_for(flow)))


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


@pytest.mark.usefixtures("vectors")
@pytest.mark.parametrize("data", ["flow", "table"])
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
    else:
        z = np.random.default_rng(0).normal(size=(600, 5))
        quick_fit(z[:, 1:].cumsum(1) % 12 - 6, 100, context=z[:, :1], **SPARSE, **options)
    assert len(compared) >= 4
    assert max(compared) < 0.01


def test_held_out_rows_get_the_same_scores_on_either_path():
    def opening_scores():
        with torch.enable_grad():
            history = quick_table(orders(), critics=2).history
        return [stage.validation[0] for stage in history.stages]

    fast, slow = on_both_paths(opening_scores)
    assert fast == pytest.approx(slow, abs=1e-4)


@pytest.mark.usefixtures("either_threads")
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
    assert same_state(*flows)
    torch.testing.assert_close(draws, flows[0].sample(20_000, generator=seeded()))


@pytest.fixture(params=["torch's threads", "Python's threads"])
def either_threads(request, monkeypatch):
    if request.param == "Python's threads":
        monkeypatch.setattr(calls, "_openmp", lambda: None)


@torch.no_grad()
def test_wild_parameters_and_far_tails_give_a_finite_monotone_inverse():
    flow = scramble(triflow.TriangularFlow(1, seed=0), strength=1.5)
    for reach in (9, 30):
        x = flow.from_normal(torch.linspace(-reach, reach, ROWS))[:, 0]
        assert x.isfinite().all()
        assert (x.diff() >= -1e-5 * x[1:].abs()).all()


@pytest.mark.parametrize("scores", [torch.zeros(4, dtype=torch.float64), torch.zeros(4, 4)[:, 0]])
def test_a_tensor_that_a_kernel_would_misread_is_refused(scores):
    with pytest.raises(TypeError, match=r"Scoring\.scores needs contiguous float"):
        native.record("Scoring", scores=scores)


def test_the_first_large_job_on_the_slow_path_says_why(monkeypatch, caplog):
    take_slow_path(monkeypatch)
    library.mention_slow_path.cache_clear()
    flow = random_flow(4)
    with caplog.at_level(logging.WARNING):
        flow.sample(100)
        assert not caplog.messages
        flow.sample(100_000)
    [message] = caplog.messages
    assert "slow path" in message
    assert "a test has switched them off" in message


def test_the_version_names_the_path():
    assert native.describe_path().endswith(" kernels")
    command, off = [sys.executable, "-m", "triflow", "--version"], {"TRIFLOW_KERNELS": "off"}
    printed = subprocess.check_output(command, env=os.environ | off, text=True)
    assert " ".join(printed.split()).endswith("(slow path: TRIFLOW_KERNELS is off)")
