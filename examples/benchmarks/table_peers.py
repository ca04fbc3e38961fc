"""The table generators that triflow is measured against. Each gives as many rows as it got."""

import tempfile

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

LEAF_ROWS = 5  # synthpop's default
ARGN_MINUTES = 4


def with_cart(train: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Sequential CART, as in synthpop (Nowok, Raab and Dibben 2016).

    Each column gets a tree on the earlier ones, and a new row takes the value of a random real row
    in its leaf. For a number, a first tree decides whether it is missing.
    """
    rng, rows, drawn = np.random.default_rng(seed), np.arange(len(train)), {}
    real = new = np.zeros((len(train), 1), dtype=np.float32)

    def donors(tree: type, target: np.ndarray, among: np.ndarray, takers: np.ndarray) -> np.ndarray:
        fitted = tree(min_samples_leaf=LEAF_ROWS, random_state=seed).fit(real[among], target[among])
        leaves, wanted = fitted.apply(real[among]), fitted.apply(new[takers])
        order = leaves.argsort()
        first, stop = (leaves[order].searchsorted(wanted, side) for side in ("left", "right"))
        return among[order[rng.integers(first, stop)]]

    for name, cells in train.items():
        if cells.dtype.kind in "ifM":
            spread = cells.max() - cells.min()
            numbers = (cells - cells.min()) / spread if spread else cells.where(cells.isna(), 0)
            values, missing = numbers.to_numpy(float), cells.isna().to_numpy()
            chosen = donors(DecisionTreeClassifier, missing, rows, rows)
            present = ~missing[chosen]
            chosen[present] = donors(DecisionTreeRegressor, values, rows[~missing], present)
            features = np.nan_to_num(values, nan=-1)[:, None]
        else:
            codes = pd.factorize(cells, use_na_sentinel=False)[0]
            chosen = donors(DecisionTreeClassifier, codes, rows, rows)
            features = np.eye(codes.max() + 1)[codes]
        drawn[name] = cells.array[chosen]
        real, new = (
            np.hstack(pair, dtype=np.float32)
            for pair in ((real, features), (new, features[chosen]))
        )
    return pd.DataFrame(drawn)


def with_argn(train: pd.DataFrame, seed: int) -> pd.DataFrame:
    """MOSTLY AI's TabularARGN (Tiwald et al. 2025), in one fixed order, and with a time limit."""
    from mostlyai.engine import TabularARGN

    with tempfile.TemporaryDirectory() as folder:
        model = TabularARGN(
            max_training_time=ARGN_MINUTES,
            enable_flexible_generation=False,
            workspace_dir=folder,
            random_state=seed,
            verbose=0,
        )
        rows = model.fit(train.reset_index(drop=True)).sample(n_samples=len(train))
    return rows.replace("_RARE_", "(other)")
