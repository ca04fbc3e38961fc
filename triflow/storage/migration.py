"""Bring what format version 1 holds into today's form. The outputs stay the same."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_FIRST_WEIGHTS = "layers.networks.weights.0"


def upgrade_margins(state: dict[str, Any], prefix: str, fresh: dict[str, Tensor]) -> None:
    """Rename a flow's old margins in place. What they lack comes from ``fresh``, and does nothing.

    It works on a ``state_dict``, so those of release 0.1.0 load as its model files do.
    """
    old = [key for key in state if key.startswith(prefix) and "scaling." in key[len(prefix) :]]
    for key in old:
        name = key[len(prefix) :].replace(".margins", ".insets").replace("scaling.", "margins.")
        state[prefix + name] = state.pop(key)
    for name, tensor in fresh.items() if old else ():
        if "margins." in name or name == "effects":
            state.setdefault(prefix + name, tensor)


def upgrade_table(config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """In place. A table's stages become the mixed columns of a flow, in the same order."""
    stages, hidden_features = config.pop("stages"), config.pop("hidden_features")
    config["carried"], config["rules"] = config["rules"], []
    config["learned"] = [stage["part"] for stage in stages]
    column = {part: index for index, part in enumerate(config["learned"])}
    parents = [[*range(i)] if s["parents"] is None else s["parents"] for i, s in enumerate(stages)]
    types = [
        {
            "kind": "Mixed",
            "column": index,
            **{name: stage[name] for name in ("shares", "frequencies", "flags", "periods")},
            "segments": stage["margin"],
            **_gate(stage, column),
            "timeline": [(column[part], length) for part, length in stage["timeline"]],
        }
        for index, stage in enumerate(stages)
    ]
    config["flow"] = {
        "features": len(stages),
        "supports": types,
        "names": [stage["label"] for stage in stages],
        "parents": parents,
        "cdf": {"kind": "Mixture", "components": 12},
        "hidden_features": hidden_features,
        "frequencies": 6,
    }
    tensors[_FIRST_WEIGHTS] = _first_weights(stages, parents, tensors[_FIRST_WEIGHTS])
    regression = tensors.pop("regression").double()
    if any(len(own) < index for index, own in enumerate(parents)):
        slots = max(1, *map(len, parents))
        regression = torch.stack(
            [pad(regression[i, own], [0, slots - len(own)]) for i, own in enumerate(parents)]
        )
    tensors |= {
        "coordinates.regression": regression,
        "coordinates.spread": tensors.pop("layers.spread")[:, 0].double(),
        "coordinates.order": torch.arange(len(stages)),
        "coordinates.calibrated": torch.tensor(True),
        # This marks the state as an old one, whose margins are to be filled in.
        "coordinates.context_scaling.knee": regression.new_zeros(0),
    }


def _gate(stage: dict[str, Any], column: dict[int, int]) -> dict[str, Any]:
    """A part that was missing if, and only if, its gate was. Now that is a relation's two cases."""
    if stage["gate"] is None:
        return {"relations": None}
    key, cases = [[column[stage["gate"]]], [1.0]], [[None, None, [0], 0.0], [1.0, 0.0, [], 0.0]]
    return {"shares": [0.5, *stage["shares"][1:]], "relations": {"cases": [[key, [], cases]]}}


def _first_weights(stages: list[dict[str, Any]], parents: list[list[int]], old: Tensor) -> Tensor:
    """Version 1 left a chosen parent's residual out of the inputs, where it now has weight zero."""
    smooth = [bool(stage["margin"]) * (2 + 2 * stage["frequencies"]) for stage in stages]
    widths = [
        n + len(s["flags"]) + 2 * len(s["periods"]) for n, s in zip(smooth, stages, strict=True)
    ]
    dense = all(len(own) == index for index, own in enumerate(parents))
    size = (
        sum(widths) if dense else max(widths[0], *(sum(widths[p] for p in own) for own in parents))
    )
    new = old.new_zeros(len(old), old.shape[1], size)
    for index, own in enumerate(parents):
        hidden = stages[index]["parents"] is not None
        kept = [not (hidden and smooth[p] and k == 1) for p in own for k in range(widths[p])]
        places = [place for place, keep in enumerate(kept) if keep]
        new[index, :, places] = old[index, :, : len(places)]
    return new
