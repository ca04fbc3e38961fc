"""A flow behind the interface of ``torch.distributions``."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from triflow.supports import Support


class FlowDistribution(Distribution):
    """The laws of a flow at some contexts. It shares the flow's parameters and gradients."""

    has_rsample = True

    def __init__(self, flow: Any, contexts: Tensor) -> None:
        self.flow, self.contexts = flow, contexts
        # A row outside the support has log density -inf, and the flow checks all else.
        super().__init__(contexts.shape[:-1], torch.Size([flow.features]), validate_args=False)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        parts = [_constraint(support) for support in self.flow.supports]
        alike = len(set(self.flow.supports)) == 1
        return constraints.independent(parts[0] if alike else constraints.cat(parts, dim=-1), 1)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self.flow, self.contexts.expand(*batch_shape, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.sample(*self._arguments(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.rsample(*self._arguments(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        densities = self.flow.log_prob(value, self.contexts if self.flow.context else None)
        return densities.expand(torch.broadcast_shapes(densities.shape, self.batch_shape))

    def _arguments(self, shape: Sequence[int]) -> tuple[Sequence[int], Tensor | None]:
        return (shape, self.contexts) if self.flow.context else ((*shape, *self.batch_shape), None)


def _constraint(support: Support) -> constraints.Constraint:
    if math.isinf(support.low):
        return constraints.real if math.isinf(support.high) else constraints.less_than(support.high)
    if math.isinf(support.high):
        return constraints.greater_than(support.low)
    return constraints.interval(support.low, support.high)
