"""Prepare a table's rows and column types for the flow of its complete values.

To the flow of the recorded rows, "missing" is a value that later columns see. So it never learns
how a hidden value goes with the later ones. The *complete flow* has the same columns and rules, but
only a structural cell is missing in it: one whose value does not exist. Any other missing cell is a
*hole* here, which training draws given its row. Masks are ``(n, d)``, as the flow's rows are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from triflow import checks
from triflow.columns import ColumnType
from triflow.columns.outcomes import MISSING
from triflow.inference.evidence import Evidence
from triflow.inference.missing import structurally_missing
from triflow.observed import Readings
from triflow.supports import Real
from triflow.tables.codec import Codec
from triflow.tables.design import TableDesign, as_distance
from triflow.tables.margins.column_types import Sample, type_of
from triflow.tables.margins.grids import find_range
from triflow.tables.margins.histogram import UNSEEN_ROWS
from triflow.tables.rules.applying.relations import ABSENT, Case, Cases, Relations
from triflow.tables.rules.applying.ruled import Ruled
from triflow.tables.rules.applying.wrapper import Wrapper, mixed_of, relations_of
from triflow.tables.rules.statistics import observed
from triflow.tables.schema.parts import Part
from triflow.training.incomplete.first_guess import first_guess

# A first guess needs no more rows and no more precision than this.
_MOST_REGRESSION_ROWS, _TOLERANCE = 4000, 1e-4


def find_holes(codec: Codec, types: Sequence[ColumnType], parts: np.ndarray) -> np.ndarray:
    """Mark the missing cells that hide a value, in the flow's rows of ``parts`` ``(parts, n)``."""
    if not np.isnan(parts).any():
        return np.zeros((parts.shape[1], len(types)), dtype=bool)
    evidence = Evidence.observed(torch.from_numpy(parts).T)
    for carried in codec.carried:
        if carried.table is not None:  # Its entry may be one that only a missing source has.
            evidence = carried.restrict_source(evidence, whole_source=False)
    low, high, may_be_missing, forced = (tensor[:, codec.learned] for tensor in evidence.tensors)
    evidence = Evidence(low, high, may_be_missing, forced)
    return (~evidence.fixed & ~structurally_missing(types, evidence)).numpy()


def first_completion(
    codec: Codec,
    types: Sequence[ColumnType],
    sample: Sample,
    holes: np.ndarray,
    contexts: np.ndarray,
    generator: torch.Generator,
) -> Sample:
    """Fill the holes from a normal model, with values that can occur. Rules may be broken."""
    # A category that is disguised must not be guessed, or it would seem to have more persons.
    rows = codec.rows_of(codec.schema.disguised(sample.values, sample.persons))
    rng = np.random.default_rng(checks.draw_seed(generator))
    scales = [_Scale(column, values) for column, values in zip(types, rows.T, strict=True)]
    x = torch.from_numpy(np.stack([scale.positions(rng) for scale in scales], axis=1))
    readings = Readings.exact(x).with_holes(torch.from_numpy(holes))
    guesses = first_guess(readings, torch.tensor(contexts), [Real()] * len(types), generator)

    values = sample.values.copy()
    for column in np.flatnonzero(holes.any(0)).tolist():
        is_hole, mixed = holes[:, column], mixed_of(types[column])
        if mixed and mixed.categories and not mixed.segments:
            others = np.c_[np.delete(guesses.numpy(), column, axis=1), contexts]
            drawn = _drawn_categories(rows[:, column], others, is_hole, rng)
        else:
            drawn = scales[column].values_at(guesses[is_hole, column])
        values[codec.learned[column], is_hole] = drawn
    return sample._replace(values=values)


