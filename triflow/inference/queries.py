"""The six questions that flows and tables answer, each written once.

Each takes a ``Posterior``: a flow of d columns, and a batch of B *conditions*. A condition is one
row of evidence, on any number of columns, together with its context. The public methods in
``flow/queries.py`` and ``tables/queries/methods.py`` only turn their arguments into evidence, and
the answers back. A table's column can be a *group* of the flow's columns, as a time is.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from triflow.columns import broad_log_densities
from triflow.inference.conditional.choice import choose_methods
from triflow.inference.conditional.law import Conditional, Units
from triflow.inference.copies import draw_copies
from triflow.inference.evidence import Evidence
from triflow.inference.missing import best_rows, structurally_missing
from triflow.inference.posterior import Draws, Posterior
from triflow.inference.sampler import LENIENT, QUICK, sobol_scores

if TYPE_CHECKING:
    import pandas as pd

# For `blame`, a stray value is an erroneous one. It follows a broad law, not the flow.
_TYPICAL_ROWS = 256  # So many draws set the centre and the scale of that law.
_LOG_DENSITY_IF_IMPOSSIBLE = -60.0  # It is used for a value that its column cannot have.
_FARTHEST_SCORE = 30.0  # A value on the edge of its support would have an infinite normal score.


class Suspect(NamedTuple):
    """One of the caller's columns, whose cell may be the erroneous one in each of B rows.

    Attributes:
        columns: The flow's columns that it is made of.
        others: The evidence of the rows' other cells.
        observed: A mask ``(B,)`` of the rows in which the cell has a value.
        impossible: A mask ``(B,)`` of the rows in which the model cannot give that value.
    """

    columns: Sequence[int]
    others: Evidence
    observed: Tensor
    impossible: Tensor


def sample(posterior: Posterior, conditions: Tensor, qmc: bool) -> Tensor:
    """Draw rows ``(n, m, d)``, where ``conditions`` ``(n, m)`` has each row's condition.

    With ``qmc`` they come from n scrambled Sobol points, which all m series of draws share.
    """
    points, series = conditions.shape
    width = len(posterior.sweep.order)
    if not qmc:
        return posterior.draw(conditions.flatten()).rows.view(points, series, width)
    if posterior.needs_particles.any():
        raise ValueError(
            "qmc=True can be given only columns whose parents are all given too; fit with those "
            "columns first in order"
        )
    scores = posterior.by_column(sobol_scores(points, width, posterior.generator))
    scores = scores.to(posterior.contexts).repeat_interleave(series, dim=0)
    return posterior.transform(scores, conditions.flatten()).view(points, series, width)


def conditional(posterior: Posterior, column: int, name: Any, index: "pd.Index") -> Conditional:
    """Give the law of a column under each condition. ``name`` and ``index`` label its results."""
    kind = posterior.sweep.columns[column]
    units = Units(step=kind.grid[0], values=kind.listed_values())
    return Conditional(choose_methods(posterior, column), index, name, units)


def impute(
    posterior: Posterior,
    cells: Tensor,
    n: int | None,
    point: bool,
    groups: Sequence[Sequence[int]] = (),
) -> Draws:
    """Complete each row, with a value in each of its unknown ``cells`` that can have one.

    Args:
        posterior: The rows' other cells.
        cells: A mask of the cells to fill, which broadcasts to ``(B, d)``.
        n: How many copies to make, each from another plausible flow. None is one plain draw.
        point: Whether to give the best single values in place of a draw.
        groups: Lists of columns that make up one value.

    Returns:
        The rows ``(n, B, d)``, on the CPU.
    """
    if point and n is not None:
        raise ValueError(
            "point=True gives the one best value for each missing cell, so leave n out"
        )
    evidence = posterior.evidence
    # The other holes get values too, since a rule may tie them to these cells.
    cells = cells | evidence.may_be_missing
    structural = structurally_missing(posterior.sweep.columns, evidence)
    evidence = evidence.with_values(structural, torch.tensor(math.nan))
    posterior = posterior.given(evidence.requesting(cells))
    if point:
        return best_rows(posterior, groups)
    return posterior.draw_each(1, LENIENT) if n is None else draw_copies(posterior, n)


def marginal_log_prob(posterior: Posterior) -> Tensor:
    """Give the log density or log-probability ``(B,)`` of the evidence, in float64."""
    return posterior.log_marginals(LENIENT)


def blame(posterior: Posterior, suspects: Iterable[Suspect]) -> Tensor:
    """Assume that one cell of each row is erroneous, and give each suspect's probability.

    The result is ``(B, suspects)``. By Bayes's rule, it is in proportion to the probability of the
    other cells under the flow, times that of the suspect's cell under a heavy-tailed law.
    """
    stray = _broad_log_densities(posterior)
    effort = QUICK._replace(calls=len(posterior.sweep.order))  # Each column is a call.
    log_weights, impossible = [], []
    for suspect in suspects:
        log_weight = posterior.given(suspect.others).log_marginals(effort)
        log_weight += stray[:, suspect.columns].sum(1)
        log_weights.append(log_weight.where(suspect.observed, -math.inf))
        impossible.append(suspect.impossible & suspect.observed)
    explanations = torch.stack(log_weights, dim=1)
    # If a row stays impossible without any one cell, its impossible cells share the blame equally.
    unexplained = explanations.isneginf().all(1, keepdim=True)
    return torch.stack(impossible, dim=1).log().where(unexplained, explanations).softmax(1)


def counterfactual(posterior: Posterior, x: Tensor) -> Tensor:
    """Draw the rows ``x`` ``(B, d)`` again from their own noise, under interventions.

    The posterior's evidence has the interventions. A cell that depends on none keeps its value.
    """
    sweep, interventions = posterior.sweep, posterior.evidence
    x = x.to(interventions.values)
    affected = interventions.forced.clone()
    for stage, column in enumerate(sweep.order):
        parents = [sweep.order[parent] for parent in sweep.parents(stage)]
        affected[:, column] |= affected[:, parents].any(1)

    scores = posterior.scores_of(x, posterior.contexts).clamp(-_FARTHEST_SCORE, _FARTHEST_SCORE)
    unchanged = interventions.with_values(~affected, x, forced=True)
    return posterior.given(unchanged).transform(scores, torch.arange(len(x)))


def _broad_log_densities(posterior: Posterior) -> Tensor:
    """Give the log density ``(B, d)`` that each observed value would have as a stray one."""
    x = posterior.evidence.values.double()
    if not len(x):
        return x
    prior = posterior.given(Evidence.unknown(len(x), x.shape[1], posterior.contexts.dtype))
    typical = prior.draw(torch.arange(max(len(x), _TYPICAL_ROWS)) % len(x)).rows.to(x)
    densities = broad_log_densities(posterior.sweep.columns, x.T, typical.T).T
    return densities.nan_to_num(nan=_LOG_DENSITY_IF_IMPOSSIBLE, neginf=_LOG_DENSITY_IF_IMPOSSIBLE)
