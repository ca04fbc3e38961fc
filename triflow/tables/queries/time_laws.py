"""The law of a column of times or durations."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.inference.conditional import Conditional
from triflow.inference.conditional.law import Units
from triflow.inference.conditional.methods import Sampled, with_a_value
from triflow.inference.conditioning import Conditions
from triflow.inference.particles import ROUGH
from triflow.inference.questions import row_labels
from triflow.tables.codec import Codec
from triflow.tables.queries.laws import part_law, table_law
from triflow.tables.schema import dtypes, microseconds
from triflow.tables.schema.columns import Column
from triflow.tables.schema.times import DAY, TimeColumn

_FEWEST_DRAWS = 64  # behind a mean; a row that has fewer draws again, with no sentinel allowed

# (the condition of each row (n,), the values (n,) of some parts) -> log marginals (n,)
LogJoints = Callable[[np.ndarray, dict[int, np.ndarray]], Tensor]


class TimeLaw(Conditional):
    """Means, deviations, quantiles and draws are arrays of times or durations.

    A sentinel, such as an open end in 9999, is a mark and no date. So the mean and the deviation
    are those of the other times, and ``sentinel_probabilities`` has its chance.
    """

    def __init__(self, column: Column, law: Conditional) -> None:
        """``law`` is in microseconds."""
        super().__init__(law.methods, law.index, law.name, law.units)
        self.column = column

    def mean(self) -> Any:
        return microseconds.as_results(self.column, super().mean().numpy())

    def std(self) -> Any:
        return microseconds.as_durations(super().std().numpy())

    def probabilities(self) -> pd.DataFrame:
        """Without the days that no row has."""
        chances = super().probabilities()
        return chances.loc[:, chances.any()]

    def sentinel_probabilities(self) -> pd.DataFrame:
        """A row for each row, and a column for each sentinel that the column has."""
        sentinels = _sentinels_of(self.column)
        labels = pd.Index(self._decode(sentinels), name=self.name)
        return pd.DataFrame(self.masses(sentinels).T.numpy(), self.index, labels)

    def _likely_values(self) -> Tensor:
        """Of days that are drawn, only those: the span up to a sentinel has too many."""
        drawn = [method.draws for _, method in self.methods if isinstance(method, _OfParts)]
        if drawn and self.units.grid[0] == DAY:
            return drawn[0][~drawn[0].isnan()].unique()
        return super()._likely_values()

    def _encode(self, y: Any) -> Tensor:
        cells = np.asarray(dtypes.plain(y) if isinstance(y, pd.Series) else y)
        counts = microseconds.from_cells(self.column, pd.Series(cells.ravel()).infer_objects())
        return super()._encode(counts.reshape(cells.shape))

    def _decode(self, x: Tensor) -> Any:
        return microseconds.as_results(self.column, super()._decode(x).numpy())


class _OfParts(Sampled):
    """For a time that several of the flow's columns make up. It serves the conditions ``rows``."""

    def __init__(
        self, codec: Codec, time: TimeColumn, conditions: Conditions, log_joints: LogJoints
    ) -> None:
        self.codec, self.time, self.log_joints = codec, time, log_joints
        self.parts = codec.schema.parts[time.name]
        first = (codec.columns_behind(time.name) or [0])[0]
        if self.parts[0] in codec.learned:
            conditions = conditions.changed(conditions.known.with_column(first, None))
        self.rows = with_a_value(conditions, first, torch.arange(len(conditions)))
        super().__init__(conditions.take(self.rows), first)

    def log_prob(self, y: Tensor) -> Tensor:
        values = self.time.parted(microseconds.as_times(y.flatten().numpy()))
        rows = self.rows.repeat(len(y)).numpy()
        joints = self.log_joints(rows, dict(zip(self.parts, values, strict=False)))
        return (joints.view(y.shape) - self.log_total).clamp(max=0)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Without the sentinels. They are NaN in a row that can have nothing else."""
        if not self.time.sentinels:
            return super().moments()
        draws = self.draws.masked_fill(torch.isin(self.draws, _sentinels_of(self.time)), math.nan)
        if len(scarce := ((~draws.isnan()).sum(1) < _FEWEST_DRAWS).nonzero()[:, 0]):
            asked = self.conditions.take(scarce)
            ordinary = asked.changed(asked.known.with_column(self.column, draws.new_zeros(())))
            which = torch.arange(len(scarce)).repeat_interleave(_FEWEST_DRAWS)
            rows = ordinary.draw(which, replace(ROUGH, attempts=1)).cpu().double()
            draws[scarce, -_FEWEST_DRAWS:] = self._values(rows).view(len(scarce), -1)
        mean = draws.nanmean(1)
        return mean, (draws - mean[:, None]).square().nanmean(1)

    def _values(self, rows: Tensor) -> Tensor:
        times = self.time.joined(self.codec.parts_of(rows.numpy())[self.parts])
        return torch.from_numpy(microseconds.from_times(times))


def _sentinels_of(column: Column) -> Tensor:
    """In microseconds."""
    moments = column.sentinels if isinstance(column, TimeColumn) else []
    return torch.tensor(moments, dtype=torch.float64, device="cpu")


def time_law(
    codec: Codec, conditions: Conditions, name: Any, frames: list[Any], log_joints: LogJoints
) -> TimeLaw:
    """A time that is a count of one step has that count's law. Others come from draws."""
    column, parts = codec.schema.columns[name], codec.schema.parts[name]
    if not isinstance(column, TimeColumn):
        return TimeLaw(column, table_law(codec, conditions, name, frames))
    constants = [codec.constant(part) for part in parts[bool(column.sentinels) :][:3]]
    varying = [place for place, own in enumerate(constants) if own is None]
    if len(varying) == 1 and not column.is_monthly and not column.sentinels:
        law = part_law(codec, conditions, parts[varying[0]], frames)
        seconds, origin = column.lengths()
        step = float(seconds[varying[0]] * 10**6)
        start = origin + sum(int(own or 0) * s for own, s in zip(constants, seconds, strict=True))
        factor, shift = step * law.units.factor, step * law.units.shift + float(start * 10**6)
        law.units = law.units._replace(factor=factor, shift=shift)
        return TimeLaw(column, law)
    method = _OfParts(codec, column, conditions, log_joints)
    units = Units(grid=(1.0 if constants[2] is None else float(DAY), 0.0))
    index = row_labels(frames, len(conditions))
    return TimeLaw(column, Conditional([(method.rows, method)], index, name, units))