def _drawn_categories(
    codes: np.ndarray, others: np.ndarray, is_hole: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw the holes among codes ``(n,)`` from a logistic regression on other columns ``(n, k)``.

    A normal model would take the order of the codes for one of size.
    """
    ranks = scipy.stats.rankdata(others, axis=0, nan_policy="omit")
    scores = scipy.special.ndtri(ranks / (np.isfinite(others).sum(0) + 1))
    regressors = np.c_[np.ones(len(codes)), np.nan_to_num(scores)]
    seen = rng.permutation(np.flatnonzero(~np.isnan(codes)))[:_MOST_REGRESSION_ROWS]
    categories = np.unique(codes[seen])
    x, is_chosen = regressors[seen], codes[seen, None] == categories
    shape = x.shape[1], len(categories)

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        """Give the negative log posterior under standard normal slopes, and its gradient."""
        factors = flat.reshape(shape)
        slopes = np.r_[np.zeros_like(factors[:1]), factors[1:]]
        log_probs = scipy.special.log_softmax(x @ factors, axis=1)
        gradient = x.T @ (np.exp(log_probs) - is_chosen) + slopes
        return (slopes**2).sum() / 2 - log_probs[is_chosen].sum(), gradient.ravel()

    start = np.zeros(shape).ravel()
    fit = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", tol=_TOLERANCE)
    logits = regressors[is_hole] @ fit.x.reshape(shape)
    # Adding Gumbel noise and taking the greatest draws from the softmax.
    return categories[(logits + rng.gumbel(size=logits.shape)).argmax(1)]


class _Scale:
    """Where a column's values ``(n,)`` lie for the normal model, and the way back.

    Categories and common numbers go by the normal scores of their ranks, with ties in a random
    order, so that guesses hit them as often as values do. Other numbers keep their units, in which
    alone a sharp line is straight.
    """

    def __init__(self, column: ColumnType, values: np.ndarray) -> None:
        self.column = column
        self.values = values
        self.seen = np.sort(observed(values))
        self.by_rank = _has_common_values(column) and len(self.seen) > 0

    def positions(self, rng: np.random.Generator) -> np.ndarray:
        if not self.by_rank:
            return self.values
        below, up_to = (self.seen.searchsorted(self.values, side) for side in ("left", "right"))
        scores = scipy.special.ndtri(rng.uniform(below, up_to) / len(self.seen))
        return np.where(np.isnan(self.values), np.nan, scores)

    def values_at(self, positions: Tensor) -> np.ndarray:
        if self.by_rank:
            return np.quantile(self.seen, torch.special.ndtr(positions).numpy(), method="lower")
        # A guess beyond a bound is mirrored at it, or such guesses would make a point mass there.
        low, high = self.column.within(-math.inf, math.inf)
        positions = (2 * positions.clamp(low, high) - positions).clamp(low, high)
        relations = relations_of(self.column)
        if self.column.has_density or (relations and relations.has_base):
            return positions.numpy()
        above, below = self.column.snap(positions, positions)
        return above.where(above - positions < positions - below, below).numpy()


def _has_common_values(column: ColumnType) -> bool:
    """Say whether a column has categories or point masses. Those of a distance do not count."""
    mixed, relations = mixed_of(column), relations_of(column)
    if not mixed or (relations and relations.has_base):
        return False
    return any(value is not None for value, _ in mixed.flags)


def complete_types(design: TableDesign, sample: Sample, holes: np.ndarray) -> list[ColumnType]:
    """Fit the types of the design's new columns again, to a ``sample`` whose holes are filled."""
    x = torch.from_numpy(sample.values[design.learned])
    read = {source for column in design.types for source in column.reads}
    categories = [k for k, part in enumerate(design.learned) if design.parts[part].levels]
    types = []
    for index, column in enumerate(design.types, len(design.learned) - len(design.types)):
        relations = relations_of(column)
        # Only a mixed column's linear start has effects of categories. Without them, the first
        # draws would cut the tie between the two, and few rows would never restore it.
        earlier = [category for category in categories if category < index]
        needs_effects = bool(earlier and holes[:, [index, *earlier]].any())
        sources = relations.sources if relations and relations.has_base else ()
        is_guessed = _in_any(holes, [index, *sources])
        if is_guessed.any() or (needs_effects and column.has_density):
            siblings = design.schema.parts[design.schema.owners[design.learned[index]]]
            is_ruled = isinstance(column, Wrapper) or index in read or len(siblings) > 1
            part, values, rows = _for_a_margin(design, sample, index, column, is_guessed)
            inner = type_of(index, part, values, rows, must_be_mixed=is_ruled or needs_effects)
            relations = relations and _for_complete_values(relations, index, x, holes)
            column = _wrapped_like(column, inner, relations)
        types.append(column)
    return types


def _for_a_margin(
    design: TableDesign, sample: Sample, index: int, column: ColumnType, is_guessed: np.ndarray
) -> tuple[Part, np.ndarray, Sample]:
    """Give what is known of a column beforehand, and the values and rows to fit its type to."""
    part, relations = design.learned[index], relations_of(column)
    described, values, used = design.parts[part], sample.values[part], ~is_guessed
    if relations and relations.has_base:
        # A guess is far less precise than a base, so its distance would swamp the true ones.
        bases = relations.base_at(torch.from_numpy(sample.values[design.learned]))
        described, values = as_distance(described), values - bases.numpy()
    elif _has_common_values(column):
        # Its guesses are copies of values, and would make a rare one seem to have many persons.
        sample = sample._replace(weights=_with_copies_weights(values, is_guessed, sample))
    else:
        # The range stays that of the seen values, on which the rules' bounds rest.
        span = find_range(observed(values[used]), described)
        return described._replace(low=span.low, high=span.high, step=span.step), values, sample
    if np.isnan(values[used & sample.training]).all():  # Guesses are then better than nothing.
        return described, values, sample
    return described, values[used], sample.take(used)


def _with_copies_weights(values: np.ndarray, is_copy: np.ndarray, sample: Sample) -> np.ndarray:
    """Give weights ``(n,)`` in which the rows that show a value also stand for its copies."""
    _, codes = np.unique(values, return_inverse=True)
    weights = sample.weights * sample.training
    in_all, in_shown = (np.bincount(codes, w)[codes] for w in (weights, weights * ~is_copy))
    return sample.weights * np.divide(in_all, in_shown, np.ones_like(in_all), where=in_shown > 0)


def _for_complete_values(
    relations: Relations, index: int, x: Tensor, holes: np.ndarray
) -> Relations:
    """Adapt the relations of a column whose structural cells one lookup accounts for.

    That lookup then allows no other missing cell. Where its key is a hole too, a hole in the column
    says that the value may well not exist, by as much as such values are seldom hidden.
    """
    is_structural = x[index].isnan().numpy()
    for place, lookup in enumerate(relations.cases):
        case = lookup.at(x)
        has_key = ~_in_any(holes, lookup.key.columns)
        is_absent = (case.low > case.high).numpy()
        if is_structural.any() and (is_structural == is_absent)[has_key].all():
            cases = [*relations.cases]
            cases[place] = Cases(lookup.key, lookup.edges, [*map(_never_missing, lookup.cases)])
            share = _hidden_share(is_structural, holes[:, index], has_key)
            return replace(relations, cases=cases, hidden_share=share)
    return relations


def _in_any(holes: np.ndarray, columns: Sequence[int]) -> np.ndarray:
    """Mark the rows ``(n,)`` with a hole in one of these columns."""
    return holes[:, columns].sum(1) > 0


def _never_missing(case: Case) -> Case:
    return case if case == ABSENT else case._replace(barred=(*sorted({MISSING, *case.barred}),))


def _hidden_share(is_structural: np.ndarray, is_hole: np.ndarray, has_key: np.ndarray) -> float:
    """Estimate the chance that a value is hidden in a row that lacks its key, from masks ``(n,)``.

    It is at least that of the rows with a key. It is greater if fewer of the other rows show a
    value, as when whole pages of a form are left blank.
    """
    exists = ~is_structural & has_key
    if has_key.all() or not exists.any():
        return 1.0
    with_key = (is_hole[exists].sum() + UNSEEN_ROWS) / (exists.sum() + UNSEEN_ROWS)
    shown = (~is_hole & ~is_structural)[~has_key].mean() / exists[has_key].mean()
    return float(max(with_key, 1 - shown))


def _wrapped_like(column: Any, inner: Any, relations: Relations | None) -> Any:
    """Put another type, and other relations, into a column's wrappers."""
    if isinstance(column, Ruled) and relations:
        return Ruled(inner, relations)
    if isinstance(column, Wrapper):
        return replace(column, inner=_wrapped_like(column.inner, inner, relations))
    return inner
