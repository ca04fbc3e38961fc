"""How a column was written in the file that a model was fitted to.

A few rows often have several readings where a whole file has one, so a model remembers it.
"""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

_NOTE = "triflow_spellings"


@dataclass(frozen=True)
class Spelling:
    """The fields mean what those of ``Layout`` do. None stands for nothing worth remembering."""

    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    last_year: int | None = None
    missing: Sequence[str] = ()


def to_config(spellings: Mapping[str, Spelling]) -> dict[str, Any]:
    """The spellings as JSON holds them, without all that is empty."""
    config = {
        name: {field: value for field, value in dataclasses.asdict(spelling).items() if value}
        for name, spelling in spellings.items()
    }
    return {name: fields for name, fields in config.items() if fields}


def from_config(config: Mapping[str, Any]) -> dict[str, Spelling]:
    return {name: Spelling(**fields) for name, fields in config.items()}


def note_on(frame: pd.DataFrame, spellings: Mapping[str, Spelling]) -> None:
    """Let the frame carry its columns' spellings from ``read_table`` to ``fit_table``."""
    if config := to_config(spellings):
        # pandas copies the attributes in each operation, which costs nothing for a string.
        frame.attrs[_NOTE] = json.dumps(config)


def noted_on(frames: Iterable[Any]) -> dict[str, Spelling]:
    """The spellings that these frames carry for the columns that they still have."""
    spellings: dict[str, Spelling] = {}
    for frame in frames:
        if isinstance(frame, pd.DataFrame):
            noted = from_config(json.loads(frame.attrs.get(_NOTE, "{}")))
            spellings |= {name: spelling for name, spelling in noted.items() if name in frame}
    return spellings
