"""A data frame as the numbers that a flow takes as its context."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from triflow.tables.schema.parts import MOST_LOGITS, Part
from triflow.tables.schema.schema import Schema


@dataclass(frozen=True)
class ContextCodec:
    """A number stays one, and a category has an indicator for each of its commonest values.

    Attributes:
        plans: For each part its label, its number of indicators, and whether it may be missing. A
            hole has an indicator too.
        fillers: What stands in for a missing number.
        lenient: Whether a hole or a category that training lacked says nothing, or is an error.
    """

    schema: Schema
    plans: list[tuple[Any, int, bool]]
    fillers: list[float]
    lenient: bool = False

    @classmethod
    def fitted(cls, schema: Schema, parts: list[Part], frame: pd.DataFrame) -> "ContextCodec":
        values = schema.encode(frame, "context")
        holes = np.isnan(values)
        plans = [
            (p.label, min(p.levels or 0, MOST_LOGITS), bool(h.any()))
            for p, h in zip(parts, holes, strict=True)
        ]
        return cls(schema, plans, (np.nansum(values, 1) / (~holes).sum(1).clip(1)).tolist())

    def encode(self, frame: Any) -> np.ndarray:
        """Contexts ``(n, c)``."""
        frame, columns = as_frame(frame), []
        values = self.schema.encode(frame, "context")
        for name, parts in self.schema.parts.items():
            for part in parts:
                own, (_, count, may_miss) = values[part], self.plans[part]
                unseen = np.isinf(own) | (np.isnan(own) & (not may_miss))
                for row in np.flatnonzero(unseen & (not self.lenient))[:1]:
                    raise ValueError(
                        f"context has {frame[name].iloc[row]!r} in column {name!r}, and no "
                        "training row had the like"
                    )
                indicators = [np.where(unseen, 1 / count, own == code) for code in range(count)]
                columns += indicators or [np.where(np.isfinite(own), own, self.fillers[part])]
                columns += [np.isnan(own)] * may_miss
        return np.array(columns, dtype=float).T

    def to_config(self) -> dict[str, Any]:
        return self.schema.to_config() | {"plans": self.plans, "fillers": self.fillers}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ContextCodec":
        return cls(Schema.from_config(config), config["plans"], config["fillers"])


def as_frame(context: Any) -> pd.DataFrame:
    """A frame, a series, an array, or a mapping of one value a column."""
    if isinstance(context, dict) and not any(map(pd.api.types.is_list_like, context.values())):
        return pd.DataFrame([context])
    return pd.DataFrame(context)
