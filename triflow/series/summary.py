"""What ``print`` shows of a series' model."""

from collections.abc import Iterable
from typing import Any

from triflow.series.layers import Layers
from triflow.series.outlook import Outlook


def describe(layers: Layers, outlook: Outlook | None) -> str:
    """Say what the model has chosen, with the summary of any cells' table."""
    design = layers.design
    spacing = "regular" if design.step else "irregular"
    title = "A panel" if design.is_panel else f"A series at {spacing} times"
    facts: dict[str, Iterable[Any]] = {
        "Time": [design.clock.name] if design.clock else [],
        "Groups": [] if design.key is None else [design.key],
        "Constant in a group": design.constants.schema.columns if design.constants else [],
        "Known ahead": design.known.schema.columns if design.known else [],
        "Lags": design.lags.lags,
        "Seasons": design.lags.seasons,
    }
    if design.numbers:
        pairs = zip(design.numbers.schema.columns, design.numbers.units, strict=True)
        facts["Numbers"] = [f"{name} (log)" if units.knee else name for name, units in pairs]
    if outlook:
        facts["Outlook"] = [f"{outlook.horizon} steps", f"widened by {outlook.widening:.2f}"]
    lines = [f"{name}: {', '.join(map(str, values))}" for name, values in facts.items() if values]
    return "\n".join([title, *lines, *(["", str(layers.table)] if layers.table else [])])
