"""Read the rows of a data frame as evidence, and fill in their missing cells.

The evidence is on the table's *parts*: the numbers that encode its columns, several for a time.
Each query reads a missing cell differently: ``marginal_log_prob`` as unknown, ``conditional`` as
known to be missing, and ``impute`` as one to fill. ``methods.py`` calls the function that suits.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.inference.evidence import Evidence, indices
from triflow.tables import dtypes
from triflow.tables.queries.conditions import Translator
from triflow.tables.schema.inexact import Seen

_STACK_LEVEL = 7  # It makes a warning point to the line that called the model's method.


def present_cells(translator: Translator, seen: Seen) -> Evidence:
    """Observe the cells that the rows have. A column of the model may be absent."""
    columns, frame = translator.codec.schema.columns, seen.frame
    rows = {name: frame[name].notna() for name in columns if name in frame}
    return translator.observed(seen, rows)


def predictors(translator: Translator, seen: Seen, target: Any, context: Any) -> Evidence:
    """Observe the columns that ``target`` is to be predicted from.

    A missing cell is evidence too, if its column had any in training. The frame may also hold the
    target, the columns that the model left out, and those of the ``context``.
    """
    schema, frame = translator.codec.schema, seen.frame
    rows = {}
    unmodelled = {*schema.left_out, *checks.column_labels(context)} - schema.columns.keys()
    names = [name for name in frame if name != target and name not in unmodelled]
    for name in schema.check_names(names, "given"):
        # A value is missing if its first learned part is. A column may have no learned part.
        leading = translator.columns_of(name)[:1]
        can_be_missing = any(translator.flow.types[column].missing_share for column in leading)
        rows[name] = frame[name].notna() | can_be_missing
    evidence = translator.observed(seen, rows)
    impossible = translator.impossible(evidence)
    unusable = translator.cells_of(translator.by_column(impossible), len(frame))
    # Some impossible cells are only dropped. If all are, the units or the spelling must be wrong.
    if torch.equal(unusable, evidence.fixed | evidence.bounded | evidence.noisy):
        translator.refuse(impossible, seen.shown, "given")
    return _without_impossible(translator, evidence, impossible, seen.shown)


def incomplete_rows(
    translator: Translator, seen: Seen, names: Sequence[Any]
) -> tuple[np.ndarray, Evidence, Tensor]:
    """Find the rows that lack an exact cell in these columns.

    Returns:
        Their m positions, the evidence of the cells that they have, and the parts ``(m, parts)`` to
        fill.
    """
    translator.codec.schema.check_covered(seen.frame)
    wanted = translator.cells_of({name: seen.frame[name].isna() for name in names}, len(seen))
    rows = indices(wanted.any(1))
    evidence = present_cells(translator, seen).take(rows)
    impossible = translator.impossible(evidence)
    positions = rows.numpy()
    evidence = _without_impossible(translator, evidence, impossible, seen.shown.iloc[positions])
    return positions, evidence, wanted[rows] & ~impossible


def filled(translator: Translator, seen: Seen, drawn: pd.DataFrame, wanted: Tensor) -> pd.DataFrame:
    """Copy the rows, and take the ``wanted`` cells ``(m, parts)`` from the m rows of ``drawn``.

    Its index has their positions. An inexact cell that gets no value stays as it was written.
    """
    exact, written = (rows.reset_index(drop=True) for rows in (seen.frame, seen.written))
    result = written.copy(deep=False)
    for name, rows in translator.by_column(wanted).items():
        if len(cells := drawn[name][rows].dropna()):
            result[name] = dtypes.with_filled(exact[name], cells)
            if (stays := result[name].isna() & written[name].notna()).any():
                result[name] = result[name].astype(object).mask(stays, written[name])
    return result.set_axis(seen.frame.index)


def completed(translator: Translator, seen: Seen, parts: np.ndarray) -> pd.DataFrame:
    """Give the rows with the values that ``Translator.completed`` drew for them as ``parts``.

    A cell for which it found no value is missing.
    """
    if seen.is_plain:
        return seen.frame
    drawn = translator.codec.schema.decode(np.where(np.isinf(parts), np.nan, parts))
    wanted = translator.cells_of({name: seen.frame[name].isna() for name in drawn}, len(seen))
    return filled(translator, replace(seen, written=seen.frame), drawn, wanted)


def with_changes(
    translator: Translator, frame: pd.DataFrame, changed: pd.DataFrame
) -> pd.DataFrame:
    """Copy the frame, and take from ``changed`` each column whose encoded values differ."""
    schema, result = translator.codec.schema, frame.copy()
    same = np.isclose(schema.encode(frame), schema.encode(changed), rtol=0, atol=0, equal_nan=True)
    for name, differs in translator.by_column(torch.from_numpy(~same).T).items():
        cells = changed[name].set_axis(frame.index)
        # A rare category decodes as the pool "(other)", so an unchanged cell keeps its own name.
        if schema.columns[name].pool:
            cells = cells.where(differs, frame[name].array)
        result[name] = cells
    return result


def _without_impossible(
    translator: Translator, evidence: Evidence, impossible: Tensor, frame: pd.DataFrame
) -> Evidence:
    """Forget each cell that has an ``impossible`` part, with one warning for each column."""
    cells = translator.by_column(impossible)
    for name, rows in cells.items():
        warnings.warn(
            f"column {name!r} holds a value that the model cannot give in {rows.sum():,} rows, "
            f"such as {frame[name].tolist()[rows.argmax()]!r}; it is not used",
            stacklevel=_STACK_LEVEL,
        )
    return evidence.without(translator.cells_of(cells, len(frame)))
