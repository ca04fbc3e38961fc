"""The training rows and the validation rows as one table, since both are completed together."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triflow.observed import Readings
from triflow.rows import RowSource


class Joined(NamedTuple):
    """Some sources, and the readings, contexts and weights of their n rows, source after source."""

    sources: Sequence[RowSource]
    readings: Readings
    contexts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, sources: Sequence[RowSource]) -> "Joined":
        """Read these sources. One without readings has exact rows."""
        by_source = [source.row_readings or Readings.exact(source[:].x) for source in sources]
        readings = Readings(*map(torch.cat, zip(*by_source, strict=True)))
        contexts = torch.cat([source[:].context.double() for source in sources])
        weights = torch.cat([source[:].weights for source in sources])
        return cls(sources, readings, contexts, weights)

    def apart(self, cells: Tensor) -> list[tuple[RowSource, Tensor]]:
        """Pair each source with its rows of a tensor ``(..., n, d)``."""
        parts = cells.split([len(source) for source in self.sources], dim=-2)
        return list(zip(self.sources, parts, strict=True))
