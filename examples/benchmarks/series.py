"""Forecasts of transformers' loads (ETT), and of New York's weather beside a least-squares VAR.

python examples/benchmarks/series.py ett DATA/series
python examples/benchmarks/series.py weather DATA/tables
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import print_header, print_row
from series_peers import VectorAutoregression

import triflow

WEEK, DAY, WINDOWS = 168, 24, 20
DECILES = np.arange(1, 10) / 10
WEATHER = ["temp", "dewp", "pressure"]
HORIZON, SHOWN_LEADS, ORIGIN_SPACING = 48, [1, 3, 6, 12, 24, 48], 13


def scaled_quantile_loss(quantiles: np.ndarray, x: np.ndarray, origin: int) -> float:
    """fev-bench's score for deciles ``(9, steps, d)`` of the rows of ``x`` from an origin on."""
    errors, chances = x[origin : origin + quantiles.shape[1]] - quantiles, DECILES[:, None, None]
    pinball = np.maximum(chances * errors, (chances - 1) * errors).mean((0, 1))
    return float(np.mean(2 * pinball / abs(x[DAY:origin] - x[: origin - DAY]).mean(0)))


def ett(options: argparse.Namespace) -> None:
    files = (pd.read_csv(options.data / f"ETTh{k}.csv.gz", index_col="date") for k in (1, 2))
    x = np.hstack([*files])
    x = x[: len(x) - options.earlier * options.windows * WEEK]
    origins = range(len(x) - options.windows * WEEK, len(x), WEEK)
    start = time.process_time()
    model = triflow.fit_series(
        x[: origins[0]], steps=options.steps, seed=options.seed, progress=False
    )
    print(f"{model}\nFitted in {time.process_time() - start:.0f} CPU s\n")

    def report(name: str, deciles_at: object) -> None:
        start = time.process_time()
        score = np.mean([scaled_quantile_loss(deciles_at(origin), x, origin) for origin in origins])
        print_row(name, f"{score:.4f}", f"{time.process_time() - start:.0f}")

    def by_model(origin: int) -> np.ndarray:
        return model.forecast(x[:origin], WEEK, options.paths, quantiles=DECILES, seed=0).numpy()

    print_header("Model", "Score", "CPU s to forecast")
    report("The last day again", lambda o: np.tile(x[o - DAY : o], (len(DECILES), WEEK // DAY, 1)))
    report("triflow", by_model)
    model.outlook = None
    report("Without its outlook", by_model)


def crps(paths: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The unbiased estimate from paths ``(n, ...)``."""
    count = len(paths)
    weights = (2 * np.arange(count) - count + 1) / (count * (count - 1))
    return abs(paths - truth).mean(0) - np.tensordot(weights, np.sort(paths, 0), 1)


def weather(options: argparse.Namespace) -> None:
    rows = pd.read_csv(options.data / "nyc_weather.csv.gz", parse_dates=["time_hour"])
    results: dict[str, list] = {}
    for _, of_airport in rows.groupby("origin"):
        frame = of_airport.set_index("time_hour")[WEATHER].asfreq("h")
        cut, stop = (round((share - 0.2 * options.earlier) * len(frame)) for share in (0.8, 1))
        model = triflow.fit_series(
            frame[:cut], steps=options.steps, seed=options.seed, progress=False
        )
        peers = {
            f"VAR({p})": VectorAutoregression(frame[:cut].interpolate().dropna().to_numpy(), p)
            for p in (3, 26)
        }
        for origin in range(cut, stop - HORIZON, ORIGIN_SPACING):
            history, truth = frame[:origin], frame[origin : origin + HORIZON].to_numpy()
            drawn = model.forecast(history, HORIZON, options.paths, seed=origin)[WEATHER]
            paths = {"triflow": drawn.to_numpy().reshape(-1, HORIZON, len(WEATHER))}
            filled = history.interpolate().to_numpy()
            paths |= {
                name: peer.paths(filled, HORIZON, options.paths) for name, peer in peers.items()
            }
            for name, values in paths.items():
                low, high = np.quantile(values, [0.05, 0.95], axis=0)
                is_covered = np.where(np.isnan(truth), np.nan, (low <= truth) & (truth <= high))
                results.setdefault(name, []).append([crps(values, truth), is_covered])

    means = {name: np.nanmean(scores, 0) for name, scores in results.items()}
    print_header("CRPS (coverage)", *(f"{lead} h" for lead in SHOWN_LEADS), "Leads won by triflow")
    for column, title in enumerate(WEATHER):
        for name, (losses, coverages) in means.items():
            cells = [
                f"{losses[k - 1, column]:.2f} ({coverages[k - 1, column]:.0%})" for k in SHOWN_LEADS
            ]
            won = (means["triflow"][0][:, column] < losses[:, column]).sum()
            print_row(
                f"`{title}`, {name}", *cells, "" if name == "triflow" else f"{won} of {HORIZON}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["ett", "weather"])
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--earlier", type=int, default=0, help="1 is the period that served for tuning"
    )
    parser.add_argument("--windows", type=int, default=WINDOWS)
    parser.add_argument("--paths", type=int, default=300)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    (ett if options.task == "ett" else weather)(options)


if __name__ == "__main__":
    main()
