"""scikit-learn estimators: of a density, and of a number or a class given other columns.

``FlowDensity`` wraps ``triflow.fit``. The regressor and the classifier wrap ``fit_table``, with y
as the table's one column and X as its context. All three compute in float64, so that a row's result
does not depend on the rows beside it, as scikit-learn's checks demand.
"""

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

from triflow import checks
from triflow.cdfs import CDF
from triflow.checks import Data, Parents
from triflow.flow import Conditional
from triflow.flow.construction.config import Supports
from triflow.rows import FEWEST_ROWS
from triflow.tables import Number, dtypes, fit_table
from triflow.training import Options, fit


class FlowDensity(DensityMixin, BaseEstimator):
    """A flow with the methods of ``GaussianMixture``. The parameters are those of ``triflow.fit``.

    Attributes:
        flow_: The fitted ``TriangularFlow``.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(50, 2))
        >>> FlowDensity(steps=1).fit(X).score_samples(X[:3]).shape
        (3,)
    """

    def __init__(
        self,
        *,
        objective: str = "adversarial",
        steps: int | None = None,
        learning_rate: float = Options.learning_rate,
        hidden_features: Sequence[int] | None = None,
        frequencies: int | None = None,
        cdf: CDF | None = None,
        supports: Supports = None,
        order: Sequence[int] | str | None = None,
        parents: Parents = None,
        random_state: Any = 0,
    ) -> None:
        self.objective = objective
        self.steps = steps
        self.learning_rate = learning_rate
        self.hidden_features = hidden_features
        self.frequencies = frequencies
        self.cdf = cdf
        self.supports = supports
        self.order = order
        self.parents = parents
        self.random_state = random_state

    def fit(self, X: Data, y: None = None, sample_weight: Any = None) -> "FlowDensity":
        """Fit the rows ``(n, d)``. Only the ratios of their weights matter."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=FEWEST_ROWS)
        if hasattr(self, "feature_names_in_"):
            X = pd.DataFrame(X, columns=self.feature_names_in_)
        self.flow_ = fit(X, **_fit_options(self, sample_weight, X)).double()
        checks.check_finished(self.flow_.history)
        return self

    @torch.no_grad()
    def score_samples(self, X: Data) -> np.ndarray:
        """The log density ``(n,)`` of the rows ``(n, d)``."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        return self.flow_.log_prob(X).numpy()

    def score(self, X: Data, y: None = None, sample_weight: Any = None) -> float:
        """The mean log density of the rows."""
        scores = self.score_samples(X)
        weights = _weights(sample_weight, scores, fewest=1)
        if weights is not None:  # A row of weight 0 may score -inf, and 0 * -inf is NaN.
            scores = np.where(weights > 0, scores, 0)
        return float(np.average(scores, weights=weights))

    def sample(self, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """Draws ``(n_samples, d)``."""
        check_is_fitted(self)
        generator = torch.Generator().manual_seed(_seed(random_state))
        return self.flow_.sample(n_samples, generator=generator).numpy()


class _Predictor(BaseEstimator):
    """What the regressor and the classifier share: a table model of y, given X."""

    def __init__(
        self,
        *,
        objective: str = "adversarial",
        steps: int | None = None,
        learning_rate: float = Options.learning_rate,
        hidden_features: Sequence[int] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.objective = objective
        self.steps = steps
        self.learning_rate = learning_rate
        self.hidden_features = hidden_features
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(
        self, context: pd.DataFrame, y: np.ndarray, kind: Any, sample_weight: Any, groups: Any
    ) -> None:
        """Set ``model_``, in which y is a column of this kind."""
        check_consistent_length(context, y)
        # Numeric columns are declared continuous, so that none is taken for a key or a date.
        kinds = {name: "continuous" for name, cells in context.items() if _is_number(cells.dtype)}
        target = "y"
        while target in context:
            target += "_"
        model = fit_table(
            pd.DataFrame({target: y}),
            context=context,
            groups=groups,
            kinds={**kinds, target: kind},
            **_fit_options(self, sample_weight, y),
        )
        checks.check_finished(model.history)
        # scikit-learn expects a prediction for any row, even with an unseen category.
        assert model.context_codec
        model.context_codec = replace(model.context_codec, lenient=True)
        model.flow.double()
        self.model_ = model

    def _law(self, X: Any) -> Conditional:
        """The law of y in each row."""
        check_is_fitted(self)
        [target] = self.model_.schema.columns
        return self.model_.conditional(target, context=self._context(X, reset=False))

    @dtypes.takes_frames
    def _context(self, X: Any, reset: bool) -> pd.DataFrame:
        """X as a checked frame. With ``reset``, its names become those that later X must have."""
        has_other_types = isinstance(X, pd.DataFrame) and not all(map(_is_number, X.dtypes))
        X = validate_data(
            self,
            X,
            reset=reset,
            skip_check_array=has_other_types,
            dtype=np.float64,
            ensure_all_finite="allow-nan",
            ensure_min_samples=FEWEST_ROWS if reset else 1,
        )
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        return pd.DataFrame(X).reset_index(drop=True).set_axis(names, axis=1)

    def _target(self, y: Any, dtype: Any) -> np.ndarray:
        """y as a checked array ``(n,)``. The error's wording is what scikit-learn looks for."""
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        return column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)


class FlowRegressor(RegressorMixin, _Predictor):
    """Predicts the whole law of a number. The parameters are those of ``triflow.fit_table``.

    X may be a frame with categories and missing values.

    Attributes:
        model_: The fitted ``TableModel`` of y, with X as its context.

    Examples:
        >>> X, y = np.random.default_rng(0).normal(size=(50, 2)), np.linspace(0, 1, 50)
        >>> FlowRegressor(steps=1).fit(X, y).predict(X[:3]).shape
        (3,)
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "FlowRegressor":
        """Fit y given X. Only the weights' ratios matter. ``groups`` are labels, or False."""
        context = self._context(X, reset=True)
        self._fit(context, self._target(y, np.float64), Number(), sample_weight, groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The mean ``(n,)`` of y in each row."""
        return self._law(X).mean().numpy()

    def predict_law(self, X: Any) -> Conditional:
        """Each row's law, for its quantiles, intervals and density."""
        return self._law(X)


class FlowClassifier(ClassifierMixin, _Predictor):
    """Predicts the probability of each class. The parameters are those of ``triflow.fit_table``.

    X may be a frame with categories and missing values.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``.
        model_: The fitted ``TableModel`` of a label's index in ``classes_``, given X.

    Examples:
        >>> X, y = np.random.default_rng(0).normal(size=(50, 2)), ["no", "yes"] * 25
        >>> FlowClassifier(steps=1).fit(X, y).predict_proba(X[:3]).shape
        (3, 2)
    """

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "FlowClassifier":
        """Fit y given X. Only the weights' ratios matter. ``groups`` are labels, or False."""
        context = self._context(X, reset=True)
        y = self._target(y, None)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._fit(context, codes, "category", sample_weight, groups)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities ``(n, classes)`` of the classes in each row."""
        probabilities = self._law(X).probabilities()
        # The model lacks a class whose rows all had weight zero.
        of_all_classes = probabilities.reindex(columns=range(self.classes_.size), fill_value=0)
        return of_all_classes.to_numpy(copy=True)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class ``(n,)`` of each row."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]


def _is_number(dtype: Any) -> bool:
    return dtype.kind in "iuf"


def _fit_options(estimator: BaseEstimator, sample_weight: Any, rows: Any) -> dict[str, Any]:
    """An estimator's parameters as the keywords of a quiet fit in this process alone."""
    options = estimator.get_params(deep=False)
    seed = _seed(options.pop("random_state"))
    weights = _weights(sample_weight, rows)
    return {**options, "seed": seed, "weights": weights, "progress": False, "distributed": False}


def _weights(sample_weight: Any, rows: Any, fewest: int = FEWEST_ROWS) -> np.ndarray | None:
    """A weight for each of the rows, of which at least ``fewest`` are not zero."""
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    shape = (len(rows),)
    if weights.shape != shape:
        raise ValueError(f"sample_weight must have the shape {shape}, not {weights.shape}")
    if (count := np.count_nonzero(weights)) < fewest:
        raise ValueError(
            f"sample_weight is zero in all but {count} rows; {fewest} are needed, of any class or "
            "value"
        )
    return weights


def _seed(random_state: Any) -> int:
    return int(check_random_state(random_state).randint(2**31 - 1))
