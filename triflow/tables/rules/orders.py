"""Find orders between numbers or times, and runs of flags of which at most one is set."""

import itertools
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from triflow.tables.rules.kinds import Order
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import (
    EVIDENCE,
    FLAG,
    Quantity,
    Survey,
    correlations,
)
from triflow.tables.rules.wording import SECONDS
from triflow.tables.schema.text import FEWEST_PERSONS

_MOST_PAIRS = 2000  # of a wide table, the most correlated are tried
_WINDOWS = (30, 120)  # the rows nearest to an edge, from which those beyond it are estimated
_SHARP = 5.0  # nats
_FLAT = 0.15  # nats a row; an even density up to the edge gives 0.3
_ALONG = 3  # times its window's width
# The odds, before looking, that a bound is a law and not merely the last row so far.
_ODDS_OF_TIMES, _ODDS_AT_ZERO, _ODDS_ELSEWHERE = 20, 0.05, 0.005


def find_orders(
    survey: Survey, distances: list[Linear], settled: list[set[Any]], grouped: set[Any]
) -> list[Order]:
    """Between pairs of columns, but for ``settled`` ones, and for both ends of some distances.

    Flags that other rules have ``grouped`` need no order.
    """
    usable = {name: own for name, own in survey.usable.items() if own.family != FLAG}
    names, pairs = [*usable], []
    if len(names) > 1:
        likeness = correlations(np.array([own.values[:2000] for own in usable.values()]))
        families = np.unique([str(own.family) for own in usable.values()], return_inverse=True)[1]
        first, second = np.triu(families[:, None] == families, 1).nonzero()
        best = np.argsort(-likeness[first, second], kind="stable")[:_MOST_PAIRS]
        pairs = [(names[first[i]], names[second[i]]) for i in sorted(best)]
    differences = [Linear.of(b) - Linear.of(a) for a, b in pairs if {a, b} not in settled]
    differences += [own for own in distances if len(own.terms) > 2]
    shuffled = survey.shuffled(names)
    found = [
        order
        for own in differences
        if any(map(survey.is_new, own.terms))
        for sign in (1, -1)
        if (order := _lower_edge(survey, own * sign, shuffled))
    ]
    return [*found, *exclusive_flags(survey, grouped)]


def without_implied(orders: list[Order], survey: Survey) -> list[Order]:
    """Drop an order of two columns that follows from two others, through a column with no holes."""
    above: dict[Any, dict[Any, Order]] = {}
    for order in orders:
        if sorted(order.linear.terms.values()) == [-1, 1]:
            low, high = sorted(order.linear.terms, key=order.linear.terms.__getitem__)
            above.setdefault(low, {})[high] = order
    whole = {name for name in above if not np.isnan(survey.quantities[name].values).any()}
    implied = set()
    for own in above.values():
        for high, order in [*own.items()]:
            ways = ((own[m], above[m][high]) for m in whole.intersection(own) if high in above[m])
            if order.evidence < math.inf and any(
                a.linear.constant + b.linear.constant <= order.linear.constant for a, b in ways
            ):
                implied.add(own.pop(high))
    return [order for order in orders if order not in implied]


