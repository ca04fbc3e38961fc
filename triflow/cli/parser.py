"""The options of each command, and their help.

Each command is the function of its name in ``commands``. This module imports none of the library,
so that help and usage errors do not wait for torch.
"""

from argparse import SUPPRESS, Action, ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

import triflow

_SUMMARIES = {
    "fit": "learn a table, or with --time a series, and write a model file",
    "sample": "draw new rows, as CSV, TSV or Parquet",
    "forecast": "draw paths of a series' future, or their quantiles, and a fan chart",
    "predict": (
        "add one column's predicted law to each row: its mean and quantiles, or probabilities"
    ),
    "impute": "fill a table's missing cells",
    "score": "print the mean log-probability of a table's rows",
    "report": "compare the model with held-out rows, on one HTML page",
    "info": "show what a model file holds",
    "demo": "fit the Palmer penguins, and write a model, samples and a report",
}
_EXAMPLES = """examples:
  triflow fit data.csv -o model.triflow
  triflow sample model.triflow -n 1000 --given species=Adelie -o new.csv
  triflow predict model.triflow new.csv --column price -o predicted.csv
  triflow fit sales.csv --time day --groups shop -o sales.triflow
  triflow forecast sales.triflow sales.csv --steps 28 --quantiles 0.05 0.5 0.95
  triflow report model.triflow held_out.csv -o report.html

exit codes: 0 done, 1 an input was refused, 2 bad usage, 130 interrupted"""
_DATA = "a CSV, TSV, .xlsx or Parquet file; - is standard input"
_TABLE_OUTPUT = "a .csv, .tsv, .csv.gz or .parquet file (default: standard output)"
_OBJECTIVES = ("adversarial", "likelihood", "hybrid")


class _PrintVersion(Action):
    """Print the version and the state of the kernels, which are loaded only if that is asked."""

    def __call__(self, parser: ArgumentParser, *_: Any, **__: Any) -> None:
        from triflow import kernels

        print(f"triflow {triflow.__version__} ({kernels.describe_path()})")
        parser.exit()


