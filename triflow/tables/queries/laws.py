"""The law of a table's column, from that of its flow's."""

import math
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.inference.conditional import Conditional
from triflow.inference.conditional.law import Units
from triflow.inference.conditional.methods import Listed
from triflow.inference.conditioning import Conditions
from triflow.inference.questions import law_of, row_labels
from triflow.tables.codec import Codec
from triflow.tables.rules.carried import Carried
from triflow.tables.schema import dtypes
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.integers import LongIntegerColumn


class CategoryLaw(Conditional):
    """Quantiles and draws are arrays of categories. Only numbers and booleans have a mean."""

    def __init__(self, column: CategoryColumn, log_masses: Tensor, index: pd.Index) -> None:
        """``log_masses`` is ``(codes, B)``."""
        labels = column.decode(np.arange(len(column.levels), dtype=float)[None]).to_numpy()
        self.numeric = column.is_numeric
        self.codes = np.argsort(column.levels) if self.numeric else np.arange(len(labels))
        self.column, self.labels = column, labels[self.codes]
        values = torch.tensor(np.array(self.labels if self.numeric else self.codes, dtype=float))
        method = Listed(values, log_masses[self.codes])
        units = Units(grid=(1.0, 0.0), values=values)
        super().__init__([(torch.arange(len(index)), method)], index, column.name, units)

    def mean(self) -> Tensor:
        return super().mean() if self.numeric else self._refuse("are not numbers")

    def std(self) -> Tensor:
        return super().std() if self.numeric else self._refuse("are not numbers")

    def cdf(self, y: Any) -> Tensor:
        return super().cdf(y) if self.numeric or self.column.ordered else self._refuse()

    def quantile(self, q: Any) -> Any:
        return super().quantile(q) if self.numeric or self.column.ordered else self._refuse()

    def _encode(self, y: Any) -> Tensor:
        if self.numeric:
            return super()._encode(y)
        cells = np.asarray(dtypes.plain(y) if isinstance(y, pd.Series) else y, dtype=object)
        codes = self.column.encode(pd.Series(cells.ravel()))[0]
        for cell in cells.ravel()[np.isinf(codes)][:1]:
            raise ValueError(f"y holds {cell!r}, which is no category of column {self.name!r}")
        return torch.from_numpy(codes.reshape(cells.shape))

    def _decode(self, x: Tensor) -> Any:
        assert self.units.values is not None
        places = torch.searchsorted(self.units.values, x.nan_to_num(-math.inf)).numpy()
        return (
            np.where(x.isnan(), None, self.labels[places])
            if x.isnan().any()
            else self.labels[places]
        )

    def _refuse(self, cause: str = "have no order") -> NoReturn:
        raise TypeError(f"the categories of column {self.name!r} {cause}; use probabilities()")


def check_predictable(codec: Codec, name: Any) -> None:
    column = codec.schema.columns[codec.schema.check_names([name], "column")[0]]
    if isinstance(column, LongIntegerColumn):
        raise TypeError(
            f"column {name!r} holds integers too long for a law in float64; draw them with "
            "sample(given=...)"
        )


def table_law(codec: Codec, conditions: Conditions, name: Any, frames: list[Any]) -> Conditional:
    """That of a column with one part."""
    column, (part,) = codec.schema.columns[name], codec.schema.parts[name]
    law = part_law(codec, conditions, part, frames)
    if isinstance(column, CategoryColumn):
        codes = torch.arange(len(column.levels)).double()
        return CategoryLaw(column, law.masses(codes).log(), law.index)
    law.units = law.units._replace(divisor=10.0 ** (getattr(column, "decimals", 0) or 0))
    return law


def part_law(codec: Codec, conditions: Conditions, part: int, frames: list[Any]) -> Conditional:
    """A part that is carried along has its source's law, in other units or by other names."""
    name = codec.schema.owner_of(part)
    copy = next((own for own in codec.carried if own.part == part), Carried(part, part, 1.0))
    if copy.source in codec.learned:
        law = law_of(conditions, codec.learned.index(copy.source), name, frames)
    else:  # a constant
        index = row_labels(frames, len(conditions))
        law = _listed(np.array([copy.shift]), torch.ones(1, len(conditions)).double(), index, name)
    if copy.table is not None:
        values = np.array(copy.table, dtype=float)
        masses = law.masses(torch.arange(len(values) - 1).double())
        missing = torch.zeros(1, len(conditions), dtype=torch.float64)
        if not np.isnan(values[-1]):  # a hole in the source has an entry too
            missing[0] = _chance_of_a_hole(conditions, codec.learned.index(copy.source))
        masses = torch.cat([(masses * (1 - missing)).where(missing < 1, 0), missing])
        law = _listed(values, masses, law.index, name)
    elif copy.factor:
        law.units = law.units._replace(factor=copy.factor, shift=copy.shift, rounded=copy.whole)
    return law


def _chance_of_a_hole(conditions: Conditions, column: int) -> Tensor:
    known = conditions.known
    chances, free = known.values[:, column].isnan().double(), ~known.fixed[:, column]
    if conditions.types[column].missing_share and free.any():
        rows = conditions.take(free.nonzero()[:, 0])
        absent, present = (
            rows.changed(rows.known.with_column(column, value)).log_marginals()
            for value in (torch.tensor(math.nan), None)
        )
        chances[free] = (absent - present).sigmoid()
    return chances


def _listed(values: np.ndarray, masses: Tensor, index: pd.Index, name: Any) -> Conditional:
    """Equal values add their masses, and missing ones are left out."""
    present = ~np.isnan(values)
    distinct, places = map(torch.from_numpy, np.unique(values[present], return_inverse=True))
    summed = masses.new_zeros(len(distinct), len(index)).index_add_(0, places, masses[present])
    method, units = Listed(distinct, summed.log()), Units(grid=(1.0, 0.0), values=distinct)
    return Conditional([(torch.arange(len(index)), method)], index, name, units)
