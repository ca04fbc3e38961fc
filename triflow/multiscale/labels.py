"""Turn the context of some items into numbers: class labels become indicators."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks

_MOST_CLASSES = 256


class ItemContext(NamedTuple):
    """What a model is given for each item.

    Attributes:
        width: The numbers that the flows see of it, or 0 if there is no context.
        classes: The ascending labels, if the context is one label for each item.
    """

    width: int = 0
    classes: list[Any] | None = None

    @classmethod
    def fitted(cls, context: Any, count: int) -> "ItemContext":
        """A flat array of integers, booleans or text holds labels, and any other array numbers."""
        if context is None:
            return cls()
        labels = _as_array(context)
        if labels.shape != (count,) or labels.dtype.kind == "f":
            return cls(checks.as_table(context, "context", rows=count).shape[1])
        if any(not isinstance(label, int | str) for label in {*labels.tolist()}):
            raise ValueError(
                "each label in context must be a whole number or text, and not missing"
            )
        classes = np.unique(labels).tolist()
        if len(classes) > _MOST_CLASSES:
            raise ValueError(
                f"context has {len(classes):,} different labels, and at most {_MOST_CLASSES} work; "
                "if they are amounts, pass them as floats"
            )
        return cls(len(classes), classes)

    def encode(self, context: Any, name: str = "context") -> Tensor:
        """Give contexts ``(..., width)``."""
        if context is None and self.classes:
            raise ValueError(f"{name} is missing: this model needs labels, of {self.classes}")
        if context is not None and not self.width:
            raise ValueError(f"{name} is not expected: this model was fitted without one")
        if not self.classes:
            return checks.as_context(context, self.width)
        labels = _as_array(context)
        indicators = labels[..., None] == np.array(self.classes)
        if not indicators.any(-1).all():
            unknown = labels[~indicators.any(-1)].tolist()[0]
            raise ValueError(f"{name} has the label {unknown!r}, which is not among {self.classes}")
        return torch.from_numpy(indicators).float()


def _as_array(context: Any) -> np.ndarray:
    return context.numpy(force=True) if isinstance(context, Tensor) else np.asarray(context)
