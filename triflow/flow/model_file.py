"""The model file: safetensors, with a format version and a JSON configuration in its header."""

import json
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from triflow.files import FilePath, replacing

FORMAT_VERSION = 1
_KEY = "triflow"
# What follows the header's 8-byte length in each of our files.
_SIGNATURE = b'{"__metadata__":{"triflow"'


def write_model(path: FilePath, kind: str, config: dict[str, Any], model: nn.Module) -> None:
    """Write the file whole or not at all. ``kind`` is the header's key for the configuration."""
    tensors = model.state_dict()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("the model has parameters that are not finite, so it was not saved")
    header = json.dumps({"format_version": FORMAT_VERSION, kind: config}, allow_nan=False)
    content = safetensors.torch.save(
        {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, {_KEY: header}
    )
    with replacing(path) as file:
        file.write(content)


def read_model(path: FilePath) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """The kind, the configuration and the tensors of a model file."""
    with open(path, "rb") as file:
        start = file.read(8 + len(_SIGNATURE))
    if not start:
        raise ValueError(f"{path} is empty or truncated; copy or save it again")
    if not _SIGNATURE.startswith(start[8:]) or (len(start) <= 8 and any(start[4:])):
        raise ValueError(f"{path} is not a triflow model file; those come from flow.save")
    try:
        with safetensors.safe_open(path, "pt") as archive:
            header = json.loads(archive.metadata()[_KEY])
            # Cloned, so that the model does not depend on a file that may be overwritten.
            tensors = {name: archive.get_tensor(name).clone() for name in archive.keys()}  # noqa: SIM118
        version = header.pop("format_version")
        newer = version > FORMAT_VERSION
        ((kind, config),) = [("", {})] if newer else header.items()
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged; copy or save it again") from error
    if newer:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade triflow"
        )
    return kind, config, tensors
