"""Write a file whole or not at all.

Models, checkpoints, reports and rows are all written through ``replacing``. It fills a temporary
file beside the target and then renames it, which a file system does in one step.
"""

import os
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import BinaryIO

FilePath = str | os.PathLike[str]

# By default these end Python at once, with no cleanup. Windows has only the first.
_FATAL_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)
]
_unfinished_files: set[Path] = set()


def check_replaceable(path: FilePath) -> None:
    """Refuse a name that stands for a folder, a pipe or a device."""
    # /dev/stdout may lead to a file that the shell is appending to.
    is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    if is_stream or (os.path.exists(path) and not os.path.isfile(path)):
        raise ValueError(f"the output {path} is a folder, a pipe or a device; name a file")


@contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A temporary file that takes the place of ``path`` once the block has ended without error."""
    check_replaceable(path)
    target = Path(path).resolve()
    temporary = target.with_name(f".triflow-{secrets.token_hex(8)}.tmp")
    try:
        with _removed_on_signal(temporary):
            with open(temporary, "xb") as file:
                if target.is_file():  # A private file stays private.
                    temporary.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)
    except OSError as error:  # The error is to name the user's file, and not the temporary one.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _removed_on_signal(temporary: Path) -> Iterator[None]:
    """Remove the file if a signal ends the process during this block.

    A signal that the program handles or ignores, as under nohup, is left as it is.
    """
    may_set_handlers = threading.current_thread() is threading.main_thread()
    unhandled = [
        number
        for number in _FATAL_SIGNALS
        if may_set_handlers and signal.getsignal(number) == signal.SIG_DFL
    ]
    _unfinished_files.add(temporary)
    for number in unhandled:
        signal.signal(number, _remove_unfinished_files)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
        _unfinished_files.discard(temporary)


def _remove_unfinished_files(number: int, _: FrameType | None) -> None:
    """Clean up, and then let the signal end the process as it would have."""
    for path in list(_unfinished_files):
        path.unlink(missing_ok=True)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
