"""Fit the law of a flow's tilts: a Laplace approximation of their posterior, given what was seen.

``flow/tilts.py`` says what a tilt and its terms are. A row's *gradient* is that of its log density
in the coefficients, at no tilt. The coefficients are whitened, so that a complete row's information
is the identity. Several completions of each row then give the *missing information*: the covariance
of a row's gradients. The identity less that is the information in what was seen (Louis 1982).

The law's mean is a Newton step towards the greatest likelihood. It takes out the shrinkage of the
flow's priors and stopping, which helps a density but would bias an analysis of the copies.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from triflow.chunks import map_rows
from triflow.columns.ties import TieSpreader
from triflow.conditioners import Wiring
from triflow.flow import TriangularFlow
from triflow.flow.sweep import Sweep
from triflow.flow.tilts import SCALE_TERMS, Tilts, cut_off, evaluate, factors_of
from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Posterior
from triflow.inference.sampler import ROUGH
from triflow.observed import Readings
from triflow.rows import RowSource

_MOST_TERMS = 24  # A stage has at most so many.
_ROWS_A_TERM = 10  # With fewer rows for each term, the posterior is far from normal.
_TERMS_IN_ALL = 512  # The cost grows with the cube of this. A flow of more columns gets no tilts.
_CURVED = 3  # So many of a stage's strongest features are also squared, and multiplied in pairs.
_PRIOR_ROWS = 1.0  # The prior of each coefficient has the information of so many rows.
_MOST_MISSING = 0.95  # A larger share of missing information cannot be told from all of it.
_RANK = 48  # The stored law varies in so many directions.
_NEGLIGIBLE = 1e-4  # A direction whose terms have a smaller mean square is a duplicate of others.
# So many rows are read at most. That adds up to a fifth to a fit's time, or 2% for exact rows.
_INCOMPLETE_ROWS, _EXACT_ROWS = 1024, 512
# Incomplete rows get so many completions, within a budget of cells. Their noise enters the mean.
_COMPLETIONS, _COMPLETED_CELLS = (12, 64), 2**17
# Of an exact row, only a discrete cell's normal score is unknown, within the CDF's step.
_OF_AN_EXACT_ROW = 4


class _Sample(NamedTuple):
    """m completions of n of a run's rows, on the CPU.

    Attributes:
        factors: ``(m, n, 1 + features)``.
        scores: ``(m, n, stages)``: the normal scores.
        weights: ``(n,)``, with a sum of 1.
        groups: ``(n,)``: the numbers of the independent units that the rows belong to.
        share: Which share of the run's rows these are.
    """

    factors: Tensor
    scores: Tensor
    weights: Tensor
    groups: Tensor
    share: float


@torch.no_grad()
def fit_tilts(
    flow: TriangularFlow, sources: Sequence[RowSource], generator: torch.Generator
) -> Tilts:
    """Give the law of a trained flow's tilts, from all rows of its run."""
    tilts = Tilts()
    if flow.features > _TERMS_IN_ALL:
        return tilts
    sample = _complete_some(flow, sources, generator)
    row_count = 1 / float(sample.weights.square().sum()) / sample.share
    most_terms = min(_MOST_TERMS, _TERMS_IN_ALL // flow.features, 1 + row_count // _ROWS_A_TERM)
    tilts.terms = _choose_terms(flow.coordinates.wiring, sample, int(most_terms))

    gradients, colouring = _whitened_gradients(tilts.terms, sample, _PRIOR_ROWS / row_count)
    missing, directions = torch.linalg.eigh(_missing_information(gradients, sample.weights))
    information = 1 - missing.clamp(0, _MOST_MISSING)
    row_gradients = gradients.mean(0)

    # The rows' squared gradients estimate that information too (Berndt et al. 1974). The step takes
    # the larger estimate, since noise in a small one would make it overshoot. A misfit inflates the
    # squares, so they are capped at the information of complete rows.
    projected = row_gradients @ directions
    curvatures = information.maximum(sample.weights @ projected.square()).clamp(max=1)
    # The rows outside the sample count as having no gradient, which keeps the sample's noise out.
    step = directions @ (sample.share * sample.weights @ projected / curvatures)
    errors = _standard_errors(row_gradients, sample)[:, None] * _sketch(len(step), generator)
    deviations = directions * information.rsqrt() @ (directions.T @ errors)

    tilts.mean, tilts.deviations = colouring @ step, colouring @ deviations
    return tilts.to(flow.device)


def _complete_some(
    flow: TriangularFlow, sources: Sequence[RowSource], generator: torch.Generator
) -> _Sample:
    """Take the same share of each source's rows, and complete them under the flow."""
    is_exact, total = not any(source.readings for source in sources), sum(map(len, sources))
    share = min((_EXACT_ROWS if is_exact else _INCOMPLETE_ROWS) / total, 1)
    fewest, most = _COMPLETIONS
    affordable = int(_COMPLETED_CELLS / (share * total * flow.features))
    count = _OF_AN_EXACT_ROW if is_exact else min(max(affordable, fewest), most)
    sweep, parts, first_group = Sweep(flow.coordinates, flow.layers), [], 0
    for source in sources:
        places = _some_places(source, share, generator)
        x, context, weights = source[places]
        readings = source.readings and source.readings.take(source.index[places])
        labels = source.row_groups
        units = places if labels is None else torch.from_numpy(labels)[places]
        parts.append((*(readings or Readings.exact(x)), context, weights, first_group + units))
        first_group += len(source)
    low, high, noise, contexts, weights, groups = map(torch.cat, zip(*parts, strict=True))

    readings, contexts = Readings(low, high, noise), contexts.double()
    x, is_usable = _completions(sweep, readings, contexts, count, generator)

    def describe(rows: Tensor, contexts: Tensor) -> Tensor:
        rows, contexts = rows.to(flow.device), contexts.to(flow.device)
        scores = cut_off(sweep.normal_scores(rows, contexts, generator))
        return torch.cat([scores, factors_of(flow.coordinates, rows, contexts).T], dim=1).cpu()

    x, contexts, weights = x[:, is_usable], contexts[is_usable], weights[is_usable]
    described = map_rows(describe, x.shape[:2], (x, contexts), sweep.chunk)
    scores, factors = described.tensor_split([flow.features], dim=2)
    _, groups = groups[is_usable].unique(return_inverse=True)
    return _Sample(factors, scores, (weights / weights.sum()).float(), groups, share)


def _some_places(source: RowSource, share: float, generator: torch.Generator) -> Tensor:
    """Draw the places of this share of a source's rows. They come in whole groups but for one."""
    count, groups = math.ceil(share * len(source)), source.row_groups
    if groups is None:
        return source.choose(count, generator)
    ranks = torch.randperm(int(groups.max()) + 1, generator=generator)
    return ranks[groups].argsort(stable=True)[:count]


def _completions(
    sweep: Sweep, readings: Readings, contexts: Tensor, count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Give completed rows ``(count, n, d)``, and a mask ``(n,)`` of those that never failed."""
    evidence = Evidence.read(readings).requesting(readings.is_hole)
    # Training spread tied values over their cells, so the layers have learned no others.
    x = TieSpreader(evidence.values, sweep.columns)(evidence.values, generator).repeat(count, 1, 1)
    is_usable = torch.ones(len(contexts), dtype=torch.bool)
    if len(incomplete := indices(readings.is_uncertain.any(1))):
        posterior = Posterior(sweep, evidence, contexts, generator).take(incomplete)
        drawn, met = posterior.draw_each(count, ROUGH)
        x[:, incomplete] = drawn.where(readings.is_uncertain[incomplete], x[:, incomplete])
        is_usable[incomplete] = met.all(0)
    return x, is_usable


def _choose_terms(wiring: Wiring, sample: _Sample, most: int) -> Tensor:
    """Give each stage's terms ``(stages, terms, 2)``, padded with the constant.

    A parent's feature is the stronger, the better it and its square predict the stage's column.
    """
    factors = sample.factors[0]
    centred = (power - power.mean(0) for power in (factors, factors.square()))
    plain, squares = (nn.functional.normalize(power, dim=0) for power in centred)
    by_stage = []
    for stage in range(wiring.stages):
        place = wiring.context + stage
        candidates = 1 + torch.tensor(wiring.plain_features(stage), dtype=torch.int64)
        column = plain[:, 1 + torch.tensor(wiring.plain_features_of(place), dtype=torch.int64)]
        correlations = torch.cat([power[:, candidates].T @ column for power in (plain, squares)], 1)
        ranked = candidates[correlations.norm(dim=1).argsort(descending=True, stable=True)].tolist()
        strong, weak = ranked[:_CURVED], ranked[_CURVED:]
        terms = [
            *((0, factor) for factor in (0, *strong)),
            *((factor, factor) for factor in strong),
            *((0, factor) for factor in weak),
            *itertools.combinations(strong, 2),
        ]
        by_stage.append(torch.tensor(terms[:most]))
    return nn.utils.rnn.pad_sequence(by_stage, batch_first=True)


def _whitened_gradients(terms: Tensor, sample: _Sample, prior: float) -> tuple[Tensor, Tensor]:
    """Give the gradients ``(m, n, p)``, and the map ``(stages, coefficients, p)`` back from them.

    The information of a mean is its terms' second moments, and that of a log scale twice those.
    """
    shape = sample.scores.shape[:2]
    factors, scores = (tensor.flatten(0, 1).T for tensor in (sample.factors, sample.scores))
    weights = sample.weights.repeat(shape[0]) / shape[0]
    gradients, colourings = [], []
    for stage_terms, z in zip(terms, scores, strict=True):
        values = evaluate(stage_terms[None], factors)[0]
        for part, slope, size in ((values, z, 1), (values[:SCALE_TERMS], z.square() - 1, 2)):
            moments, axes = torch.linalg.eigh(size * (part * weights) @ part.T)
            colouring = (axes * (moments + prior).rsqrt())[:, moments > _NEGLIGIBLE]
            gradients.append(colouring.T @ part * slope)
            colourings.append(colouring)
    colouring = torch.block_diag(*colourings).unflatten(0, (len(terms), -1))
    return torch.cat(gradients).T.unflatten(0, shape), colouring


def _missing_information(gradients: Tensor, weights: Tensor) -> Tensor:
    """Give the mean covariance ``(p, p)`` of gradients ``(m, n, p)`` within their rows."""
    deviations = ((gradients - gradients.mean(0)) * weights.sqrt()[:, None]).flatten(0, 1)
    return deviations.T @ deviations / (len(gradients) - 1)


def _standard_errors(gradients: Tensor, sample: _Sample) -> Tensor:
    """Give the error ``(p,)`` that each whitened coefficient would have if all rows were complete.

    It is 1 / sqrt(n) for n independent rows of equal weight. Otherwise, the groups' sums of the
    gradients ``(n, p)`` give the design effect (Kish 1965).
    """
    sums = gradients.new_zeros(int(sample.groups.max()) + 1, gradients.shape[1])
    sums.index_add_(0, sample.groups, sample.weights[:, None] * gradients)
    variances = sums.square().sum(0) / (sample.weights @ gradients.square())
    return (sample.share * variances).nan_to_num(0).sqrt()


def _sketch(size: int, generator: torch.Generator) -> Tensor:
    """Give a matrix ``(size, rank)`` whose product with its transpose is the identity on average.

    Up to ``_RANK`` rows, it is so exactly.
    """
    basis, _ = torch.linalg.qr(torch.randn(size, min(size, _RANK), generator=generator).float())
    return basis * math.sqrt(size / basis.shape[1])
