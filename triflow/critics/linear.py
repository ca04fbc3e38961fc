"""A Bayesian linear model with Student errors. It knows the most when the rows are fewest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from triflow.critics.protocol import Cases, Guest
from triflow.critics.residuals import WithErrors

# A *ridge* is the errors' variance over the prior variance of a coefficient. The prior on this
# grid makes about any share of explained variance equally likely.
_RIDGES = torch.logspace(-6, 4, 41, dtype=torch.float64, device="cpu")
_ROBUST_FREEDOM = 4.0  # Rows are weighted as under these errors, so that no outlier tilts the line.
_ROUNDS = 2
_TUNED = 3  # The margin's centre, scale and bend were fitted to all rows.
_LEAST_VARIANCE = 1e-12


def fit_linear(cases: Cases) -> Guest:
    """Fit the model to a stage's rows.

    Examples:
        >>> x = torch.linspace(-1, 1, 50).double()[:, None]
        >>> y = 2 * x[:, 0] + 0.1 * (50 * x[:, 0]).sin()
        >>> cases = Cases(x, y, torch.ones_like(y), torch.arange(50) % 5, [])
        >>> fit_linear(cases).quantiles(x.new_tensor([[0.5]])).mean().round(decimals=1).item()
        1.0
    """
    robust = cases._replace(weights=_robust_weights(cases))
    held_out = robust.held_out(lambda others, inputs: Linear.of(others).predict(inputs))
    return WithErrors.of(Linear.of(robust), held_out, cases, _TUNED)


def _robust_weights(cases: Cases) -> Tensor:
    """Weigh outliers down, by some steps of EM for Student errors."""
    weights, rows = cases.weights, cases.weights.sum()
    for _ in range(_ROUNDS):
        means, _ = Linear.of(cases._replace(weights=weights)).predict(cases.inputs)
        squares = (cases.levels - means).square()
        variance = (squares @ weights / rows).clamp(min=_LEAST_VARIANCE)
        weights = cases.weights / (_ROBUST_FREEDOM + squares / variance)
        weights *= rows / weights.sum()
    return weights


@dataclass(frozen=True)
class Linear:
    """The posterior of a ridge regression (Bishop 2006, sections 3.3 and 3.5).

    Attributes:
        centre: The inputs' mean ``(p,)``, at which the prediction is ``intercept``.
        root: ``(p, p)``: a root of the coefficients' covariance.
        variance: That of a new level at the centre.
    """

    centre: Tensor
    intercept: Tensor
    coefficients: Tensor
    root: Tensor
    variance: Tensor

    @classmethod
    def of(cls, cases: Cases) -> "Linear":
        weights = cases.weights
        rows = weights.sum()
        centre, intercept = weights @ cases.inputs / rows, weights @ cases.levels / rows
        x, y = cases.inputs - centre, cases.levels - intercept
        eigenvalues, axes = torch.linalg.eigh((x.T * weights) @ x)
        along_axes = axes.T @ (x.T @ (weights * y))

        # The evidence of each ridge has the errors' variance integrated out.
        inverses = 1 / (eigenvalues.clamp(min=0) + _RIDGES[:, None])
        left = (y.square() @ weights - inverses @ along_axes.square()).clamp(min=_LEAST_VARIANCE)
        log_evidence = ((_RIDGES[:, None] * inverses).log().sum(1) - (rows - 1) * left.log()) / 2
        shares = _RIDGES / (_RIDGES + max(len(centre), 1))
        posterior = (log_evidence + (shares * (1 - shares)).log()).softmax(0)

        slopes = inverses * along_axes
        mean_slopes = posterior @ slopes
        variances = left / (rows - 1).clamp(min=1)
        slope_variances = posterior @ (variances[:, None] * inverses + (slopes - mean_slopes) ** 2)
        variance = posterior @ variances * (1 + 1 / rows)
        return cls(centre, intercept, axes @ mean_slopes, axes * slope_variances.sqrt(), variance)

    def predict(self, inputs: Tensor) -> Tensor:
        centred = inputs - self.centre
        variances = (centred @ self.root).square().sum(1) + self.variance
        return torch.stack([self.intercept + centred @ self.coefficients, variances.sqrt()])
