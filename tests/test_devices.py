"""On a GPU, loops must neither wait for a result nor copy to it. Here the CPU plays that part."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import (
    SinhLogistic,
    orders,
    quick_fit,
    quick_table,
    random_flow,
    same_state,
    scramble,
    stretched,
)
from scipy import special
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import triflow
from triflow import modes
from triflow.adversarial import games
from triflow.adversarial.critics import Panel
from triflow.cdfs import Spline
from triflow.cdfs.normal import log_odds_to_normal
from triflow.supports import Periodic, Positive
from triflow.training import checkpoints

WAITING = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "masked_select", "equal"}
WAITING |= {"__bool__", "__int__", "__float__", "__index__"}
COPYING = {"tensor", "new_tensor", "as_tensor"}


class Stalls(TorchFunctionMode):
    """Counts the calls that would wait for a GPU, or copy to it."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        if name in ("__getitem__", "__setitem__"):
            indices = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            if any(isinstance(i, list) or getattr(i, "dtype", None) == torch.bool for i in indices):
                self.counts["list or mask as an index"] += 1
        elif name in WAITING | COPYING:
            self.counts[name] += 1
        return function(*arguments, **options or {})


def stalls_in(function):
    function()  # constants go to the device once
    with Stalls() as stalls:
        function()
    return stalls.counts


def pretend(monkeypatch):
    monkeypatch.setattr(modes, "on_host", lambda _: False)


def skip_what_takes_no_step(monkeypatch):
    """These parts of a fit are slow without the kernels."""
    monkeypatch.setattr("triflow.training.run.match_tails", lambda *_: None)
    monkeypatch.setattr("triflow.training.run.fit_tilts", lambda *_: None)


def clustered():
    x = np.random.default_rng(0).normal(size=(400, 2))
    x[:20, 0] += 1000
    flow = quick_fit(x, 1)
    assert flow.coordinates.margins.clustered
    return flow


FLOWS = {
    "plain": lambda: stretched(random_flow(3, supports={1: Positive()})),
    "wild": lambda: scramble(triflow.TriangularFlow(1, seed=0), strength=1.5),
    "sparse and periodic": lambda: scramble(
        triflow.TriangularFlow(4, supports={2: Periodic(0, 6)}, parents={1: [0], 3: [0, 2]}, seed=0)
    ),
    "spline": lambda: random_flow(2, cdf=Spline()),
    "a user's family": lambda: random_flow(2, cdf=SinhLogistic()),
    "clustered": clustered,
    "table": lambda: stretched(quick_table(orders()).flow),
}


@pytest.mark.parametrize("kind", FLOWS)
def test_sampling_never_stalls_and_the_inverse_only_to_check_its_input(kind, monkeypatch):
    flow = FLOWS[kind]().requires_grad_(False)
    u = torch.rand(200, flow.features)
    monkeypatch.setenv("TRIFLOW_KERNELS", "off")  # The kernels bend in float64, and overflow later.
    expected = flow.inverse_rosenblatt(u)
    assert stalls_in(lambda: flow.inverse_rosenblatt(u)).total() > 1  # as the CPU is free to
    pretend(monkeypatch)
    assert stalls_in(lambda: flow.sample(200)) == {}
    assert stalls_in(lambda: flow.inverse_rosenblatt(u)) == {"__bool__": 1}
    torch.testing.assert_close(
        flow.inverse_rosenblatt(u), expected, atol=1e-3, rtol=1e-3, equal_nan=True
    )


