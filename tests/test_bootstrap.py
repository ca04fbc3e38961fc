"""The spread of refits, against the standard errors of theory."""

import numpy as np
import pandas as pd
import pytest
import torch

import triflow
from triflow.tables import TableModel

QUICK = {"steps": 1, "objective": "likelihood", "progress": False, "hidden_features": [4]}


def weights_of(x, **options):
    """The weights of 400 refits, which a stand-in for ``fit`` hands back."""

    def fit(x, weights, **_):
        return type("Fitted", (), {"weights": weights, "history": triflow.History()})

    return triflow.bootstrap(
        lambda model: model.weights, x, 400, fit=fit, progress=False, **options
    )


@pytest.mark.parametrize("options", [{}, {"groups": np.arange(2000) // 20}, {"block": 100}])
def test_groups_and_blocks_give_the_standard_error_of_dependent_rows(options):
    x = np.random.default_rng(0).normal(size=100).repeat(20)
    weights = weights_of(x, **options).numpy()
    truth = (100 if options else 2000) ** -0.5
    assert (weights @ x / weights.sum(1)).std() == pytest.approx(truth, rel=0.25)


def test_refits_vary_as_a_mean_does_and_more_beyond_the_data():
    def statistic(flow):
        law = flow.conditional(0)
        return torch.cat([law.mean(), law.quantile(1 - 1e-4)])

    x = np.random.default_rng(0).gumbel(size=200)
    values = triflow.bootstrap(statistic, x, 16, **QUICK)
    assert 0.7 < values[:, 0].std() / (x.std() / 200**0.5) < 1.6  # drawn tails add a little
    assert values[:, 1].min() < -np.log(1e-4) < values[:, 1].max()


def test_refits_side_by_side_are_the_same_as_in_turn(monkeypatch):
    x, results = torch.randn(60), []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(triflow.bootstrap(lambda f: f.conditional(0).quantile(0.99), x, 3, **QUICK))
    assert torch.equal(*results)
    assert len(results[0].unique()) == 3


def test_a_frame_with_categories_gets_table_models_that_keep_the_rare_ones():
    frame = pd.DataFrame({"kind": ["a"] * 55 + ["b"] * 5, "size": np.arange(60) % 7})
    models = triflow.bootstrap(lambda model: model, frame, 3, **QUICK)
    assert all(isinstance(model, TableModel) for model in models)
    assert len({model.conditional("kind").probabilities().b[0] for model in models}) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, "a label for each"),
        ({"groups": [0] * 50}, "two or more"),
        ({"groups": range(50), "block": 2}, "not both"),
        ({"block": 40}, "block must be at most 25"),
        ({"step": 1}, "did you mean 'steps'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        triflow.bootstrap(print, torch.randn(50), progress=False, **options)
