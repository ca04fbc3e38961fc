"""What is accepted, and what gets an error that names the cause."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import banana, quick_fit, random_flow, same_state

import triflow
from triflow.supports import Interval, Positive, Real
from triflow.training import run

X = banana(60)
WHOLE = np.round(10 * X)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(run, "Block", lambda *_: pytest.fail("training began"))


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def changed(array, place, value):
    array = np.array(array, dtype=float)
    array[place] = value
    return array


FORMS = {
    "list": lambda a: a.tolist(),
    "tensor": lambda a: torch.tensor(a, requires_grad=True),
    "integers": lambda a: a.astype(np.int16),
    "integer tensor": lambda a: torch.tensor(a).long(),
    "frame": lambda a: pd.DataFrame(a, columns=["a", "b"]),
    "nullable frame": lambda a: pd.DataFrame(a).astype({0: "Int64", 1: "Float64"}),
    "read-only": read_only,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "column-major": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f8"),
}


@pytest.mark.parametrize("form", FORMS)
def test_array_likes_give_the_same_flow_and_scores(form):
    expected, given = quick_fit(WHOLE, steps=5), FORMS[form](WHOLE.copy())
    flow = quick_fit(given, steps=5)
    assert same_state(flow, expected)
    assert torch.equal(flow.log_prob(given), expected.log_prob(WHOLE))


def test_inputs_are_left_unchanged():
    x, weights = WHOLE.copy(), np.full(60, 3.0)
    flow = quick_fit(x, steps=5, weights=weights)
    flow.to_normal(x), flow.from_normal(x)
    assert (x == WHOLE).all()
    assert (weights == 3).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["x", "context", "weights", "validation"])
def test_values_that_are_not_finite_are_refused_before_training(name, value, no_training):
    arguments = {"x": X, name: changed(np.ones(60) if name == "weights" else X, 7, value)}
    with pytest.raises(ValueError, match=f"{name} holds {value} in row 7, column 0; drop"):
        triflow.fit(**arguments)


BAD_FITS = [
    ({"x": changed(X, np.s_[:, 1], 4)}, r"column 1 of x is constant"),
    ({"x": pd.DataFrame({"a": X[:, 0], "b": 1})}, r"column 1 \('b'\) of x is constant"),
    ({"x": X[:, [0, 1, 0]]}, "column 2 of x copies column 0"),
    ({"x": np.c_[X, 32 - 1.8 * X[:, 1]]}, "column 2 of x copies column 1"),
    ({"x": np.c_[X, 32 + 1.8 * X[:, 1]].astype("f4")}, "column 2 of x copies column 1"),
    ({"x": X[:1]}, "x has 1 rows.*at least 10"),
    ({"x": X[:2]}, "x has 2 rows.*at least 10"),
    ({"x": X[:0]}, "x has no rows"),
    ({"x": X[None]}, r"x must have shape \(n, d\), not \(1, 60, 2\)"),
    ({"x": [[1, 2], [3]]}, "rows of equal length"),
    ({"x": np.ma.masked_greater(X, 2)}, "x holds nan"),
    ({"x": pd.DataFrame({"a": X[:, 0], "kind": "cat"})}, r"'cat' in row 0, column 1 \('kind'\)"),
    ({"x": X * 1j}, "not a real number"),
    ({"x": np.arange(60).astype("datetime64[ns]")}, "not a real number"),
    ({"context": X[:50]}, r"context must have shape \(60, d\)"),
    ({"weights": np.ones(50)}, r"weights must have shape \(60, 1\)"),
    ({"weights": changed(np.ones(60), 3, -1)}, "weights holds -1.0 at index 3"),
    ({"weights": np.zeros(60)}, "all zero"),
    ({"validation": 1.5}, "validation, as a fraction"),
    ({"validation": 0.99}, "validation leaves"),
    ({"validation": X[:, :1]}, r"validation must have shape \(n, 2\)"),
    ({"validation": X, "context": X}, r"validation=\(rows, context\) is missing"),
    ({"supports": Positive()}, "row 0, column 1; that is outside the column's support"),
    ({"supports": [Real()]}, "supports must have 2 entries"),
    ({"supports": Positive}, r"such as Positive\(\)"),
    ({"order": [0, 0]}, "order must list each column from 0 to 1 once"),
    ({"cdf": "spline"}, r"cdf must be a family such as triflow.cdfs.Spline\(\)"),
    ({"objective": "gan"}, "objective must be one of 'adversarial'"),
    ({"schedule": "together"}, "schedule, if no Stages or Joint, must be one of 'batched'"),
    ({"steps": 0}, "steps must be at least 1"),
    ({"batch_size": 2.5}, "batch_size must be a whole number"),
    ({"learning_rate": np.nan}, "learning_rate must lie"),
    ({"seed": "a"}, "seed must be a whole number"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD_FITS, ids=[row[1] for row in BAD_FITS])
def test_fit_names_what_is_wrong(arguments, message, no_training):
    with pytest.raises((ValueError, TypeError), match=message):
        triflow.fit(**{"x": X} | arguments)


def test_a_near_copy_is_not_refused():
    noise = 1e-4 * np.random.default_rng(1).normal(size=60)
    x = np.c_[X[:, 0], X[:, 0] + noise]
    spread = quick_fit(x, steps=20).sample(1000).diff().abs().median()
    assert 3e-5 < spread < 3e-4


BAD_CALLS = [
    (0, lambda f: f.log_prob(torch.zeros(5, 3)), r"x must have shape \(..., 2\), not \(5, 3\)"),
    (0, lambda f: f.from_normal(torch.zeros(5, 1)), r"z must have shape \(..., 2\)"),
    (0, lambda f: f.log_prob([[0, np.nan]]), "x holds nan in row 0, column 1"),
    (0, lambda f: f.inverse_rosenblatt([[0.5, 1.1]]), r"u holds 1.1 in row 0, column 1.*\[0, 1\]"),
    (0, lambda f: f.inverse_rosenblatt([-1e-9, 0.5]), r"u holds -1e-09 at index 0"),
    (0, lambda f: f.inverse_rosenblatt([np.nan, 0.5]), "u holds nan"),
    (0, lambda f: f.sample(3, [1.0]), "context is not expected"),
    (0, lambda f: f.sample(-1), "n must be at least 0"),
    (0, lambda f: f.sample(1e6), "n must be a whole number"),
    (0, lambda f: f.marginal(3), "k must be at most 2"),
    (0, lambda f: f.calibrate(X), "this flow is trained"),
    (0, lambda f: triflow.train(f, X[:, 0]), r"x must have shape \(n, 2\)"),
    (3, lambda f: f.sample(3), r"context is missing.*\(..., 3\)"),
    (3, lambda f: f.log_prob(X), r"context is missing.*\(..., 3\)"),
    (3, lambda f: triflow.train(f, X), "context is missing"),
    (3, lambda f: f.sample(3, [1, 2]), r"context must have shape \(..., 3\)"),
    (3, lambda f: f.sample(3, [1, 2, np.nan]), "context holds nan"),
    (3, lambda f: f.log_prob(X, np.ones((7, 3))), r"\(7, 3\) does not match x of shape \(60, 2\)"),
    (0, lambda _: Interval(1, 1), "low < high"),
    (0, lambda _: Interval(-np.inf, np.inf), r"use Real\(\)"),
]


@pytest.mark.parametrize(("context", "call", "message"), BAD_CALLS, ids=[r[2] for r in BAD_CALLS])
def test_methods_name_what_is_wrong(context, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(random_flow(2, context))
