"""A series' model as the configuration and the tensors of a model file."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from triflow.cdfs import CDF
from triflow.flow.construction.building import from_config as flow_from_config
from triflow.flow.construction.config import to_config as flow_to_config
from triflow.flow.construction.consistency import check_flow, require
from triflow.series import paths
from triflow.series.cells import CellChannels, StepTable
from triflow.series.design import Design
from triflow.series.lags import LONGEST_SEASON
from triflow.series.layers import Layers
from triflow.series.numbers import Numbers
from triflow.series.outlook import Outlook
from triflow.series.starts import Starts
from triflow.tables import model as tables
from triflow.tables.privacy.made_up import Likeness

if TYPE_CHECKING:
    from triflow.series.model import SeriesModel


def to_config(model: "SeriesModel") -> dict[str, Any]:
    layers, outlook = model.layers, model.outlook
    return {
        "design": layers.design.to_config(),
        "numbers": layers.numbers and layers.numbers.to_config(),
        "flow": layers.flow and flow_to_config(layers.flow),
        "table": layers.table and layers.table.to_config(),
        "first_table": layers.first_table and layers.first_table.to_config(),
        "outlook": outlook and outlook._asdict() | {"flow": flow_to_config(outlook.flow)},
        "starts": model.starts and model.starts.to_config(),
        "spellings": model.spellings,
    }


def from_config(config: dict[str, Any], cdf: CDF | None) -> tuple[Any, ...]:
    """Give the arguments of an untrained ``SeriesModel``. The caller loads ``tensors_of`` it."""
    table, first_table = (
        config[name] and tables.table_from_config(config[name], cdf, StepTable)
        for name in ("table", "first_table")
    )
    design = Design.from_config(config["design"])
    if table:
        design = dataclasses.replace(
            design, cells=table.codec, channels=CellChannels(table.flow.types)
        )
    numbers = config["numbers"] and Numbers.from_config(config["numbers"])
    flow = config["flow"] and flow_from_config(config["flow"], cdf)
    outlook, starts = config["outlook"], config["starts"]
    if outlook:
        outlook = Outlook(**outlook | {"flow": flow_from_config(outlook["flow"], cdf)})
    if starts:
        first_rows = starts["table"] and tables.table_from_config(starts["table"], cdf)
        starts = Starts(
            **starts | {"likeness": Likeness(**starts["likeness"]), "table": first_rows}
        )
    return Layers(design, numbers, flow, table, first_table), outlook, starts, config["spellings"]


def tensors_of(model: "SeriesModel") -> nn.Module:
    """Give a module whose state is that of a model file."""
    modules: dict[str, nn.Module] = {**model.flows}
    if model.starts and model.starts.table:
        modules["starts"] = tables.tensors_of(model.starts.table)
    return nn.ModuleDict(modules)


def check_consistency(model: "SeriesModel") -> None:
    """Raise if the pieces of a loaded model disagree. The smoothers' kernel checks no index."""
    layers, design = model.layers, model.layers.design
    periods = [*design.lags.lags, *design.lags.seasons]
    require(all(isinstance(p, int) and 0 < p <= LONGEST_SEASON + 1 for p in periods), "the lags")
    for flow in model.flows.values():
        check_flow(flow)
    if model.starts and model.starts.table:
        model.starts.table.check_consistency()
    constants, known = (
        np.zeros((1, codec.width if codec else 0)) for codec in (design.constants, design.known)
    )
    with torch.no_grad():
        trial = paths.Paths.new(layers, np.zeros(1), constants, torch.Generator())
        for _ in range(2):
            trial.advance(known, must_go_on=True)