def _lower_edge(survey: Survey, linear: Linear, shuffled: np.ndarray) -> Order | None:
    """That it is at least its least value, where the rows stop short, or else at least 0."""
    values, members = survey.at(linear), [survey.quantities[name] for name in linear.terms]
    present, chance = ~np.isnan(values), survey.at(linear, shuffled)
    if present.sum() < 2 * EVIDENCE or (chance < (least := values[present].min())).sum() < EVIDENCE:
        return None
    # Rows in which all are 0 tie at the edge, but say nothing of it. A person counts once.
    rows = np.flatnonzero(present & np.any([own.values != 0 for own in members], 0))
    rows = rows[values[rows].argsort()]
    total = len(rows)
    for numbers in survey.persons.numberings:
        rows = rows[np.sort(np.unique(numbers[rows], return_index=True)[1])]
    if len(rows) < EVIDENCE:
        return None
    step = min(float(own.step) for own in members)
    edge, wider = (_Edge.of(values[rows] - least, count, step) for count in _WINDOWS)
    # Only an edge that runs along a range of values is the columns' joint one, not a corner.
    spreads = [np.ptp(np.quantile(own.values[rows[: edge.rows]], [0.1, 0.9])) for own in members]
    along = sorted(spreads)[-2] >= _ALONG * edge.width > 0
    flat = along and wider.sharpness >= max(_FLAT * wider.rows, 2 * _SHARP) and edge.sharpness > 1

    bound, risk = Fraction(0), 0.0
    holders = survey.persons.count_among(values == least)
    if (flat or (along and edge.sharpness >= _SHARP)) and holders >= FEWEST_PERSONS:
        scale = survey.in_parts(linear).scale
        bound = round(least * scale) / scale if step else Fraction(least)
    elif flat and not 0 <= least < edge.width:  # so near to 0, the density may just fade there
        finest = min(members, key=lambda own: own.step)
        bound, risk = _round_below(float(least), float(edge.width / edge.rows), finest), 0.05
    elif least < 0:
        return None
    edge, wider = (_Edge.of(values[rows] - float(bound), count, step) for count in _WINDOWS)
    # Among few rows the wider window takes in the bulk, where any law seems to fade.
    sharpness = max(edge.sharpness + _SHARP * flat, wider.fading * min(len(rows) / 1200, 1))
    odds = _ODDS_ELSEWHERE if bound else _ODDS_OF_TIMES if members[0].is_time else _ODDS_AT_ZERO
    risk += min(edge.beyond, 1.5) * expit(-math.log(odds) - sharpness)
    evidence = (chance < float(bound)).sum()
    order = Order(linear - bound, evidence=evidence, risk=risk * total / len(rows))
    return order if evidence >= EVIDENCE and not order.broken(survey, survey.values).any() else None


class _Edge(NamedTuple):
    """The rows next to a bound, as an exponential tail that is cut off there, or that runs on.

    Attributes:
        sharpness: The log-likelihood that the cut gains.
        fading: What a power law gains, whose density falls to 0 at the bound.
        beyond: The rows to be expected beyond the bound, if the tail runs on.
    """

    width: float
    rows: int
    sharpness: float
    fading: float
    beyond: float

    @classmethod
    def of(cls, ascending: np.ndarray, count: int, step: float) -> "_Edge":
        """``ascending`` has the distances from the bound. A value fills its cell of the grid."""
        last = max(ascending[min(count, len(ascending) * count // 250)], 2 * step)
        inner, width = ascending[ascending <= last + step / 2] + step / 2, last + step
        depth = max(1 - inner.mean() / width, 1e-3) if width else 1.0
        slopes = np.arange(-20.25, 40, 0.5)
        cut = np.log(slopes / -np.expm1(-slopes)) - slopes * depth
        gain = max(cut.max() + math.log(depth) + 1, 0)
        logs = min(np.log((inner / width).clip(1e-12)).mean(), -1e-3) if width else -1.0
        fading = math.log(depth / -logs) - logs
        return cls(
            width, len(inner), *(len(inner) * own for own in (gain, fading, math.exp(-1 / depth)))
        )


def _round_below(least: float, gap: float, member: Quantity) -> Fraction:
    """A bound that is no row's value. ``gap`` is that between the rows at the edge.

    A number that is rounder than chance would give is taken for the true edge.
    """
    clock = [Fraction(own) for own in SECONDS.values()] if member.in_seconds else []
    unit = next((own for own in clock if own <= max(Fraction(6 * gap), member.step)), Fraction(1))
    fine = unit * Fraction(10) ** math.floor(math.log10(4 * gap / unit))
    for coarse in (*clock, 10 * fine, 100 * fine):
        if coarse >= 12 * gap and least - (bound := math.floor(least / coarse) * coarse) <= 6 * gap:
            return bound
    fine = max(fine, member.step)
    return math.floor((least - 3 * gap) / fine) * fine


def exclusive_flags(survey: Survey, grouped: set[Any]) -> Iterator[Order]:
    """Only neighbours are tried. Among many rare flags, some are always exclusive by chance."""
    runs: list[list[Any]] = [[]]
    taken = np.zeros(survey.values.shape[1])
    for name, own in survey.usable.items():
        flag = own.family == FLAG and name not in grouped
        if not flag or (taken + own.values > 1).any():
            runs, taken = [*runs, []], 0 * taken
        if flag:
            runs[-1].append(name)
            taken = taken + np.nan_to_num(own.values)
    for run in itertools.filterfalse(lambda run: len(run) < 3, runs):
        order = Order(Linear(dict.fromkeys(run, Fraction(-1)), Fraction(1)), risk=0.1)
        order.evidence = order.broken(survey, survey.shuffled(run)).sum()
        if order.evidence >= EVIDENCE and survey.is_new(run[-1]):
            yield order
