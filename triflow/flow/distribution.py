"""A flow behind the interfaces of ``torch.distributions``."""

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from triflow import checks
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
        return _support_of(self.flow)

    @property
    def mean(self) -> Tensor:
        """Of a flow with one column, without gradients."""
        return self._moment("mean")

    @property
    def variance(self) -> Tensor:
        return self._moment("std").square()

    def cdf(self, value: Tensor) -> Tensor:
        """Of a flow with one column. Values may leave out the last axis, of length 1."""
        return self._map(self.flow.rosenblatt, value)

    def icdf(self, value: Tensor) -> Tensor:
        return self._map(self.flow.inverse_rosenblatt, value)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FlowDistribution":
        return type(self)(self.flow, self.contexts.expand(*batch_shape, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.sample(*self._arguments(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.rsample(*self._arguments(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        densities = self.flow.log_prob(value, self.contexts if self.flow.context else None)
        return densities.expand(torch.broadcast_shapes(densities.shape, self.batch_shape))

    def _arguments(self, shape: Sequence[int]) -> tuple[Sequence[int], Tensor | None]:
        return (shape, self.contexts) if self.flow.context else ((*shape, *self.batch_shape), None)

    def _check_one_column(self) -> None:
        if self.flow.features != 1:
            raise NotImplementedError(
                "this needs a flow with one column; for one of several, use flow.conditional"
            )

    def _map(self, function: Any, value: Tensor) -> Tensor:
        self._check_one_column()
        value = checks.as_tensor(value, "value")
        rows = value if value.shape[-1:] == (1,) else value[..., None]
        result = function(rows, self.contexts if self.flow.context else None)
        result = result.expand(torch.broadcast_shapes(result.shape, (*self.batch_shape, 1)))
        return result if rows is value else result[..., 0]

    def _moment(self, name: str) -> Tensor:
        self._check_one_column()
        contexts = self.contexts.reshape(-1, self.flow.context) if self.flow.context else None
        values = getattr(self.flow.conditional(0, context=contexts), name)()
        values = values.view(*self.batch_shape, 1) if self.flow.context else values
        return values.expand(*self.batch_shape, 1).to(self.flow.device, self.flow.dtype)


class FlowTransform(Transform):
    """From normal scores to a flow's rows. It shares the flow's parameters and gradients."""

    bijective = True
    domain = constraints.real_vector

    def __init__(self, flow: Any, contexts: Tensor, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.flow, self.contexts, self.codomain = flow, contexts, _support_of(flow)
        self.context = contexts if flow.context else None

    def with_cache(self, cache_size: int = 1) -> "FlowTransform":
        return FlowTransform(self.flow, self.contexts, cache_size)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        normal = -0.5 * (x.square() + math.log(math.tau)).sum(-1)
        return normal - self.flow.log_prob(y, self.context)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.broadcast_shapes(shape, (*self.contexts.shape[:-1], 1))

    inverse_shape = forward_shape

    def _call(self, x: Tensor) -> Tensor:
        return self.flow.from_normal(x, self.context)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.flow.to_normal(y, self.context)


def distribution_class() -> type[FlowDistribution]:
    """In a program that has imported Pyro, one that ``pyro.sample`` takes too."""
    return _for_pyro() if "pyro" in sys.modules else FlowDistribution


@functools.cache
def _for_pyro() -> type[FlowDistribution]:
    mixin = sys.modules["pyro"].distributions.torch_distribution.TorchDistributionMixin
    return type("PyroFlowDistribution", (FlowDistribution, mixin), {"__reduce__": _reduce})


def _reduce(law: FlowDistribution) -> tuple[Any, ...]:
    return _rebuild, (law.flow, law.contexts)


def _rebuild(flow: Any, contexts: Tensor) -> FlowDistribution:
    return distribution_class()(flow, contexts)


def _support_of(flow: Any) -> constraints.Constraint:
    parts = [_constraint(support) for support in flow.supports]
    alike = len(set(flow.supports)) == 1
    return constraints.independent(parts[0] if alike else constraints.cat(parts, dim=-1), 1)


def _constraint(support: Support) -> constraints.Constraint:
    if math.isinf(support.low):
        return constraints.real if math.isinf(support.high) else constraints.less_than(support.high)
    if math.isinf(support.high):
        return constraints.greater_than(support.low)
    return constraints.interval(support.low, support.high)
