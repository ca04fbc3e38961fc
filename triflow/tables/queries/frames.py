"""Read the rows of a data frame as evidence, and fill in their missing cells.

The evidence is on the table's *parts*: the numbers that encode its columns, several for a time.
Each query reads a missing cell differently: ``marginal_log_prob`` as unknown, ``conditional`` as
known to be missing, and ``impute`` as one to fill. ``methods.py`` calls the function that suits.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.inference.evidence import Evidence, indices
from triflow.tables import dtypes
from triflow.tables.queries.conditions import Translator

_STACK_LEVEL = 7  # It makes a warning point to the line that called the model's method.


def present_cells(translator: Translator, frame: pd.DataFrame) -> Evidence:
    """Observe the cells that the rows have. A column of the model may be absent."""
    columns = translator.codec.schema.columns
    rows = {name: frame[name].notna() for name in columns if name in frame}
    return translator.observed(frame, rows)


def predictors(translator: Translator, frame: pd.DataFrame, target: Any, context: Any) -> Evidence:
    """Observe the columns that ``target`` is to be predicted from.

    A missing cell is evidence too, if its column had any in training. The frame may also hold the
    target, the columns that the model left out, and those of the ``context``.
    """
    schema = translator.codec.schema
    rows = {}
    unmodelled = {*schema.left_out, *checks.column_labels(context)} - schema.columns.keys()
    names = [name for name in frame if name != target and name not in unmodelled]
    for name in schema.check_names(names, "given"):
        # A value is missing if its first learned part is. A column may have no learned part.
        leading = translator.columns_of(name)[:1]
        can_be_missing = any(translator.flow.types[column].missing_share for column in leading)
        rows[name] = frame[name].notna() | can_be_missing
    evidence = translator.observed(frame, rows)
    impossible = translator.impossible(evidence)
    unusable = translator.cells_of(translator.by_column(impossible), len(frame))
    # Some impossible cells are only dropped. If all are, the units or the spelling must be wrong.
    if torch.equal(unusable, evidence.fixed):
        translator.refuse(impossible, frame, "given")
    return _without_impossible(translator, evidence, impossible, frame)


def incomplete_rows(
    translator: Translator, frame: pd.DataFrame, names: Sequence[Any]
) -> tuple[np.ndarray, Evidence, Tensor]:
    """Find the rows that lack a cell in these columns.

    Returns:
        Their m positions, the evidence of their other cells, and the parts ``(m, parts)`` to fill.
    """
    codec = translator.codec
    values = torch.from_numpy(codec.schema.encode(frame)).T
    wanted = translator.cells_of({name: frame[name].isna() for name in names}, len(frame))
    rows = indices(wanted.any(1))
    values, wanted = values[rows], wanted[rows]
    # A missing cell that is not to be filled is evidence. But if a rule links it to a cell that is,
    # it could force that cell to be missing too, so it counts as unknown.
    unknown = wanted.clone()
    for part, column in zip(codec.learned, translator.flow.types, strict=True):
        for source in column.reads:
            pair = [part, codec.learned[source]]
            unknown[:, pair] |= values[:, pair].isnan() & wanted[:, pair[::-1]]
    evidence = Evidence.observed(values, ~unknown)
    impossible = translator.impossible(evidence)
    positions = rows.numpy()
    evidence = _without_impossible(translator, evidence, impossible, frame.iloc[positions])
    return positions, evidence, wanted


def filled(frame: pd.DataFrame, names: Sequence[Any], drawn: pd.DataFrame) -> pd.DataFrame:
    """Copy the frame, and fill these columns from ``drawn``, whose index has row positions."""
    result = frame.reset_index(drop=True)
    for name in names:
        was_missing = result[name].isna().to_numpy()[drawn.index]
        if len(cells := drawn[name][was_missing].dropna()):
            result[name] = dtypes.with_filled(result[name], cells)
    return result.set_axis(frame.index)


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
