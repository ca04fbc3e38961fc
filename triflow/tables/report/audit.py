"""Look for rules that real rows keep and generated ones break."""

import numpy as np
import pandas as pd

from triflow.tables.fitting import Table
from triflow.tables.margins.column_types import Sample
from triflow.tables.rules.search import Search, Wishes
from triflow.tables.rules.survey import Precedence, Survey
from triflow.tables.schema.categories import CategoryColumn
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema


def broken_shares(schema: Schema, real: pd.DataFrame, generated: pd.DataFrame) -> dict[str, float]:
    """For each rule that is found in the real rows, the share of the others that break it."""
    seen = schema.encode(real)
    possible = ~np.isinf(seen).any(0)
    real = real[possible]
    parts = []
    for name, column in schema.columns.items():
        own = Part(name, step=None if getattr(column, "decimals", 0) is not None else 0)
        if isinstance(column, CategoryColumn):
            own = Part(name, len(column.levels), pool=column.pool_code)
        parts += [own] * column.size
    table = Table.checked(real, None, None, None)
    persons = table.people(schema.columns).persons
    sample = Sample(seen[:, possible], table.weights > 0, table.weights, persons)
    survey = Survey(schema, parts, sample, 0, {})
    search, values = Search(survey, Precedence([], {}), Wishes(), real), schema.encode(generated)
    shares: dict[str, float] = {}
    for rule in [*search.rules, *search.reasons.values()]:
        text = rule.text(survey)
        shares[text] = max(shares.get(text, 0), float(rule.broken(survey, values).mean()))
    return shares
