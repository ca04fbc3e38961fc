"""The rule that a column is best modelled by its distance from a base, as in ``near(end, start)``.

The base is an expression in other columns, or the centre of the row's category. The rule excludes
no row. It helps where a column is far tighter around its base than it is overall, since a layer
sees its parents only through their margins, too coarsely for so narrow a law. A *part* is one of
the numbers that encode a column. A number has one, in units of its last decimal.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from triflow.tables.margins.grids import find_range
from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.rules.applying.relations import Case
from triflow.tables.rules.kinds.calendars import calendar_entropies
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.lookup import looked_up_quantities
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE, DirectedRule, Findings
from triflow.tables.rules.kinds.states import States
from triflow.tables.rules.kinds.trial import hurts_held_out_rows
from triflow.tables.rules.linear import Linear
from triflow.tables.rules.statistics import entropy, grid_step, observed
from triflow.tables.rules.survey import Survey
from triflow.tables.rules.wording import quoted, written

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

# These are in nats a row.
_LEAST_GAIN = 2.0  # With less, the flow's regression does as well, and keeps point masses.
_TERM_COST = 0.15  # Each further term of a base must gain this much.
_LATER_BONUS = 0.5  # Of two close times, the later is counted from the earlier.

# These bound the bases that are tried for one column.
_MOST_TERMS, _MOST_SINGLE_BASES, _MOST_CATEGORIES = 8, 3, 20
_LEAST_CORRELATION = 0.8  # With less, a column's distance from another is hardly narrower than it.
_MOST_UNEXPLAINED = 0.2  # A sum may leave at most this share of the column's variance.
_REGRESSION_ROWS = 5000
# A category's centres are tried if it explains this share of the variance of the column's ranks.
# Between normal laws, a gain of two nats takes 0.98. The margin is for point masses.
_LEAST_EXPLAINED = 0.25

# A point mass has this many times the rows of the next commonest value, and this share of all rows.
_POINT_MASS, _POINT_MASS_SHARE = 5, 0.01
_ROUND_DOWN = Fraction(1, 10**7) - Fraction(1, 2)  # round(x + this) is floor(x).


@dataclass(frozen=True, eq=False)
class Near(DirectedRule):
    """The target is modelled by its distance from a base. The two subclasses say what that is."""

    keyword = "near"

    @property
    @abstractmethod
    def bases(self) -> np.ndarray:
        """The base of each row ``(n,)``, in the target's units."""

    @property
    @abstractmethod
    def entropy_left(self) -> float:
        """The entropy of the target given its base, plus a charge for the base's complexity."""

    @property
    def loses_a_point_mass(self) -> bool:
        return False

    @cached_property
    def rows(self) -> np.ndarray:
        """The mask ``(n,)`` of the training rows with a target, on which a base is judged."""
        return self.survey.sample.training & ~np.isnan(self.result.values)

    @cached_property
    def distances(self) -> np.ndarray:
        """The target less its base, in those rows."""
        return (self.result.values - self.bases)[self.rows]

    @cached_property
    def gain(self) -> float:
        """The entropy that the base saves, in nats a row."""
        result = self.result
        # If a continuous column has a common distance d other than 0, the base is refused. In
        # floats, (base + d) - base is not always d, so real rows would miss that point mass.
        if not result.step:
            distances = (self.distances[self.distances != 0] / result.resolution).round()
            if (np.unique(distances, return_counts=True)[1] >= FEWEST_PERSONS).any():
                return 0.0
        return entropy(result.values[self.rows], result.resolution) - self.entropy_left

    def broken(self, values: np.ndarray) -> np.ndarray:
        return np.zeros(values.shape[1], dtype=bool)

    def hurts(self) -> bool:
        """Say whether held-out rows score worse as distances from the base.

        A time always keeps its base, since its separate parts could not follow another column.
        """
        survey, result, rows = self.survey, self.result, self.rows
        if result.is_time:
            return False
        values = survey.values[result.leading_part, rows]
        bases = self._on_grid(self.bases[rows] * float(result.in_parts.scale))
        persons = survey.persons.numbers(survey.row_count)[rows]
        return hurts_held_out_rows(values, bases, bool(result.step), persons)

    def _on_grid(self, values: np.ndarray) -> np.ndarray:
        """Round values of the target's part to its grid, if it has one."""
        step = float(self.result.step / self.result.unit)
        return (values / step).round() * step if step else values

    @classmethod
    def find(cls, findings: Findings, near_misses: list[tuple[Any, Linear]]) -> None:
        """Give each column that no rule decides yet its best base, if that gains enough.

        ``near_misses`` are further bases to try, each after the name of its column.
        """
        survey = findings.survey
        settled = looked_up_quantities(findings) | findings.targets_of(Formula, Near)
        unsettled = survey.new_columns - settled
        categories = _largest_categories(survey)
        options = [
            near
            for name in survey.magnitudes
            if name in unsettled and _can_have_a_base(survey, name)
            for near in _options(survey, name, near_misses, categories)
            if near.gain >= _LEAST_GAIN and not near.loses_a_point_mass
        ]
        for near in sorted(options, key=lambda near: -near.gain):
            is_possible = near.target not in settled and findings.allows(near.target, near.sources)
            if is_possible and not near.hurts() and findings.offer(near):
                settled.add(near.target)


