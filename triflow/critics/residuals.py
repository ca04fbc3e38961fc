"""Turn a regression into a guest, by giving it the law of its own held-out errors."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from triflow.critics import student
from triflow.critics.protocol import NODES, Cases

_ROUNDS = 8
_LEAST_VARIANCE = 1e-12


class Regression(Protocol):
    """A model of a level's mean, and of how uncertain that is."""

    def predict(self, inputs: Tensor) -> Tensor:
        """Give the means, and the errors' scales up to one common factor, as ``(2, n)``."""


@dataclass(frozen=True)
class WithErrors:
    """A regression with a law for its errors.

    Attributes:
        held_out: What the regression predicts for each case without that case's fold.
        errors: The quantiles ``(nodes, 1)`` of an error over its scale.
    """

    regression: Regression
    held_out: Tensor
    errors: Tensor

    @classmethod
    def of(cls, regression: Regression, held_out: Tensor, cases: Cases, tuned: int) -> "WithErrors":
        """Fit Student errors to the held-out ones, so that overfitting cannot narrow them.

        Those are still too small, by what the ``tuned`` numbers gained from seeing all rows. They
        are enlarged as Akaike's final prediction error is (1970).
        """
        means, scales = held_out
        rows = float(cases.weights.sum())
        growth = math.sqrt((rows + tuned) / max(rows - tuned, 1))
        misses = growth * (cases.levels - means)
        errors = _student_quantiles(misses / scales, cases.weights)
        return cls(regression, torch.stack([cases.levels - misses, scales]), errors[:, None])

    def quantiles(self, inputs: Tensor) -> Tensor:
        means, scales = self.regression.predict(inputs)
        return means + scales * self.errors

    def held_out_quantiles(self) -> Tensor:
        means, scales = self.held_out
        return means + scales * self.errors


def _student_quantiles(errors: Tensor, weights: Tensor) -> Tensor:
    """Give the quantiles of the next error, under the centred Student law that fits these best."""
    rows = float(weights.sum())
    freedoms = errors.new_tensor(student.FREEDOMS)[:, None]
    variances = (errors.square() @ weights / rows).expand_as(freedoms)
    for _ in range(_ROUNDS):  # This is the EM of Kent, Tyler and Vardi (1994).
        robust = weights / (freedoms + errors.square() / variances.clamp(min=_LEAST_VARIANCE))
        variances = (robust @ errors.square() / robust.sum(1))[:, None]
    scales = variances[:, 0].clamp(min=_LEAST_VARIANCE).sqrt()
    fits = [
        (student.log_density(errors / scale, freedom) - scale.log()) @ weights
        for freedom, scale in zip(student.FREEDOMS, scales, strict=True)
    ]
    best = int(torch.stack(fits).argmax())
    # The scale is an estimate too. For normal errors, that leaves as many degrees as rows.
    freedom = 1 / (1 / student.FREEDOMS[best] + 1 / rows)
    return scales[best] * student.from_scores(NODES, round(freedom, 1))
