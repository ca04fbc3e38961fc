"""The copies of ``impute(n=)`` differ by what is unknown about the model, as closed forms say."""

import math

import numpy as np
import pandas as pd
import pytest
import torch

import triflow
from triflow import Observed, TriangularFlow
from triflow.flow.sweep import Sweep

QUICK = {"steps": 30, "seed": 0, "progress": False}


def normal_rows(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns))


def error_of_the_mean(flow):
    """Give the deviation of a column's mean between copies, less that of the draws themselves."""
    blank = torch.full((400, flow.features), math.nan)
    copies = flow.impute(blank, n=100, seed=0)[..., 0]
    return float(copies.mean(1).var() - copies.var(1).mean() / len(blank)) ** 0.5


@pytest.fixture(scope="module")
def fitted():
    x = normal_rows(100, 3).cumsum(1)
    return triflow.fit(x, **QUICK), np.where(np.eye(3, dtype=bool), np.nan, x[:3])


@pytest.mark.parametrize("column", [0, 1])
def test_rubins_error_of_an_unrelated_mean_is_that_of_its_seen_cells(column):
    x = normal_rows(400, 2)
    x[100:, column] = np.nan
    copies = triflow.fit(Observed(x), **QUICK).impute(x, n=100, seed=0)[..., column]
    error = (copies.var(1).mean() / len(x) + copies.mean(1).var()).sqrt()
    assert error == pytest.approx(x[:100, column].std() / 10, rel=0.2)  # Plain draws give 0.66.


@pytest.mark.parametrize("case", ["plain", "long", "weights", "groups"])
def test_the_mean_varies_as_its_independent_rows_allow(case):
    x, options, units = normal_rows(50, 1), {}, 50
    if case == "long":  # Only a sample of these rows is read.
        x, units = normal_rows(2000, 1), 2000
    if case == "weights":
        x, options = normal_rows(400, 1), {"weights": np.where(np.arange(400) < 50, 1, 1e-4)}
    if case == "groups":
        x, options = x.repeat(8, 0) + normal_rows(400, 1) / 20, {"groups": np.arange(400) // 8}
    flow = triflow.fit(x, **options, **QUICK)
    # The first coefficient shifts the normal score, whose unit is the column's deviation.
    assert flow.tilts.deviations[0, 0].norm() == pytest.approx(units**-0.5, rel=0.15)
    if case != "long":
        assert error_of_the_mean(flow) == pytest.approx(units**-0.5, rel=0.3)


def test_the_copies_make_up_for_most_of_a_curve_that_training_missed():
    a, error = normal_rows(400, 2).T
    x = np.column_stack([a, 0.25 * a**2 + error])
    flow = triflow.fit(x, **QUICK | {"steps": 1})
    hidden = np.column_stack([a, np.full_like(a, np.nan)])
    mean_of_copies = flow.impute(hidden, n=40, seed=0).mean(0)[:, 1]
    best_values = flow.impute(hidden, point=True, seed=0)[:, 1]
    least_squares = np.polyfit(a, x[:, 1], 2)[0]
    assert np.polyfit(a, best_values, 2)[0] < least_squares / 4
    assert np.polyfit(a, mean_of_copies, 2)[0] == pytest.approx(least_squares, rel=1 / 3)


def test_a_tilted_table_has_a_density_of_mass_one():
    a, b = normal_rows(300, 2).T
    frame = pd.DataFrame({"a": a, "kind": np.where(a + b > 0, "p", "q"), "b": b.round()})
    flow, generator = triflow.fit_table(frame, **QUICK).flow, torch.Generator().manual_seed(0)
    sweep, x = Sweep(flow.coordinates, flow.layers, flow.tilts), flow.sample(20_000, seed=0)
    with torch.no_grad():
        ratios = sweep.log_ratios(sweep.draw_tilts(5, generator), x, x[:, :0], generator).exp()
    assert (ratios.std(0) > 0.1).all()
    assert ratios.mean(0).tolist() == pytest.approx([1] * 5, abs=0.03)


def test_files_and_states_keep_the_copies(fitted, tmp_path):
    flow, rows = fitted
    flow.save(tmp_path / "flow")
    fresh = TriangularFlow(3)
    fresh.load_state_dict(flow.state_dict())
    for other in (triflow.load(tmp_path / "flow"), fresh):
        assert torch.equal(other.impute(rows, n=5, seed=0), flow.impute(rows, n=5, seed=0))


def test_a_state_without_tilts_changes_only_the_copies(fitted):
    flow, rows = fitted
    plain = TriangularFlow(3)
    plain.load_state_dict(flow.state_dict())
    plain.load_state_dict({k: v for k, v in flow.state_dict().items() if "tilts" not in k})
    assert not plain.tilts.is_fitted
    assert plain.impute(rows, n=2).isfinite().all()
    for options in ({}, {"point": True}):
        assert torch.equal(*(model.impute(rows, seed=0, **options) for model in (plain, flow)))


def test_a_marginal_keeps_the_uncertainty_of_its_columns(fitted):
    flow, _ = fitted
    assert error_of_the_mean(flow.marginal(2)) == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize("name", ["terms", "mean", "deviations"])
def test_a_file_whose_tilts_do_not_fit_is_refused(fitted, tmp_path, name):
    flow = fitted[0].marginal(3)
    setattr(flow.tilts, name, getattr(flow.tilts, name)[:2])
    flow.save(tmp_path / "flow")
    with pytest.raises(ValueError, match="damaged"):
        triflow.load(tmp_path / "flow")
