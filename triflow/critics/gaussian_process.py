"""A Gaussian process. It finds smooth curves in few rows, and what near neighbours share.

Its covariance is the sum of a linear kernel, a smooth (squared exponential) one and a rough
(Matérn 1/2) one, plus noise. The last two have a length for each input. See Rasmussen and Williams
(2006), whose equations 2.25, 2.26 and 5.9 are used here. It computes in float32, for speed.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.critics.protocol import Cases, Guest
from triflow.critics.residuals import WithErrors
from triflow.critics.spreads import WithSpreads

# The kernel is tuned by Adam on small batches, as a step costs the cube of its rows.
_STEPS, _BATCH_SIZE, _LEARNING_RATE, _BETAS = 30, 192, 0.35, (0.7, 0.9)
_STARTING_LOG_VARIANCES = (-0.5, -2.5, -1.0, -2.5)
_ROUGH_LOG_RATE = 1.0  # The rough kernel starts with lengths that are shorter by this logarithm.
# The noise has at least this share of a level's variance, which float32 needs to stay definite.
_JITTER = 1e-4
_LEAST_DISTANCE = 1e-3  # Rounding blurs shorter distances.
_FARTHEST_EXPONENT = 30.0  # Smaller covariances would become subnormal, which CPUs are slow at.
_ROWS_AT_ONCE = 256  # So many rows' covariances stay in the processor's cache.


def fit_gaussian_process(cases: Cases) -> Guest | None:
    """Fit the process to a stage's rows, of which it keeps a copy. It is None if rounding fails."""
    process = _Process.of(_tune(cases), cases)
    held_out = process.held_out(cases)
    if not held_out.isfinite().all():
        return None
    # About half of the lengths are too long to matter.
    tuned = process.kernel.rates.numel() // 2 + len(process.kernel.variances)
    return WithErrors.of(*WithSpreads.of(process, held_out, cases), cases, tuned)