@dataclass(frozen=True, eq=False)
class NearExpression(Near):
    """The base is an expression in other columns, in which a missing term counts as 0."""

    expression: Linear

    @property
    def sources(self) -> list[Any]:
        return [*self.expression.terms]

    @property
    def text(self) -> str:
        return f"near({quoted(self.target)}, {written(self.expression, self.survey, self.target)})"

    @property
    def bases(self) -> np.ndarray:
        return self.survey.at(self.expression, skip_missing=True)

    @property
    def distance(self) -> Linear:
        return Linear.of(self.target) - self.expression

    @cached_property
    def _calendars(self) -> dict[str, float]:
        """The entropy left under each calendar, for a time whose base is just one other time."""
        if not self.result.is_time or [*self.expression.terms.values()] != [1]:
            return {}
        if len(observed(self.survey.at(self.distance))) < LEAST_EVIDENCE:
            return {}
        return calendar_entropies(self.survey, self.target, self.expression)

    @property
    def calendar(self) -> str | None:
        best = min(self._calendars, key=self._calendars.__getitem__, default=None)
        return best if best in ("day", "moment") else None

    @property
    def entropy_left(self) -> float:
        if self.result.is_time:
            left = min(self._calendars.values(), default=math.inf)
            return left - _LATER_BONUS if np.median(self.distances) > 0 else left
        further_terms = len(self.sources) - 1
        # A layer sees whether a term is missing, so it need not pay to tell those rows apart.
        lacks_a_term = np.isnan(self.survey.at(self.expression))[self.rows]
        groups = self.distances[lacks_a_term], self.distances[~lacks_a_term]
        total = sum(len(d) * entropy(d, self.result.resolution) for d in groups if len(d))
        return total / len(self.distances) + _TERM_COST * further_terms

    @property
    def loses_a_point_mass(self) -> bool:
        """Whether the target has a point mass that the base would hit only by luck.

        With the base ``loan - payments``, a balance of 0 needs payments that equal the loan
        exactly, which sampling hardly ever gives. With ``fare + tip``, a total of 0 needs both to
        be 0, which it does give. Shuffling the rows at the point mass tells these cases apart.
        """
        values = self.result.values
        rows = pd.Series(values).value_counts()
        if len(rows) < 2 or rows.iloc[0] < max(
            _POINT_MASS * rows.iloc[1], _POINT_MASS_SHARE * len(values)
        ):
            return False
        at_mass = values == rows.index[0]
        shuffled = np.random.default_rng(0).permuted(self.survey.values[:, at_mass], axis=1)
        by_luck = self.survey.at(self.expression, shuffled, skip_missing=True)
        return bool(np.isclose(self.bases[at_mass], by_luck).mean() < 0.5)

    def apply(self, restrictions: "Restrictions") -> None:
        survey, result = self.survey, self.result
        part = result.leading_part
        unit = result.in_parts.terms[part]
        base = (survey.in_parts(self.expression) - result.in_parts.constant) / unit
        if result.has_several_parts or (result.is_time and unit > 1):
            # The part counts weeks or days, so its base is the week or the day of the expression.
            coarse = {source: factor for source, factor in base.terms.items() if factor >= 1}
            base = Linear(coarse) + math.floor(base.constant) if coarse else base + _ROUND_DOWN
        # A base is rounded to the part's grid, unless it is always equally far off that grid.
        step, is_exact = 0.0, True
        if result.step:
            step = float(grid_step(survey.values[part]))
            offsets = base.at(survey.values, skip_missing=True) % step
            if is_exact := not np.ptp(offsets):
                base -= offsets[0]
        restrictions.update(part, base=restrictions.form(base, step, True), exact=is_exact)


