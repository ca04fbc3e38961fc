"""Find columns that are sums of others, with any factors, by regression."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from triflow.tables.rules.kinds import Formula
from triflow.tables.rules.linear import Linear, simplest
from triflow.tables.rules.survey import EVIDENCE, Precedence, Survey
from triflow.tables.rules.times import costs

_MOST_ROWS, _MOST_COLUMNS = 5000, 300
_CLOSE = 0.2  # of a column's spread; a rounded formula leaves less
_FEW_VALUES = 8
# Any k rows fit a sum of k terms. So many further ones do not fit it exactly by chance.
_SPARE_ROWS = 9
_TIE = 1e-7  # of a step; it decides which way a half is rounded
_FLOAT_ERROR = 1e-14  # relative; a smaller nudge would be lost in the sum


def candidates(survey: Survey) -> Iterator[tuple[Any, Linear]]:
    """Columns, each with a short expression in earlier ones that all but equals it."""
    usable, rows = survey.usable, survey.values.shape[1]
    names, size = [*usable], max(min(rows - _SPARE_ROWS, rows * 2 // 3, _MOST_COLUMNS), 2)
    # A wide table is taken in overlapping runs, as the terms of a sum are mostly neighbours.
    for start in range(0, max(len(names) - size // 2, 1), size // 2) if names else ():
        own = names[start : start + size]
        values = np.array([usable[name].values for name in own])
        holes = np.isnan(values)
        if holes.any():
            yield from _regressions(own, np.nan_to_num(values))
        kept = [*np.argsort(holes.sum(1), kind="stable")]
        while kept and (~holes[kept].any(0)).sum() < len(kept) + _SPARE_ROWS:
            kept.pop()
        kept.sort()
        yield from _regressions([own[i] for i in kept], values[kept][:, ~holes[kept].any(0)])


def ranked_targets(survey: Survey, linear: Linear, taken: set[Any]) -> list[Any]:
    """The columns of an equation that could serve as its result, the best first.

    That is the one with the most entropy, such as a total. The others keep their own heaps, and
    none has to come out as the small difference of large numbers.
    """
    times = [name for name in linear.terms if survey.quantities[name].is_time]
    latest = max(times, key=lambda name: np.nanmean(survey.quantities[name].values), default=None)

    def merit(name: Any) -> float:
        later = survey.schema.parts[name][0] / survey.schema.size
        return survey.entropy_of(name) + (name == latest) + 0.1 * later

    return sorted((name for name in linear.terms if name not in taken), key=merit, reverse=True)


def as_formulas(
    survey: Survey, precedence: Precedence, linear: Linear, taken: set[Any]
) -> list[Formula]:
    """The ways in which ``linear`` may be 0, as a formula for one of its columns, best first."""
    exact, rounded = [], []
    for target in ranked_targets(survey, linear, taken):
        own, rest = survey.quantities[target], linear.solved_for(target)
        if not (
            survey.is_new(target) and own.linear.terms and precedence.allows(target, rest.terms)
        ):
            continue
        if len(own.linear.terms) > 1 and "moment" not in costs(survey, target, rest):
            continue
        holes = np.isnan(survey.at(rest)) & ~np.isnan(own.values)
        timed = any(survey.quantities[name].is_time for name in rest.terms)
        for skip in (True, False) if holes.sum() >= EVIDENCE and not timed else (False,):
            slack = 0.0 if own.step else _noise(survey, target, rest)
            exact.append(Formula(target, rest, slack, 0.0, skip))
            if own.step and _needs_rounding(survey, target, rest) and _may_round(own.values, rest):
                step = float(1 / own.linear.scale)
                tie = max(_TIE * step, _FLOAT_ERROR * np.nanmax(abs(own.values)))
                # To the nearest step, with halves either way; down; and up.
                nudges = 0.0, tie, -tie, tie - step / 2, step / 2 - tie
                rounded += [Formula(target, rest, step / 2, nudge, skip) for nudge in nudges]
    return exact + rounded


def _needs_rounding(survey: Survey, target: Any, rest: Linear) -> bool:
    unit, terms = 1 / survey.quantities[target].linear.scale, rest.terms.items()
    steps = [factor * survey.quantities[name].step / unit for name, factor in terms]
    return any(not step or step.denominator > 1 for step in steps)


def _may_round(values: np.ndarray, rest: Linear) -> bool:
    """Some sum of several columns often rounds to a flag or a short code, and means nothing."""
    return len(rest.terms) == 1 or len(np.unique(values[~np.isnan(values)])) > _FEW_VALUES


def formula_for(
    survey: Survey, precedence: Precedence, name: Any, rest: Linear, taken: set[Any]
) -> Formula | None:
    """The formula that a candidate stands for, if all rows keep one and chance would not."""
    own, errors = survey.quantities[name], survey.at(Linear.of(name) - rest)
    errors, step = errors[~np.isnan(errors)], 1 / own.linear.scale if own.step else Fraction(0)
    noise = _noise(survey, name, rest)
    if len(errors) < len(rest.terms) + _SPARE_ROWS or np.ptp(errors) > max(step, 2 * noise):
        return None
    middle = float(errors.max() + errors.min()) / 2
    constants = [round(middle / step + shift) * step for shift in (0, 0.5, -0.5) if step]
    constants += [simplest(middle, noise / 2)] * bool(np.ptp(errors) <= 2 * noise)
    for constant in dict.fromkeys(constants):
        for formula in as_formulas(survey, precedence, Linear.of(name) - rest - constant, taken):
            if not formula.broken(survey, survey.values).any():
                formula.evidence = formula.broken(
                    survey, survey.shuffled(formula.names(survey))
                ).sum()
                return formula if _is_evident(survey, formula, len(errors)) else None
    return None


def _is_evident(survey: Survey, formula: Formula, rows: int) -> bool:
    """An exact sum needs few rows, if chance would break it in nearly all of them."""
    is_rounded = survey.quantities[formula.target].step and formula.slack
    if is_rounded:
        return formula.evidence >= EVIDENCE and rows >= len(formula.linear.terms) + EVIDENCE
    return formula.evidence >= min(EVIDENCE, max(0.75 * rows, _SPARE_ROWS))


def _noise(survey: Survey, target: Any, rest: Linear) -> float:
    """A bound on the rounding error of a formula in floats."""
    terms = {target: Fraction(1), **rest.terms}
    single = any("float32" in str(survey.schema.columns[name].dtype).lower() for name in terms)
    size = sum(
        float(abs(f)) * np.nanmax(abs(survey.quantities[n].values)) for n, f in terms.items()
    )
    return float(size) * (1e-6 if single else 1e-13)


def _regressions(names: list[Any], values: np.ndarray) -> Iterator[tuple[Any, Linear]]:
    """By Gram-Schmidt. A column that earlier ones give exactly is left out of later ones' sums."""
    values = values[:, :: values.shape[1] // _MOST_ROWS + 1]
    if values.shape[1] <= _SPARE_ROWS:
        return
    values = values / (sizes := abs(values).max(1, keepdims=True).clip(1e-300))
    centred = values - values.mean(1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1)
    basis, triangle = np.zeros_like(values), np.zeros((len(names), len(names)))
    kept: list[int] = []
    for index in np.flatnonzero(lengths > 1e-12).tolist():
        rest, count = centred[index] / lengths[index], len(kept)
        for _ in range(2):  # once is not enough for columns as alike as two times
            overlap = basis[:count] @ rest
            rest = rest - overlap @ basis[:count]
            triangle[:count, count] += overlap
        if (left := np.linalg.norm(rest)) < _CLOSE:
            noise = max(left / max(len(rest) - count, 1) ** 0.5, 1e-12)
            units = (lengths * sizes[:, 0])[index] / (lengths * sizes[:, 0])[kept]
            factors = _sparse(triangle[:count, :count], triangle[:count, count], noise, units)
            if terms := {names[kept[i]]: factor for i, factor in factors.items() if factor}:
                yield names[index], Linear(terms)
        if left > 2e-7:  # more than float32 rounds off
            basis[count], triangle[count, count] = rest / left, left
            kept.append(index)
        else:
            triangle[:, count] = 0


def _sparse(
    triangle: np.ndarray, overlap: np.ndarray, noise: float, units: np.ndarray
) -> dict[int, Fraction]:
    """The factors that are clearly not 0, each as the simplest number that it may be."""
    inverse = solve_triangular(triangle, np.eye(len(triangle)))
    used = np.flatnonzero(abs(inverse @ overlap) > 6 * noise * np.linalg.norm(inverse, axis=1))
    inverse = np.linalg.pinv(triangle[:, used], 1e-15)
    factors, errors = inverse @ overlap * units[used], noise * np.linalg.norm(inverse, axis=1)
    return {
        i: simplest(f, 5 * e)
        for i, f, e in zip(used.tolist(), factors, errors * units[used], strict=True)
    }
