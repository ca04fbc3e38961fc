"""Tests of one stage's Rosenblatt residuals, which ``diagnose`` runs. Each gives a p-value.

Under a true model, the residuals ``u`` ``(n,)`` are uniform, and independent of the context and of
all earlier columns.
"""

import itertools

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import stats
from scipy.special import logsumexp

TAIL = 0.01
STRAY_SHARE = 0.001  # of the values may be stray errors, such as typing errors

# A residual is described by so many Legendre polynomials of its rank. The first two stand for its
# location and its spread. An earlier column gets twice as many, if the rows can bear them.
_SHAPES = 4
_SIMPLE_SHAPES = 2
_ROWS_FOR_MORE_SHAPES = 200
_PAIRS_OF = 8  # Products of two are formed among so many of the latest columns,
_ROWS_PER_PAIR = 10  # but no more of them than the rows can bear.
_LEAST_SINGULAR_VALUE = 1e-6  # Below it, a product only repeats the others.


def uniformity_test(u: np.ndarray) -> float:
    """Join Kolmogorov-Smirnov's test with Neyman's smooth one, which is keener on the spread."""
    statistic = len(u) * np.square(_polynomials(u, _SHAPES).mean(0)).sum()
    return bonferroni([stats.kstest(u, "uniform").pvalue, stats.chi2.sf(statistic, _SHAPES)])


def tail_test(u: np.ndarray) -> tuple[float, float, float]:
    """Return the shares beyond the conditional 1% and 99% quantiles, and their binomial test."""
    rows = len(u)
    below = int((u < TAIL).sum())
    above = int((u > 1 - TAIL).sum())
    p = bonferroni([stats.binomtest(count, rows, TAIL).pvalue for count in (below, above)])
    return below / rows, above / rows, p


def outlier_test(u: np.ndarray, surprises: np.ndarray, limit: float) -> tuple[np.ndarray, float]:
    """Mark the absurd values, and test whether they are too many or the others absurd together.

    A value is absurd if it lies too far out in a tail, or where the model has no mass. The
    ``surprises`` are log(g / f), for the model's density f and any other law g. Under the model
    g / f has a mean of at most 1, so by Markov's inequality f / g is a p-value. Either criterion
    marks any of a true model's rows with a probability of at most ``limit``.
    """
    limit_of_one = limit / len(u)
    is_absurd = (2 * np.minimum(u, 1 - u) < limit_of_one) | (surprises > -np.log(limit_of_one))
    log_mean_ratio = logsumexp(np.where(is_absurd, 0, surprises), b=1 / len(u))
    together = np.exp(-max(log_mean_ratio, 0))
    return is_absurd, bonferroni([stray_test(is_absurd.sum(), len(u)), together])


def stray_test(count: int, rows: int) -> float:
    """Test whether so many odd values could be stray errors, which no training would mend."""
    return float(stats.binom.sf(count - 1, rows, STRAY_SHARE))


def ranks(columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the ranks ``(columns, n)`` in (0, 1) of values ``(n, columns)``. Ties are shuffled."""
    shuffle = rng.permutation(len(columns))
    ordinals = np.empty(columns.T.shape)
    ordinals[:, shuffle] = stats.rankdata(columns[shuffle].T, "ordinal", axis=1)
    return (ordinals - 0.5) / len(columns)


def rank_shapes(ranks: np.ndarray) -> np.ndarray:
    """Return orthonormal polynomials ``(columns, n, shapes)`` of ranks ``(columns, n)``."""
    has_many_rows = ranks.shape[1] >= _ROWS_FOR_MORE_SHAPES
    return _polynomials(ranks, 2 * _SHAPES if has_many_rows else _SHAPES)


def independence_test(residual: np.ndarray, earlier: np.ndarray) -> tuple[float, int]:
    """Test whether a residual is independent of the earlier columns, and of products of two.

    The shapes ``(n, shapes)`` and ``(columns, n, shapes)`` come from ``rank_shapes``. It also
    returns the index of the column with the strongest sign of dependence.
    """
    # Under independence, each of these is the square of a standard normal number.
    squares = np.square(earlier.transpose(0, 2, 1) @ residual[:, :_SHAPES]) / len(residual)
    simple = squares[:, :_SIMPLE_SHAPES, :_SIMPLE_SHAPES]
    by_column = [stats.chi2.sf(terms.sum((1, 2)), terms[0].size) for terms in (squares, simple)]
    p_values = [bonferroni(p) for p in by_column]

    # The pairs are chosen without a look at the residual, or the test would not keep its level.
    pairs = itertools.combinations(earlier[-_PAIRS_OF:, :, 0], 2)
    products = [first * second for first, second in pairs][: len(residual) // _ROWS_PER_PAIR]
    if products:
        design = np.column_stack(products)
        basis, singular_values, _ = np.linalg.svd(design - design.mean(0), full_matrices=False)
        basis = basis[:, singular_values > _LEAST_SINGULAR_VALUE]
        joint = np.square(basis.T @ residual[:, :_SIMPLE_SHAPES])
        p_values.append(stats.chi2.sf(joint.sum(), max(joint.size, 1)))
    return bonferroni(p_values), int(np.minimum(*by_column).argmin())


def bonferroni(p_values: list[float] | np.ndarray) -> float:
    """Return a p-value for any of these tests failing, however they depend on each other."""
    return min(float(np.min(p_values)) * len(p_values), 1.0)


def _polynomials(u: np.ndarray, count: int) -> np.ndarray:
    """Return polynomials ``(..., count)`` of degree 1 and up, orthonormal under the uniform law."""
    degrees = np.arange(1, count + 1)
    return legvander(2 * u - 1, count)[..., 1:] * np.sqrt(2 * degrees + 1)