@dataclass(frozen=True, eq=False)
class NearCentre(Near):
    """The base is the centre of the row's category.

    Attributes:
        category: The part that holds the category's code.
    """

    category: int

    @property
    def sources(self) -> list[Any]:
        return [self.survey.owner[self.category]]

    @property
    def parts(self) -> list[int]:
        return [self.result.leading_part, self.category]

    @property
    def states(self) -> States:
        return States.of_codes(self.category, self.survey.category_counts[self.category])

    @cached_property
    def centres(self) -> np.ndarray:
        """The centre of each state, as a value of the target's part.

        That is the value that at least half of the state's rows share, or else the state's mean. A
        centre from too few persons would reveal them, so such a state gets the mean of all rows.
        """
        survey, size = self.survey, self.states.size
        values = survey.values[self.result.leading_part, self.rows]
        states = self.states.at(survey.values)[self.rows]
        persons = survey.persons.take(self.rows)
        counts = np.bincount(states, minlength=size)
        means = np.bincount(states, values, size) / counts.clip(1)
        # A value that most of a state's rows share is also its median.
        middles = counts.cumsum() - (counts + 1) // 2
        medians = values[np.lexsort((values, states))].take(middles, mode="clip")
        at_median = values == medians[states]
        is_shared = np.bincount(states, at_median, size) >= counts / 2
        is_shared &= persons.count(np.where(at_median, states, -1), size) >= FEWEST_PERSONS
        is_public = persons.count(states, size) >= FEWEST_PERSONS
        return self._on_grid(np.select([is_shared, is_public], [medians, means], values.mean()))

    @property
    def bases(self) -> np.ndarray:
        return self.centres[self.states.at(self.survey.values)] / float(self.result.in_parts.scale)

    @property
    def entropy_left(self) -> float:
        """Each centre was fitted to these rows, and is charged one nat, as in the AIC."""
        charge = self.states.missing / len(self.distances)
        return entropy(self.distances, self.result.resolution) + charge

    def apply(self, restrictions: "Restrictions") -> None:
        cases = [Case(shift=centre) for centre in self.centres.tolist()]
        restrictions.add_cases(self.result.leading_part, self.states, cases)


def _can_have_a_base(survey: Survey, name: Any) -> bool:
    """Say whether a column has enough values, and no cap off its grid.

    A cap such as 99,999 among multiples of 100 would put the distances on a needlessly fine grid.
    """
    quantity = survey.quantities[name]
    if len(observed(quantity.values[survey.sample.training])) < 2 * LEAST_EVIDENCE:
        return False
    part = quantity.leading_part
    return (
        quantity.is_time or not find_range(observed(survey.values[part]), survey.parts[part]).caps
    )


def _largest_categories(survey: Survey) -> dict[int, np.ndarray]:
    """Give the parts that are tried for their centres, each with the state of each row ``(n,)``."""
    # A category of two is left to the flow's regression, which can fit two means.
    parts = [
        span.start
        for name, span in survey.spans.items()
        if len(survey.schema.columns[name].levels) > 2 and span.start not in survey.hidden
    ]
    parts.sort(key=survey.category_counts.__getitem__, reverse=True)
    return {
        part: States.of_codes(part, survey.category_counts[part]).at(survey.values)
        for part in parts[:_MOST_CATEGORIES]
    }


def _options(
    survey: Survey,
    name: Any,
    near_misses: list[tuple[Any, Linear]],
    categories: dict[int, np.ndarray],
) -> Iterator[Near]:
    """Yield the bases that are worth trying for a column."""
    correlations = survey.correlations[survey.magnitudes.index(name)]
    (comparable,) = np.nonzero(~np.isnan(correlations))
    closest = comparable[np.argsort(-abs(correlations[comparable]), kind="stable")[:_MOST_TERMS]]
    for index in closest[:_MOST_SINGLE_BASES]:
        if correlations[index] > _LEAST_CORRELATION:
            yield NearExpression(survey, name, Linear.of(survey.magnitudes[index]))
    for target, expression in near_misses:
        if target == name:
            yield NearExpression(survey, name, expression)
    if survey.quantities[name].is_time:
        return
    if terms := _plain_sum(survey, name, [survey.magnitudes[index] for index in closest]):
        yield NearExpression(survey, name, Linear(terms))
    for part in _telling_categories(survey, name, categories):
        yield NearCentre(survey, name, part)


def _telling_categories(
    survey: Survey, name: Any, categories: dict[int, np.ndarray]
) -> Iterator[int]:
    """Yield the categories that say much about a column's ranks, as one with good centres must."""
    if not categories:
        return
    values = survey.quantities[name].values
    (rows,) = np.nonzero(survey.sample.training & ~np.isnan(values))
    _, places, ties = np.unique(values[rows], return_inverse=True, return_counts=True)
    centred_ranks = (ties.cumsum() - (ties + len(rows)) / 2)[places]
    for part, of_all_rows in categories.items():
        states = of_all_rows[rows]
        sums, counts = np.bincount(states, centred_ranks), np.bincount(states)
        if sums @ (sums / counts.clip(1)) >= _LEAST_EXPLAINED * centred_ranks @ centred_ranks:
            yield part


def _plain_sum(survey: Survey, name: Any, partners: list[Any]) -> dict[Any, Fraction]:
    """Give the terms whose factors round to 1 or -1, if a regression on the partners fits well."""
    columns = [survey.quantities[column].values[:_REGRESSION_ROWS] for column in (name, *partners)]
    values = np.nan_to_num(columns)
    values /= abs(values).max()  # The squares could overflow.
    centred = values.T - values.mean(1)
    target, regressors = centred[:, 0], centred[:, 1:]
    factors, squared_error, *_ = np.linalg.lstsq(regressors, target, rcond=None)
    if squared_error.sum() > _MOST_UNEXPLAINED * target @ target:
        return {}
    signs = zip(partners, factors.round(), strict=True)
    return {partner: Fraction(sign) for partner, sign in signs if abs(sign) == 1}
