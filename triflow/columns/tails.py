"""Estimate a column's quantiles far beyond its data. ``outline.py`` calls this for every margin.

The gaps between a tail's order statistics are compared with those of many *standard tails*: fixed
shapes from bounded ones to power laws, each with a fitted scale. The estimate averages their
quantiles, weighted by their posterior probabilities. That is steadier than one generalised Pareto
fit, whose shape is very noisy.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from triflow import checks

# The shapes of each kind of standard tail. Every kind has the same prior probability.
_INDICES = 1 / np.r_[np.arange(0.05, 0.55, 0.025), 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2]
_SHAPES = {
    "bounded": np.array([1.5, 1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.08]),
    "normal": np.ones(1),
    "weibull": 1 / np.arange(0.2, 1.21, 0.05),
    "lognormal": np.r_[np.arange(0.1, 1.3, 0.1), 1.5, 2, 2.5],
    "student": _INDICES,
    "pareto": _INDICES,
}
# The value that each kind exceeds with the probability p, up to its location and its scale.
_QUANTILES = {
    "bounded": lambda p, shape: -(p**shape),
    "normal": lambda p, shape: -shape * scipy.special.ndtri(p),
    "weibull": lambda p, shape: (-np.log(p)) ** (1 / shape),
    "lognormal": lambda p, sigma: np.exp(-sigma * scipy.special.ndtri(p)),
    "student": lambda p, degrees: -scipy.special.stdtrit(degrees, p),
    "pareto": lambda p, index: p ** (-1 / index),
}

# The outermost rows of a tail are too noisy to follow, so the estimate replaces this many of them.
OUTER_ROWS = 12
_DEEPEST = 0.4  # The fit begins with this share of the rows. More would be the column's bulk.
_SHALLOWEST = 16  # While no standard tail fits, the rows are halved, but not below this many.
_GAPS = 20  # The rows are pooled into at most so many gaps, which smooths over their rounding.
_MISFIT = 0.02  # The goodness-of-fit test rejects a true standard tail with this probability.
# A new row can always lie beyond the old ones. So even in a tail that seems bounded, the quantiles
# keep rising against -log(probability), with at least this share of the outer rows' slope.
_LEAST_SLOPE = 0.4

# A tail is *wild* if its part beyond the data adds this share to the column's variance. One such
# mistake spoils the moments of every sample, so a wild tail needs more evidence than others.
_WILD_VARIANCE = 0.6
_WILD_PENALTY = 4.0  # This is taken off a wild tail's log prior.
_RULED_OUT = 30.0  # This is taken off instead if no standard tail fits at all.


@dataclass(frozen=True)
class Tail:
    """What you know of a tail. Its location and its scale still come from the data.

    Args:
        kind: "bounded", "normal", "weibull" (which holds the exponential and gamma tails),
            "lognormal", "student" or "pareto".
        shape: The Weibull shape, the lognormal sigma, the degrees of freedom or the Pareto index;
            for a bounded tail, the probability within a distance h of its end falls as
            h^(1 / shape). By default it is estimated.

    Examples:
        >>> tails = {"wave": Tail("weibull"), "loss": (None, Tail("pareto", 2.5))}
    """

    kind: str
    shape: float | None = None

    def __post_init__(self) -> None:
        checks.check_choice(self.kind, "the kind of a Tail", _SHAPES)
        if self.shape is not None:
            checks.check_between(self.shape, "the shape of a Tail", 0.05, 100)


Tails = tuple[Tail | None, Tail | None]  # The lower tail comes first.


def as_tails(value: Tail | Tails) -> Tails:
    """Check what a user has declared of a column's tails. One ``Tail`` alone is the upper one.

    Examples:
        >>> as_tails(Tail("normal"))
        (None, Tail(kind='normal', shape=None))
    """
    match value:
        case Tail():
            return None, value
        case [Tail() | None as lower, Tail() | None as upper]:
            return lower, upper
    raise TypeError(f"a tail must be a Tail, or a pair of a lower and an upper: {value!r}")


class TailShares(NamedTuple):
    """The two probabilities of a tail from which ``knots.py`` derives those of its knots.

    Attributes:
        start: The probability beyond the start of the tail estimate, or 0 if there is no estimate.
        cluster: The probability of a cluster that the tail ends in, or 0.
    """

    start: float
    cluster: float


class Ranked(NamedTuple):
    """Descending values ``(n,)``, each with the effective number of rows down to it."""

    values: np.ndarray
    ranks: np.ndarray

    @property
    def rows(self) -> float:
        return float(self.ranks[-1])

    def at(self, ranks: np.ndarray | float) -> np.ndarray:
        """Interpolate the values at these ranks."""
        return np.interp(ranks, self.ranks, self.values)


def upper_quantiles(
    data: Ranked,
    probabilities: np.ndarray,
    declared: Tail | None = None,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Estimate the values ``(k,)`` that are exceeded with these descending probabilities.

    The first value is an empirical quantile, so its probability must lie within the data's range.
    With ``rng``, the result is one draw from the posterior.

    Examples:
        >>> ranks = np.arange(1, 1001)
        >>> exponential = Ranked(-np.log((ranks - 0.5) / 1000), ranks)
        >>> upper_quantiles(exponential, np.exp([-5, -10]), Tail("weibull", 1)).round()
        array([ 5., 10.])
    """
    first_rank = probabilities[0] * data.rows
    fit = functools.partial(_fit, data, probabilities, declared, rng)

    # The outer ``depth`` rows are fitted, and their number is halved until some standard tail fits.
    # A point mass or a few rows can look like a power law, so the penalty on wild tails grows too.
    depth = max(_DEEPEST * data.rows, 4)  # That leaves at least two gaps.
    penalty = _WILD_PENALTY
    rises, does_fit = fit(depth, penalty)
    while not does_fit and depth / 2 >= max(_SHALLOWEST, first_rank):
        depth /= 2
        penalty += _WILD_PENALTY / 2
        rises, does_fit = fit(depth, penalty)
    if not does_fit:
        rises, _ = fit(min(depth, OUTER_ROWS), _RULED_OUT)

    outer_slope = (data.at(2) - data.at(OUTER_ROWS)) / math.log(OUTER_ROWS / 2)
    least_steps = _LEAST_SLOPE * outer_slope * -np.diff(np.log(probabilities))
    steps = np.maximum(np.diff(rises, prepend=0), least_steps)
    return data.at(first_rank + 0.5) + np.r_[0, steps.cumsum()]


