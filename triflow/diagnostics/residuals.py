"""Tests of one stage's Rosenblatt residuals, which ``diagnose`` runs. Each gives a p-value.

A residual is a column's conditional CDF at its real value. Under a true model, the residuals ``u``
``(n,)`` are uniform, and independent of the context and of all earlier columns.
"""

import itertools

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import stats
from scipy.special import logsumexp

TAIL = 0.01
# This share of a column's values may be stray errors, such as typing errors, and it still passes.
STRAY_SHARE = 0.001

# A residual is described by so many Legendre polynomials of its rank. The first two stand for its
# location and its spread. An earlier column gets twice as many, if there are enough rows.
_DEGREES = 4
_LOW_DEGREES = 2
_ROWS_FOR_MORE_DEGREES = 200
# Interactions are tested for the pairs among this many latest columns, but for at most one pair
# for every ``_ROWS_PER_PAIR`` rows.
_PAIRED_COLUMNS = 8
_ROWS_PER_PAIR = 10
_LEAST_SINGULAR_VALUE = 1e-6  # Below it, a product only repeats the others.


def uniformity_test(u: np.ndarray) -> float:
    """Join Kolmogorov-Smirnov's test with Neyman's smooth one, which sees a wrong spread."""
    statistic = len(u) * np.square(_polynomials(u, _DEGREES).mean(0)).sum()
    return bonferroni([stats.kstest(u, "uniform").pvalue, stats.chi2.sf(statistic, _DEGREES)])


def tail_test(u: np.ndarray) -> tuple[float, float, float]:
    """Return the shares beyond the conditional 1% and 99% quantiles, and their binomial test."""
    rows = len(u)
    below = int((u < TAIL).sum())
    above = int((u > 1 - TAIL).sum())
    p = bonferroni([stats.binomtest(count, rows, TAIL).pvalue for count in (below, above)])
    return below / rows, above / rows, p


def outlier_test(
    u: np.ndarray, log_ratios: np.ndarray, significance: float
) -> tuple[np.ndarray, float]:
    """Return a mask ``(n,)`` of the outliers, and a p-value for the stage.

    A value is an outlier if its residual is too near 0 or 1, or if the model's density f is far
    below that of another law g there. ``log_ratios`` ``(n,)`` are log(g / f). Under the model,
    g / f has a mean of at most 1, so by Markov's inequality f / g is a p-value. For a true model,
    each criterion marks any row at all with a probability of at most ``significance``.

    The p-value joins two tests: whether the outliers are more than ``STRAY_SHARE`` of the values,
    and whether the mean of g / f is too large even with the outliers' ratios set to 1.
    """
    row_significance = significance / len(u)
    is_extreme = 2 * np.minimum(u, 1 - u) < row_significance
    is_outlier = is_extreme | (log_ratios > -np.log(row_significance))
    log_mean_ratio = logsumexp(np.where(is_outlier, 0, log_ratios), b=1 / len(u))
    p_of_rest = np.exp(-max(log_mean_ratio, 0))
    return is_outlier, bonferroni([stray_test(is_outlier.sum(), len(u)), p_of_rest])


def stray_test(count: int, rows: int) -> float:
    """Return the probability of at least ``count`` stray errors among so many rows."""
    return float(stats.binom.sf(count - 1, rows, STRAY_SHARE))


def ranks(columns: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the ranks ``(columns, n)`` in (0, 1) of values ``(n, columns)``. Ties are shuffled."""
    shuffle = rng.permutation(len(columns))
    ordinals = np.empty(columns.T.shape)
    ordinals[:, shuffle] = stats.rankdata(columns[shuffle].T, "ordinal", axis=1)
    return (ordinals - 0.5) / len(columns)


def rank_polynomials(ranks: np.ndarray) -> np.ndarray:
    """Return orthonormal polynomials ``(columns, n, degrees)`` of ranks ``(columns, n)``."""
    has_many_rows = ranks.shape[1] >= _ROWS_FOR_MORE_DEGREES
    return _polynomials(ranks, 2 * _DEGREES if has_many_rows else _DEGREES)


def independence_test(residual: np.ndarray, earlier: np.ndarray) -> tuple[float, int]:
    """Test whether a residual is independent of the earlier columns, and of products of two.

    ``residual`` ``(n, degrees)`` and ``earlier`` ``(columns, n, degrees)`` come from
    ``rank_polynomials``. It returns the p-value, and the index of the earlier column with the
    strongest sign of dependence.
    """
    # Under independence, each of these is the square of a standard normal number.
    squares = np.square(earlier.transpose(0, 2, 1) @ residual[:, :_DEGREES]) / len(residual)
    low_degree = squares[:, :_LOW_DEGREES, :_LOW_DEGREES]
    by_column = [stats.chi2.sf(terms.sum((1, 2)), terms[0].size) for terms in (squares, low_degree)]
    p_values = [bonferroni(p) for p in by_column]

    # The pairs are chosen without a look at the residual, or the p-value would not be valid.
    pairs = itertools.combinations(earlier[-_PAIRED_COLUMNS:, :, 0], 2)
    products = [first * second for first, second in pairs][: len(residual) // _ROWS_PER_PAIR]
    if products:
        design = np.column_stack(products)
        basis, singular_values, _ = np.linalg.svd(design - design.mean(0), full_matrices=False)
        basis = basis[:, singular_values > _LEAST_SINGULAR_VALUE]
        joint = np.square(basis.T @ residual[:, :_LOW_DEGREES])
        p_values.append(stats.chi2.sf(joint.sum(), max(joint.size, 1)))
    return bonferroni(p_values), int(np.minimum(*by_column).argmin())


def bonferroni(p_values: list[float] | np.ndarray) -> float:
    """Return a p-value for any of these tests failing, however they depend on each other."""
    return min(float(np.min(p_values)) * len(p_values), 1.0)


def _polynomials(u: np.ndarray, count: int) -> np.ndarray:
    """Return polynomials ``(..., count)`` of degree 1 and up, orthonormal under the uniform law."""
    degrees = np.arange(1, count + 1)
    return legvander(2 * u - 1, count)[..., 1:] * np.sqrt(2 * degrees + 1)
