"""The model file: safetensors, with a format version and a JSON configuration in its header."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT_VERSION = 1
_KEY = "triflow"
# What follows the header's 8-byte length in each of our files.
_SIGNATURE = b'{"__metadata__":{"triflow"'


def write_model(
    path: str | os.PathLike[str], config: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    """Write the file whole or not at all."""
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("the flow has parameters that are not finite, so it was not saved")
    header = json.dumps({"format_version": FORMAT_VERSION, "flow": config}, allow_nan=False)
    content = safetensors.torch.save(
        {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, {_KEY: header}
    )
    target = Path(path).resolve()
    temporary = target.with_name(f".triflow-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.is_file():
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


def read_model(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The configuration and the tensors of a model file."""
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
        newer = header["format_version"] > FORMAT_VERSION
        config = {} if newer else header["flow"]
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or damaged; copy or save it again") from error
    if newer:
        raise ValueError(
            f"{path} has the newer format version {header['format_version']}, and this release "
            f"reads up to {FORMAT_VERSION}; upgrade triflow"
        )
    return config, tensors
