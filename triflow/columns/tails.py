"""Estimate a column's quantiles far beyond its data.

The gaps between a tail's order statistics are held against those of many standard tails, from
bounded to power laws. The estimate is the mean of their quantiles, each weighted by its posterior
probability. That is steadier than one generalised Pareto fit, whose shape is very noisy.
"""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, gammainc, ndtri, softmax, stdtrit

from triflow import checks

_INDICES = 1 / np.r_[np.arange(0.05, 0.55, 0.025), 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2]
# Each kind's parameters, which share one prior probability a kind.
_PARAMETERS = {
    "bounded": np.array([1.5, 1, 0.7, 0.5, 0.35, 0.25, 0.15, 0.08]),
    "normal": np.ones(1),
    "weibull": 1 / np.arange(0.2, 1.21, 0.05),
    "lognormal": np.r_[np.arange(0.1, 1.3, 0.1), 1.5, 2, 2.5],
    "student": _INDICES,
    "pareto": _INDICES,
}
_DEEPEST = 0.4  # the largest share of the rows that counts as a tail
_FEWEST_ROWS = 40
_SHORTEST = 16  # rows; a tail is not made shorter than this in search of a fit
_OUTER_ROWS = 12
_GAPS = 20
_LEAST_SLOPE = 0.4
_WILD_VARIANCE, _WILD_PENALTY, _DOUBT = 0.6, 4.0, 0.2
_RULED_OUT = 30.0  # the penalty on wild tails if no standard one fits
_MISFIT = 0.02  # the chance that a standard tail's own rows are taken not to fit it


# TRANSITIONAL: until the bootstrap passes ``tail_rng``.
drawing: ContextVar[np.random.Generator | None] = ContextVar("drawing", default=None)


@contextmanager
def drawn_tails(seed: int) -> Iterator[None]:
    """Meanwhile, in this thread, each tail is a draw from its posterior in place of the mean.

    It is for the bootstrap, whose resampled rows cannot show how little is known beyond them.
    """
    token = drawing.set(np.random.default_rng(seed))
    try:
        yield
    finally:
        drawing.reset(token)


@dataclass(frozen=True)
class Tail:
    """What you know of a tail. Its place and its scale still come from the data.

    Args:
        kind: "bounded", "normal", "weibull" (which holds the exponential and gamma tails),
            "lognormal", "student" or "pareto".
        shape: The Weibull shape, the lognormal sigma, the degrees of freedom or the Pareto index;
            for a bounded tail, the chance within a distance h of its end falls as h^(1 / shape).
            By default it is estimated.

    Examples:
        >>> tails = {"wave": Tail("weibull"), "loss": (None, Tail("pareto", 2.5))}
    """

    kind: str
    shape: float | None = None

    def __post_init__(self) -> None:
        checks.check_choice(self.kind, "the kind of a Tail", _PARAMETERS)
        if self.shape is not None:
            checks.check_between(self.shape, "the shape of a Tail", 0.05, 100)


Tails = tuple[Tail | None, Tail | None]  # the lower and the upper


def as_tails(value: Tail | Tails) -> Tails:
    """One ``Tail`` alone is the upper one."""
    pair = (None, value) if isinstance(value, Tail) else value
    if not (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and all(isinstance(own, Tail | None) for own in pair)
    ):
        raise TypeError(f"a tail must be a Tail, or a pair of a lower and an upper: {value!r}")
    return pair[0], pair[1]


def first_chance(rows: float, rng: np.random.Generator | None = None) -> float:
    """The share of the rows at each end that is left to the estimate; 0 if there are too few."""
    enough = rows >= (_FEWEST_ROWS / 4 if rng else _FEWEST_ROWS)  # weights halve the count
    return min(_OUTER_ROWS / rows, 0.1) if enough else 0.0


class Ranked(NamedTuple):
    """Descending values, and the count of equally weighted rows down to each."""

    values: np.ndarray
    ranks: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> "Ranked":
        order = np.argsort(-values, kind="stable")
        return cls(values[order], weights[order].cumsum() * (weights.sum() / (weights**2).sum()))

    @property
    def rows(self) -> float:
        return float(self.ranks[-1])

    def at(self, ranks: np.ndarray) -> np.ndarray:
        return np.interp(ranks, self.ranks, self.values)


