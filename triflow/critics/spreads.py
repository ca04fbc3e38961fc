"""Let the size of a regression's errors depend on its inputs and on what it predicts.

This is Harvey's (1976) model, in which the logarithm of the scale is linear. It is fitted to
held-out errors by a Bayesian regression, so it stays constant unless those show otherwise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from triflow.critics.linear import Linear
from triflow.critics.protocol import Cases
from triflow.critics.residuals import Regression

# This share of the median size is added to each error's, or those near zero would have most of the
# say in the logarithms. That flattens the slopes, and the factor makes up for it.
_FLOOR, _SLOPE_FACTOR = 0.3, 1.3
_FARTHEST_TERM = 3.0  # Beyond this, a line in the logarithm would make a scale explode.


@dataclass(frozen=True)
class WithSpreads:
    """A ``regression`` whose scales are multiplied by what ``log_factors`` predicts."""

    regression: Regression
    log_factors: Linear

    @classmethod
    def of(
        cls, regression: Regression, held_out: Tensor, cases: Cases
    ) -> tuple["WithSpreads", Tensor]:
        """Fit it to a regression's held-out predictions ``(2, n)``, and give its own of those."""
        means, scales = held_out
        sizes = ((cases.levels - means) / scales).abs()
        logs = (sizes + _FLOOR * sizes.median()).clamp(min=torch.finfo(sizes.dtype).eps).log()
        of_errors = cases._replace(inputs=_terms(cases.inputs, held_out), levels=logs - logs.mean())
        log_factors, _ = of_errors.held_out(lambda others, terms: Linear.of(others).predict(terms))
        return cls(regression, Linear.of(of_errors)), _scaled(held_out, log_factors)

    def predict(self, inputs: Tensor) -> Tensor:
        predictions = self.regression.predict(inputs)
        log_factors, _ = self.log_factors.predict(_terms(inputs, predictions))
        return _scaled(predictions, log_factors)


def _terms(inputs: Tensor, predictions: Tensor) -> Tensor:
    """Give the inputs, the means and the log scales, and the sizes of all those, as columns."""
    means, scales = predictions
    terms = torch.column_stack([inputs, means, scales.log()]).clamp(-_FARTHEST_TERM, _FARTHEST_TERM)
    return torch.cat([terms, terms.abs()], 1)


def _scaled(predictions: Tensor, log_factors: Tensor) -> Tensor:
    means, scales = predictions
    return torch.stack([means, scales * (_SLOPE_FACTOR * log_factors).exp()])
