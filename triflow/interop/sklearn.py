"""A scikit-learn density estimator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from triflow.cdfs import CDF
from triflow.checks import Data, Parents
from triflow.flow.config import Supports
from triflow.rows import FEWEST_ROWS
from triflow.training import fit
from triflow.training.recipe import LEARNING_RATE


class FlowDensity(DensityMixin, BaseEstimator):
    """A flow with the methods of ``GaussianMixture``. The parameters are those of ``triflow.fit``.

    Attributes:
        flow_: The fitted ``TriangularFlow``.
    """

    def __init__(
        self,
        *,
        objective: str = "adversarial",
        steps: int | None = None,
        learning_rate: float = LEARNING_RATE,
        hidden_features: Sequence[int] | None = None,
        frequencies: int | None = None,
        cdf: CDF | None = None,
        supports: Supports = None,
        order: Sequence[int] | str | None = None,
        parents: Parents = None,
        random_state: Any = 0,
    ) -> None:
        self.objective, self.steps, self.learning_rate = objective, steps, learning_rate
        self.hidden_features, self.frequencies, self.cdf = hidden_features, frequencies, cdf
        self.supports, self.order, self.parents = supports, order, parents
        self.random_state = random_state

    def fit(self, X: Data, y: None = None) -> "FlowDensity":
        """Fit the rows ``(n, d)``."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        options = self.get_params(deep=False)
        if hasattr(self, "feature_names_in_"):
            X = pd.DataFrame(X, columns=self.feature_names_in_)
        seed = _seed(options.pop("random_state"))
        # In float64 a row's score does not depend on the rows that it is scored with.
        self.flow_ = fit(X, seed=seed, progress=False, distributed=False, **options).double()
        if self.flow_.history and self.flow_.history.interrupted:  # or a search would go on
            raise KeyboardInterrupt
        return self

    @torch.no_grad()
    def score_samples(self, X: Data) -> np.ndarray:
        """The log density of each row."""
        check_is_fitted(self)
        return self.flow_.log_prob(validate_data(self, X, dtype=np.float64, reset=False)).numpy()

    def score(self, X: Data, y: None = None) -> float:
        """The mean log density of the rows."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws ``(n_samples, d)``."""
        check_is_fitted(self)
        generator = torch.Generator().manual_seed(_seed(random_state))
        return self.flow_.sample(n_samples, generator=generator).numpy()


def _seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