class _Kernel(NamedTuple):
    """The covariance function.

    Attributes:
        rates: ``(2, p)``: one over each input's length, in the smooth and in the rough kernel.
        variances: Those of the smooth, the rough and the linear kernel, and of the noise.
    """

    rates: Tensor
    variances: Tensor

    def terms(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the smooth and the rough covariances ``(m, n)``, and the latter's distances."""
        smooth_rates, rough_rates = self.rates
        smooth_variance, rough_variance, _, _ = self.variances.tolist()
        halves = _squared_distances(first, second, smooth_rates / math.sqrt(2))
        squares = _squared_distances(first, second, rough_rates)
        distances = squares.clamp_(_LEAST_DISTANCE**2, _FARTHEST_EXPONENT**2).sqrt_()
        smooth = halves.clamp_(0, _FARTHEST_EXPONENT).neg_().exp_().mul_(smooth_variance)
        return smooth, distances.neg().exp_().mul_(rough_variance), distances

    def between(self, first: Tensor, second: Tensor) -> Tensor:
        """Give the covariances ``(m, n)`` of the means at two sets of inputs."""
        smooth, rough, _ = self.terms(first, second)
        return smooth.add_(rough).addmm_(first, second.T, alpha=self.slope_variance)

    def prior_variances(self, inputs: Tensor) -> Tensor:
        """Give the variances ``(n,)`` of the levels at these inputs, before any row is seen."""
        of_slopes = self.slope_variance * inputs.square().sum(1)
        return self.variances[:2].sum() + of_slopes + self.noise

    @property
    def slope_variance(self) -> float:
        return float(self.variances[2]) / self.rates.shape[1]

    @property
    def noise(self) -> float:
        return float(self.variances[3] + _JITTER * self.variances.sum().clamp(min=1))


@dataclass(frozen=True)
class _Process:
    """The posterior, given rows with these ``inputs``.

    Attributes:
        whitening: The inverse of the Cholesky factor of the rows' covariance.
        solved: That covariance's inverse times the rows' levels.
    """

    kernel: _Kernel
    inputs: Tensor
    whitening: Tensor
    solved: Tensor

    @classmethod
    def of(cls, kernel: _Kernel, cases: Cases) -> "_Process":
        inputs = cases.inputs.float()
        covariance = torch.cat([kernel.between(x, inputs) for x in inputs.split(_ROWS_AT_ONCE)])
        whitening = _whitening(covariance, kernel, cases)
        return cls(kernel, inputs, whitening, whitening @ cases.levels.float() @ whitening)

    def predict(self, inputs: Tensor) -> Tensor:
        means, variances = [], []
        for piece in inputs.float().split(_ROWS_AT_ONCE):
            covariances = self.kernel.between(piece, self.inputs)
            means.append(covariances @ self.solved)
            explained = self._squared_lengths(covariances)
            variances.append(self.kernel.prior_variances(piece) - explained)
        scales = torch.cat(variances).clamp(min=self.kernel.noise).sqrt()
        return torch.stack([torch.cat(means), scales]).double()

    def held_out(self, cases: Cases) -> Tensor:
        """Predict each of its own cases from the other folds, by a block form of equation 5.12."""
        means, variances = cases.levels.clone(), self.kernel.noise * (1 - 1 / cases.weights)
        for fold in cases.folds.unique():
            rows = cases.folds == fold
            columns = self.whitening[:, rows]
            covariance = torch.linalg.inv_ex(columns.T @ columns).inverse
            means[rows] -= covariance @ self.solved[rows]
            variances[rows] += covariance.diagonal()
        return torch.stack([means, variances.clamp(min=self.kernel.noise).sqrt()])

    def _squared_lengths(self, covariances: Tensor) -> Tensor:
        """Give those ``(m,)`` of whitened covariances. Blocks skip the triangle's zeros."""
        total = covariances.new_zeros(len(covariances))
        for start in range(0, len(self.inputs), _ROWS_AT_ONCE):
            stop = start + _ROWS_AT_ONCE
            total += (covariances[:, :stop] @ self.whitening[start:stop, :stop].T).square_().sum(1)
        return total


def _tune(cases: Cases) -> _Kernel:
    """Climb the marginal likelihood.

    Random batches show the long lengths. Every second batch is a row's nearest neighbours, which
    show the short ones and the noise (Chen, Zheng, Al Kontar and Raskutti 2020).
    """
    rows, width = cases.inputs.shape
    generator = torch.Generator().manual_seed(0)
    log_rates = torch.tensor([[0.0], [_ROUGH_LOG_RATE]]).repeat(1, width) - math.log(width) / 2
    logs = torch.cat([log_rates.flatten(), torch.tensor(_STARTING_LOG_VARIANCES)]).float()
    mean, square = torch.zeros(2, len(logs), dtype=logs.dtype)

    def current() -> _Kernel:
        rates, variances = logs.exp().tensor_split([2 * width])
        return _Kernel(rates.view(2, width), variances)

    for step in range(1, _STEPS + 1):
        kernel, batch = current(), torch.randperm(rows, generator=generator)[:_BATCH_SIZE]
        if step % 2 == 0:
            gaps = (cases.inputs - cases.inputs[batch[0]]) * kernel.rates[0]
            batch = gaps.square().sum(1).topk(len(batch), largest=False).indices
        gradient = _gradient(kernel, cases.take(batch)).nan_to_num(0)
        mean.lerp_(gradient, (1 - _BETAS[0]) / (1 - _BETAS[0] ** step))
        square.lerp_(gradient.square(), (1 - _BETAS[1]) / (1 - _BETAS[1] ** step))
        rate = _LEARNING_RATE * min(1, 2 * (_STEPS + 1 - step) / _STEPS)
        logs -= rate * mean / (square.sqrt() + 1e-8)
    return current()


def _gradient(kernel: _Kernel, cases: Cases) -> Tensor:
    """Give the gradient of minus twice the log marginal likelihood, in the kernel's logarithms."""
    x = cases.inputs.float()
    smooth, rough, distances = kernel.terms(x, x)
    linear = kernel.slope_variance * x @ x.T
    whitening = _whitening(smooth + rough + linear, kernel, cases)
    precision = whitening.T @ whitening
    solved = precision @ cases.levels.float()
    by_covariance = precision.addr_(solved, solved, alpha=-1)

    def by_log_rates(by_half_square: Tensor, rates: Tensor) -> Tensor:
        """Sum a symmetric matrix times each input's squared, scaled differences."""
        sums = by_half_square.sum(1) @ x.square() - (by_half_square @ x * x).sum(0)
        return 2 * sums * rates.square()

    terms = [term.mul_(by_covariance) for term in (smooth, rough, linear)]
    by_noise = kernel.variances[3] * (by_covariance.diagonal() / cases.weights.float()).sum()
    by_variances = torch.stack([*(term.sum() for term in terms), by_noise])
    by_smooth_rates = -by_log_rates(smooth, kernel.rates[0])
    by_rough_rates = -by_log_rates(rough.div_(distances).fill_diagonal_(0), kernel.rates[1])
    return torch.cat([by_smooth_rates, by_rough_rates, by_variances])


def _whitening(covariance: Tensor, kernel: _Kernel, cases: Cases) -> Tensor:
    """Add the noise, of which a heavier row has less, and give the Cholesky factor's inverse.

    If rounding has left no factor, the result is NaN.
    """
    covariance.diagonal().add_(kernel.noise / cases.weights.float())
    factor, failure = torch.linalg.cholesky_ex(covariance)
    if failure:
        return factor.fill_(math.nan)
    return torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False)


def _squared_distances(first: Tensor, second: Tensor, rates: Tensor) -> Tensor:
    first, second = first * rates, second * rates
    lengths = first.square().sum(1, keepdim=True) + second.square().sum(1)
    return lengths.addmm_(first, second.T, alpha=-2)
