"""Generated tables against held-out rows, beside CTGAN, a Gaussian copula and a vine.

python examples/benchmarks/tables.py DATA/tables

Each model's rows are kept in the results folder, so a peer can run in an environment of its own.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import table_scores as scores
import torch
from common import print_header, print_row
from table_peers import with_sdv, with_vine

import triflow

TARGETS = {
    "diamonds": "price",
    "california_housing": "median_house_value",
    "nyc_weather": "temp",
    "abalone": "rings",
}
MODELS = ["triflow", "CTGAN", "copula", "vine"]


def load(folder: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Four fifths of the rows to train on, and the rest."""
    frame = pd.read_csv(next(folder.glob(f"{name}.csv*"))).sample(frac=1, random_state=0)
    if "time_hour" in frame:
        frame["time_hour"] = pd.to_datetime(frame.time_hour).dt.tz_localize(None)
    return frame[len(frame) // 5 :], frame[: len(frame) // 5]


def generate(
    options: argparse.Namespace, name: str, model: str, train: pd.DataFrame
) -> pd.DataFrame:
    file = options.results / f"{name}-{model}-{options.steps}.parquet"
    if not file.exists():
        start = time.process_time()
        if model == "triflow":
            fitted = triflow.fit_table(train, steps=options.steps, progress=False)
            rows = fitted.sample(len(train), seed=0)
        else:
            rows = with_vine(train) if model == "vine" else with_sdv(train, model, options.steps)
        rows.attrs["seconds"] = time.process_time() - start
        rows.to_parquet(file)
    return pd.read_parquet(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the CSV files")
    parser.add_argument("--sets", nargs="+", default=TARGETS, choices=TARGETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--steps", type=int, help="a budget in place of each model's own")
    parser.add_argument("--results", type=Path, default=Path("table-results"))
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    print_header("Table", "Model", "AUC", "Invalid rows", "Distance", "Prediction", "CPU s")
    for name in options.sets:
        real = load(options.data, name)
        train, test = (scores.as_numbers(part, real[0]) for part in real)
        best = scores.prediction_score(train, test, TARGETS[name])
        for model in options.models:
            drawn = generate(options, name, model, real[0])
            rows = scores.as_numbers(drawn, real[0])
            print_row(
                name,
                model,
                f"{scores.detection_auc(rows, test):.3f}",
                f"{scores.invalid_share(rows, train):.2%}",
                f"{scores.distance_ratio(rows, test, train):.2f}",
                f"{scores.prediction_score(rows, test, TARGETS[name]) / best:.3f}",
                f"{drawn.attrs['seconds']:.0f}",
            )


if __name__ == "__main__":
    main()
