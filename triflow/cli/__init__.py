"""The ``triflow`` command.

``parser`` declares the options, and ``commands`` has one function for each command. ``main`` runs
one of them, and turns its warnings and errors into single lines and an exit code.
"""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from triflow.cli.parser import make_parser

# Shells report 128 plus the number of the signal that ended a program.
_ENDED_BY_SIGNAL = 128
_INTERRUPTED = 130
_PIPE_CLOSED = 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 0, 1 for a refused input, 2 for bad usage, 130 for Ctrl-C."""
    options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack the letters of a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The first process of a container would ignore SIGTERM if it had no handler.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_ENDED_BY_SIGNAL + number))
    try:
        from triflow.cli import commands  # It imports torch, which help and usage errors can spare.

        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            getattr(commands, options.command)(options)
    except BrokenPipeError:
        # The pipe was closed, as by `| head`. Output goes to the null device from here on, so that
        # Python's flush at exit does not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ValueError, TypeError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            _say(f"error: {error.filename}: {error.strerror}")
        else:
            _say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return _INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _say(message: str) -> None:
    print(f"triflow: {message}", file=sys.stderr)