def upper_quantiles(
    data: Ranked,
    chances: np.ndarray,
    declared: Tail | None = None,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Ascending values that are exceeded with these descending chances, the first within the data.

    The result starts at the data's own quantile. The tail is as deep as some standard one fits.
    """
    depth, penalty = max(_DEEPEST * data.rows, 4), _WILD_PENALTY
    fit = _fit(data, depth, chances, declared, penalty, rng)
    while not fit.trusted and depth / 2 >= max(_SHORTEST, chances[0] * data.rows):
        # A heap of equal values looks like the start of a power law, and so can a few rows.
        depth, penalty = depth / 2, penalty + _WILD_PENALTY / 2
        fit = _fit(data, depth, chances, declared, penalty, rng)
    if not fit.trusted:
        fit = _fit(data, min(depth, _OUTER_ROWS), chances, declared, _RULED_OUT, rng)
    # No end is known so well that a new row could not lie beyond it, so a tail that seems bounded
    # keeps some of the slope that its outer rows have.
    slope = np.diff(data.at(np.array([_OUTER_ROWS, 2]))) / math.log(_OUTER_ROWS / 2)
    least = _LEAST_SLOPE * slope * -np.diff(np.log(chances))
    steps = np.maximum(np.diff(fit.rises, prepend=0), least)
    return data.at(chances[:1] * data.rows + 0.5) + np.r_[0, steps.cumsum()]


class _Fit(NamedTuple):
    """How far each later quantile lies beyond the first, and whether the tail fits its rows."""

    rises: np.ndarray
    trusted: bool


def _fit(
    data: Ranked,
    depth: float,
    chances: np.ndarray,
    declared: Tail | None,
    penalty: float,
    rng: np.random.Generator | None,
) -> _Fit:
    ranks = np.unique(np.geomspace(2, depth, _GAPS).round())[::-1]
    counts, gaps = -np.diff(ranks), np.diff(data.at(ranks))
    gaps = np.maximum(gaps, 1e-6 * gaps.mean() or 1e-300)
    unseen = np.geomspace(0.5 / data.rows, min(1e-7, 1e-3 / data.rows), 12)
    shapes, log_prior = _standard_tails((*((ranks - 0.5) / data.rows), *unseen, *chances), declared)
    inside, beyond, asked = np.split(shapes, [len(ranks), len(ranks) + len(unseen)], axis=1)
    # By Rényi's representation, a gap over k rows is about gamma with shape k.
    scales = (counts * gaps / np.diff(inside)).sum(1, keepdims=True) / counts.sum()
    expected = scales * np.diff(inside)
    deviances = 2 * (counts * np.log(expected / gaps)).sum(1)
    # Where none fits, the rows tell them apart less than the likelihood claims.
    log_likelihoods = -deviances / 2 / max(deviances.min() / (2 * len(gaps)), 1)

    # A tail is *wild* if it adds much to the data's variance beyond them. That needs evidence.
    with np.errstate(over="ignore", invalid="ignore"):  # none is beside a sentinel such as 1e308
        mean, deviation = data.values.mean(), data.values.std() or 1.0
        far = (data.at(ranks[:1]) - mean + scales * (beyond - inside[:, :1])) / deviation
    wild = (far[:, 1:] * far[:, :-1]) @ -np.diff(unseen) > _WILD_VARIANCE
    posterior = softmax(log_prior + log_likelihoods - penalty * wild)
    # The outer rows are few, so they hardly count in the deviance. A wild tail must fit them too.
    outer = ranks[:-1] <= _OUTER_ROWS
    reached = counts[outer] @ (gaps / np.exp(posterior @ np.log(expected)))[outer]
    doubtful = posterior @ wild > 0.2 and gammainc(counts[outer].sum(), reached) < _DOUBT
    if rng:
        posterior = rng.multinomial(1, posterior)
        scales = scales * counts.sum() / rng.gamma(counts.sum())
    rises = np.exp(posterior @ np.log(scales * (asked[:, 1:] - asked[:, :1])))
    return _Fit(rises, not doubtful and deviances.min() < chdtri(len(gaps) - 1, _MISFIT))


@functools.lru_cache(64)
def _standard_tails(chances: tuple[float, ...], declared: Tail | None) -> tuple[np.ndarray, ...]:
    """Their quantiles ``(tails, chances)``, and their log prior probabilities."""
    p, kinds = np.array(chances), _PARAMETERS
    if declared:
        own = kinds[declared.kind] if declared.shape is None else np.array([declared.shape])
        kinds = {declared.kind: own}
    quantile = {
        "bounded": lambda shape: -(p**shape),
        "normal": lambda shape: -shape * ndtri(p),
        "weibull": lambda shape: (-np.log(p)) ** (1 / shape),
        "lognormal": lambda sigma: np.exp(-sigma * ndtri(p)),
        "student": lambda degrees: -stdtrit(degrees, p),
        "pareto": lambda index: p ** (-1 / index),
    }
    shapes = [quantile[kind](shapes[:, None]) for kind, shapes in kinds.items()]
    log_prior = [np.full(len(own), -math.log(len(own))) for own in shapes]
    return np.concatenate(shapes), np.concatenate(log_prior)
