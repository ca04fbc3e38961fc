"""The commands and the import, each in a new process.

A command's peer is the least that a script of torch and pandas would take: it imports both, and
copies the same table. The cases of the import and the help warm up the file cache for the others.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

from calls.cases import Call, Calls, Cases
from calls.inputs import LONG, SHORT, Orders, scratch
from calls.queries import ASKED_ROWS

CASES = Cases()
COPY_TABLE = "import sys, pandas, torch; pandas.read_csv(sys.argv[1]).to_csv(sys.argv[2])"
FIT_STEPS = 50  # The case of `fit_table` has the time of a whole training.


def python(*words: object) -> Call:
    command = [sys.executable, *map(str, words)]

    def run() -> None:
        # In the scratch folder, no checkout can hide the triflow that this process has imported.
        process = subprocess.run(command, capture_output=True, text=True, cwd=scratch(""))
        if process.returncode:
            raise RuntimeError(f"{command} exited with {process.returncode}:\n{process.stderr}")

    return run


def command(*words: object, table: Path, output: str = "output.csv") -> Calls:
    ours = python("-m", "triflow", *words, "-o", scratch(output))
    return ours, {"Importing and copying": python("-c", COPY_TABLE, table, scratch("copy.csv"))}


def files(given: Orders) -> tuple[Path, Path]:
    """Write the model and its held-out rows."""
    model, table = scratch("model.triflow"), scratch("held_out.csv")
    given.model.save(model)
    given.held_out.to_csv(table, index=False)
    return model, table


def importing(statement: str, _: str) -> Calls:
    return python("-c", statement), {"`import torch`": python("-c", "import torch")}


# The package imports its parts on first use, so only the second statement loads a flow's code.
for statement in ("import triflow", "from triflow import TriangularFlow"):
    CASES.add(f"`{statement}`", "", most_ratio=1.2)(partial(importing, statement))


@CASES.add("`triflow --help`", "", most_seconds=0.3)
def helping(_: str) -> Calls:
    return python("-m", "triflow", "--help"), {"`pip --help`": python("-m", "pip", "--help")}


@CASES.add(f"`triflow fit`, {FIT_STEPS} steps", SHORT, LONG, warm_up=False)
def fit(given: Orders) -> Calls:
    table = scratch("training.csv")
    given.frame.to_csv(table, index=False)
    return command("fit", table, "--steps", FIT_STEPS, table=table, output="output.triflow")


@CASES.add("`triflow info`", SHORT, LONG, warm_up=False)
def info(given: Orders) -> Calls:
    model, _ = files(given)
    return python("-m", "triflow", "info", model), {}


@CASES.add("`triflow sample`", SHORT, LONG, warm_up=False)
def sample(given: Orders) -> Calls:
    model, table = files(given)
    return command("sample", model, "-n", given.rows, table=table)


@CASES.add("`triflow score`", SHORT, LONG, warm_up=False)
def score(given: Orders) -> Calls:
    model, table = files(given)
    return command("score", model, table, table=table)


@CASES.add("`triflow predict` of the last column", SHORT, LONG, warm_up=False)
def predict(given: Orders) -> Calls:
    model, table = files(given)
    return command("predict", model, table, "--column", given.frame.columns[-1], table=table)


@CASES.add(f"`triflow impute`, {ASKED_ROWS} rows", SHORT, LONG, warm_up=False)
def impute(given: Orders) -> Calls:
    model, table = files(given)
    given.with_missing_cells(ASKED_ROWS).to_csv(table, index=False)
    return command("impute", model, table, table=table)


@CASES.add("`triflow report`", SHORT, LONG, warm_up=False)
def report(given: Orders) -> Calls:
    model, table = files(given)
    return command("report", model, table, table=table, output="report.html")
