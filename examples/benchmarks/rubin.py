"""How often Rubin's 95% intervals hold the true means and regression coefficients.

python examples/benchmarks/rubin.py

Each set of rows gets holes that are missing at random, and is imputed 20 times. It is analysed by
least squares, and the results are pooled by Rubin's rules. The peer is a normal model, drawn by
data augmentation, as NORM and linear chained equations do it.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from scipy import special, stats

import triflow

COPIES = 20
COLUMNS = ["a", "b", "c", "y"]
# Each hidden column, with the column whose large values hide it.
HOLES = {"early": {0: 3}, "late": {3: 0}, "all": {0: 3, 1: 2, 2: 1, 3: 0}}
CURVATURES = {"linear": 0.0, "curved": 0.6}


def draw_rows(rows: int, curvature: float, rng: np.random.Generator) -> np.ndarray:
    a, b, c, error = rng.standard_normal((4, rows))
    b = 0.5 * a + 0.85 * b
    c = 0.3 * a - 0.4 * b + 0.9 * c
    y = 0.6 * a + 0.4 * b - 0.3 * c + curvature * a**2 + 0.7 * error
    return np.column_stack([a, b, c, y])


def truth(curvature: float) -> np.ndarray:
    """The four means, and the coefficients of y on a, b, c and the square of a."""
    return np.array([0, 0, 0, curvature, 0.6, 0.4, -0.3, curvature])


def with_holes(x: np.ndarray, holes: dict[int, int], rng: np.random.Generator) -> np.ndarray:
    """Hide cells by the value of another cell, which then stays seen.

    A lone column loses 40% of its cells. With holes in all, each row may lose a or y, and b or c.
    """
    chances = special.expit(stats.zscore(x) - 0.5)
    sides = rng.integers(2, size=len(x))
    hidden = np.zeros(x.shape, dtype=bool)
    for column, cause in holes.items():
        may_go = sides == (column < cause) if cause in holes else True
        hidden[:, column] = may_go & (rng.random(len(x)) < chances[:, cause])
    return np.where(hidden, np.nan, x)


def analyse(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The estimates of ``truth`` from complete rows, and their variances."""
    design, y = np.column_stack([np.ones(len(x)), x[:, :3], x[:, 0] ** 2]), x[:, 3]
    inverse = np.linalg.inv(design.T @ design)
    slopes = inverse @ design.T @ y
    noise = np.square(y - design @ slopes).sum() / (len(x) - len(slopes))
    variances = x.var(0, ddof=1) / len(x), noise * np.diag(inverse)[1:]
    return np.concatenate([x.mean(0), slopes[1:]]), np.concatenate(variances)


def pool(copies: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The pooled estimates, and half the widths of their intervals (Barnard and Rubin 1999)."""
    estimates, variances = map(np.array, zip(*map(analyse, copies), strict=True))
    between = (1 + 1 / len(copies)) * estimates.var(0, ddof=1)
    total = variances.mean(0) + between
    missing, complete = between / total, len(copies[0]) - 5
    observed = (complete + 1) / (complete + 3) * complete * (1 - missing)
    freedom = 1 / (missing**2 / (len(copies) - 1) + 1 / observed)
    return estimates.mean(0), stats.t.ppf(0.975, freedom) * np.sqrt(total)


def by_normal_model(x: np.ndarray, seed: int, steps: int | None) -> list[np.ndarray]:
    """Data augmentation (Schafer 1997), with a copy from every twentieth round."""
    rng, hidden, copies = np.random.default_rng(seed), np.isnan(x), []
    x = np.where(hidden, np.nanmean(x, 0), x)
    for _ in range(20 * (COPIES + 1)):
        covariance = stats.invwishart.rvs(len(x) - 1, len(x) * np.cov(x.T), random_state=rng)
        mean = rng.multivariate_normal(x.mean(0), covariance / len(x))
        for column, precisions in enumerate(np.linalg.inv(covariance)):
            rows, variance = hidden[:, column], 1 / precisions[column]
            noise = np.sqrt(variance) * rng.standard_normal(rows.sum())
            x[rows, column] += noise - variance * (x[rows] - mean) @ precisions
        copies.append(x.copy())
    return copies[39::20]


def by_table(x: np.ndarray, seed: int, steps: int | None) -> list[np.ndarray]:
    frame = pd.DataFrame(x, columns=COLUMNS)
    model = triflow.fit_table(frame, seed=seed, steps=steps, progress=False)
    return [copy.to_numpy() for copy in model.impute(frame, n=COPIES, seed=seed)]


def by_flow(x: np.ndarray, seed: int, steps: int | None) -> list[np.ndarray]:
    flow = triflow.fit(triflow.Observed(x), seed=seed, steps=steps, progress=False)
    return list(flow.impute(x, n=COPIES, seed=seed).numpy())


MODELS: dict[str, Callable] = {"table": by_table, "flow": by_flow, "normal": by_normal_model}


def trial(
    model: str, shape: str, rows: int, holes: str, seed: int, steps: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """The errors and half widths of one set, for the estimates that its holes bear on."""
    rng = np.random.default_rng([seed, rows, [*HOLES].index(holes), [*CURVATURES].index(shape)])
    x = with_holes(draw_rows(rows, CURVATURES[shape], rng), HOLES[holes], rng)
    estimates, half_widths = pool(MODELS[model](x, seed, steps))
    counted = [*HOLES[holes], 4, 5, 6, 7]
    return (estimates - truth(CURVATURES[shape]))[counted], half_widths[counted]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["table", "normal"])
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--sets", type=int, default=25)
    parser.add_argument("--first", type=int, default=100, help="the first set's seed")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds = range(options.first, options.first + options.sets)
    print_header("Model", "Relation", "Rows", *HOLES, "Pooled", "Its standard error", "Mean width")
    for case in itertools.product(options.models, CURVATURES, options.rows):
        covered, widths = [], []
        for holes in HOLES:
            trials = np.array([trial(*case, holes, seed, options.steps) for seed in seeds])
            errors, half_widths = trials.swapaxes(0, 1)
            covered.append((abs(errors) <= half_widths).mean(1))
            widths.append(2 * half_widths.mean())
        shares = *np.mean(covered, 1), np.mean(covered), stats.sem(covered, axis=None)
        print_row(*case, *(f"{share:.1%}" for share in shares), f"{np.mean(widths):.3f}")


if __name__ == "__main__":
    main()
