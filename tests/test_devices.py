"""On a GPU, loops must neither wait for a result nor copy to it. Here the CPU plays that part."""

from collections import Counter

import numpy as np
import pytest
import torch
from helpers import SinhLogistic, orders, quick_fit, quick_table, random_flow, scramble, stretched
from torch.overrides import TorchFunctionMode

import triflow
from triflow import modes
from triflow.adversarial import games
from triflow.cdfs import Spline
from triflow.supports import Periodic, Positive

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
    expected = flow.inverse_rosenblatt(u)
    assert stalls_in(lambda: flow.inverse_rosenblatt(u)).total() > 1  # as the CPU is free to
    pretend(monkeypatch)
    assert stalls_in(lambda: flow.sample(200)) == {}
    assert stalls_in(lambda: flow.inverse_rosenblatt(u)) == {"__bool__": 1}
    torch.testing.assert_close(
        flow.inverse_rosenblatt(u), expected, atol=1e-3, rtol=1e-3, equal_nan=True
    )


@pytest.mark.parametrize(
    "options", [{"objective": "likelihood"}, {"critics": 1}, {"critics": 2}], ids=str
)
def test_training_steps_never_stall(options, monkeypatch):
    play, counts = games.Game.play, []

    def counted(*arguments):
        counts.append(stalls_in(lambda: play(*arguments)))
        return torch.zeros(arguments[3].shape[1])

    pretend(monkeypatch)
    monkeypatch.setattr("triflow.training.run.match_tails", lambda *_: None)  # slow, and no step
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
    monkeypatch.setattr("triflow.training.run.match_tails", lambda *_: None)  # slow, and no step
    monkeypatch.setattr(games.Game, "play", twice)
    quick_table(orders(), 1, critics=critics)
    assert pairs
    assert all(first == second for first, second in pairs)
