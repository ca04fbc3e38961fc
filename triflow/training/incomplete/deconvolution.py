"""Draw true values from mixtures of normal laws that are fitted to noisy rows with holes.

Where errors are larger than a law's fine structure, EM needs hundreds of rounds. A flow can afford
a dozen, and the noise of its draws would grow with any shortcut. A mixture's rounds have a closed
form: this is extreme deconvolution (Bovy, Hogg and Roweis 2011). Any one mixture is too sharp in
some places, so each copy of the rows is drawn from another, and the flow learns their mean.

Values are ``(n, k)`` and of about unit scale. A hole is a guess with a huge error.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from triflow.inference.evidence import first_equal_rows

HOLE = 1e6  # This is the variance of a hole's error.
_MOST_ROWS = 20_000  # More rows would not change a mixture of a few dozen components.
_SIZES = (1, 2, 4, 8, 16)  # The search tries these numbers of components in turn.
_SIZE_FACTORS = (0.8, 1.8)  # The copies' mixtures have from so many times the best size to so many.
_SHORT_ROUNDS, _LONG_ROUNDS = 25, 200  # Only noise needs the long ones.
_K_MEANS_ROUNDS = 15
# A prior keeps a component from collapsing. It has this share of the covariance that a component
# would have if all lay side by side. Slow rounds magnify it, so it must be small.
_PRIOR = 0.1
_LEAST_VARIANCE = 1e-9
# Rows whose errors' variances are within this much on a log scale count as having the same errors.
_FINE, _POOLED = 0.5, math.inf
# All rounds together may take about so many multiplications. A round takes some for each component
# and row, and inverts a matrix for each component and block, at a further fixed cost.
_BUDGET = 3e9
_COST_OF_AN_INVERSE = 3000


def deconvolved(
    values: Tensor, variances: Tensor, weights: Tensor, copies: int, generator: torch.Generator
) -> Tensor | None:
    """Give draws ``(copies, n, k)`` of the true values, given their errors' variances ``(n, k)``.

    ``weights`` ``(n,)`` are the rows'. It gives None if mixtures would cost too much.
    """
    sample = torch.randperm(len(values), generator=generator)[:_MOST_ROWS]
    for step in (_FINE, _POOLED):
        blocks = _Blocks(values[sample], variances[sample], weights[sample], step)
        affordable = _BUDGET / blocks.cost / _SHORT_ROUNDS  # These are components in all.
        sizes = [size for size in _SIZES if size * (2 + copies * _SIZE_FACTORS[1]) < affordable]
        if len(sizes) > 2:
            break
    if len(sizes) < 2:
        return None
    best = _best_size(blocks, sizes, generator)

    sizes = (best * torch.linspace(*_SIZE_FACTORS, copies)).round().int().tolist()
    rounds = _SHORT_ROUNDS
    if ((variances > 0) & (variances < HOLE)).any():
        rounds = min(int(rounds * affordable / sum(sizes)), _LONG_ROUNDS)
    mixtures = [_fit(blocks, size, rounds, generator) for size in sizes]
    pieces = zip(*(rows.split(_MOST_ROWS) for rows in (values, variances, weights)), strict=True)
    all_blocks = (_Blocks(x, errors, shares, _FINE) for x, errors, shares in pieces)
    return torch.cat([torch.stack([b.draw(m, generator) for m in mixtures]) for b in all_blocks], 1)


class _Mixture(NamedTuple):
    """The weights ``(m,)``, means ``(m, k, 1)`` and covariances ``(m, k, k)`` of m components."""

    weights: Tensor
    means: Tensor
    covariances: Tensor


class _Blocks:
    """Rows in b blocks of equal length, within which all rows have the same errors.

    A block then needs one inverse for each component, and its rows count only by their moments.

    Attributes:
        values: ``(b, length, k)``, padded with zeros.
        is_real: ``(b, length)``: false for the padding.
        weights: ``(b, 1, length)``: the rows' weights.
        errors: The errors' covariances ``(b, 1, k, k)``.
        monomials: ``(b, length, 1 + k + k * k)``: 1, the values, and their products.
        cost: The multiplications that one component takes in a round.
    """

    def __init__(self, values: Tensor, variances: Tensor, weights: Tensor, step: float) -> None:
        rows, width = values.shape
        is_noisy = (variances > 0) & (variances < HOLE)
        # Exact cells and holes get classes that no noisy cell has.
        classes = (variances.log() / step).round().add(0.0).where(is_noisy, variances + HOLE)
        _, patterns, counts = first_equal_rows(classes).unique(True, True, True)
        length = math.ceil(rows / len(counts) / 2)
        blocks_a_pattern = (counts + length - 1) // length
        padding = blocks_a_pattern * length - counts
        self.places = (
            patterns.argsort(stable=True).argsort() + (padding.cumsum(0) - padding)[patterns]
        )

        def in_blocks(by_row: Tensor) -> Tensor:
            padded = by_row.new_zeros(rows + int(padding.sum()), by_row.shape[1])
            return padded.index_copy(0, self.places, by_row).unflatten(0, (-1, length))

        products = (values[:, :, None] * values[:, None]).flatten(1)
        self.monomials = in_blocks(torch.cat([values.new_ones(rows, 1), values, products], 1))
        # The weights add up to the effective number of rows, against which a prior is weighed.
        self.weights = in_blocks(weights[:, None]).mT * weights.sum() / weights.square().sum()
        self.is_real = self.monomials[..., 0] > 0
        self.values = self.monomials[..., 1 : 1 + width]
        mean_variances = in_blocks(variances).sum(1) / self.is_real.sum(1, keepdim=True)
        self.errors = mean_variances.diag_embed()[:, None]
        inverses = len(self.errors) * (_COST_OF_AN_INVERSE + 10 * width**3)
        self.cost = self.monomials.numel() + inverses

    def log_densities(self, mixture: _Mixture) -> tuple[Tensor, Tensor]:
        """Give each component's weighted log density ``(b, m, length)``, up to a constant.

        The second result has the gains ``(b, m, k, k)``, which map a row's distance from a
        component's mean to that of its true values.
        """
        weights, means, covariances = mixture
        factors = torch.linalg.cholesky(covariances + self.errors)
        precisions = factors.cholesky_inverse()
        linear = precisions @ means
        log_volumes = factors.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        constant = weights.log() - log_volumes - (linear * means).sum((-2, -1)) / 2
        terms = [constant[..., None], linear[..., 0], -precisions.flatten(-2) / 2]
        return torch.cat(terms, -1) @ self.monomials.mT, covariances @ precisions

    def moments(self, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Sum 1, the values and their products in each block, by the shares ``(b, m, length)``."""
        width = self.values.shape[-1]
        totals = (shares * self.weights) @ self.monomials
        counts, sums, products = totals.split([1, width, width**2], -1)
        return counts[..., None], sums[..., None], products.unflatten(-1, (width, width))

    def improved(self, mixture: _Mixture, prior: Tensor) -> _Mixture:
        """Take one round of EM."""
        log_densities, gains = self.log_densities(mixture)
        counts, sums, products = self.moments(log_densities.softmax(1))
        # Given a component, a row's true values are normal around offsets + gains @ values.
        offsets = mixture.means - gains @ mixture.means
        spread = mixture.covariances - gains @ mixture.covariances
        gained = gains @ sums
        true_sums = counts * offsets + gained
        true_products = offsets @ true_sums.mT + gained @ offsets.mT + gains @ products @ gains.mT
        return _estimate(counts, true_sums, true_products + counts * spread, prior)

    def draw(self, mixture: _Mixture, generator: torch.Generator) -> Tensor:
        """Draw the true values ``(n, k)`` of the rows, in their first order."""
        log_densities, gains = self.log_densities(mixture)
        shares = log_densities.mT.flatten(0, 1)[self.places].softmax(1)
        components = torch.multinomial(shares, 1, generator=generator)[:, 0]
        blocks = self.places // self.values.shape[1]
        means, values = mixture.means[components], self.values.flatten(0, 1)[self.places, :, None]

        # A draw of the prior is corrected by how far its simulated reading misses (Matheron's
        # rule).
        first, second = torch.randn(2, *values.shape, dtype=values.dtype, generator=generator)
        drawn = means + torch.linalg.cholesky(mixture.covariances)[components] @ first
        simulated = drawn + self.errors[blocks, 0].sqrt() @ second
        return (drawn + gains[blocks, components] @ (values - simulated))[..., 0]


