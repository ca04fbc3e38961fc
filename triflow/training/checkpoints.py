"""The checkpoint: the file from which a killed run resumes.

``run.py`` writes it after a validation check. It holds the state that ``capture`` collects from the
objects of the run, as plain values and tensors. It also holds the run's *identity*: hashes of the
rows and of the options, so that a different run cannot resume from it.
"""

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
from torch import Tensor, nn

from triflow import checks
from triflow.files import FilePath, check_replaceable, replacing
from triflow.rows import RowSource

_FORMAT = "triflow checkpoint 3"
_CURE = "give checkpoint another path, or delete the file to start again"
# Saves are at least this many times their own duration apart. A large model thus saves less often
# than asked, and saving takes at most a fifth of the run.
_SAVE_SPACING = 5


@dataclass(frozen=True)
class Checkpoint:
    """Where, and how often, a run saves itself. ``checkpoint=path`` is ``Checkpoint(path)``.

    Args:
        path: The file. If it is there, the same call goes on from it.
        seconds: The least time between two saves.

    Examples:
        >>> Checkpoint("run.checkpoint", seconds=60).with_suffix("rank0").path
        'run.checkpoint.rank0'
    """

    path: FilePath
    seconds: float = 10.0

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {self.path!r}")
        checks.check_between(self.seconds, "seconds", 0, math.inf)

    def with_suffix(self, suffix: str) -> "Checkpoint":
        """Give a checkpoint with a longer path, for a run that needs several, as one a rank."""
        return Checkpoint(f"{os.fspath(self.path)}.{suffix}", self.seconds)


def as_checkpoint(value: Checkpoint | FilePath | None) -> Checkpoint | None:
    """Give the ``Checkpoint`` that the option's value stands for, if any."""
    return value if isinstance(value, Checkpoint | None) else Checkpoint(value)


def capture(value: Any) -> Any:
    """Collect an object's state recursively, as numbers, tensors, lists and dicts.

    A class of triflow's own takes part by naming the attributes that change during training, as in
    ``state_attributes = ("chains", "renewals")``.
    """
    if isinstance(value, Tensor | int | None):
        return value
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return value.state_dict()
    if isinstance(value, list | tuple):
        return [capture(entry) for entry in value]
    return {name: capture(getattr(value, name)) for name in value.state_attributes}


@torch.no_grad()
def restore(value: Any, state: Any) -> Any:
    """Put the result of ``capture`` back into an object of the same structure, in place.

    It returns the object. An int or None cannot be changed in place, so its state is returned.
    """
    if isinstance(value, int | None):
        return state
    if isinstance(value, Tensor):
        value.copy_(state)
    elif isinstance(value, torch.Generator):
        _restore_generator(value, state)
    elif isinstance(value, nn.Module | torch.optim.Optimizer):
        value.load_state_dict(state)
    elif isinstance(value, list | tuple):
        for entry, entry_state in zip(value, state, strict=True):
            restore(entry, entry_state)
    else:
        for name in value.state_attributes:
            setattr(value, name, restore(getattr(value, name), state[name]))
    return value


def _restore_generator(generator: torch.Generator, state: Tensor) -> None:
    """Go on with a saved stream, or start a new one if another kind of device saved it.

    Each kind has its own algorithm, and a state of its own size. The new stream's seed comes from
    the saved state, so that it is repeatable and does not replay the run's first noise.
    """
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        digest = hashlib.sha256(state.numpy().tobytes()).digest()
        generator.manual_seed(int.from_bytes(digest[:8], "little"))


def identify(sources: Sequence[RowSource], options: object) -> dict[str, str]:
    """Give a run's identity: a hash of its options and one of its rows, under names for errors."""
    rows_digest = hashlib.sha256()
    for source in sources:
        for piece in source.pieces():
            x, *others = source[piece]
            # Draws for unknown cells may round differently on another machine.
            known = source.readings.take(source.index[piece]) if source.readings else [x]
            for tensor in (*known, *others):
                rows_digest.update(tensor.numpy().tobytes())
        if source.items is not None:
            rows_digest.update(source.items.cpu().flatten().view(torch.uint8).numpy().data)
    options_digest = hashlib.sha256(repr(options).encode())
    return {"options or seed": options_digest.hexdigest(), "rows": rows_digest.hexdigest()}


def first_difference(ours: dict[str, str], theirs: dict[str, str]) -> str:
    """Name what differs between two results of ``identify``, or give "" if nothing does."""
    return next((name for name in ours if ours[name] != theirs[name]), "")


class CheckpointFile:
    """Reads and writes the checkpoint of one run, and leaves any other file alone."""

    def __init__(self, checkpoint: Checkpoint, identity: dict[str, str]) -> None:
        self.path = Path(checkpoint.path)
        self.seconds = checkpoint.seconds
        self.identity = identity
        self.next_save = -math.inf

    @property
    def due(self) -> bool:
        """Whether it is time to save again."""
        return time.monotonic() >= self.next_save

    def read(self) -> dict[str, Any] | None:
        """Give the saved state, or None if the run is new."""
        if not self.path.exists():
            return None
        check_replaceable(self.path)
        content = io.BytesIO(self.path.read_bytes())
        try:
            identity, state = torch.load(content, map_location="cpu", weights_only=True)[_FORMAT]
        except Exception as error:  # torch raises errors of many kinds for a foreign file.
            raise ValueError(f"{self.path} is not a checkpoint of this release; {_CURE}") from error
        if zipfile.ZipFile(content).testzip():  # torch writes checksums, but does not read them.
            raise ValueError(f"{self.path} is damaged; {_CURE}")
        if difference := first_difference(self.identity, identity):
            raise ValueError(f"{self.path} is from a run with other {difference}; {_CURE}")
        return state

    def write(self, state: dict[str, Any]) -> None:
        """Replace the file, whole or not at all."""
        start = time.monotonic()
        content = io.BytesIO()
        torch.save({_FORMAT: (self.identity, state)}, content)
        with replacing(self.path) as file:
            file.write(content.getbuffer())
        duration = time.monotonic() - start
        self.next_save = start + max(self.seconds, _SAVE_SPACING * duration)
