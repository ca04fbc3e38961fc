"""Find columns that are best modelled by their distance from others, or from a group's centre."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

from triflow.tables.margins.grids import find_range
from triflow.tables.rules.kinds import Bins, Near
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import (
    EVIDENCE,
    FLAG,
    Precedence,
    Survey,
    correlations,
    entropy,
    resolution,
)
from triflow.tables.rules.times import costs
from triflow.tables.rules.trial import hurts_held_out_rows
from triflow.tables.schema.text import FEWEST_PERSONS

LEAST_GAIN = 2.0  # nats; below this, the regression on levels does as well, and keeps the heaps
_TERM_COST = 0.15  # nats that each further term must gain
_PARTNERS = 8  # the most correlated columns, among which a base is sought
_MOST_GROUPINGS = 20
_SPIKE = 5  # times the rows of the next commonest value


def find_near(
    survey: Survey, precedence: Precedence, offered: list[tuple[Any, Linear]], taken: set[Any]
) -> list[Near]:
    """``offered`` are further bases to try, and ``taken`` columns need none."""
    usable = {name: own for name, own in survey.usable.items() if own.family != FLAG}
    if not usable:
        return []
    names, options = [*usable], []
    likeness = correlations(np.array([own.values[:2000] for own in usable.values()]))
    for index, (name, own) in enumerate(usable.items()):
        if name in taken or not survey.is_new(name) or not _can_have_base(survey, name):
            continue
        ranked = (
            names[i] for i in np.argsort(-abs(likeness[index]))[: 4 * _PARTNERS] if i != index
        )
        partners = [other for other in ranked if usable[other].family == own.family][:_PARTNERS]
        close = [other for other in partners[:3] if likeness[index, names.index(other)] > 0.8]
        bases = [*map(Linear.of, close), *(base for target, base in offered if target == name)]
        if not own.is_time:
            bases += _plain_sums(survey, name, partners)
        found = [near_to(survey, name, base) for base in bases]
        options += found if own.is_time else [*found, *_groupings(survey, name)]
    chosen: dict[Any, Near] = {}
    options = [near for near in options if near.evidence >= LEAST_GAIN]
    options.sort(key=lambda near: (_loses_a_point_mass(survey, near), -near.evidence))
    for near in options:
        target, *sources = near.names(survey)
        if target in chosen or not precedence.allows(target, sources):
            continue
        if not _hurts(survey, near):
            precedence.add(target, sources)
            chosen[target] = near
    return [*chosen.values()]


def _loses_a_point_mass(survey: Survey, near: Near) -> bool:
    """Whether its column has a value far commoner than any other, that the base hits only by luck.

    A balance is 0 where the payments equal the loan exactly, which no law of the payments gives. A
    total is 0 where its terms all are, and that is learned.
    """
    values = survey.quantities[near.target].values
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if near.group or len(counts) < 2 or counts.max() < _SPIKE * np.sort(counts)[-2]:
        return False
    at_spike = survey.values[:, values == distinct[counts.argmax()]]
    mixed = np.random.default_rng(0).permuted(at_spike, axis=1)
    real, by_luck = (survey.at(near.linear, rows, skip_missing=True) for rows in (at_spike, mixed))
    return bool(np.isclose(real, by_luck).mean() < 0.5)


def _hurts(survey: Survey, near: Near) -> bool:
    """Whether held-out rows score worse if the column is modelled as a distance from its base.

    A time always keeps its base, since its separate parts could not follow another column.
    """
    target = survey.quantities[near.target]
    if target.is_time:
        return False
    (part,) = target.linear.terms
    if near.group:
        bins, shifts = near.group
        bases = shifts[bins.at(survey.values)]
    else:
        bases = survey.at(near.linear, skip_missing=True) * float(target.linear.scale)
    if step := float(target.step * target.linear.scale):
        bases = (bases / step).round() * step
    rows = np.flatnonzero(survey.sample.training & ~np.isnan(target.values))
    persons = survey.persons.numbers(len(bases))[rows]
    return hurts_held_out_rows(survey.values[part, rows], bases[rows], bool(step), persons)


def near_to(survey: Survey, name: Any, base: Linear) -> Near:
    """Its ``evidence`` is the entropy that it saves."""
    own, near = survey.quantities[name], Near(name, base)
    step, starts = resolution(own), survey.at(base, skip_missing=True)
    distances = (own.values - starts)[survey.sample.training]
    if own.is_time:
        if (
            base.terms != dict.fromkeys([*base.terms][:1], 1)
            or np.isfinite(survey.at(base) + own.values).sum() < EVIDENCE
        ):
            return Near(name, base, evidence=0)
        found = costs(survey, name, base)
        near.calendar = min(found, key=found.__getitem__)
        left = found[near.calendar] - 0.5 * (np.nanmedian(distances) > 0)  # the later of two
    else:
        left = entropy(distances, step) + _TERM_COST * (len(base.terms) - 1)
    near.evidence = _gain(survey, name, distances, left)
    return near


def grouped_by(survey: Survey, name: Any, part: int) -> Near:
    """A group's centre is its mean, or the value that most of it shares. Few rows get none."""
    own, levels = survey.quantities[name], survey.parts[part].levels or 0
    bins, values = Bins.of_codes(part, levels), survey.values[next(iter(own.linear.terms))]
    states = np.where(survey.sample.training & ~np.isnan(values), bins.at(survey.values), -1)
    step = float(own.step * own.linear.scale)
    shifts = np.full(bins.size, values[states >= 0].mean())
    order = np.lexsort((values, states))
    rows_of_state = np.split(order, states[order].searchsorted(np.arange(bins.size)))[1:]
    for state in np.flatnonzero(survey.persons.count(states, bins.size) >= FEWEST_PERSONS):
        rows = rows_of_state[state]
        median = values[rows[len(rows) // 2]]
        at_median = values[rows] == median
        holders = survey.persons.take(rows).count_among(at_median)
        shared = at_median.mean() >= 0.5 and holders >= FEWEST_PERSONS
        shifts[state] = median if shared else values[rows].mean()
    shifts = (shifts / step).round() * step if step else shifts
    distances = (values - shifts[states])[states >= 0] / float(own.linear.scale)
    left = entropy(distances, resolution(own)) + levels / len(distances)
    return Near(name, Linear(), (bins, shifts), evidence=_gain(survey, name, distances, left))


def _gain(survey: Survey, name: Any, distances: np.ndarray, left: float) -> float:
    own = survey.quantities[name]
    # Off a grid, a common distance would not survive being added to the base and taken off again.
    rounded = (distances[np.isfinite(distances) & (distances != 0)] / resolution(own)).round()
    if not own.step and np.unique(rounded, return_counts=True)[1].max(initial=0) >= FEWEST_PERSONS:
        return 0.0
    return entropy(own.values[survey.sample.training], resolution(own)) - left


def _can_have_base(survey: Survey, name: Any) -> bool:
    """A cap off the column's grid would make the grid of the distances too fine."""
    own = survey.quantities[name]
    part = next(iter(own.linear.terms))
    values = survey.values[part][~np.isnan(survey.values[part])]
    enough = np.isfinite(own.values[survey.sample.training]).sum() >= 2 * EVIDENCE
    return bool(enough and (own.is_time or not find_range(values, survey.parts[part]).caps))


def _plain_sums(survey: Survey, name: Any, partners: list[Any]) -> list[Linear]:
    """The sum that a regression suggests, with factors of 1 and -1, less the terms that harm."""
    values = np.nan_to_num([survey.quantities[own].values[:5000] for own in (name, *partners)])
    values = values / abs(values).max()
    centred = values - values.mean(1, keepdims=True)
    factors, errors = np.linalg.lstsq(centred[1:].T, centred[0], rcond=None)[:2]
    if errors.sum() > 0.2 * centred[0] @ centred[0]:
        return []
    terms = {
        p: Fraction(round(f)) for p, f in zip(partners, factors, strict=True) if 0.5 < abs(f) < 1.5
    }
    while len(terms) > 1:
        fewer = [{n: f for n, f in terms.items() if n != left_out} for left_out in terms]
        best = max([terms, *fewer], key=lambda own: near_to(survey, name, Linear(own)).evidence)
        if best is terms:
            break
        terms = best
    return [Linear(terms)] * bool(terms)


def _groupings(survey: Survey, name: Any) -> Iterator[Near]:
    keys = [p for p in survey.owner if (survey.parts[p].levels or 0) > 2 and p not in survey.hidden]
    for part in sorted(keys, key=lambda p: -(survey.parts[p].levels or 0))[:_MOST_GROUPINGS]:
        if len(survey.schema.parts[survey.owner[part]]) == 1:
            yield grouped_by(survey, name, part)
