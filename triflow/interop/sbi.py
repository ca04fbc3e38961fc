"""A density estimator for sbi's neural posterior estimation.

sbi calls the result of ``builder`` with its first simulations, and then trains the estimator by its
own loss. In sbi's words, the flow's rows are the parameters theta, and its context is the data x.
"""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from sbi.neural_nets.embedding_nets import PermutationInvariantEmbedding
from sbi.neural_nets.estimators import ConditionalDensityEstimator
from sbi.utils.sbiutils import Standardize
from torch import Tensor, nn

from triflow import checks
from triflow.flow import TriangularFlow


class FlowEstimator(ConditionalDensityEstimator):
    """A flow of parameters given simulated data, with sbi's shapes. The flow is ``net``.

    Args:
        theta: Parameters ``(n, d)``, to which the new flow is calibrated.
        x: The data ``(n, ...)`` that were simulated from them.
        embedding_net: A network that turns standardised data into the flow's context.
        **options: Those of ``TriangularFlow``.
    """

    def __init__(
        self, theta: Tensor, x: Tensor, embedding_net: nn.Module | None = None, **options: Any
    ) -> None:
        embedding: nn.Module = nn.Identity()
        if embedding_net is not None:  # Unlike the flow, a network needs its input scaled.
            embedding = nn.Sequential(_standardiser(x, embedding_net), embedding_net)
        with torch.no_grad():
            context = embedding(x).reshape(len(x), -1)
        flow = TriangularFlow(theta.shape[1], context.shape[1], **options)
        # Margins that are fitted to an untrained network's outputs would magnify its every step.
        context_learns = any(parameter.requires_grad for parameter in embedding.parameters())
        flow.calibrate(theta, None if context_learns else context)
        super().__init__(flow, theta.shape[1:], x.shape[1:])
        self.embedding = embedding

    @property
    def embedding_net(self) -> nn.Module:
        """What turns data into the flow's context."""
        return self.embedding

    def log_prob(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        """Log densities ``(samples, batch)``."""
        return torch.atleast_2d(self.net(input, self._context(condition)))

    def loss(self, input: Tensor, condition: Tensor, **_: Any) -> Tensor:
        """The negative log-likelihood ``(batch,)``."""
        return -self.log_prob(input, condition)[0]

    def sample(self, sample_shape: torch.Size, condition: Tensor, **_: Any) -> Tensor:
        """Draws ``(*sample_shape, batch, d)``."""
        flow: Any = self.net
        return flow.sample(sample_shape, self._context(condition))

    def _context(self, condition: Tensor) -> Tensor:
        """The flow's contexts ``(*batch, c)`` for data ``(*batch, *condition_shape)``."""
        self._check_condition_shape(condition)
        batch = condition.shape[: condition.ndim - len(self.condition_shape)]
        embedded = self.embedding(condition.reshape(-1, *self.condition_shape))
        return embedded.reshape(*batch, -1)


def _standardiser(x: Tensor, embedding_net: nn.Module) -> nn.Module:
    """A scaler for each entry of x. Exchangeable trials share a scale, and may be NaN."""
    rows = x.flatten(0, 1) if isinstance(embedding_net, PermutationInvariantEmbedding) else x
    mean = rows.double().nanmean(0)
    deviation = (rows - mean).square().nanmean(0).sqrt()
    return Standardize(mean.to(x.dtype), deviation.where(deviation > 0, 1).to(x.dtype))


def builder(
    embedding_net: nn.Module | None = None, **options: Any
) -> Callable[[Tensor, Tensor], FlowEstimator]:
    """The ``density_estimator`` of ``sbi.inference.NPE``. The options are ``TriangularFlow``'s.

    Examples:
        >>> theta, x = torch.randn(50, 2), torch.randn(50, 3)
        >>> estimator = builder(hidden_features=(8,))(theta, x)
        >>> estimator.sample(torch.Size([5]), x[:4]).shape
        torch.Size([5, 4, 2])
    """
    known = ["embedding_net", *signature(TriangularFlow).parameters]
    checks.check_keywords("builder", options, known)
    return partial(FlowEstimator, embedding_net=embedding_net, **options)
