"""What the training rows leave unknown about a flow, as a normal law of small changes to it.

Under a layer's law, its normal score z is standard normal. A *tilt* makes z normal with another
mean and log scale, both linear in a few *terms*: products of two of the parents' features, either
of which may be the constant 1. The density ratio of a tilted flow is then known in closed form.

``training/tilts.py`` fits the law at the end of a run, and ``inference/copies.py`` gives each copy
of a multiple imputation one draw of it. Nothing else reads it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from triflow.flow.coordinates import Coordinates

SCALE_TERMS = 4  # A log scale reads so many of its stage's first terms.
# Features and normal scores are cut off here, so that no outlier has much say.
_FARTHEST = 5.0


class Tilts(nn.Module):
    """A normal law of the tilts of all stages. Its buffers are None until a run has fitted it.

    A stage's *coefficients* are those of its mean, and then those of its log scale.

    Attributes:
        terms: ``(stages, terms, 2)``: the two rows of ``factors`` whose product each term is.
        mean: ``(stages, coefficients)``.
        deviations: ``(stages, coefficients, rank)``: it turns standard normal noise into the
            deviations from that mean.
    """

    terms: Tensor
    mean: Tensor
    deviations: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("terms", "mean", "deviations"):
            self.register_buffer(name, None)

    @property
    def is_fitted(self) -> bool:
        return self.mean is not None

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw the coefficients ``(count, stages, coefficients)`` of so many tilts."""
        noise = torch.randn(self.deviations.shape[2], count, generator=generator)
        return self.mean + (self.deviations @ noise.to(self.deviations)).permute(2, 0, 1)

    def log_ratios(self, coefficients: Tensor, factors: Tensor, scores: Tensor) -> Tensor:
        """Give the log of each tilted density over the flow's, as ``(n, tilts)``.

        ``factors`` is ``(1 + features, n)``, and the normal ``scores`` are ``(n, stages)``.
        """
        terms, z = evaluate(self.terms, factors), cut_off(scores).T[:, None]
        by_stage = coefficients.transpose(0, 1).to(terms)
        of_mean, of_scale = by_stage.tensor_split([terms.shape[1]], dim=2)
        log_scales = of_scale @ terms[:, :SCALE_TERMS]
        standardised = (z - of_mean @ terms) * (-log_scales).exp()
        return ((z.square() - standardised.square()) / 2 - log_scales).sum(0).T

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        # The training rows set the shapes, so the state decides them, and whether there are any.
        for name in self._buffers:
            stored = state.get(prefix + name)
            self._buffers[name] = None if stored is None else torch.empty_like(stored)
        super()._load_from_state_dict(state, prefix, *arguments)


def factors_of(coordinates: Coordinates, x: Tensor, context: Tensor) -> Tensor:
    """Give a row of ones and the features of rows ``(n, d)``, as ``(1 + features, n)``."""
    features, _ = coordinates.describe(coordinates.levels(x, context), x)
    return nn.functional.pad(cut_off(features), (0, 0, 1, 0), value=1.0)


def evaluate(terms: Tensor, factors: Tensor) -> Tensor:
    """Give the values ``(stages, terms, n)`` of these terms."""
    first, second = terms.to(factors.device).unbind(2)
    return factors[first] * factors[second]


def cut_off(values: Tensor) -> Tensor:
    """Limit features or normal scores, as float32. An undefined one says nothing."""
    return values.float().nan_to_num(0).clamp(-_FARTHEST, _FARTHEST)
