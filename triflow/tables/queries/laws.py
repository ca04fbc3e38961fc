"""The law of a table's column of numbers or categories, from the law of a column of its flow.

Such a column is encoded as one number, its *part*. A part that is not learned is *carried*:
computed from a source part. A linear copy has its source's law in other units. A lookup adds up the
probabilities of the source's values (the keys) that give each entry. ``methods.py`` calls
``column_law``, and ``time_laws.py`` builds on it.
"""

import math
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow.inference import queries
from triflow.inference.conditional.law import Conditional, Units
from triflow.inference.conditional.methods import Listed, Served
from triflow.inference.missing import missing_probability
from triflow.inference.posterior import Posterior
from triflow.tables import dtypes
from triflow.tables.codec import Codec
from triflow.tables.rules.carried import Carried
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.numbers import NumberColumn


class CategoryLaw(Conditional):
    """The law of a column of categories. Its quantiles and draws are arrays of categories.

    Only numbers and booleans have a mean. Those and ordered categories have a CDF and quantiles.
    """

    def __init__(self, column: CategoryColumn, law: Conditional) -> None:
        """Build it from the law of the column's codes."""
        codes = np.argsort(column.levels) if column.is_numeric else np.arange(len(column.levels))
        self.column = column
        self.labels = column.decode(codes[None].astype(float)).to_numpy()
        values = np.array(self.labels if column.is_numeric else codes, dtype=float)
        listed = _listed(values, law.masses(torch.from_numpy(codes).double()), law.index, law.name)
        super().__init__(listed.served, law.index, law.name, listed.units)

    def cdf(self, y: Any) -> Tensor:
        self._require(self.column.is_numeric or self.column.ordered, "have no order")
        return super().cdf(y)

    def quantile(self, q: Any) -> Any:
        self._require(self.column.is_numeric or self.column.ordered, "have no order")
        return super().quantile(q)

    def _moments(self) -> Tensor:
        self._require(self.column.is_numeric, "are not numbers")
        return super()._moments()

    def _encode(self, y: Any) -> Tensor:
        if self.column.is_numeric:
            return super()._encode(y)
        cells = np.asarray(dtypes.plain(y) if isinstance(y, pd.Series) else y, dtype=object)
        codes = self.column.encode(pd.Series(cells.ravel())).reshape(cells.shape)
        if len(unknown := cells[np.isinf(codes)]):
            raise ValueError(
                f"y holds {unknown[0]!r}, which is no category of column {self.name!r}"
            )
        return torch.from_numpy(codes)

    def _decode(self, x: Tensor) -> Any:
        assert self.units.values is not None
        labels = self.labels[torch.searchsorted(self.units.values, x.nan_to_num(-math.inf)).numpy()]
        return np.where(x.isnan(), None, labels) if x.isnan().any() else labels

    def _require(self, holds: bool, complaint: str) -> None:
        if not holds:
            raise TypeError(
                f"the categories of column {self.name!r} {complaint}; use probabilities()"
            )


def column_law(codec: Codec, posterior: Posterior, name: Any, index: pd.Index) -> Conditional:
    """Give the law of a column that has one part, with results labelled by ``index``."""
    column = codec.schema.columns[name]
    (part,) = codec.schema.parts[name]
    law = part_law(codec, posterior, part, index)
    if isinstance(column, CategoryColumn):
        return CategoryLaw(column, law)
    if isinstance(column, NumberColumn) and part in codec.learned:
        law = law.in_units(as_scored=partial(_as_scored, column))
    return law.in_units(divisor=float(column.unit))


def _as_scored(column: NumberColumn, x: Tensor) -> Tensor:
    return torch.as_tensor(column.as_scored(x.numpy()))


def part_law(codec: Codec, posterior: Posterior, part: int, index: pd.Index) -> Conditional:
    """Give the law of a part, whether it is learned or carried."""
    name = codec.schema.owners[part]
    carried = carried_as(codec, part)
    if carried.source not in codec.learned:  # It is a constant.
        certain = torch.ones(1, len(index), dtype=torch.float64)
        return _listed(np.array([carried.shift]), certain, index, name)
    source = codec.learned.index(carried.source)
    law = queries.conditional(posterior, source, name, index)
    if carried.table is None:
        return law.in_units(factor=carried.factor, shift=carried.shift, rounded=carried.whole)

    entries = np.array(carried.table, dtype=float)
    masses = law.masses(torch.arange(len(entries) - 1, dtype=torch.float64))
    missing = masses.new_zeros(len(index))
    if not np.isnan(entries[-1]):  # The last entry is the value for a missing key.
        missing = missing_probability(posterior, source)
    # Where the key is surely missing, it has no law, and its masses are NaN.
    masses = (masses * (1 - missing)).masked_fill(missing == 1, 0)
    return _listed(entries, torch.cat([masses, missing[None]]), index, name)


def carried_as(codec: Codec, part: int) -> Carried:
    """Tell how a part follows from its source. A learned part is a plain copy of itself."""
    copies = (carried for carried in codec.carried if carried.part == part)
    return next(copies, Carried(part, part, factor=1.0))


def _listed(values: np.ndarray, masses: Tensor, index: pd.Index, name: Any) -> Conditional:
    """Make a law from values ``(k,)`` and masses ``(k, B)``. Merge equal values, and drop NaN."""
    present = ~np.isnan(values)
    if not present.any():
        raise ValueError(f"column {name!r} had no value in training, so it has no law")
    distinct, inverse = torch.from_numpy(values[present]).unique(return_inverse=True)
    summed = masses.new_zeros(len(distinct), len(index)).index_add_(0, inverse, masses[present])
    served = Served(torch.arange(len(index)), Listed(distinct, summed.log()))
    return Conditional([served], index, name, Units(step=1.0, values=distinct))
