"""Write a file whole or not at all."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]


def check_replaceable(path: FilePath) -> None:
    """Refuse a name that stands for something other than a file of its own."""
    # /dev/stdout may lead to a file that the shell is appending to.
    stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if stream or (os.path.exists(path) and not os.path.isfile(path)):
        raise ValueError(f"the output {path} is a folder, a pipe or a device; name a file")


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of ``path`` once the block has ended without error."""
    check_replaceable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".triflow-{secrets.token_hex(8)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.is_file():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)
