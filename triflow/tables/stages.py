"""One learned part: its outcomes, and what later stages see of it."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triflow.conditioners import describe, feature_count
from triflow.tables.margins import Cells, Margin
from triflow.tables.parts import Part
from triflow.tables.people import count_owners
from triflow.tables.segments import fit_margin
from triflow.tables.text import FEWEST_ROWS_TO_NAME

# The outcomes of a stage: missing, a value of its margin, and the categories that have a logit.
MISSING, BODY, FIRST_CATEGORY = 0, 1, 2
MOST_LOGITS = 64
_MOST_FLAGS = 256


@dataclass
class Stage:
    """How one part is modelled.

    Attributes:
        label: Its name in histories and diagnoses.
        part: Its index among all parts.
        shares: The share of each outcome in the training rows.
        margin: The map of numbers, or of the rarer categories of a long list, to the line.
        frequencies: The sine waves of its place on that line that later stages see.
        flags: Values that they see an indicator of, each with its size. None is missing.
        parents: The earlier stages that it sees; None for all.
        gate: The part whose being missing makes this one missing too.
        gate_value: If set, this one is missing unless the gate has this value.
        timeline: The parts of a time so far, each with its length in days.
        periods: The waves of that time that later stages see, in days.
    """

    label: Any
    part: int
    shares: list[float]
    margin: Margin | None
    frequencies: int
    flags: list[tuple[float | None, float]]
    parents: list[int] | None = None
    gate: int | None = None
    timeline: list[tuple[int, float]] = field(default_factory=list)
    periods: list[float] = field(default_factory=list)
    gate_value: float | None = None

    @classmethod
    def fitted(
        cls, index: int, part: Part, values: np.ndarray, frequencies: int, owners: np.ndarray | None
    ) -> "Stage":
        """The stage of a part with these training values, whose rows may have owners."""
        present, logits = values[~np.isnan(values)], min(part.levels or 0, MOST_LOGITS)
        body = present[present >= logits] if part.levels is not None else present
        if part.levels is not None:
            part = Part(part.label, low=logits, high=part.levels - 1, step=1)
        counts = np.bincount(present[present < logits].astype(int) if logits else [], None, logits)
        shares = np.r_[len(values) - len(present), len(body), counts] / len(values)
        counted = values
        if owners is not None and not logits:
            counted = _without_own_repeats(values, owners)
            body = counted[~np.isnan(counted)]
        margin = fit_margin(body, part) if len(body) else None

        distinct, rows = np.unique(counted, return_counts=True)
        common = np.argsort(-rows, kind="stable")[: _MOST_FLAGS if logits else 8]
        flagged = [
            i for i in common if logits or rows[i] >= max(0.05 * len(values), FEWEST_ROWS_TO_NAME)
        ]
        if shares[MISSING] and len(distinct) - 1 not in flagged:
            flagged.append(len(distinct) - 1)
        # A rare flag is made larger, or the prior would switch it off.
        sizes = np.sqrt(0.5 * len(values) / rows).clip(max=5)
        flags = [(None if np.isnan(distinct[i]) else distinct[i], sizes[i]) for i in flagged]
        frequencies = min(frequencies, (len(distinct) - 1).bit_length()) if margin else 0
        return cls(part.label, index, shares.tolist(), margin, frequencies, flags)

    @property
    def width(self) -> int:
        """The number of its features."""
        smooth = feature_count(self.frequencies) if self.margin else 0
        return smooth + len(self.flags) + 2 * len(self.periods)

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, Cells]:
        """Each value's outcome and cell. The cell is a dummy unless the outcome is the body."""
        logits = len(self.shares) - FIRST_CATEGORY
        listed = (values >= 0) & (values < logits)
        outcomes = np.where(
            listed, FIRST_CATEGORY + values, np.where(np.isnan(values), MISSING, BODY)
        )
        outcomes, zeros = outcomes.astype(int), np.zeros(len(values))
        cells = Cells(zeros, zeros, zeros + 1, zeros, zeros)
        if self.margin:
            body = outcomes == BODY
            own = self.margin.encode(np.nan_to_num(values))
            cells = (
                own
                if body.all()
                else Cells(*(np.where(body, *pair) for pair in zip(own, cells, strict=True)))
            )
        allowed = np.array(self.shares) > 0
        allowed[MISSING] |= self.gate is not None
        return outcomes, cells._replace(
            log_size=np.where(allowed[outcomes], cells.log_size, -np.inf)
        )

    def is_gated(self, parts: np.ndarray) -> np.ndarray:
        """The rows in which an earlier part makes this one missing."""
        if self.gate is None:
            return np.zeros(parts.shape[1], dtype=bool)
        gate = parts[self.gate]
        return np.isnan(gate) if self.gate_value is None else gate != self.gate_value

    def decode(self, outcomes: np.ndarray, z: np.ndarray) -> np.ndarray:
        values = np.where(outcomes == MISSING, math.nan, outcomes - FIRST_CATEGORY)
        return np.where(outcomes == BODY, self.margin.decode(z), values) if self.margin else values

    def features(self, parts: np.ndarray, level: Tensor, residual: Tensor) -> Tensor:
        """``(width, n)``, from all parts so far."""
        values, rows = parts[self.part], []
        if self.margin:
            present = torch.from_numpy(~np.isnan(values))
            rows.append(describe(level, residual * present, self.frequencies))
        if self.flags:
            flagged, sizes = np.array(self.flags, dtype=float).T[..., None]
            same = np.nan_to_num(values, nan=np.inf) == np.nan_to_num(flagged, nan=np.inf)
            rows.append(torch.from_numpy(same) * torch.from_numpy(sizes).float())
        if self.periods:
            days = sum(
                np.nan_to_num(parts[part]).clip(-1e15, 1e15) * size for part, size in self.timeline
            )
            turns = torch.from_numpy(days / np.array(self.periods)[:, None]).frac().float()
            rows += [(math.tau * turns).sin(), (math.tau * turns).cos()]
        return torch.cat(rows)

    def to_config(self) -> dict[str, Any]:
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        return fields | {"margin": self.margin and self.margin.to_config()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Stage":
        fields = dict(config)
        fields["margin"] = config["margin"] and Margin(**config["margin"])
        return cls(**fields)


def _without_own_repeats(values: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """A value that few people hold counts once for each, or one person's visits would be a heap."""
    _, codes = np.unique(values, return_inverse=True)
    kept = (count_owners(codes, owners) >= FEWEST_ROWS_TO_NAME)[codes]
    kept[np.unique(np.stack([codes, owners]), axis=1, return_index=True)[1]] = True
    return values[kept]
