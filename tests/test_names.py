"""A flow that was fitted on a data frame goes by its column names."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import quick_fit, reloaded, same_state, seeded

import triflow
from triflow import Stages
from triflow.interop.sklearn import FlowDensity
from triflow.supports import Positive, Real

VALUES = np.random.default_rng(0).normal(size=(200, 5)).cumsum(1)
FRAME = pd.DataFrame(VALUES[:, :3], columns=["a", "b", "c"]).assign(b=lambda x: np.exp(x.b))
CONTEXT = pd.DataFrame(VALUES[:, 3:], columns=["p", "q"])


def backwards(frame):
    return frame.iloc[:, ::-1]


@pytest.fixture(scope="module")
def flow(tmp_path_factory):
    return reloaded(quick_fit(FRAME, 5, context=CONTEXT), tmp_path_factory.mktemp("names"))


@pytest.mark.parametrize(
    "method", ["log_prob", "conditional_log_probs", "to_normal", "from_normal", "impute"]
)
def test_frames_are_matched_by_name_and_arrays_by_position(flow, method):
    assert (flow.names, flow.context_names) == (("a", "b", "c"), ("p", "q"))
    call = getattr(flow, method)
    expected = call(FRAME.to_numpy(), CONTEXT.to_numpy())
    assert torch.equal(call(backwards(FRAME), backwards(CONTEXT)), expected)
    assert torch.equal(call(pa.table(backwards(FRAME)), CONTEXT), expected)
    row = call(backwards(FRAME).iloc[3], backwards(CONTEXT).iloc[3])
    torch.testing.assert_close(row, expected[3], atol=1e-5, rtol=1e-5)


def test_given_takes_names(flow):
    named, placed = (
        flow.sample(2, context, given, generator=seeded())
        for context, given in ((backwards(CONTEXT)[:2], {"b": 2.0}), (VALUES[:2, 3:], {1: 2.0}))
    )
    assert torch.equal(named, placed)


def test_options_take_names():
    named = quick_fit(
        FRAME,
        5,
        supports={"b": Positive()},
        order=["c", "a", "b"],
        parents={"b": ["a"], "a": ["c"]},
        schedule=Stages(["a", "b"]),
        validation=backwards(FRAME[:50]),
    )
    placed = quick_fit(
        FRAME.to_numpy(),
        5,
        supports=[Real(), Positive(), Real()],
        order=[2, 0, 1],
        parents=[[2], [0], []],
        schedule=Stages([0, 1]),
        validation=FRAME[:50].to_numpy(),
    )
    assert same_state(named, placed)
    assert named.history.stage("b").validation == placed.history.stage(1).validation
    assert named.marginal(2).names == ("a", "c")


def test_training_growing_and_diagnosing_match_names():
    options = {"steps": 3, "progress": False}
    flows = []
    for arrange in (lambda frame: frame, backwards):
        flow = triflow.TriangularFlow(2, seed=0)
        triflow.train(flow, FRAME[["a", "b"]], **options)
        triflow.train(flow, arrange(FRAME[["a", "b"]]), **options)
        flows.append(triflow.grow(flow, arrange(FRAME), parents={"c": ["a"]}, **options))
    assert same_state(*flows)
    assert (flows[1].names, flows[1].parents[2]) == (("a", "b", "c"), (0,))
    assert triflow.diagnose(flows[1], backwards(FRAME.assign(c=FRAME.c + 9))).retrain[0] == "c"


def test_numbers_as_names_are_not_taken_for_indices(tmp_path):
    frame = FRAME.set_axis([2, 0, 1], axis=1)
    flow = reloaded(quick_fit(frame, 1, order=[0, 1, 2]), tmp_path)
    assert flow.order == (1, 2, 0)
    assert flow.sample(1, given={0: 1.5})[0, 1] == 1.5


def test_the_estimator_takes_names_too():
    estimator = FlowDensity(steps=1, supports={"b": Positive()}).fit(FRAME)
    assert estimator.flow_.supports[1] == Positive()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(FRAME[["a", "b"]], CONTEXT), r"x lacks the columns \['c'\]"),
        (lambda f: f(FRAME.assign(d=1.0), CONTEXT), r"unknown columns \['d'\]"),
        (lambda f: f.sample(1, CONTEXT.rename(columns=str.upper)), "context lacks"),
        (lambda f: f.sample(1, [0, 0], given={"d": 1}), "'d', which is not among"),
        (lambda f: f.sample(1, [0, 0], given={"a": 1, 0: 2}), "one column twice"),
        (lambda _: quick_fit(FRAME[["a", "a"]]), "two columns named 'a'"),
        (lambda _: quick_fit(FRAME.a, 1, context=FRAME.b)(FRAME.b, FRAME.a), "x lacks"),
        (
            lambda _: triflow.Cycle(quick_fit(FRAME, 1), quick_fit(backwards(FRAME), 1)),
            "same order",
        ),
    ],
)
def test_a_name_that_does_not_match_is_an_error(flow, call, message):
    with pytest.raises(ValueError, match=message):
        call(flow)
