"""Scores of generated rows against held-out real ones."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors


def as_numbers(frame: pd.DataFrame, real: pd.DataFrame) -> pd.DataFrame:
    """Times as seconds, and text as categories with the real frame's levels."""
    columns = {}
    for name, cells in frame.items():
        if real[name].dtype.kind == "M":
            columns[name] = (cells - pd.Timestamp(0, tz=cells.dt.tz)).dt.total_seconds()
        elif real[name].dtype.kind in "if":
            columns[name] = cells.astype(float)
        else:
            columns[name] = cells.astype(pd.CategoricalDtype(sorted(real[name].unique())))
    return pd.DataFrame(columns)


def detection_auc(generated: pd.DataFrame, test: pd.DataFrame) -> float:
    """How well boosted trees tell them apart, in three folds. 0.5 is best."""
    rows = pd.concat([test, generated[: len(test)]])
    folds, labels = (
        StratifiedKFold(3, shuffle=True, random_state=0),
        np.arange(len(rows)) < len(test),
    )
    classifier = HistGradientBoostingClassifier(random_state=0)
    return cross_val_score(classifier, rows, labels, cv=folds, scoring="roc_auc").mean()


def invalid_share(generated: pd.DataFrame, real: pd.DataFrame) -> float:
    """Rows with a new kind of hole, a new sign, or more decimals than the real column has."""
    bad = (generated.isna() & real.notna().all()).any(axis=1)
    for name, cells in real.select_dtypes("number").items():
        decimals = next(d for d in range(16) if np.allclose(cells, cells.round(d), 0, 1e-9, True))
        own = generated[name]
        bad |= ((own - own.round(decimals)).abs() > 1e-9) | ((own < 0) & (cells.min() >= 0))
    return bad.mean()


def distance_ratio(generated: pd.DataFrame, test: pd.DataFrame, train: pd.DataFrame) -> float:
    """The median distance to the nearest training row, over that of held-out rows."""
    numeric = train.select_dtypes("number")

    def points(frame: pd.DataFrame) -> np.ndarray:
        scaled = (frame[numeric.columns] - numeric.mean()) / numeric.std()
        return pd.get_dummies(frame.assign(**scaled.fillna(0))).to_numpy(float)

    nearest = NearestNeighbors(n_neighbors=1).fit(points(train))
    ours, theirs = (np.median(nearest.kneighbors(points(x[:3000]))[0]) for x in (generated, test))
    return ours / theirs


def prediction_score(train: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    """The R squared on the test rows of boosted trees for the target."""
    train, test = train.dropna(subset=target), test.dropna(subset=target)
    model = HistGradientBoostingRegressor(random_state=0).fit(
        train.drop(columns=target), train[target]
    )
    return model.score(test.drop(columns=target), test[target])
