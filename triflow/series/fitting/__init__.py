"""Fit the pieces of a series' model, one after another, once ``designing`` has planned them."""

import dataclasses
from typing import Any

import numpy as np

from triflow.series.cells import CellChannels
from triflow.series.design import Record
from triflow.series.fitting.job import Job
from triflow.series.fitting.numbers import fit_numbers, fit_outlook
from triflow.series.fitting.starts import fit_starts
from triflow.series.fitting.tables import prepare_table, train_tables
from triflow.series.layers import Layers, Replay

__all__ = ["Job", "fit_layers", "fit_outlook", "fit_starts"]


def fit_layers(job: Job, context: Any) -> tuple[Layers, Record]:
    """Fit the law of a row given the earlier ones. Also give the training rows as arrays."""
    design, frame, rows, courses, cells, _ = job.plan
    # The cells' table is designed first, as it decides how cells become channels.
    prepared = prepare_table(job) if cells else None
    if prepared:
        channels = CellChannels(tuple(prepared.fit.design.types))
        design = dataclasses.replace(design, cells=prepared.fit.codec, channels=channels)
    record = design.record(frame, rows, courses, context, "x")
    present = design.present(record.numbers, record.cells, record.known)
    means = np.nansum(present, 0) / (~np.isnan(present)).sum(0).clip(1)
    design = dataclasses.replace(design, means=means.tolist())

    layers, replay = Layers(design), Replay(design, record)
    if prepared:
        layers = train_tables(job, layers, prepared, replay)
    if design.numbers:
        layers = fit_numbers(job, layers, replay)
    return layers, record
