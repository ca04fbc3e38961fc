"""Censored lifetimes beside Cox's model. It needs SurvivalEVAL 0.6.3 and lifelines.

python examples/benchmarks/survival.py DATA/survival
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from lifelines import CoxPHFitter
from SurvivalEVAL import SurvivalEvaluator

import triflow

SETS = ["dialysis", "rott2", "colon", "whas500", "metabric"]
OUTCOME = ["time", "event"]
# Each gives the test rows' survival curves (rows, times).
Method = Callable[[pd.DataFrame, pd.DataFrame, np.ndarray], np.ndarray]


def as_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """Indicators for the categories, and the median for a missing number."""
    categories = [name for name in frame if name.startswith("fac_")]
    frame = pd.get_dummies(frame, columns=categories, drop_first=True, dtype=float)
    return frame.fillna(frame.median())


def with_flow(train: pd.DataFrame, test: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    seen = triflow.Observed.censored(train.time, train.event)
    flow = triflow.fit(seen, train.drop(columns=OUTCOME), progress=False)
    law = flow.conditional("time", context=test.drop(columns=OUTCOME))
    return 1 - law.cdf(times[:, None]).T.numpy()


def with_cox(train: pd.DataFrame, test: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    model = CoxPHFitter(penalizer=0.01).fit(train.loc[:, train.std() > 0], *OUTCOME)
    return model.predict_survival_function(test, times).to_numpy().T


def splits(folder: Path, name: str, seeds: range) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
    """SurvSet's tables train on 70% of their shuffled rows. The others have five folds."""
    if (path := folder / f"{name}.csv.gz").exists():
        frame = as_numbers(pd.read_csv(path))
        for seed in seeds:
            shuffled, count = frame.sample(frac=1, random_state=seed), int(0.7 * len(frame))
            yield shuffled[:count], shuffled[count:]
        return
    with np.load(folder / f"{name}.npz") as arrays:
        frame = pd.DataFrame(arrays["x"]).add_prefix("x").assign(**{n: arrays[n] for n in OUTCOME})
    folds = np.random.default_rng(seeds.start).permutation(len(frame)) % 5
    yield from ((frame[folds != fold], frame[folds == fold]) for fold in range(5))


def scores(method: Method, train: pd.DataFrame, test: pd.DataFrame, points: int) -> list[float]:
    """The concordance of the predicted medians, the integrated Brier score, and the seconds."""
    times = np.unique(train.time.quantile(np.linspace(0, 1, 300), "nearest"))
    times, start = times[times > 0].astype(float), time.process_time()
    curves = method(train, test, times)
    seconds = time.process_time() - start
    outcomes = (rows[name].to_numpy() for rows in (test, train) for name in OUTCOME)
    judge = SurvivalEvaluator(curves, times, *outcomes)
    return [judge.concordance(ties="Risk")[0], judge.integrated_brier_score(points), seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the survival sets")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 10], help="from, and before")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print_header("Concordance / Brier (s)", "triflow", "Cox")
    for name in options.sets:
        pairs = [*splits(options.data, name, range(*options.seeds))]
        points = 10 if (options.data / f"{name}.csv.gz").exists() else 100
        by_method = ([scores(m, *pair, points) for pair in pairs] for m in (with_flow, with_cox))
        means = (np.mean(results, 0) for results in by_method)
        print_row(name, *("{:.3f} / {:.3f} ({:.1f})".format(*mean) for mean in means))


if __name__ == "__main__":
    main()