def _fit(
    data: Ranked,
    probabilities: np.ndarray,
    declared: Tail | None,
    rng: np.random.Generator | None,
    depth: float,
    penalty: float,
) -> tuple[np.ndarray, bool]:
    """Fit all standard tails to the outer ``depth`` rows, with a ``penalty`` on the wild ones.

    Return how far each later quantile lies beyond the first, and whether some standard tail fits.
    """
    ranks = np.unique(np.geomspace(2, depth, _GAPS).round())[::-1]
    counts = -np.diff(ranks)
    gaps = np.diff(data.at(ranks))
    gaps = gaps.clip(min=1e-6 * gaps.mean() or 1e-300)  # Ties must not give a logarithm of zero.
    fitted, log_prior = _standard_tails(tuple((ranks - 0.5) / data.rows), declared)

    # By Rényi's representation of order statistics, a gap over k rows is about gamma distributed
    # with shape k. That gives each standard tail its best scale, and its deviance.
    standard_gaps = np.diff(fitted)
    scales = np.average(gaps / standard_gaps, axis=1, weights=counts, keepdims=True)
    deviances = 2 * np.log(scales * standard_gaps / gaps) @ counts
    locations = data.at(ranks[0]) - scales * fitted[:, :1]
    is_wild = _unseen_variances(data, declared, locations, scales) > _WILD_VARIANCE
    posterior = scipy.special.softmax(log_prior - deviances / 2 - np.where(is_wild, penalty, 0))

    if rng:  # Draw one standard tail, and then its scale, whose posterior is inverse gamma.
        posterior = rng.multinomial(1, posterior)
        scales = scales * counts.sum() / rng.gamma(counts.sum())
    quantiles, _ = _standard_tails(tuple(probabilities), declared)
    rises = scales * (quantiles[:, 1:] - quantiles[:, :1])
    return np.exp(posterior @ np.log(rises)), deviances.min() < scipy.special.chdtri(
        len(gaps) - 1, _MISFIT
    )


def _unseen_variances(
    data: Ranked, declared: Tail | None, locations: np.ndarray, scales: np.ndarray
) -> np.ndarray:
    """Return the variance that each fitted tail adds beyond the data, over the data's variance."""
    unseen = np.geomspace(0.5 / data.rows, min(1e-7, 1e-3 / data.rows), 12)
    quantiles, _ = _standard_tails(tuple(unseen), declared)
    # Beside a sentinel such as 1e308 this overflows, and then no tail counts as wild.
    with np.errstate(over="ignore", invalid="ignore"):
        scores = (locations + scales * quantiles - data.values.mean()) / (data.values.std() or 1)
    return (scores[:, 1:] * scores[:, :-1]) @ -np.diff(unseen)


@functools.lru_cache(256)
def _standard_tails(
    probabilities: tuple[float, ...], declared: Tail | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the standard tails' quantiles ``(tails, probabilities)``, and their log prior."""
    kinds = _SHAPES
    if declared:
        shapes = np.array([declared.shape]) if declared.shape else _SHAPES[declared.kind]
        kinds = {declared.kind: shapes}
    p = np.array(probabilities)
    quantiles = [_QUANTILES[kind](p, shapes[:, None]) for kind, shapes in kinds.items()]
    sizes = list(map(len, quantiles))
    return np.concatenate(quantiles), -np.log(sizes).repeat(sizes)
