"""scikit-learn estimators: of a density, and of a number or a class given other columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, DensityMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from triflow.cdfs import CDF
from triflow.checks import Data, Parents
from triflow.flow import Conditional
from triflow.flow.config import Supports
from triflow.rows import FEWEST_ROWS
from triflow.tables import Number, fit_table
from triflow.tables.schema import dtypes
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

    def fit(self, X: Data, y: None = None, sample_weight: Any = None) -> "FlowDensity":
        """Fit the rows ``(n, d)``. Only the ratios of their weights matter."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        options = self.get_params(deep=False)
        if hasattr(self, "feature_names_in_"):
            X = pd.DataFrame(X, columns=self.feature_names_in_)
        seed = _seed(options.pop("random_state"))
        options["weights"] = _weights(sample_weight, X)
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

    def score(self, X: Data, y: None = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        scores = self.score_samples(X)
        weights = _weights(sample_weight, scores, fewest=1)
        if weights is None:
            return float(scores.mean())
        counted = weights > 0  # A row that does not count may have -inf.
        return float(np.average(scores[counted], weights=weights[counted]))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws ``(n_samples, d)``."""
        check_is_fitted(self)
        generator = torch.Generator().manual_seed(_seed(random_state))
        return self.flow_.sample(n_samples, generator=generator).numpy()


class _Predictor(BaseEstimator):
    def __init__(
        self,
        *,
        objective: str = "adversarial",
        steps: int | None = None,
        learning_rate: float = LEARNING_RATE,
        hidden_features: Sequence[int] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.objective, self.steps, self.learning_rate = objective, steps, learning_rate
        self.hidden_features, self.random_state = hidden_features, random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(
        self, context: pd.DataFrame, y: np.ndarray, kind: Any, sample_weight: Any, groups: Any
    ) -> None:
        check_consistent_length(context, y)
        options = self.get_params(deep=False)
        seed = _seed(options.pop("random_state"))
        # A number is a feature, even where it looks like a key or a date.
        kinds = {name: "continuous" for name, own in context.items() if own.dtype.kind in "iuf"}
        name = "y" + "_" * max(len(str(own)) for own in context) * ("y" in context)
        model = fit_table(
            pd.DataFrame({name: y}),
            seed,
            False,
            context=context,
            weights=_weights(sample_weight, y),
            groups=groups,
            kinds=kinds | {name: kind},
            distributed=False,
            **options,
        )
        if model.history and model.history.interrupted:  # or a search would go on
            raise KeyboardInterrupt
        assert model.context_codec
        model.context_codec = replace(model.context_codec, lenient=True)
        model.flow.double()  # so that a row's result does not depend on the rows beside it
        self.model_ = model

    def _law(self, X: Any) -> Conditional:
        check_is_fitted(self)
        context = self._context(X, reset=False)
        return self.model_.conditional(next(iter(self.model_.schema.columns)), context=context)

    @dtypes.takes_frames
    def _context(self, X: Any, reset: bool) -> pd.DataFrame:
        mixed = isinstance(X, pd.DataFrame) and any(own.kind not in "iuf" for own in X.dtypes)
        rules = {
            "ensure_all_finite": "allow-nan",
            "ensure_min_samples": FEWEST_ROWS if reset else 1,
        }
        X = validate_data(self, X, reset=reset, skip_check_array=mixed, dtype=np.float64, **rules)
        frame = pd.DataFrame(X).reset_index(drop=True)
        return frame.set_axis(getattr(self, "feature_names_in_", range(frame.shape[1])), axis=1)

    def _target(self, y: Any, dtype: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)


class FlowRegressor(RegressorMixin, _Predictor):
    """Predicts the whole law of a number. The parameters are those of ``triflow.fit_table``.

    X may be a frame with categories and holes.

    Attributes:
        model_: The fitted ``TableModel`` of y, with X as its context.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "FlowRegressor":
        """Fit y given X. Only the weights' ratios matter. ``groups`` are labels, or False."""
        context = self._context(X, reset=True)
        self._fit(context, self._target(y, np.float64), Number(), sample_weight, groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Each row's mean."""
        return self._law(X).mean().numpy()

    def predict_law(self, X: Any) -> Conditional:
        """Each row's law, for its quantiles, intervals and density."""
        return self._law(X)


class FlowClassifier(ClassifierMixin, _Predictor):
    """Predicts the chance of each class. The parameters are those of ``triflow.fit_table``.

    X may be a frame with categories and holes.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``.
        model_: The fitted ``TableModel`` of their places in that order, with X as its context.
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "FlowClassifier":
        """Fit y given X. Only the weights' ratios matter. ``groups`` are labels, or False."""
        context, y = self._context(X, reset=True), self._target(y, None)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._fit(context, codes, "category", sample_weight, groups)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(n, classes)``."""
        chances = self._law(X).probabilities()
        # The model lacks a class whose rows all had weight zero.
        return chances.reindex(columns=range(len(self.classes_)), fill_value=0).to_numpy(copy=True)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class."""
        places = self.predict_proba(X).argmax(1)
        return self.classes_[places]


def _weights(sample_weight: Any, rows: Any, fewest: int = FEWEST_ROWS) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (len(rows),):
        raise ValueError(f"sample_weight must have the shape {(len(rows),)}, not {weights.shape}")
    if (count := np.count_nonzero(weights)) < fewest:
        raise ValueError(
            f"sample_weight is zero in all but {count} rows; {fewest} are needed, of any class or "
            "value"
        )
    return weights


def _seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
