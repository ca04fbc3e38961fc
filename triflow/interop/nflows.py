"""A flow as an nflows transform, and as an nflows flow.

Both wrap a ``TriangularFlow`` and share its parameters. They only change the order of axes and the
names of methods, so that a script for nflows runs with one line changed.
"""

import torch
from nflows.distributions import StandardNormal
from nflows.flows import Flow
from nflows.transforms import Transform
from torch import Tensor, nn

from triflow import checks
from triflow.cdfs.normal import normal_log_density
from triflow.flow import TriangularFlow


class TriangularTransform(Transform):
    """Maps data to normal scores, the direction that nflows calls forward.

    With a ``StandardNormal`` base it makes an ``nflows.flows.Flow`` with the flow's density. Its
    results have the dtype of its input, so it composes with other transforms.

    Examples:
        >>> transform = TriangularTransform(TriangularFlow(3))
        >>> scores, log_determinant = transform(transform.flow.sample(5))
        >>> scores.shape, log_determinant.shape
        (torch.Size([5, 3]), torch.Size([5]))
    """

    def __init__(self, flow: TriangularFlow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The normal scores ``(n, d)`` of rows, and the map's log-determinants ``(n,)``."""
        scores = self.flow.to_normal(inputs, context)
        return _like(inputs, scores, self._log_determinant(inputs, scores, context))

    def inverse(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The rows ``(n, d)`` of normal scores, and the inverse's log-determinants ``(n,)``."""
        rows = self.flow.from_normal(inputs, context)
        return _like(inputs, rows, -self._log_determinant(rows, inputs, context))

    def _log_determinant(self, rows: Tensor, scores: Tensor, context: Tensor | None) -> Tensor:
        """By the change of variables, it is log p(rows) - log N(scores)."""
        # A row outside the supports has infinite scores. It must get -inf, and not inf - inf.
        finite_scores = scores.masked_fill(scores.isinf(), 0)
        normal_log_prob = normal_log_density(finite_scores).sum(-1)
        return self.flow.log_prob(rows, context) - normal_log_prob


def _like(inputs: Tensor, outputs: Tensor, log_determinant: Tensor) -> tuple[Tensor, Tensor]:
    """A transform's two results in the dtype of its inputs."""
    dtype = checks.as_tensor(inputs, "inputs").dtype
    return outputs.to(dtype), log_determinant.to(dtype)


class NFlow(Flow):
    """An ``nflows.flows.Flow`` around a triangular flow, with nflows' shapes and gradients.

    Args:
        flow: The flow, trained or not. Its context is what ``embedding_net`` gives.
        embedding_net: A network that encodes contexts, as in nflows.

    Examples:
        >>> model = NFlow(TriangularFlow(3, context=2))
        >>> model.sample(5, context=torch.zeros(4, 2)).shape
        torch.Size([4, 5, 3])
    """

    def __init__(self, flow: TriangularFlow, embedding_net: nn.Module | None = None) -> None:
        super().__init__(TriangularTransform(flow), StandardNormal([flow.features]), embedding_net)

    @property
    def flow(self) -> TriangularFlow:
        """The flow inside, which shares all parameters."""
        return self._transform.flow

    def sample_and_log_prob(
        self, num_samples: int, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draws ``(B, n, d)`` for B contexts, and their log densities ``(B, n)``.

        Without a context there is no axis B. Both results have the flow's precision.
        """
        rows, log_probs = self.flow.sample_and_log_prob(num_samples, self._embedding_net(context))
        return rows.movedim(0, -2).contiguous(), log_probs.movedim(0, -1).contiguous()

    def _log_prob(self, inputs: Tensor, context: Tensor | None) -> Tensor:
        return self.flow.log_prob(inputs, self._embedding_net(context))

    def _sample(self, num_samples: int, context: Tensor | None) -> Tensor:
        draw = self.flow.rsample if torch.is_grad_enabled() else self.flow.sample
        rows = draw(num_samples, self._embedding_net(context))
        return rows.movedim(0, -2).contiguous()
