"""Draw the holes of a long table of numbers from mixtures of normal laws, by Gibbs sampling.

With holes in many columns, most rows lack several cells. The chains then need hundreds of moves to
find a table's clusters, and ``deconvolution.py`` would invert a matrix for each pattern of holes.
A round here takes each row's component and each of its holes in turn, as in stochastic EM (Celeux
and Diebolt 1985), and costs far less than one move of the chains.
"""

import math

import torch
from torch import Tensor
from torch.special import ndtri

from triflow.flow import TriangularFlow
from triflow.inference.evidence import Evidence, indices
from triflow.observed import Readings

# With fewer rows, or fewer columns that have holes, the chains and the exact mixtures do well.
_FEWEST_ROWS, _FEWEST_COLUMNS = 2000, 6
_ROUNDS, _ROUNDS_A_SPLIT = 80, 8  # All components are split in two at such intervals.
_ROWS_A_COMPONENT_AND_COLUMN, _MOST_COMPONENTS = 6, 64
_BUDGET = 5e8  # A round may take about so many multiplications.
_LEAST_VARIANCE = 1e-4


def has_many_holes(flow: TriangularFlow, readings: Readings) -> bool:
    """Tell whether these rows are many, of numbers and flags only, and exact but for many holes.

    No column may have an equation to keep, as a total does, since a mixture would blur it.
    """
    is_hole = readings.is_hole
    rows, width = is_hole.shape
    are_numbers = all(column.regressed and column.categories <= 2 for column in flow.types)
    return (
        are_numbers
        and bool((is_hole | ((readings.low == readings.high) & (readings.noise == 0))).all())
        and rows >= _FEWEST_ROWS
        and int(is_hole.any(0).sum()) >= _FEWEST_COLUMNS
        and _splits(rows, width + flow.context) > 1
        and not _needs_solving(flow, readings)
    )


def _needs_solving(flow: TriangularFlow, readings: Readings) -> bool:
    evidence, none_picked = Evidence.read(readings), torch.zeros_like(readings.is_hole)
    solvers = {column.solver for column in flow.types if column.solver}
    return any(solver(flow.types).proposals(evidence, none_picked) for solver in solvers)


def redrawn(
    flow: TriangularFlow, x: Tensor, contexts: Tensor, is_hole: Tensor, generator: torch.Generator
) -> Tensor:
    """Give the completed rows ``x`` ``(n, d)`` with other values in their holes."""
    # The mixture is one of normal scores by rank. Ties are put in a random order.
    shuffled = torch.randperm(len(x), generator=generator)
    ascending, order = torch.cat([x, contexts.to(x)], 1)[shuffled].T.sort(stable=True)
    ladder = ndtri((torch.arange(len(x), dtype=torch.float64) + 0.5) / len(x)).float()
    scores = ladder.new_empty(order.shape).scatter_(1, shuffled[order], ladder.expand_as(order))
    scores = _sampled(scores.T.contiguous(), is_hole, generator)

    drawn = x.clone()
    for index, column in enumerate(flow.types):
        rows = indices(is_hole[:, index])
        cells = scores[rows, index]
        above = torch.searchsorted(ladder, cells).clamp(1, len(x) - 1)
        share = ((cells - ladder[above - 1]) / (ladder[above] - ladder[above - 1])).clamp(0, 1)
        share = (share if column.has_density else share.round()).to(x)
        low, high = ascending[index, above - 1], ascending[index, above]
        drawn[rows, index] = low.lerp(high, share)
    return drawn


def _splits(rows: int, width: int) -> int:
    """Give how often the components are doubled, as far as the rows and the budget allow."""
    most = min(rows / width / _ROWS_A_COMPONENT_AND_COLUMN, _BUDGET / rows / width**2)
    return math.floor(math.log2(min(most, _MOST_COMPONENTS)))


def _sampled(x: Tensor, is_hole: Tensor, generator: torch.Generator) -> Tensor:
    """Run the sampler on normal scores ``(n, k)``, whose first columns have these holes."""
    members, size = torch.zeros(len(x), dtype=torch.long), 1
    rows_with_holes = [indices(cells) for cells in is_hole.T]
    for turn in range(1, _ROUNDS + 1):
        counts, means, precisions = _components(x, members, size)
        if turn % _ROUNDS_A_SPLIT == 0 and size < 2 ** _splits(*x.shape):
            # Each is cut across a random direction, in which it is likely to be long.
            noise = torch.randn(*means.shape, dtype=x.dtype, generator=generator)
            directions = torch.linalg.solve(precisions @ precisions, noise)
            members = 2 * members + (((x - means[members]) * directions[members]).sum(1) > 0)
            size *= 2
            continue

        errors = x - means[members]
        for column, rows in enumerate(rows_with_holes):
            weights = precisions[:, column][members[rows]]
            variances = 1 / weights[:, column]
            noise = torch.randn(len(rows), dtype=x.dtype, generator=generator)
            change = variances.sqrt() * noise - variances * (weights * errors[rows]).sum(1)
            errors[rows, column] += change
            x[rows, column] += change

        factors = torch.linalg.cholesky(precisions)
        whitened = x @ factors.transpose(0, 1).flatten(1) - (means[:, None] @ factors).flatten()
        distances = torch.linalg.vector_norm(whitened.unflatten(1, (size, -1)), dim=2)
        logits = counts.log() + precisions.logdet() / 2 - distances.square() / 2
        members = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    return x


def _components(x: Tensor, members: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give the components' counts ``(m,)``, means ``(m, k)`` and precisions ``(m, k, k)``.

    Each has one more row at zero, and k more with the covariance that all have on average.
    """
    rows, width = x.shape
    counts = members.bincount(minlength=size)
    means = x.new_zeros(size, width).index_add_(0, members, x) / (counts[:, None] + 1)
    errors = (x - means[members])[members.argsort(stable=True)]
    scatters = torch.stack([piece.T @ piece for piece in errors.split(counts.tolist())])
    covariances = (scatters + width * scatters.sum(0) / rows) / (counts + width)[:, None, None]
    covariances.diagonal(dim1=1, dim2=2).add_(_LEAST_VARIANCE)
    precisions = torch.linalg.cholesky(covariances.double()).cholesky_inverse()
    return (counts + 1).to(x), means, precisions.to(x)
