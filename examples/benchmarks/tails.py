"""Far quantiles beside a generalised Pareto fit, and the spread of a million draws.

python examples/benchmarks/tails.py quantiles
python examples/benchmarks/tails.py spread DATA/tables
"""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from scipy import stats

import triflow
from triflow.supports import Positive

LAWS = {
    "normal": stats.norm(10, 2),
    "Weibull": stats.weibull_min(1.5),
    "gamma": stats.gamma(3),
    "lognormal": stats.lognorm(0.6),
    "Student t": stats.t(4),
    "Pareto": stats.pareto(3),
}
MODELS = ["flow", "flow, with supports", "table, rounded"]
CHANCE, ROWS = 1e-5, 3000


def dependent_columns(seed: int) -> pd.DataFrame:
    """A Gaussian copula with correlation 0.6 between neighbours. Each law takes each place."""
    names, places = np.roll(list(LAWS), seed), np.arange(len(LAWS))
    correlation = 0.6 ** abs(places[:, None] - places)
    u = stats.norm.cdf(
        np.random.default_rng(seed).multivariate_normal(0 * places, correlation, ROWS)
    )
    return pd.DataFrame(
        {name: LAWS[name].ppf(column) for name, column in zip(names.tolist(), u.T, strict=True)}
    )


def pareto_quantile(values: pd.Series) -> float:
    """From a maximum-likelihood fit to the top tenth."""
    threshold = values.quantile(0.9)
    shape, _, scale = stats.genpareto.fit(values[values > threshold] - threshold, floc=0)
    return threshold + stats.genpareto.isf(10 * CHANCE, shape, 0, scale)


def quantile_errors(options: argparse.Namespace, model: str, seed: int) -> list[float]:
    frame, quiet = (
        dependent_columns(seed),
        {"progress": False, "steps": options.steps, "seed": seed},
    )
    if model not in MODELS:
        found = frame.apply(pareto_quantile)
    elif model.startswith("table"):
        found = (
            triflow.fit_table(frame.round(2), **quiet)
            .sample(options.draws, seed=1)
            .quantile(1 - CHANCE)
        )
    else:
        positive = [name for name, law in LAWS.items() if law.support()[0] >= 0]
        supports = [Positive() if name in positive else triflow.supports.Real() for name in frame]
        flow = triflow.fit(frame, supports=supports if "supports" in model else None, **quiet)
        drawn = flow.sample(options.draws, generator=torch.Generator().manual_seed(1))
        found = pd.DataFrame(drawn.numpy(), columns=frame.columns).quantile(1 - CHANCE)
    return [np.log(found[name] / law.isf(CHANCE)) for name, law in LAWS.items()]


def largest_spread(options: argparse.Namespace, file: Path, model: str, seed: int) -> str:
    frame = pd.read_csv(file).select_dtypes("number").dropna(axis=1)
    frame = frame.sample(min(len(frame), options.rows), random_state=seed)
    quiet = {"progress": False, "steps": options.steps, "seed": seed}
    if model == "table":
        drawn = triflow.fit_table(frame, **quiet).sample(options.draws, seed=1)
    else:
        supports = [
            Positive() if positive else triflow.supports.Real() for positive in frame.min() > 0
        ]
        flow = triflow.fit(frame, supports=supports if "supports" in model else None, **quiet)
        rows = flow.sample(options.draws, generator=torch.Generator().manual_seed(1))
        drawn = pd.DataFrame(rows.numpy(), columns=frame.columns)
    ratios = drawn.std() / frame.std()
    return f"{ratios.max():.3g} ({ratios.idxmax()})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["quantiles", "spread"])
    parser.add_argument("data", type=Path, nargs="?", help="the folder with the CSV files")
    parser.add_argument("--sets", nargs="+", default=["*"])
    parser.add_argument("--models", nargs="+", type=int, default=[0, 1, 2], help=str(MODELS))
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--rows", type=int, default=3000, help="the most to take of a table")
    parser.add_argument("--draws", type=int, help="by default 3 million, or 1 for the spread")
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    options.draws = options.draws or (1 if options.what == "spread" else 3) * 10**6
    seeds, models = range(options.seeds), [MODELS[index] for index in options.models]
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        if options.what == "quantiles":
            print_header("Mean size of the log error", *LAWS, "All", "Bias")
            for model in ["generalised Pareto", *models]:
                errors = np.array(
                    pool.starmap(quantile_errors, [(options, model, s) for s in seeds], 1)
                )
                cells = [*abs(errors).mean(0), abs(errors).mean(), errors.mean()]
                print_row(model, *(f"{cell:.3f}" for cell in cells))
            return
        print_header("Table", "Model", *(f"Seed {seed}" for seed in seeds))
        for file in sorted(f for name in options.sets for f in options.data.glob(f"{name}.csv*")):
            for model in models:
                cases = [(options, file, model.removesuffix(", rounded"), seed) for seed in seeds]
                print_row(file.name, model, *pool.starmap(largest_spread, cases, 1))


if __name__ == "__main__":
    main()