def make_parser() -> ArgumentParser:
    """The parser of the whole command line. Its result's ``command`` is the command's name."""
    parser = ArgumentParser(
        prog="triflow",
        description="Fit a generator with an exact likelihood to a table, and use it.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(required=True, metavar="command")

    def add_command(name: str, *inputs: str) -> ArgumentParser:
        command = subparsers.add_parser(name, help=_SUMMARIES[name], description=_SUMMARIES[name])
        command.set_defaults(command=name)
        if "model" in inputs:
            command.add_argument("model", type=Path, help="a model file")
        if "data" in inputs:
            command.add_argument("data", type=Path, help=_DATA)
            _add_file_options(command)
        return command

    fit = add_command("fit", "data")
    _add_fit_options(fit)

    sample = add_command("sample", "model")
    _add_sample_options(sample)

    forecast = add_command("forecast", "model", "data")
    forecast.add_argument("--steps", type=int, required=True, help="how many rows to look ahead")
    forecast.add_argument("-n", type=int, default=1000, help="paths to draw (default: %(default)s)")
    forecast.add_argument(
        "--quantiles",
        type=float,
        nargs="+",
        metavar="PROBABILITY",
        help="write these quantiles of each number, in place of the paths",
    )
    forecast.add_argument("--chart", type=Path, help="also write a fan chart: .png, .svg or .pdf")

    predict = add_command("predict", "model", "data")
    predict.add_argument("--column", required=True, help="the column to predict from the others")
    predict.add_argument(
        "--quantiles",
        type=float,
        nargs="+",
        default=[0.05, 0.5, 0.95],
        metavar="PROBABILITY",
        help="of a number or a time (default: 0.05 0.5 0.95)",
    )

    impute = add_command("impute", "model", "data")
    impute.add_argument("--column", action="append", help="fill only this column (repeatable)")
    impute.add_argument(
        "--point",
        action="store_true",
        help="put in the mean or the likeliest category, in place of a random draw",
    )

    for command in (sample, forecast, predict, impute):
        _add_output(command, _TABLE_OUTPUT)

    score = add_command("score", "model", "data")
    _add_output(score, "also write each row's log_prob to this CSV or Parquet file")

    report = add_command("report", "model", "data")
    _add_output(report, "the page (default: %(default)s)", default="report.html")
    report.add_argument(
        "--training", type=Path, help="the training file, to check that samples do not copy it"
    )

    add_command("info", "model")

    demo = add_command("demo")
    _add_output(demo, "the folder to write to (default: %(default)s)", default="triflow-demo")

    for command in (fit, report):
        _add_group_options(command)
    # Only sample gives another result each time by default.
    for command in (fit, sample, forecast, predict, impute, report):
        seed = None if command is sample else 0
        command.add_argument("--seed", type=int, default=seed, help="makes the result repeatable")
    for command in (fit, sample):
        command.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return parser


def _add_output(command: ArgumentParser, description: str, **settings: Any) -> None:
    command.add_argument("-o", "--output", type=Path, help=description, **settings)


def _add_fit_options(fit: ArgumentParser) -> None:
    _add_output(fit, "the model file to write", required=True)
    fit.add_argument(
        "--time",
        metavar="COLUMN",
        help="the column of times, for a series; with --groups, for many series or a panel",
    )
    fit.add_argument(
        "--kind",
        action="append",
        default=[],
        metavar="COLUMN=KIND",
        help="overrule what is inferred: category, time, ignore, ordered:S,M,L, or number, "
        "integer or continuous, with bounds if you like: integer:0:120, number:0: (repeatable)",
    )
    fit.add_argument(
        "--first",
        action="append",
        metavar="COLUMN",
        help="model this column first, which makes --given exact for it (repeatable)",
    )
    fit.add_argument(
        "--rule",
        action="append",
        default=[],
        help="what must hold in every row, such as 'end >= start' (repeatable)",
    )
    fit.add_argument(
        "--drop-rule",
        action="append",
        default=[],
        metavar="RULE",
        help="a rule found in the data that samples need not obey, or all (repeatable)",
    )
    fit.add_argument("--objective", choices=_OBJECTIVES, default="adversarial")
    fit.add_argument("--steps", type=int, help="the most training steps (default: by row count)")
    fit.add_argument("--checkpoint", type=Path, help="a file from which a killed fit resumes")


def _add_sample_options(sample: ArgumentParser) -> None:
    sample.add_argument(
        "-n",
        type=int,
        default=1000,
        help="rows to draw, or groups of a panel (default: %(default)s)",
    )
    sample.add_argument(
        "--given",
        action="extend",
        nargs="+",
        default=[],
        metavar="COLUMN=VALUE",
        help="condition on a value; COLUMN= alone means that the cell is missing (repeatable)",
    )
    sample.add_argument(
        "--identifiers",
        action="store_true",
        help="make up values for the columns that were left out as identifiers",
    )
    sample.add_argument(
        "--verbatim",
        action="store_true",
        help="in CSV, put no apostrophe before text that a spreadsheet would run, such as =1+1",
    )


def _add_group_options(command: ArgumentParser) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument(
        "--groups",
        metavar="COLUMN",
        help="the column that says which person each row is about (default: found from keys, and "
        "from combinations of values that repeat)",
    )
    either.add_argument(
        "--no-groups",
        dest="groups",
        action="store_false",
        default=None,
        help="no two rows are one person's, even if they repeat a combination of values",
    )


def _add_file_options(command: ArgumentParser) -> None:
    """One option for each field of ``FileOptions``."""
    add = command.add_argument_group("for a file that is ambiguous").add_argument
    add(
        "--separator",
        type=lambda mark: "\t" if mark in ("tab", r"\t") else mark,
        help="one character, or tab",
    )
    add("--decimal", choices=".,", metavar="MARK", help="'.' or ','")
    add("--thousands", metavar="MARK", help="the mark between groups of digits, if there is one")
    add("--encoding", default=SUPPRESS, help="such as cp1252 or utf-16 (default: UTF-8)")
    add("--sheet", metavar="NAME", help="of a workbook with several tables")
    add("--skip-rows", type=int, default=0, metavar="N", help="lines above the header")
    add(
        "--skip-after-header",
        type=int,
        default=0,
        metavar="N",
        help="rows to skip below the header, such as one of units",
    )
    add(
        "--missing",
        action="append",
        default=[],
        metavar="TEXT",
        help="a cell that means missing, such as '?' (repeatable)",
    )
    add("--date-format", metavar="FORMAT", help="for dates that could be misread: '%%d/%%m/%%Y'")
    add("--last-year", type=int, metavar="YEAR", help="the latest that a two-digit year can be")
