"""Tests of one stage's Rosenblatt residuals. Each gives a p-value."""

import itertools

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import stats
from scipy.special import logsumexp

TAIL = 0.01
STRAY_SHARE = 0.001
_SHAPES = 4
_PAIRS_OF = 8


def uniformity(u: np.ndarray) -> float:
    """Kolmogorov-Smirnov's test, and Neyman's smooth one, which sees a wrong spread sooner."""
    smooth = stats.chi2.sf(len(u) * np.square(_shapes(u, _SHAPES).mean(0)).sum(), _SHAPES)
    return corrected([stats.kstest(u, "uniform").pvalue, smooth])


def tail_coverage(u: np.ndarray) -> tuple[float, float, float]:
    """The shares beyond the conditional 1% and 99% quantiles, and a binomial test of both."""
    counts = int((u < TAIL).sum()), int((u > 1 - TAIL).sum())
    p = corrected([stats.binomtest(count, len(u), TAIL).pvalue for count in counts])
    return counts[0] / len(u), counts[1] / len(u), p


def absurd_values(u: np.ndarray, surprises: np.ndarray, limit: float) -> np.ndarray:
    """Which values lie too far out in a tail, or where the model has no mass.

    ``surprises`` are log(g / f), for the model's density f and any other law g. Under the model
    g / f has a mean of at most 1, so by Markov's inequality f / g is a p-value. Each test finds a
    value among rows of the model itself with a chance of at most ``limit``.
    """
    return (2 * np.minimum(u, 1 - u) < limit / len(u)) | (surprises > np.log(len(u) / limit))


def outliers(absurd: np.ndarray, surprises: np.ndarray) -> float:
    """Whether more values are absurd than stray ones would be, or the others are so together."""
    together = np.exp(min(np.log(len(absurd)) - logsumexp(np.where(absurd, 0, surprises)), 0))
    return corrected([strays(int(absurd.sum()), len(absurd)), together])


def strays(count: int, rows: int) -> float:
    """Whether this many odd values could be stray ones, such as typing errors.

    No training would teach a model those, so they are a fault of their rows.
    """
    return float(stats.binom.sf(count - 1, rows, STRAY_SHARE))


def rank_shapes(columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Polynomials ``(columns, n, shapes)`` in the ranks of ``(n, columns)``. Ties are shuffled."""
    count = len(columns)
    shuffle = rng.permutation(count)
    ranks = np.empty(columns.T.shape)
    ranks[:, shuffle] = columns[shuffle].T.argsort(kind="stable").argsort()
    return _shapes((ranks + 0.5) / count, 8 if count >= 200 else _SHAPES)


def independence(own: np.ndarray, earlier: np.ndarray) -> tuple[float, int | None]:
    """Whether any shape of a residual follows any of an earlier column, or a product of two.

    Both come from ``rank_shapes``. Also gives the earlier column with the strongest sign of that.
    """
    if not len(earlier):
        return 1.0, None
    evidence = np.square(earlier.transpose(0, 2, 1) @ own[:, :_SHAPES]) / len(own)
    tests = [
        stats.chi2.sf(part.sum((1, 2)), part[0].size) for part in (evidence, evidence[:, :2, :2])
    ]
    results = [corrected(test) for test in tests]
    least = np.minimum(*tests)
    # Chosen without a look at the residual, or the test would not keep its level.
    pairs = list(itertools.combinations(earlier[-_PAIRS_OF:, :, 0], 2))[: len(own) // 10]
    if pairs:
        products = np.column_stack([first * second for first, second in pairs])
        basis, sizes, _ = np.linalg.svd(products - products.mean(0), full_matrices=False)
        joint = np.square(basis[:, sizes > 1e-6].T @ own[:, :2])
        results.append(stats.chi2.sf(joint.sum(), max(joint.size, 1)))
    return corrected(results), int(least.argmin())


def corrected(p_values: list[float] | np.ndarray) -> float:
    """Bonferroni's p-value for any of these tests failing."""
    return min(float(np.min(p_values)) * len(p_values), 1.0)


def _shapes(u: np.ndarray, count: int) -> np.ndarray:
    """Polynomials that are orthonormal under the uniform law, without the constant."""
    return (legvander(2 * u - 1, count) * np.sqrt(2 * np.arange(count + 1) + 1))[..., 1:]
