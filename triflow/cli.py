"""The commands."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import triflow


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code."""
    parser = argparse.ArgumentParser(prog="python -m triflow", description=triflow.__doc__)
    parser.add_argument("--version", action="version", version=f"triflow {triflow.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "fit the Palmer penguins, print held-out quality, and write samples and a picture"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("triflow-demo"),
        help="the folder for penguin-samples.csv and penguins.png (default: %(default)s)",
    )
    options = parser.parse_args(arguments)

    from triflow.demo import run_demo  # matplotlib is slow to import

    try:
        run_demo(options.output)
    except OSError as error:
        print(f"triflow: {error}; choose another folder with --output", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