def _estimate(counts: Tensor, sums: Tensor, products: Tensor, prior: Tensor) -> _Mixture:
    """Give the mixture of these moments by block. Each covariance counts ``prior`` as a row."""
    totals = counts.sum(0) + _LEAST_VARIANCE
    means = sums.sum(0) / totals
    scatter = products.sum(0) - totals * means @ means.mT
    covariances = ((scatter + scatter.mT) / 2 + prior) / (totals + 1)
    covariances.diagonal(dim1=-2, dim2=-1).add_(_LEAST_VARIANCE)
    return _Mixture(totals.flatten() / totals.sum(), means, covariances)


def _fit(blocks: _Blocks, size: int, rounds: int, generator: torch.Generator) -> _Mixture:
    """Fit a mixture of so many components, from the clusters of a few rounds of k-means."""
    values = blocks.values[blocks.is_real]
    prior = _PRIOR * values.T.cov().view(values.shape[1], -1) / size**2
    centres = values[torch.randperm(len(values), generator=generator)[:size]]
    for _ in range(_K_MEANS_ROUNDS):
        nearest = torch.cdist(blocks.values, centres).argmin(-1)
        mixture = _estimate(*blocks.moments(one_hot(nearest, len(centres)).mT.to(values)), prior)
        centres = mixture.means[..., 0]
    for _ in range(rounds):
        mixture = blocks.improved(mixture, prior)
    return mixture


def _best_size(blocks: _Blocks, sizes: list[int], generator: torch.Generator) -> int:
    """Give the last of the sizes before the Bayesian information criterion stops improving."""
    rows, width = float(blocks.weights.sum()), blocks.values.shape[-1]
    cost_a_component = (width + 1) * (width + 2) / 2 * math.log(rows) / 2
    best, best_score = 1, -math.inf
    for size in sizes:
        log_densities, _ = blocks.log_densities(_fit(blocks, size, _SHORT_ROUNDS, generator))
        log_likelihood = (blocks.weights * log_densities.logsumexp(1, keepdim=True)).sum()
        score = float(log_likelihood) - size * cost_a_component
        if not score > best_score:
            break
        best, best_score = size, score
    return best
