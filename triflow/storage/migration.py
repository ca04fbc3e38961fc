"""Bring what format version 1 holds into the present format. The outputs stay the same.

Version 1 called the margins "scaling", and its tables had stages of their own in place of a flow.
Those stages named columns by their *parts*: indices among the numbers that encode a frame's row.
``read_model`` upgrades a table's header and tensors. ``Coordinates`` upgrades the margins whenever
it loads a state, so that a ``state_dict`` of release 0.1.0 loads as its model file does.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_FIRST_WEIGHTS = "layers.networks.weights.0"
_RESIDUAL = 1  # This is the residual's index among the features of a column with a margin.
# Two cases of a rule: the value must be present, or must be missing. Each lists the low end, the
# high end, the barred outcomes (0 is missing), and a shift. An empty range leaves only missing.
_PRESENT, _ABSENT = [None, None, [0], 0.0], [1.0, 0.0, [], 0.0]

Stage = SimpleNamespace  # one entry of the "stages" of a version 1 table


def upgrade_margins(state: dict[str, Any], prefix: str, fresh: dict[str, Tensor]) -> None:
    """Rename version 1's margins in a state, in place.

    Buffers that version 1 lacked are taken from ``fresh``, the state of an uncalibrated module,
    where they have neutral values.
    """
    names = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
    old_names = [name for name in names if "scaling." in name]
    if not old_names:
        return
    for name in old_names:
        new_name = name.replace(".margins", ".insets").replace("scaling.", "margins.")
        state[prefix + new_name] = state.pop(prefix + name)
    for name, tensor in fresh.items():
        if "margins." in name or name == "effects":
            state.setdefault(prefix + name, tensor)


def upgrade_table(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Turn a table's stages into the mixed columns of a flow, in the same order and in place."""
    stages = [Stage(**entry) for entry in config.pop("stages")]
    learned = [stage.part for stage in stages]
    parents = [
        list(range(index)) if stage.parents is None else stage.parents
        for index, stage in enumerate(stages)
    ]
    is_dense = all(len(seen) == index for index, seen in enumerate(parents))
    flow = {
        "features": len(stages),
        "supports": [_column_entry(stage, learned) for stage in stages],
        "names": [stage.label for stage in stages],
        "parents": parents,
        "cdf": {"kind": "Mixture", "components": 12},
        "hidden_features": config.pop("hidden_features"),
        "frequencies": 6,
    }
    config.update(carried=config["rules"], rules=[], learned=learned, flow=flow)

    regression = tensors.pop("regression").double()
    if not is_dense:  # A sparse flow has a slot for each parent, and not for each column.
        slots = max(1, *map(len, parents))
        rows = zip(regression, parents, strict=True)
        regression = torch.stack([pad(row[seen], [0, slots - len(seen)]) for row, seen in rows])
    tensors |= {
        _FIRST_WEIGHTS: _first_weights(stages, parents, is_dense, tensors[_FIRST_WEIGHTS]),
        "coordinates.regression": regression,
        "coordinates.spread": tensors.pop("layers.spread")[:, 0].double(),
        "coordinates.order": torch.arange(len(stages)),
        "coordinates.calibrated": torch.tensor(True),
        # This marks the state as an old one, whose margins `upgrade_margins` is to fill in.
        "coordinates.context_scaling.knee": regression.new_zeros(0),
    }


def _column_entry(stage: Stage, learned: list[int]) -> dict[str, Any]:
    """Give a stage as a mixed column. Version 1 named other columns by their parts."""
    shares, relations = stage.shares, None
    if stage.gate is not None:
        # The column was missing exactly when another column, its gate, was. A rule with two cases
        # says the same. That rule alone decides what is missing, so the share of 0.5 is arbitrary.
        key = [[learned.index(stage.gate)], [1.0]]
        relations = {"cases": [[key, [], [_PRESENT, _ABSENT]]]}
        shares = [0.5, *shares[1:]]
    return {
        "kind": "Mixed",
        "column": learned.index(stage.part),
        "shares": shares,
        "segments": stage.margin,
        "frequencies": stage.frequencies,
        "flags": stage.flags,
        "relations": relations,
        "timeline": [(learned.index(part), length) for part, length in stage.timeline],
        "periods": stage.periods,
    }


def _first_weights(
    stages: list[Stage], parents: list[list[int]], is_dense: bool, old: Tensor
) -> Tensor:
    """Give the networks' first weights, with a zero for each input that version 1 left out.

    Where a stage had a list of parents, version 1 left out those parents' residuals.
    """
    widths = [_feature_count(stage) for stage in stages]
    had_input = [
        [
            stage.parents is None or not stages[parent].margin or feature != _RESIDUAL
            for parent in seen
            for feature in range(widths[parent])
        ]
        for stage, seen in zip(stages, parents, strict=True)
    ]
    inputs = sum(widths) if is_dense else max(widths[0], *map(len, had_input))
    new = old.new_zeros(*old.shape[:2], inputs)
    for new_weights, old_weights, marks in zip(new, old, had_input, strict=True):
        indices = [index for index, mark in enumerate(marks) if mark]
        new_weights[:, indices] = old_weights[:, : len(indices)]
    return new


def _feature_count(stage: Stage) -> int:
    """Count a stage's features. A margin gave two, and each frequency or period two more."""
    of_margin = 2 + 2 * stage.frequencies if stage.margin else 0
    return of_margin + len(stage.flags) + 2 * len(stage.periods)
