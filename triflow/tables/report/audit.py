"""Look for rules that real rows keep and generated ones break, for the report's page.

The rules are sought afresh, so the audit also shows those that the model was not given.
"""

import numpy as np
import pandas as pd

from triflow.tables.margins.column_types import Sample
from triflow.tables.privacy.persons import Persons
from triflow.tables.rules.search import Request, find_rules
from triflow.tables.rules.survey import Survey
from triflow.tables.schema.inexact import Seen
from triflow.tables.schema.parts import Part
from triflow.tables.schema.schema import Schema


def broken_shares(
    schema: Schema, seen: Seen, persons: Persons, generated: pd.DataFrame
) -> dict[str, float]:
    """Give the text of each rule of the real rows, and the share of generated rows that break it.

    ``persons`` says whose each real row is. Rows that the schema cannot hold are left out.
    """
    real = seen.frame
    values = schema.encode(real)
    inexact = schema.encode_readings(seen.inexact)
    for part, readings in inexact.items():  # The search only asks whether such a cell has a value.
        values[part, ~readings.is_hole.numpy()] = 0
    # A cell that the schema cannot hold, such as an unseen category, is encoded as infinity.
    is_possible = ~np.isinf(values).any(0)
    weights = np.ones(is_possible.sum())
    sample = Sample(values[:, is_possible], weights > 0, weights, persons.take(is_possible))
    sample = sample._replace(inexact={part: inexact[part].take(is_possible) for part in inexact})
    # A model does not store its ``Part`` records, so the fields that the search reads are rebuilt.
    parts = [
        Part(
            name,
            len(column.levels),
            step=0 if column.is_continuous else None,
            pool=column.pool_code,
        )
        for name, column in schema.columns.items()
        for _ in range(column.size)
    ]
    generated_values = schema.encode(generated)
    shares: dict[str, float] = {}
    for rule in find_rules(Survey(schema, parts, sample), real[is_possible], Request()).rules:
        # Rules can share a text, as the lookups of a time's week, day and clock do.
        shares[rule.text] = max(shares.get(rule.text, 0), rule.broken(generated_values).mean())
    return shares
