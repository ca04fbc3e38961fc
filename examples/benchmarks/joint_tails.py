"""Whether extremes come together as often as they should, beside a parametric vine copula.

python examples/benchmarks/joint_tails.py
"""

import argparse
import multiprocessing
from collections.abc import Callable
from itertools import combinations

import numpy as np
import pandas as pd
import pyvinecopulib as pv
import torch
from common import print_header, print_row
from scipy import stats

import triflow

ROWS, CHANCE = 2000, 1e-4
CORRELATION, FREEDOM, CLAYTON_THETA, GUMBEL_THETA = 0.6, 3, 1.4, 1.7
MODELS = ["flow", "table", "vine"]
Copula = Callable[[np.random.Generator, int, int], np.ndarray]


def normal(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    shared, apart = rng.standard_normal((rows, 1)), rng.standard_normal((rows, columns))
    return CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * apart


def student(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return normal(rng, rows, columns) / np.sqrt(rng.chisquare(FREEDOM, (rows, 1)) / FREEDOM)


def clayton(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Draw as Marshall and Olkin (1988) do. The margins are normal."""
    ratios = rng.exponential(size=(rows, columns)) / rng.gamma(1 / CLAYTON_THETA, size=(rows, 1))
    return stats.norm.ppf((1 + ratios) ** (-1 / CLAYTON_THETA))


def gumbel(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """The margins are Gumbel's. All is mirrored, so that the low values come together."""
    alpha = 1 / GUMBEL_THETA
    scale = np.cos(np.pi * alpha / 2) ** GUMBEL_THETA
    frailty = stats.levy_stable.rvs(alpha, 1, 0, scale, (rows, 1), random_state=rng)
    return alpha * np.log(rng.exponential(size=(rows, columns)) / frailty)


COPULAS: dict[str, Copula] = {law.__name__: law for law in (student, clayton, gumbel, normal)}


def together(rows: np.ndarray) -> np.ndarray:
    """For each pair of columns, the chance that both are below their quantile, if one is."""
    is_low = rows < np.quantile(rows, CHANCE, axis=0)
    is_low = is_low[is_low.any(1)]
    return np.array([(a & b).sum() / a.sum() for a, b in combinations(is_low.T, 2)])


def estimate(options: argparse.Namespace, name: str, columns: int, model: str, seed: int) -> list:
    rng, quiet = np.random.default_rng(seed), {"progress": False, "steps": options.steps}
    x = COPULAS[name](rng, options.draws if model == "truth" else ROWS, columns)
    if model == "flow":
        generator = torch.Generator().manual_seed(0)
        x = triflow.fit(x, seed=seed, **quiet).sample(options.draws, generator=generator).numpy()
    elif model == "table":
        frame = pd.DataFrame(x.round(3)).add_prefix("x")
        x = triflow.fit_table(frame, seed=seed, **quiet).sample(options.draws, seed=0).to_numpy()
    elif model == "vine":
        controls = pv.FitControlsVinecop(family_set=pv.families.itau)
        vine = pv.Vinecop.from_data(pv.to_pseudo_obs(x), controls=controls)
        x = vine.sample(options.draws, seeds=[seed])
    return together(x).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copulas", nargs="+", default=list(COPULAS), choices=list(COPULAS))
    parser.add_argument("--columns", type=int, nargs="+", default=[2, 5])
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--first-seed", type=int, default=100, help="lower ones served for tuning")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--draws", type=int, default=3 * 10**6)
    parser.add_argument("--steps", type=int, help="a budget in place of the default")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print_header("Copula", "Columns", "Truth", *(f"{model} (worst)" for model in options.models))
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:

        def chances(name: str, columns: int, model: str) -> np.ndarray:
            cases = [(options, name, columns, model, seed) for seed in seeds]
            return np.array(pool.starmap(estimate, cases, 1)).mean(1)

        for name in options.copulas:
            truth = chances(name, max(options.columns), "truth").mean()
            for columns in options.columns:
                found = [chances(name, columns, model) for model in options.models]
                cells = [f"{f.mean():.2f} ({f[abs(f - truth).argmax()]:.2f})" for f in found]
                print_row(name, columns, f"{truth:.2f}", *cells)


if __name__ == "__main__":
    main()
