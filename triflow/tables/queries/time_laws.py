"""The law of a table's column of times or durations.

It is a law over microseconds, whose arguments and results are converted. A time is encoded in
*parts*: a period, a day and a clock. A duration, or a time of which only one part varies, has that
part's law from ``laws.py``. Any other time gets its law from draws. ``methods.py`` calls
``time_law``.
"""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.inference.conditional.choice import rows_with_a_value
from triflow.inference.conditional.law import Conditional, Units
from triflow.inference.conditional.methods import Sampled, Served, moments_of
from triflow.inference.evidence import Evidence, indices
from triflow.inference.posterior import Posterior
from triflow.inference.sampler import ROUGH
from triflow.tables import dtypes
from triflow.tables.queries.conditions import Translator, repeated
from triflow.tables.queries.laws import carried_as, column_law, part_law
from triflow.tables.schema import microseconds
from triflow.tables.schema.clocks import DAY
from triflow.tables.schema.columns import Column
from triflow.tables.schema.times import TimeColumn, as_microseconds

_SECOND = 10**6
_FEWEST_DRAWS = 64  # A row with fewer draws that are not sentinels gets this many more.


class TimeLaw(Conditional):
    """The law of a time or a duration. Its means, deviations, quantiles and draws are arrays.

    A sentinel, such as an open end in 9999, is no real date. So the mean and the deviation
    are those of the other times, and ``sentinel_probabilities`` has its probability.
    """

    def __init__(self, column: Column, law: Conditional) -> None:
        """Build it from the law in microseconds."""
        super().__init__(law.served, law.index, law.name, law.units)
        self.column = column

    def mean(self) -> Any:
        return microseconds.as_results(self.column, super().mean().numpy())

    def std(self) -> Any:
        return microseconds.as_durations(super().std().numpy())

    def probabilities(self) -> pd.DataFrame:
        """Give the probability of each day. A day that has none in any row is left out."""
        table = super().probabilities()
        return table.loc[:, table.any()]

    def sentinel_probabilities(self) -> pd.DataFrame:
        """Give a frame with a row for each row, and a column for each of the column's sentinels."""
        return self._table_of(_sentinels_of(self.column))

    def _likely_values(self) -> Tensor:
        """List only the days that were drawn, since those up to a sentinel would be too many."""
        for _, method in self.served:
            if isinstance(method, _SampledTime) and self.units.step == DAY:
                return method.draws.unique()
        return super()._likely_values()

    def _encode(self, y: Any) -> Tensor:
        cells = np.asarray(dtypes.plain(y) if isinstance(y, pd.Series) else y)
        counts = microseconds.from_cells(self.column, pd.Series(cells.ravel()).infer_objects())
        return super()._encode(counts.reshape(cells.shape))

    def _decode(self, x: Tensor) -> Any:
        return microseconds.as_results(self.column, super()._decode(x).numpy())


class _SampledTime(Sampled):
    """The law of draws of a time that several of the flow's columns make up.

    Args:
        posterior: The flow given the evidence of the rows that this method serves.
        column: The flow's column of the first part. With sentinels, it is 0 for an ordinary time.
        translator: The table model.
        time: The table's column.
        evidence: The same evidence, on the table's parts.
    """

    def __init__(
        self,
        posterior: Posterior,
        column: int,
        translator: Translator,
        time: TimeColumn,
        evidence: Evidence,
    ) -> None:
        super().__init__(posterior, column)
        self.translator = translator
        self.time = time
        self.evidence = evidence
        self.parts = translator.codec.schema.parts[time.name]

    def values_of(self, rows: Tensor) -> Tensor:
        parts = self.translator.codec.parts_of(rows.flatten(0, 1).numpy())
        times = as_microseconds(self.time.joined(parts[self.parts]))
        return torch.from_numpy(times).view(rows.shape[:2])

    def log_prob(self, y: Tensor) -> Tensor:
        rows = torch.arange(len(self.posterior)).repeat(len(y))
        evidence = self.evidence.take(rows)
        parts = self.time.parted(microseconds.as_times(y.flatten().numpy()))
        for part, values in zip(self.parts, parts, strict=False):  # A zone's part stays unknown.
            evidence = evidence.observing(part, torch.from_numpy(values))
        joint = self.posterior.take(rows).given(self.translator.for_scoring(evidence))
        return (joint.log_marginals().view(y.shape) - self.log_total).clamp(max=0)

    def moments(self) -> tuple[Tensor, Tensor]:
        """Leave out the sentinels. The moments are NaN in a row that can only have a sentinel."""
        draws = self.draws.masked_fill(torch.isin(self.draws, _sentinels_of(self.time)), math.nan)
        scarce = indices((~draws.isnan()).sum(0) < _FEWEST_DRAWS)
        if len(scarce):
            ordinary = self.posterior.take(scarce).observing(self.column, torch.zeros(()))
            rows, _ = ordinary.draw_each(_FEWEST_DRAWS, ROUGH)
            draws[-_FEWEST_DRAWS:, scarce] = self.values_of(rows)
        return moments_of(draws)


def time_law(
    translator: Translator, evidence: Evidence, posterior: Posterior, name: Any, index: pd.Index
) -> TimeLaw:
    """Give the law of a time or a duration. ``evidence`` is the posterior's, but on parts."""
    codec = translator.codec
    column = codec.schema.columns[name]
    if not isinstance(column, TimeColumn):
        return TimeLaw(column, column_law(codec, posterior, name, index))
    parts = codec.schema.parts[name][column.calendar_parts]
    constants = [codec.constant(part) for part in parts]
    if constants.count(None) != 1 or column.is_monthly or column.sentinels:
        # With a constant clock, the times are whole days apart.
        step = 1.0 if constants[-1] is None else float(DAY)
        served = _by_draws(translator, repeated(evidence, len(index)), posterior, column)
        return TimeLaw(column, Conditional(served, index, name, Units(step=step)))

    # The time is the varying part times its length, plus a start that includes the constant parts.
    varying = constants.index(None)
    law = part_law(codec, posterior, parts[varying], index)
    seconds, start = column.lengths()
    start += sum(int(count or 0) * length for count, length in zip(constants, seconds, strict=True))
    step = float(seconds[varying] * _SECOND)
    shift = step * law.units.shift + float(start * _SECOND)
    return TimeLaw(column, law.in_units(factor=step * law.units.factor, shift=shift))


def _by_draws(
    translator: Translator, evidence: Evidence, posterior: Posterior, time: TimeColumn
) -> list[Served]:
    """Give one method for the rows in which the first part, and so the time, can be present."""
    codec = translator.codec
    first = codec.schema.parts[time.name][0]
    carried = carried_as(codec, first)
    column = 0  # It is a placeholder, for a first part that is a constant or a lookup.
    rows = torch.arange(len(posterior))
    if carried.factor:
        column = codec.learned.index(carried.source)
        rows = rows_with_a_value(posterior, column, rows)
    if not len(rows):
        return []
    present = evidence.take(rows).within(first)
    posterior = posterior.take(rows).given(translator.for_flow(present))
    return [Served(rows, _SampledTime(posterior, column, translator, time, present))]


def _sentinels_of(column: Column) -> Tensor:
    return torch.tensor(column.sentinels, dtype=torch.float64, device="cpu")
