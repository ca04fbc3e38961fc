"""Turn a data frame into the numbers that a flow takes as its context.

A context is given and never drawn, so it needs no margins, rules or decoding. It has a ``Schema``
like the modelled columns, which encodes each column as one or more numbers, its *parts*. A numeric
part then becomes one feature, and a categorical part becomes one-hot indicators.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from triflow.tables.privacy.persons import Persons
from triflow.tables.schema.parts import MOST_LOGITS, Part
from triflow.tables.schema.schema import Schema


class Plan(NamedTuple):
    """The features of one part of a context.

    Attributes:
        label: The part's name.
        indicators: How many of its commonest categories get an indicator. A number has none, and
            is a feature itself.
        may_be_missing: Whether it has a further indicator for a missing value.
    """

    label: Any
    indicators: int
    may_be_missing: bool


@dataclass(frozen=True)
class ContextCodec:
    """The fitted columns of a context.

    Attributes:
        schema: Turns its cells into parts.
        plans: The features of each part.
        fillers: Each part's mean, which stands in for a missing number.
        lenient: Whether to accept a category or a missing value that training lacked. It is then
            encoded as the filler, or as equal indicators. By default it is an error.
    """

    schema: Schema
    plans: list[Plan]
    fillers: list[float]
    lenient: bool = False

    @classmethod
    def fitted(cls, schema: Schema, parts: list[Part], frame: pd.DataFrame) -> "ContextCodec":
        """Plan the features for the training context, from its schema and that schema's parts."""
        values = schema.encode(frame, "context")
        missing = np.isnan(values)
        plans = [
            Plan(part.label, min(part.levels or 0, MOST_LOGITS), has_missing)
            for part, has_missing in zip(parts, missing.any(1).tolist(), strict=True)
        ]
        means = np.nansum(values, 1) / (~missing).sum(1).clip(1)
        return cls(schema, plans, means.tolist())

    @property
    def width(self) -> int:
        """The number c of features."""
        return sum(max(plan.indicators, 1) + plan.may_be_missing for plan in self.plans)

    def encode(self, context: Any, persons: Persons | None = None) -> np.ndarray:
        """Turn a context of n rows into features ``(n, c)``.

        For training, pass the rows' ``persons``, so that categories of very few are disguised.
        """
        frame = as_frame(context)
        parts = self.schema.encode(frame, "context")
        may_be_missing = np.array([[plan.may_be_missing] for plan in self.plans])
        unseen = np.isinf(parts) | (np.isnan(parts) & ~may_be_missing)
        if unseen.any() and not self.lenient:
            part, row = np.argwhere(unseen)[0]
            name = self.schema.owners[part]
            raise ValueError(
                f"context has {frame[name].tolist()[row]!r} in column {name!r}, and no training "
                "row had the like"
            )
        if persons is not None:
            parts = self.schema.disguised(parts, persons)

        features = []
        for values, is_unseen, plan, filler in zip(
            parts, unseen, self.plans, self.fillers, strict=True
        ):
            for code in range(plan.indicators):
                features.append(np.where(is_unseen, 1 / plan.indicators, values == code))
            if not plan.indicators:
                features.append(np.where(np.isfinite(values), values, filler))
            if plan.may_be_missing:
                features.append(np.isnan(values))
        return np.array(features, dtype=float).T

    def to_config(self) -> dict[str, Any]:
        return {**self.schema.to_config(), "plans": self.plans, "fillers": self.fillers}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ContextCodec":
        plans = [*map(Plan._make, config["plans"])]
        return cls(Schema.from_config(config), plans, config["fillers"])


def as_frame(context: Any) -> pd.DataFrame:
    """Make a frame of a frame, a series, an array, or a mapping with one value for each column."""
    if isinstance(context, dict) and not any(map(pd.api.types.is_list_like, context.values())):
        return pd.DataFrame([context])
    return pd.DataFrame(context)
