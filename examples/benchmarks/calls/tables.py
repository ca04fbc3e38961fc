"""Table models, the search for rules, and reading files."""

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from table_peers import with_cart
from table_scores import as_numbers, detection_auc

import triflow
from calls.cases import Call, Calls, Cases
from calls.inputs import LONG, SHORT, Orders, orders, scratch
from calls.queries import ASKED_ROWS, DRAWS
from triflow.tables import read_table

CASES = Cases()


@CASES.add("`fit_table`", SHORT, LONG)
def fit_table(given: Orders) -> Calls:
    return given.fit, {"CART, with its sample": partial(with_cart, given.frame, 0)}


@CASES.add("The search for rules", "1,000 x 100, mixed", warm_up=False, most_ratio=25)
def search(_: str) -> Calls:
    def search_in(frame: pd.DataFrame) -> Call:
        """The search has no public call, so its arguments are taken from a fit that stops there."""
        stop = mock.patch("triflow.tables.design.find_rules", side_effect=InterruptedError)
        with stop as asked, contextlib.suppress(InterruptedError):
            triflow.fit_table(frame, progress=False)
        survey, *others = asked.call_args.args
        # A copy of the survey has nothing cached.
        return lambda: triflow.tables.design.find_rules(replace(survey), *others)

    shops = [
        orders(1000, 0, seed).add_suffix(f"_{letter}") for seed, letter in enumerate("abcdefghij")
    ]
    narrow = search_in(shops[0])
    narrow()  # This is the warm-up.
    return search_in(pd.concat(shops, axis=1)), {"The same in a tenth of the columns": narrow}


@CASES.add("A table's `sample`", SHORT, LONG)
def sample(given: Orders) -> Calls:
    peer = partial(with_cart, given.frame, 0)
    return partial(given.model.sample, given.rows), {"CART, with its fit": peer}


@CASES.add("A table's `sample`, one row", SHORT, LONG)
def one_draw(given: Orders) -> Calls:
    return partial(given.model.sample, 1), {}


@CASES.add(f"A table's `sample({DRAWS}, given=)` a total", SHORT, LONG)
def given_total(given: Orders) -> Calls:
    return partial(given.model.sample, DRAWS, given={"total": 50.0}), {}


@CASES.add("A table's `log_prob`", SHORT, LONG)
def log_prob(given: Orders) -> Calls:
    return partial(given.model.log_prob, given.held_out), {}


@CASES.add("A table's `log_prob`, one row", SHORT, LONG)
def one_density(given: Orders) -> Calls:
    return partial(given.model.log_prob, given.held_out[:1]), {}


@CASES.add("A table's `rosenblatt`", SHORT, LONG)
def rosenblatt(given: Orders) -> Calls:
    return partial(given.model.rosenblatt, given.frame), {}


@CASES.add(f"A table's `conditional` mean, {ASKED_ROWS} rows", SHORT, LONG)
def predict(given: Orders) -> Calls:
    model, others = given.model, given.held_out[:ASKED_ROWS].drop(columns="size_0")
    inputs = as_numbers(given.frame[others.columns], given.frame)
    trees = HistGradientBoostingRegressor().fit(inputs, given.frame.size_0)
    peers = {"Boosted trees for it": partial(trees.predict, as_numbers(others, given.frame))}
    return lambda: model.conditional("size_0", given=others).mean(), peers


@CASES.add(f"A table's `impute`, {ASKED_ROWS} rows", SHORT, LONG)
def impute(given: Orders) -> Calls:
    return partial(given.model.impute, given.with_missing_cells(ASKED_ROWS)), {}


@CASES.add(f"A table's `marginal_log_prob`, {ASKED_ROWS} rows", SHORT, LONG)
def marginal_log_prob(given: Orders) -> Calls:
    return partial(given.model.marginal_log_prob, given.with_missing_cells(ASKED_ROWS)), {}


@CASES.add("A table's `counterfactual`", SHORT, LONG)
def counterfactual(given: Orders) -> Calls:
    return partial(given.model.counterfactual, given.frame, do={"quantity": 2}), {}


@CASES.add("A table's `blame`, one row", SHORT, LONG)
def blame(given: Orders) -> Calls:
    return partial(given.model.blame, given.held_out[:1]), {}


@CASES.add("A table's `diagnose`", SHORT, LONG)
def diagnose(given: Orders) -> Calls:
    samples = given.model.sample(given.rows), given.held_out
    peer = partial(detection_auc, *(as_numbers(sample, given.frame) for sample in samples))
    ours = partial(triflow.diagnose, given.model, given.held_out, training=given.frame)
    return ours, {"Boosted trees' test, 3 folds": peer}


@CASES.add("A table's `save`, then `load`", SHORT, LONG)
def save_and_load(given: Orders) -> Calls:
    model, path = given.model, scratch("table")

    def ours() -> None:
        model.save(path)
        triflow.load(path)

    return ours, {}


@dataclass
class File:
    """A CSV file of orders, or of ten columns of one kind."""

    rows: int
    kind: str

    def __str__(self) -> str:
        return f"{self.rows:,} rows, {self.kind}"

    @property
    def date_format(self) -> str:
        return "%d/%m/%Y %H:%M" if self.kind == "day-first dates" else "%Y-%m-%d %H:%M:%S"

    def frame(self) -> pd.DataFrame:
        if self.kind == "mixed":
            return orders(self.rows, measurements=2)
        numbers = np.random.default_rng(0).integers(10**8, size=(self.rows, 10))
        if self.kind == "decimals":
            cells = numbers % 10**4 / 1000
        elif self.kind == "text":
            cells = np.char.add("a note on order ", numbers.astype(str))
        else:
            cells = np.datetime64("2020-01-01") + numbers.astype("timedelta64[s]")
        return pd.DataFrame(cells).add_prefix("column_")


KINDS = "mixed", "decimals", "text", "day-first dates"


@CASES.add("`read_table`", File(100, "mixed"), *(File(100_000, kind) for kind in KINDS))
def read(file: File) -> Calls:
    frame, path = file.frame(), scratch("table.csv")
    frame.to_csv(path, index=False, date_format=file.date_format)
    dates = list(frame.select_dtypes("datetime"))
    told = partial(pd.read_csv, path, parse_dates=dates, date_format=file.date_format)
    peers = {f"`read_csv`, {name} engine": partial(told, engine=name) for name in ("c", "pyarrow")}
    return partial(read_table, path), peers
