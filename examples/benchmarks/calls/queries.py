"""Questions to a flow, its checks, and the reliability methods."""

from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from torch import Tensor

import triflow
from calls.cases import Calls, Cases
from calls.inputs import NARROW, WIDE, Columns, Numbers, curved_rows
from triflow import diagnostics, reliability
from triflow.supports import Interval

CASES = Cases()
DRAWS = 1000
ASKED_ROWS = 100  # The questions that need the particle sampler are asked of this many rows.
TRAINING_ROWS = 200_000


def with_missing_cells(x: Tensor) -> Tensor:
    return x.masked_fill(torch.rand_like(x) < 0.1, torch.nan)


def tell_apart(real: Tensor, generated: Tensor) -> float:
    """The accuracy of boosted trees that learn from one half of each sample."""
    rows, labels = np.vstack([real, generated]), np.repeat([0, 1], [len(real), len(generated)])
    trees = HistGradientBoostingClassifier().fit(rows[::2], labels[::2])
    return trees.score(rows[1::2], labels[1::2])


@CASES.add(f"`sample({DRAWS}, given=)` the first column", NARROW, WIDE)
def given_first(given: Numbers) -> Calls:
    return partial(given.flow.sample, DRAWS, given={0: 1.0}), {}


@CASES.add(f"`sample({DRAWS}, given=)` the last column", NARROW, WIDE)
def given_last(given: Numbers) -> Calls:
    return partial(given.flow.sample, DRAWS, given={given.columns - 1: 1.0}), {}


@CASES.add(f"`sample({DRAWS}, given=)` a far range", NARROW, WIDE)
def given_range(given: Numbers) -> Calls:
    return partial(given.flow.sample, DRAWS, given={given.columns - 1: Interval(4, np.inf)}), {}


@CASES.add("`sample(do=)`", NARROW, WIDE)
def intervene(given: Numbers) -> Calls:
    return partial(given.flow.sample, given.rows, do={given.columns // 2: 1.0}), {}


@CASES.add("`sample(qmc=True)`", NARROW, WIDE)
def quasi_random(given: Numbers) -> Calls:
    return partial(given.flow.sample, given.rows, qmc=True), {}


@CASES.add("`counterfactual`", NARROW, WIDE)
def counterfactual(given: Numbers) -> Calls:
    return partial(given.flow.counterfactual, given.x, do={0: 1.0}), {}


def predict(given: Numbers, column: int, rows: int) -> Calls:
    """The mean of a column given all others."""
    flow, x, asked = given.flow, given.x.numpy(), given.held_out[:rows].numpy()
    trees = HistGradientBoostingRegressor().fit(np.delete(x, column, 1), x[:, column])
    others = {index: asked[:, index] for index in range(given.columns) if index != column}
    peer = partial(trees.predict, np.delete(asked, column, 1))
    return lambda: flow.conditional(column, given=others).mean(), {"Boosted trees for it": peer}


@CASES.add("`conditional` mean of the last column", NARROW, WIDE)
def predict_last(given: Numbers) -> Calls:
    return predict(given, given.columns - 1, given.rows)


@CASES.add(f"`conditional` mean of the first column, {ASKED_ROWS} rows", NARROW, WIDE)
def predict_first(given: Numbers) -> Calls:
    return predict(given, 0, ASKED_ROWS)


@CASES.add(f"`impute`, {ASKED_ROWS} rows", NARROW, WIDE)
def impute(given: Numbers) -> Calls:
    rows = with_missing_cells(given.held_out[:ASKED_ROWS])
    chained = IterativeImputer(sample_posterior=True, max_iter=5).fit(given.x[:500].numpy())
    peer = partial(chained.transform, rows.numpy())
    return partial(given.flow.impute, rows), {"`IterativeImputer`, linear": peer}


@CASES.add(f"`marginal_log_prob`, {ASKED_ROWS} rows", NARROW, WIDE)
def marginal_log_prob(given: Numbers) -> Calls:
    rows = with_missing_cells(given.held_out[:ASKED_ROWS])
    return partial(given.flow.marginal_log_prob, rows), {}


@CASES.add("`blame`, one row", NARROW, WIDE)
def blame(given: Numbers) -> Calls:
    return partial(given.flow.blame, given.held_out[:1]), {}


@CASES.add("`diagnose`", NARROW, WIDE)
def diagnose(given: Numbers) -> Calls:
    peer = partial(tell_apart, given.held_out, given.flow.sample(given.rows))
    return partial(triflow.diagnose, given.flow, given.held_out), {"Boosted trees' test": peer}


@CASES.add(f"`diagnose`, {TRAINING_ROWS:,} training rows", NARROW, warm_up=False)
def diagnose_copies(given: Numbers) -> Calls:
    training, generated = curved_rows(TRAINING_ROWS, given.columns), given.flow.sample(given.rows)

    def peer() -> None:
        tell_apart(given.held_out, generated)
        KDTree(training).query(torch.cat([given.held_out, generated]))

    ours = partial(triflow.diagnose, given.flow, given.held_out, training=training)
    return ours, {"Boosted trees' test and a k-d tree": peer}


@CASES.add("`kl_divergence` and `js_divergence`", NARROW, WIDE)
def divergences(given: Numbers) -> Calls:
    flows = given.flow, triflow.TriangularFlow(given.columns)

    def ours() -> None:
        diagnostics.kl_divergence(*flows, samples=given.rows)
        diagnostics.js_divergence(*flows, samples=given.rows)

    return ours, {}


@CASES.add("`js_lower_bound`", Numbers(200, 2), NARROW)
def js_lower_bound(given: Numbers) -> Calls:
    samples = given.x, given.held_out
    peer = partial(tell_apart, *samples)
    return partial(diagnostics.js_lower_bound, *samples), {"Boosted trees' test": peer}


@CASES.add("`contour`", NARROW, WIDE)
def contour(given: Numbers) -> Calls:
    return partial(reliability.contour, given.flow, 1e-5), {}


@CASES.add("`failure_probability`", Columns(2), Columns(32))
def failure_probability(columns: Columns) -> Calls:
    def margin(x: Tensor) -> Tensor:
        return 4.5 - x.sum(1) / columns.count**0.5

    chain = {column: [column - 1] for column in range(1, columns.count)}
    flow = triflow.TriangularFlow(columns.count, parents=chain)
    return partial(reliability.failure_probability, flow, margin), {}