class Launches(TorchDispatchMode):
    """Counts the operations that do work, each of which a GPU would have to launch."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.counts[function.overloadpacket.__name__] += not function.is_view
        return function(*arguments, **options or {})


@pytest.mark.parametrize(("precision", "most"), [(torch.float32, 400), (torch.float64, 600)])
def test_the_inverse_of_a_column_takes_few_launches(precision, most, monkeypatch):
    flow = FLOWS["wild"]().to(precision)
    pretend(monkeypatch)
    with torch.no_grad(), Launches() as launches:
        flow.from_normal(torch.zeros(4, 1))
    assert launches.counts.total() < most


def test_normal_scores_need_no_ndtri_on_apples_gpu(monkeypatch):
    z = np.linspace(-15, 15, 3001)
    log_odds = torch.tensor(special.log_ndtr(z) - special.log_ndtr(-z), dtype=torch.float32)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    with Launches() as launches:
        scores = log_odds_to_normal(log_odds)
    assert "special_ndtri" not in launches.counts
    np.testing.assert_allclose(scores, z, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    "query",
    [
        lambda flow: flow.sample(2, given={0: 1.0}),
        lambda flow: flow.sample(2, qmc=True),
        lambda flow: flow.conditional(1),
        lambda flow: flow.impute([1.0, np.nan]),
        lambda flow: flow.marginal_log_prob([1.0, np.nan]),
        lambda flow: flow.blame([1.0, 2.0]),
        lambda flow: flow.counterfactual([1.0, 2.0], {0: 0.0}),
        lambda _: triflow.fit_density(torch.sum, 1, device="mps"),
    ],
)
def test_what_needs_float64_refuses_apples_gpu(query, monkeypatch):
    flow = triflow.TriangularFlow(2)
    monkeypatch.setattr(triflow.TriangularFlow, "device", torch.device("mps"))
    with pytest.raises(ValueError, match=r"needs float64.*flow\.cpu"):
        query(flow)


def test_a_run_goes_on_from_a_checkpoint_of_another_device(tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(200, 1))
    capture = checkpoints.capture

    def as_on_cuda(value):  # There, a generator's state is a seed and an offset.
        return capture(value)[:16].clone() if isinstance(value, torch.Generator) else capture(value)

    monkeypatch.setattr(checkpoints, "capture", as_on_cuda)
    flows = []
    for name in "ab":
        options = {"critics": 1, "checkpoint": tmp_path / name}
        assert quick_fit(x, 8, callbacks=[lambda _: True], **options).history.interrupted
        flows.append(quick_fit(x, 8, **options))
    assert flows[0].history.stages[0].steps[-1] == 8
    assert same_state(*flows)


@pytest.mark.parametrize(
    "options", [{"objective": "likelihood"}, {"critics": 1}, {"critics": 2}], ids=str
)
def test_training_steps_never_stall(options, monkeypatch):
    play, counts = games.Game.play, []

    def counted(*arguments):
        counts.append(stalls_in(lambda: play(*arguments)))
        return torch.zeros(arguments[3].shape[1])

    pretend(monkeypatch)
    skip_what_takes_no_step(monkeypatch)
    monkeypatch.setattr(games.Game, "play", counted)
    quick_table(orders(), 1, **options)
    assert counts
    assert not any(counts)


class Numbers(TorchFunctionMode):
    """Lists each call with the Python numbers that it got, which a CUDA graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        given = [*arguments, *(options or {}).values()]
        self.calls.append((function.__name__, [x for x in given if isinstance(x, int | float)]))
        return function(*arguments, **options or {})


def test_steps_of_the_last_phase_never_stall(monkeypatch):
    play, counts = games.Game.play, {}

    def counted(game, *arguments):
        counts[type(game.critic)] = stalls_in(lambda: play(game, *arguments))
        return torch.zeros(arguments[2].shape[1])

    pretend(monkeypatch)
    skip_what_takes_no_step(monkeypatch)
    monkeypatch.setattr(games.Game, "play", counted)
    quick_fit(np.random.default_rng(0).normal(size=(100, 2)).cumsum(1), 3)
    assert not counts[Panel]


@pytest.mark.parametrize("critics", [1, 2])
def test_a_later_training_step_makes_the_very_same_calls(critics, monkeypatch):
    play, pairs = games.Game.play, []

    def twice(*arguments):
        play(*arguments)  # constants go to the device once
        with Numbers() as first:
            play(*arguments)
        with Numbers() as second:
            losses = play(*arguments)
        pairs.append((first.calls, second.calls))
        return losses

    pretend(monkeypatch)
    skip_what_takes_no_step(monkeypatch)
    monkeypatch.setattr(games.Game, "play", twice)
    quick_table(orders(), 1, critics=critics)
    assert pairs
    assert all(first == second for first, second in pairs)
