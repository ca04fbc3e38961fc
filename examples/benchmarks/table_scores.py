"""Scores of generated rows against real ones."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

RARE, POOL = 5, "(other)"


def as_numbers(frame: pd.DataFrame, train: pd.DataFrame) -> pd.DataFrame:
    """Times as seconds, and text as categories. Rare ones are pooled, as for a release of data."""
    columns = {}
    for name, cells in frame.items():
        if train[name].dtype.kind == "M":
            columns[name] = (cells - pd.Timestamp(0, tz=cells.dt.tz)).dt.total_seconds()
        elif train[name].dtype.kind in "if":
            columns[name] = cells.astype(float)
        else:
            counts = train[name].astype(str).value_counts()
            levels, text = sorted(counts.index[counts >= RARE]), cells.astype(str)
            pooled = text.where(text.isin(levels), POOL).where(cells.notna(), "(missing)")
            columns[name] = pooled.astype(pd.CategoricalDtype([*levels, POOL, "(missing)"]))
    return pd.DataFrame(columns).reset_index(drop=True)


def detection_aucs(generated: pd.DataFrame, real: pd.DataFrame, classifier: object) -> np.ndarray:
    """How well it tells as many rows of each apart, in each of three folds. 0.5 is best."""
    rows = pd.concat([real, generated[: len(real)]])
    folds, labels = (
        StratifiedKFold(3, shuffle=True, random_state=0),
        np.arange(len(rows)) < len(real),
    )
    return cross_val_score(classifier, rows, labels, cv=folds, scoring="roc_auc")


def detection_auc(generated: pd.DataFrame, test: pd.DataFrame) -> float:
    """That of boosted trees, as a mean over as many runs of the generated rows as there are."""
    starts = range(0, len(generated) - len(test) + 1, len(test))
    trees = HistGradientBoostingClassifier(random_state=0)
    return np.mean([detection_aucs(generated[start:], test, trees) for start in starts])


def nearer_share(generated: pd.DataFrame, test: pd.DataFrame, train: pd.DataFrame) -> float:
    """The share of rows nearer to a training row than to any of as many held-out ones."""
    numeric, count = train.select_dtypes("number"), min(len(test), len(train), 10_000)

    def points(frame: pd.DataFrame) -> np.ndarray:
        scaled = (frame[numeric.columns] - numeric.mean()) / numeric.std()
        return pd.get_dummies(
            frame.assign(**scaled.replace([-np.inf, np.inf], np.nan).fillna(0))
        ).to_numpy(float)

    to_train, to_test = (
        NearestNeighbors(n_neighbors=1).fit(points(real)).kneighbors(points(generated[:5000]))[0]
        for real in (train.sample(count, random_state=0), test.sample(count, random_state=0))
    )
    return np.where(np.isclose(to_train, to_test), 0.5, to_train < to_test).mean()


def prediction_score(train: pd.DataFrame, test: pd.DataFrame, target: str) -> float:
    """Boosted trees' R squared on the test rows, or their AUC if the target has two classes."""
    train, test = train.dropna(subset=target), test.dropna(subset=target)
    x, y = test.drop(columns=target), test[target]
    if y.dtype != "category":
        model = HistGradientBoostingRegressor(random_state=0)
        return model.fit(train.drop(columns=target), train[target]).score(x, y)
    model = HistGradientBoostingClassifier(random_state=0)
    model.fit(train.drop(columns=target), train[target] == y[0])
    return roc_auc_score(y == y[0], model.predict_proba(x)[:, 1])
