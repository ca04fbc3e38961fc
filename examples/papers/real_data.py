"""The joint game, the stage games, hybrid and likelihood on real data, at equal steps.

python examples/papers/real_data.py DATA/density
"""

import itertools
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy import stats
from shared import make_parser, mean_and_error, print_table, run_all
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from threadpoolctl import threadpool_limits

import triflow

# Each joint game takes whichever of these is best on the validation rows, for the first seed.
JOINT_SETTINGS = [
    {"loss": "minimax", "generator_pace": 0.03, "discriminator_pace": 0.25},
    {"loss": "minimax", "generator_pace": 0.1, "discriminator_pace": 0.25},
    {"loss": "non-saturating", "generator_pace": 0.03, "discriminator_pace": 0.1},
    {"loss": "non-saturating", "generator_pace": 0.01, "discriminator_pace": 0.25},
]
METHODS = {
    **{
        f"joint, {kind}": [{"schedule": triflow.Joint(kind, **each)} for each in JOINT_SETTINGS]
        for kind in ("mlp", "pair", "coupled")
    },
    "stage games": [{}],
    "stages, then joint": [{"schedule": ["batched", "joint"]}],
    "hybrid": [{"objective": "hybrid"}],
    "likelihood": [{"objective": "likelihood"}],
}
MEASURES = {"Test log-likelihood": ".2f", "Two-sample AUC": ".3f", "Seconds": ".0f"}


@torch.no_grad()
def measure(path: Path, method: str, setting: int, steps: int, seed: int) -> list[float]:
    """The three measures, and the validation score."""
    with np.load(path) as arrays:
        train, valid, test = arrays["train"], arrays["valid"], arrays["test"]
    options = METHODS[method][setting]
    start = time.process_time()
    flow = triflow.fit(train, validation=valid, steps=steps, seed=seed, progress=False, **options)
    seconds = time.process_time() - start
    fake = flow.sample(len(test), generator=torch.Generator().manual_seed(seed)).numpy()
    classifier = HistGradientBoostingClassifier(max_iter=60, random_state=0)
    with threadpool_limits(1):
        labels = np.repeat([1, 0], len(test))
        auc = cross_val_score(classifier, np.r_[test, fake], labels, scoring="roc_auc").mean()
    return [float(flow.log_prob(test).mean()), auc, seconds, flow.history.best_validation]


def main() -> None:
    parser = make_parser(__doc__, "real_data.png", seeds=3)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=["power_plant"])
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    paths, steps = [options.data / f"{name}.npz" for name in options.sets], options.steps
    entries = list(itertools.product(paths, METHODS))

    trials = [(p, m, setting, steps, 0) for p, m in entries for setting in range(len(METHODS[m]))]
    results = run_all(measure, trials, options.jobs)
    chosen = {
        (p, m): max(range(len(METHODS[m])), key=lambda each: results[p, m, each, steps, 0][-1])
        for p, m in entries
    }
    repeats = [(*e, chosen[e], steps, seed) for e in entries for seed in range(1, options.seeds)]
    results |= run_all(measure, repeats, options.jobs)

    figure = Figure(figsize=(10, 2.8 * len(paths)), layout="constrained")
    grid = figure.subplots(len(paths), len(MEASURES), sharey=True, squeeze=False)
    for panels, path in zip(grid, paths, strict=True):
        runs = np.array(
            [
                [results[path, m, chosen[path, m], steps, s][:-1] for s in range(options.seeds)]
                for m in METHODS
            ]
        ).transpose(0, 2, 1)
        print_table(
            [f"`{path.stem}`", *MEASURES, "Setting"],
            [
                [m, *map(mean_and_error, values, MEASURES.values()), chosen[path, m] + 1]
                for m, values in zip(METHODS, runs, strict=True)
            ],
        )
        for panel, name, values in zip(panels, MEASURES, runs.swapaxes(0, 1), strict=True):
            panel.errorbar(values.mean(1), list(METHODS), xerr=stats.sem(values, axis=1), fmt="o")
            panel.set_title(f"{path.stem}: {name}", fontsize=10)
            panel.grid(axis="y", alpha=0.3)
    grid[0, 0].invert_yaxis()
    figure.savefig(options.figure, dpi=100)


if __name__ == "__main__":
    main()
