"""The file from which a killed run goes on."""

import hashlib
import io
import math
import os
import time
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from triflow import checks
from triflow.files import FilePath, check_replaceable, replacing
from triflow.rows import RowSource

_FORMAT = "triflow checkpoint 1"


@dataclass(frozen=True)
class Checkpoint:
    """Where, and how often, a run saves itself. ``checkpoint=path`` is ``Checkpoint(path)``.

    Args:
        path: The file. If it is there, the same call goes on from it.
        seconds: The least time between two saves.
    """

    path: FilePath
    seconds: float = 10.0

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {self.path!r}")
        checks.check_between(self.seconds, "seconds", 0, math.inf)

    def with_suffix(self, suffix: str) -> "Checkpoint":
        """The checkpoint of one part of a run."""
        return Checkpoint(f"{os.fspath(self.path)}.{suffix}", self.seconds)


def as_checkpoint(value: Checkpoint | FilePath | None) -> Checkpoint | None:
    """The value that a path stands for."""
    return value if value is None or isinstance(value, Checkpoint) else Checkpoint(value)


def identify(sources: Sequence[RowSource], options: object) -> dict[str, str]:
    """Digests that two runs share only if they would give the same result."""
    rows = hashlib.sha256()
    for source in sources:
        for piece in source.pieces():
            for part in source[piece]:
                rows.update(part.numpy().tobytes())
    digest = hashlib.sha256(repr(options).encode())
    return {"options or seed": digest.hexdigest(), "rows": rows.hexdigest()}


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """What differs between two results of ``identify``; empty if nothing does."""
    return next((name for name in ours if ours[name] != theirs.get(name)), "")


class CheckpointFile:
    """Reads and writes the checkpoint of one run, and leaves any other file alone."""

    def __init__(self, checkpoint: Checkpoint, identity: dict[str, str]) -> None:
        self.path, self.seconds, self.identity = Path(checkpoint.path), checkpoint.seconds, identity
        self.next_save = -math.inf

    @property
    def due(self) -> bool:
        return time.monotonic() >= self.next_save

    def read(self) -> dict[str, Any] | None:
        """The saved state, or None if the run is new."""
        if not self.path.exists():
            return None
        check_replaceable(self.path)
        content = io.BytesIO(self.path.read_bytes())
        cure = "give checkpoint another path, or delete the file to start again"
        try:
            saved = torch.load(content, map_location="cpu", weights_only=True)
            identity, state = saved[_FORMAT]
        except Exception as error:  # torch raises many kinds for a foreign file
            raise ValueError(f"{self.path} is not a checkpoint of this release; {cure}") from error
        if zipfile.ZipFile(content).testzip():  # torch writes checksums, but does not read them
            raise ValueError(f"{self.path} is damaged; {cure}")
        if changed := differences(self.identity, identity):
            raise ValueError(f"{self.path} is from a run with other {changed}; {cure}")
        return state

    def write(self, state: dict[str, Any]) -> None:
        """Replace the file, whole or not at all."""
        start, content = time.monotonic(), io.BytesIO()
        torch.save({_FORMAT: (self.identity, state)}, content)
        with replacing(self.path) as file:
            file.write(content.getbuffer())
        # A large model saves less often, so that saving stays a small share of the run.
        self.next_save = start + max(self.seconds, 5 * (time.monotonic() - start))
