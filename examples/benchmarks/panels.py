"""Synthetic careers of baseball players, beside the real ones of other players.

python examples/benchmarks/panels.py DATA/series
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

import triflow

KEY, TIME = "playerID", "yearID"
LONG_CAREER = 3  # Shorter careers can be equal by chance.


def statistics(frame: pd.DataFrame) -> list[str]:
    before = frame.groupby(KEY).shift().dropna(subset=TIME)
    now = frame.loc[before.index]
    return [
        f"{len(frame) / frame[KEY].nunique():.2f}",
        f"{(now[TIME] < before[TIME]).mean():.1%}",
        f"{(now.teamID == before.teamID).mean():.1%}",
        f"{now.G.corr(before.G):.3f}",
    ]


def careers(frame: pd.DataFrame, codes: dict[str, pd.Index]) -> pd.DataFrame:
    """Describe each career by each column's ends, moments, changes and distinct values."""
    numbers = frame.assign(
        **{name: levels.get_indexer(frame[name]) for name, levels in codes.items()}
    )
    players = numbers.astype(float).groupby(KEY)
    changes = players.diff().abs()
    summaries = [
        players.agg(["first", "last", "mean", "std", "min", "max", "nunique", "count"]),
        changes.groupby(frame[KEY]).agg(["mean", "max"]),
        (changes == 0).groupby(frame[KEY]).mean(),
    ]
    return pd.DataFrame(np.hstack(summaries))


def classifier_auc(real: pd.DataFrame, other: pd.DataFrame) -> float:
    codes = {name: real[name].value_counts().index for name in real.select_dtypes(exclude="number")}
    pair = [careers(frame, codes) for frame in (real, other)]
    x = pd.concat(pair)
    labels = np.repeat([0, 1], [*map(len, pair)])
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    trees = HistGradientBoostingClassifier(random_state=0)
    return cross_val_score(
        trees, x.loc[:, x.nunique() > 1], labels, cv=folds, scoring="roc_auc"
    ).mean()


def copies(training: pd.DataFrame, other: pd.DataFrame) -> int:
    """Count the long careers whose seasons all equal those of a training career."""

    def fingerprints(frame: pd.DataFrame) -> pd.Series:
        seasons = frame[[TIME, "teamID", "POS", "G"]].astype(str).agg(" ".join, axis=1)
        by_player = seasons.groupby(frame[KEY])
        return by_player.agg("|".join)[by_player.size() >= LONG_CAREER]

    return int(fingerprints(other).isin(fingerprints(training)).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    training, test = (
        pd.read_csv(options.data / f"baseball_{part}.csv.gz") for part in ("train", "test")
    )
    start = time.process_time()
    model = triflow.fit_series(
        training, time=TIME, groups=KEY, steps=options.steps, seed=options.seed, progress=False
    )
    fitted = time.process_time()
    sample = model.sample(test[KEY].nunique(), seed=options.seed)
    print(
        f"{model}\nCPU s: {fitted - start:.0f} to fit, {time.process_time() - fitted:.1f} to draw"
    )

    titles = "Rows a player", "Steps back", "Same team", "Correlation of games", "AUC", "Copies"
    print_header("", *titles)
    print_row(
        "Training players", *statistics(training), f"{classifier_auc(test, training):.3f}", ""
    )
    print_row("Test players", *statistics(test), "", copies(training, test))
    print_row(
        "triflow",
        *statistics(sample),
        f"{classifier_auc(test, sample):.3f}",
        copies(training, sample),
    )


if __name__ == "__main__":
    main()
