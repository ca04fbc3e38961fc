"""The model file: safetensors, with a version, a configuration and a checksum in its header."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from triflow.files import FilePath, replacing
from triflow.storage.migration import upgrade_table

FORMAT_VERSION = 3
_KEY = "triflow"
# What follows the header's 8-byte length in each of our files.
_SIGNATURE = b'{"__metadata__":{"triflow"'


def write_model(path: FilePath, kind: str, config: dict[str, Any], model: nn.Module) -> None:
    """Write the file whole or not at all. ``kind`` is the header's key for the configuration."""
    # Copies, since a user's network may share weights, which safetensors refuses.
    tensors = {
        name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("the model has parameters that are not finite, so it was not saved")
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, kind: config}
    header["checksum"] = checksum(header, tensors)
    content = safetensors.torch.save(tensors, {_KEY: json.dumps(header, allow_nan=False)})
    with replacing(path) as file:
        file.write(content)


def read_model(path: FilePath) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """The kind, the configuration and the tensors of a model file."""
    with Path(path).open("rb") as file:
        start = file.read(8 + len(_SIGNATURE))
        if not start:
            raise ValueError(f"{path} is empty or truncated; copy or save it again")
        if not _SIGNATURE.startswith(start[8:]) or (len(start) <= 8 and any(start[4:])):
            raise ValueError(f"{path} is not a triflow model file; those come from flow.save")
        content = start + file.read()
    try:
        tensors = safetensors.torch.load(content)
        length = int.from_bytes(content[:8], "little")
        header = json.loads(json.loads(content[8 : 8 + length])["__metadata__"][_KEY])
        version = header["format_version"]
        newer = version > FORMAT_VERSION
        stated = header.pop("checksum", None)
        (kind,) = [""] if newer else header.keys() - {"format_version"}
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged; copy or save it again") from error
    if newer:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade triflow-torch"
        )
    if stated is not None and stated != checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match; copy or save it again")
    if version == 1 and kind == "table":
        try:
            upgrade_table(header[kind], tensors)
        except (LookupError, TypeError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged; copy or save it again") from error
    return kind, header[kind], tensors


def checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the header, and of each tensor's name, dtype, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
