"""Generated tables against held-out rows, beside sequential CART and TabularARGN.

python examples/benchmarks/tables.py DATA/tables

Each model's rows are kept in the results folder, so a peer can run in an environment of its own.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import table_scores as scores
import torch
from common import print_header, print_row
from table_peers import with_argn, with_cart


class Set(NamedTuple):
    """A file and the column to predict. ``rows`` train, or else four fifths do."""

    file: str
    target: str
    splits: int = 1
    rows: int | None = None


SETS = {
    "attrition": Set("attrition", "Attrition", 3),
    "taxis": Set("taxis", "tip", 3),
    "diamonds_2000": Set("diamonds", "price", 3, 2000),
    "california_2000": Set("california_housing", "median_house_value", 3, 2000),
    "abalone": Set("abalone", "rings", 3),
    "diamonds": Set("diamonds", "price"),
    "california_housing": Set("california_housing", "median_house_value"),
    "nyc_weather": Set("nyc_weather", "temp"),
}
MODELS = ["triflow", "CART", "TabularARGN"]


def load(folder: Path, table: Set, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to train on, and those held out."""
    frame = pd.read_csv(next(folder.glob(f"{table.file}.csv*"))).sample(frac=1, random_state=seed)
    for name in frame.columns.intersection(["time_hour", "pickup", "dropoff"]):
        frame[name] = pd.to_datetime(frame[name]).dt.tz_localize(None)
    held_out = table.rows or len(frame) // 5
    return frame[held_out:][: table.rows], frame[:held_out]


def with_triflow(
    train: pd.DataFrame, test: pd.DataFrame, seed: int, steps: int | None
) -> pd.DataFrame:
    import triflow  # a peer's environment need not have it

    model = triflow.fit_table(train, seed, steps=steps, progress=False)
    rows = model.sample(len(train), seed=seed)
    rows.attrs["refused"] = float(model.log_prob(test).isinf().double().mean())
    return rows


def generate(
    options: argparse.Namespace, name: str, model: str, seed: int, *real: pd.DataFrame
) -> pd.DataFrame:
    file = options.results / f"{name}-{model}-{seed}-{options.steps}.parquet"
    if not file.exists():
        start = time.process_time()
        if model == "triflow":
            rows = with_triflow(*real, seed, options.steps)
        else:
            rows = (with_cart if model == "CART" else with_argn)(real[0], seed)
        rows.attrs["seconds"] = time.process_time() - start
        rows.to_parquet(file)
    return pd.read_parquet(file)


def measure(options: argparse.Namespace, name: str, model: str, seed: int) -> list[float]:
    real = load(options.data, SETS[name], seed)
    drawn = generate(options, name, model, seed, *real)
    rows, train, test = (scores.as_numbers(part, real[0]) for part in (drawn, *real))
    return [
        scores.detection_auc(rows, test),
        scores.prediction_score(rows, test, SETS[name].target),
        scores.nearer_share(rows, test, train),
        *(drawn.attrs.get(key, np.nan) for key in ("refused", "seconds")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the CSV files")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--splits", type=int, help="in place of each table's own count")
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    parser.add_argument("--results", type=Path, default=Path("table-results"))
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    print_header("Table", "Model", "AUC", "Prediction", "Nearer", "-inf", "CPU s")
    for name in options.sets:
        for model in options.models:
            seeds = range(options.splits or SETS[name].splits)
            means = np.mean([measure(options, name, model, seed) for seed in seeds], 0)
            forms = ".3f", ".3f", ".1%", ".2%", ".0f"
            print_row(
                name,
                model,
                *("" if np.isnan(x) else f"{x:{f}}" for x, f in zip(means, forms, strict=True)),
            )


if __name__ == "__main__":
    main()
