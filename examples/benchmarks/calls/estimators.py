"""The scikit-learn estimators, beside scikit-learn's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.mixture import GaussianMixture

from calls.cases import Calls, Cases
from calls.inputs import curved_rows, orders
from triflow.interop.sklearn import FlowClassifier, FlowDensity, FlowRegressor

CASES = Cases()
ASKED_ROWS = 2400


@dataclass
class Problem:
    """A table with a column to predict, or with none. The estimators are fitted when first used."""

    name: str
    read: Callable[[], pd.DataFrame]
    target: str | None
    ours: BaseEstimator
    peer: BaseEstimator
    peer_name: str = "Boosted trees"
    is_fitted: bool = field(default=False, init=False)

    def __str__(self) -> str:
        return f"{self.name}{len(self.inputs):,} x {self.inputs.shape[1]}"

    @cached_property
    def frame(self) -> pd.DataFrame:
        frame = self.read().select_dtypes(exclude="datetime")
        text = frame.select_dtypes(exclude="number")
        return frame.astype(dict.fromkeys(text, "category"))

    @cached_property
    def inputs(self) -> pd.DataFrame:
        return self.frame.drop(columns=self.target or [])

    def fit(self, estimator: BaseEstimator) -> None:
        estimator.fit(self.inputs, self.frame.get(self.target))


def fit(problem: Problem) -> Calls:
    problem.is_fitted = True
    peer = partial(problem.fit, problem.peer)
    return partial(problem.fit, problem.ours), {problem.peer_name: peer}


def ask(method: str, problem: Problem) -> Calls:
    estimators = problem.ours, problem.peer
    if not problem.is_fitted:
        for estimator in estimators:
            problem.fit(estimator)
    rows = problem.inputs.sample(ASKED_ROWS, replace=True, random_state=0)
    ours, peer = (partial(getattr(estimator, method), rows) for estimator in estimators)
    return ours, {problem.peer_name: peer}


def regression(name: str, read: Callable[[], pd.DataFrame], target: str) -> Problem:
    return Problem(name, read, target, FlowRegressor(), HistGradientBoostingRegressor())


def classification(read: Callable[[], pd.DataFrame], target: str) -> Problem:
    return Problem("", read, target, FlowClassifier(), HistGradientBoostingClassifier())


def density(rows: int, columns: int) -> Problem:
    def read() -> pd.DataFrame:
        return pd.DataFrame(curved_rows(rows, columns).double().numpy())

    mixture = GaussianMixture(32, random_state=0)
    return Problem("", read, None, FlowDensity(), mixture, "A mixture of 32 normal laws")


TABLES = partial(orders, 500, 2), partial(orders, 10_000, 20)
REGRESSIONS = [regression("", read, "size_0") for read in TABLES]
CLASSIFICATIONS = [classification(read, "service") for read in TABLES]
DENSITIES = density(500, 3), density(10_000, 8)
PREDICT = f"`FlowRegressor.predict`, {ASKED_ROWS:,} rows"

CASES.add("`FlowRegressor.fit`", *REGRESSIONS)(fit)
CASES.add(PREDICT, *REGRESSIONS)(partial(ask, "predict"))
CASES.add("`FlowClassifier.fit`", *CLASSIFICATIONS)(fit)
CASES.add(f"`FlowClassifier.predict_proba`, {ASKED_ROWS:,} rows", *CLASSIFICATIONS)(
    partial(ask, "predict_proba")
)
CASES.add("`FlowDensity.fit`", *DENSITIES)(fit)
CASES.add(f"`FlowDensity.score_samples`, {ASKED_ROWS:,} rows", *DENSITIES)(
    partial(ask, "score_samples")
)


def real_cases(folder: Path) -> Cases:
    """The cases with targets on two tables of Rdatasets. Unlike the others, they were tuned on."""

    def real(name: str, target: str) -> Problem:
        [path] = folder.rglob(f"{name}.csv")
        read = partial(pd.read_csv, path, usecols=lambda column: column != "rownames")
        return regression(f"`{name}`, ", read, target)

    cases = Cases()
    cases.add("`FlowRegressor.fit`", real("ames", "Sale_Price"), most_seconds=7)(fit)
    cases.add(PREDICT, real("CPS1988", "wage"), most_seconds=0.15)(partial(ask, "predict"))
    return cases
