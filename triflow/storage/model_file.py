"""The model file: safetensors, with a version, a configuration and a checksum in its header.

A safetensors file begins with the length of its JSON header, in 8 bytes. Our own header is a
further JSON text, under the key ``triflow`` of that header's metadata.
"""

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
_LENGTH_BYTES = 8
_SIGNATURE = b'{"__metadata__":{"triflow"'  # This follows the length in each of our files.
_LONGEST_HEADER = 2**32


def write_model(path: FilePath, kind: str, config: dict[str, Any], model: nn.Module) -> None:
    """Write the file whole or not at all. ``kind`` is the header's key for the configuration."""
    # The tensors are copied, since a user's network may share weights, which safetensors refuses.
    state = model.state_dict()
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("the model has parameters that are not finite, so it was not saved")
    header: dict[str, Any] = {"format_version": FORMAT_VERSION, kind: config}
    header["checksum"] = checksum(header, tensors)
    content = safetensors.torch.save(tensors, {_KEY: json.dumps(header, allow_nan=False)})
    with replacing(path) as file:
        file.write(content)


def read_model(path: FilePath) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Give the kind, the configuration and the tensors of a model file, in the present format."""
    content, header_length = _read_if_ours(path)
    try:
        tensors = safetensors.torch.load(content)
        outer_header = json.loads(content[_LENGTH_BYTES : _LENGTH_BYTES + header_length])
        header = json.loads(outer_header["__metadata__"][_KEY])
        version = header["format_version"]
        is_newer = version > FORMAT_VERSION
        stated_checksum = header.pop("checksum", None)
        if not is_newer:  # A newer format may have other keys.
            (kind,) = header.keys() - {"format_version"}
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged; copy or save it again") from error
    if is_newer:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade triflow-torch"
        )
    if stated_checksum is not None and stated_checksum != checksum(header, tensors):
        raise ValueError(f"{path} is damaged: its checksum does not match; copy or save it again")
    config = header[kind]
    if (version, kind) == (1, "table"):
        try:
            upgrade_table(config, tensors)
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged; copy or save it again") from error
    return kind, config, tensors


def _read_if_ours(path: FilePath) -> tuple[bytes, int]:
    """Give a file's bytes and its header's length. A foreign file is refused by its first bytes."""
    with Path(path).open("rb") as file:
        length_bytes = file.read(_LENGTH_BYTES)
        signature = file.read(len(_SIGNATURE))
        if not length_bytes:
            raise ValueError(f"{path} is empty or truncated; copy or save it again")
        # A file that ends before the signature is ours only if it starts like a header's length.
        length = int.from_bytes(length_bytes, "little")
        if not _SIGNATURE.startswith(signature) or (not signature and length >= _LONGEST_HEADER):
            raise ValueError(f"{path} is not a triflow model file; those come from flow.save")
        return length_bytes + signature + file.read(), length


def checksum(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    """Give the SHA-256 of the header, and of each tensor's name, dtype, shape and bytes."""
    digest = hashlib.sha256(json.dumps(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
