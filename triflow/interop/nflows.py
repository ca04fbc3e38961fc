"""The flow's map as an nflows transform."""

import math

from nflows.transforms import Transform
from torch import Tensor

from triflow.flow import TriangularFlow


class TriangularTransform(Transform):
    """Maps data to normal scores, the direction that nflows calls forward.

    With a ``StandardNormal`` base it makes an ``nflows.flows.Flow`` with the flow's density.

    Example:
        >>> transform = TriangularTransform(TriangularFlow(3))
        >>> scores, log_determinant = transform(transform.flow.sample(5))
        >>> scores.shape, log_determinant.shape
        (torch.Size([5, 3]), torch.Size([5]))
    """

    def __init__(self, flow: TriangularFlow) -> None:
        super().__init__()
        self.flow = flow

    def forward(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The normal scores of rows, and the log-determinant of the map."""
        scores = self.flow.to_normal(inputs, context)
        return scores, self._log_determinant(inputs, scores, context)

    def inverse(self, inputs: Tensor, context: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The rows with these normal scores, and the log-determinant of the inverse map."""
        rows = self.flow.from_normal(inputs, context)
        return rows, -self._log_determinant(rows, inputs, context)

    def _log_determinant(self, rows: Tensor, scores: Tensor, context: Tensor | None) -> Tensor:
        # A row outside the supports has infinite scores; it must get -inf, and not inf - inf.
        scores = scores.masked_fill(scores.isinf(), 0)
        normal_density = -0.5 * (scores.square() + math.log(math.tau)).sum(-1)
        return self.flow.log_prob(rows, context) - normal_density
