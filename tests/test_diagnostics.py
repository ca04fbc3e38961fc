"""The checks pass a true model at their level, and catch planted faults."""

import html

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_table, random_flow, seeded
from scipy import spatial, stats

import triflow
from triflow.cdfs import Mixture
from triflow.diagnostics import diagnosis, samples
from triflow.diagnostics.nearest import nearest_distances
from triflow.supports import Positive
from triflow.tables.report.page import render_report

FLOW = random_flow(4, order=[3, 0, 1, 2]).requires_grad_(False)


def test_a_true_model_fails_no_more_often_than_the_level(monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)  # its test is valid however long it trains
    flow, results = random_flow(3, 1), []
    for seed in range(100):
        context = torch.randn(2, 300, 1, generator=seeded(seed))
        held_out, training = flow.sample((), context, generator=seeded(1000 + seed))
        results.append(
            triflow.diagnose(flow, held_out, context[0], training=training, level=0.1, seed=seed)
        )
    assert sum(not result.passed for result in results) <= stats.binom.ppf(0.95, 100, 0.1)
    for check in ("uniformity", "independence", "tails"):
        p = np.array([getattr(stage, check) for result in results for stage in result.stages])
        assert 0.01 < (p < 0.1).mean() < 0.13


def rare_extremes(z):
    return torch.where(z[:, 1].abs() > 2, 1.5 * z[:, 1], z[:, 1])


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (lambda z: z[:, 1] + 0.2, "uniformity"),
        (lambda z: 0.85 * z[:, 1], "uniformity"),
        (lambda z: 0.96 * z[:, 1] + 0.28 * z[:, 3], "independence"),
        (lambda z: z[:, 1].abs() * (z[:, 3].abs() - 0.6745).sign(), "independence"),
        (lambda z: z[:, 1].abs() * (z[:, 3] * z[:, 0]).sign(), "independence"),
        (rare_extremes, "tails"),
    ],
    ids=["shift", "spread", "line", "curve", "product", "tails"],
)
def test_a_planted_fault_names_its_stage(fault, check, monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)
    z = torch.randn(3000, 4, generator=seeded())
    z[:, 1] = fault(z)
    result = triflow.diagnose(FLOW, FLOW.from_normal(z))
    assert result.retrain == [1]
    assert getattr(result.stages[2], check) < result.stage_limit
    assert "Stages to retrain, worst first: 1" in str(result)


def test_the_classifier_sees_shuffled_columns():
    x = FLOW.sample(2000, generator=seeded(1))
    x[:, 0] = x[torch.randperm(2000), 0]
    result = triflow.diagnose(FLOW, x)
    assert result.classifier.value > 0.6
    assert result.classifier.p < 1e-6
    assert len(result.plot().axes) == 7


@pytest.mark.parametrize(("share", "noise"), [(0.03, 0), (1, 0.02)], ids=["a few", "blurred"])
def test_copied_training_rows_are_caught(share, noise):
    real, generated, training = FLOW.sample((3, 1000), generator=seeded()).numpy()
    honest = [samples.copy_test(*rows)[1] for rows in FLOW.sample((9, 3, 300)).numpy()]
    assert np.median(honest) > 0.2
    count = int(1000 * share)
    generated[:count] = training[:count] + noise * np.random.default_rng(0).normal(size=(count, 4))
    assert samples.copy_test(real, generated, training)[1] < 1e-3


def test_too_few_rows_are_refused():
    with pytest.raises(ValueError, match=f"at least {diagnosis.FEWEST_ROWS}"):
        triflow.diagnose(FLOW, FLOW.sample(10))


@pytest.mark.parametrize("value", [-999, 1e6])
def test_one_absurd_row_is_named_and_ten_fail_their_stage(value, monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)
    x = FLOW.sample(1000, generator=seeded())
    assert not triflow.diagnose(FLOW, x).odd_rows
    x[417, 0] = value
    result = triflow.diagnose(FLOW, x)
    assert (result.passed, result.retrain, result.odd_rows) == (True, [], {417: 0})
    assert "row 417 in column 0" in str(result)
    x[:9, 0] = value
    assert 0 in triflow.diagnose(FLOW, x).retrain


def test_so_are_rows_in_an_empty_gap(monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)
    flow = triflow.TriangularFlow(1, cdf=Mixture(2)).requires_grad_(False)
    flow.layers.networks.biases[-1][0, 2:, 0] = torch.tensor([0, 0, -2, 2, -3, -3])
    x = flow.sample(1000, generator=seeded())
    x[0] = 0
    assert flow.rosenblatt(x[0]) == pytest.approx(0.5)
    result = triflow.diagnose(flow, x)
    assert (result.passed, result.odd_rows) == (True, {0: 0})
    x[:10] = 0
    assert triflow.diagnose(flow, x).retrain == [0]


def test_so_are_rows_outside_the_support(monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)
    flow = random_flow(2, supports=Positive())
    x = flow.sample(300, generator=seeded())
    x[5, 1], x[200, 0] = -1, 1e30
    result = triflow.diagnose(flow, x)
    assert (result.passed, result.impossible, result.odd_rows) == (True, {1: 1}, {5: 1, 200: 0})
    x[:5, 1] = -1
    result = triflow.diagnose(flow, x)
    assert (result.passed, result.retrain, result.impossible) == (False, [], {1: 6})


def test_a_report_names_an_odd_row_by_its_label(monkeypatch):
    monkeypatch.setattr(samples, "_STEPS", 20)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(1300, 2)).round(2), columns=[*"ab"])
    frame["twice"] = 2 * frame.a
    model, held_out = quick_table(frame[:1000], 50, objective="likelihood"), frame[1000:].copy()
    held_out.loc[1100, "b"], held_out.loc[1200, "twice"] = 40, 0.5
    page = html.unescape(render_report(model, held_out, None, "odd"))
    assert "row 1100 in column 'b', row 1200 in column 'twice'" in page
    assert "Passed" in page
    assert "retrain" not in page


@pytest.mark.parametrize("columns", [1, 5, 20])
@pytest.mark.parametrize("persons", [1, 3, 400])
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_nearest_training_row_is_that_among_all_pairs(columns, persons, has_ties):
    rng = np.random.default_rng(0)
    groups = rng.integers(persons, size=1800)
    x = rng.normal(size=(persons, columns))[groups] + 0.3 * rng.normal(size=(1800, columns))
    rows, training = np.split(x.round() if has_ties else x, [600])
    all_pairs = spatial.distance.cdist(rows, training)
    np.testing.assert_allclose(nearest_distances(rows, training), all_pairs.min(1), atol=1e-5)
    all_pairs[groups[:600, None] == groups[600:]] = np.inf
    of_others = nearest_distances(rows, training, (groups[:600], groups[600:]))
    np.testing.assert_allclose(of_others, all_pairs.min(1), atol=1e-5)
