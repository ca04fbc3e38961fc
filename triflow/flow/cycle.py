"""An invertible map between two unpaired data sets."""

from torch import Tensor, nn

from triflow import checks
from triflow.checks import Data
from triflow.flow.module import TriangularFlow


class Cycle(nn.Module):
    """One flow's Rosenblatt map, then the other's inverse. It carries the first law to the second.

    Each column keeps its rank given the earlier ones, so the two flows need the same order. The
    map passes through normal scores, which stay accurate in the tails.

    Args:
        source: The flow of the rows that ``forward`` takes.
        target: The flow of the rows that it gives.

    Examples:
        >>> cycle = Cycle(TriangularFlow(2), TriangularFlow(2))
        >>> x = cycle.source.sample(5)
        >>> cycle.inverse(cycle(x)).allclose(x, atol=1e-4)
        True
    """

    def __init__(self, source: TriangularFlow, target: TriangularFlow) -> None:
        super().__init__()
        if not (isinstance(source, TriangularFlow) and isinstance(target, TriangularFlow)):
            raise TypeError("source and target must be flows; fit one to each data set")
        for name in ("features", "context", "order"):
            if getattr(source, name) != getattr(target, name):
                raise ValueError(
                    f"source and target must have the same {name}, not {getattr(source, name)} "
                    f"and {getattr(target, name)}"
                )
        for ours, theirs in zip(source.all_names, target.all_names, strict=True):
            if (
                ours
                and theirs
                and any(a != b and a in theirs for a, b in zip(ours, theirs, strict=True))
            ):
                raise ValueError(
                    f"source has the columns {[*ours]}, and target has {[*theirs]}; fit both with "
                    "their columns in the same order"
                )
        self.source, self.target = source, target

    def forward(self, x: Data, context: Data | None = None) -> Tensor:
        """Source rows ``(..., d)`` as the target would have them."""
        return _carry(self.source, self.target, x, context)

    def inverse(self, x: Data, context: Data | None = None) -> Tensor:
        """Target rows as the source would have them."""
        return _carry(self.target, self.source, x, context)


def _carry(start: TriangularFlow, end: TriangularFlow, x: Data, context: Data | None) -> Tensor:
    points = start.as_rows(x)
    if context is not None and not (start.embedding or end.embedding):
        context = start.as_context(context)  # both take it in the start's column order
    scores = start.to_normal(points, context)
    cure = "that is not strictly inside the column's support, so it has no image"
    checks.refuse_cells(scores.isinf().cpu(), points.cpu().expand(scores.shape), "x", cure)
    return end.from_normal(scores, context)
