"""The ``triflow`` command."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from triflow.cli.parser import make_parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit code is 0, 1 for a refused input, 2 for bad usage, 130 for Ctrl-C."""
    options = make_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack a name's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # The first process of a container would ignore this signal if it had no handler.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            options.run(options)
    except BrokenPipeError:  # as from `triflow sample ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError) as error:
        name = getattr(error, "filename", None)
        _say(f"error: {name}: {getattr(error, 'strerror', error)}" if name else f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _say("interrupted")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _say(message: str) -> None:
    print(f"triflow: {message}", file=sys.stderr)
