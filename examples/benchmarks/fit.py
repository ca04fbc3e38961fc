"""Test log-likelihood and CPU time on the density sets, beside tuned peers.

python examples/benchmarks/fit.py DATA/density

Each run is kept in the results folder, so the command can be stopped and started again.
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import load_set, print_header, print_row
from matplotlib.figure import Figure
from peers import ZUKO_SETTINGS, Fitted, fit_gaussian_mixture, fit_zuko
from torch import Tensor

import triflow

SETS = ["power_plant", "htru2", "magic", "wine_white", "miniboone_small", "patches"]
OURS = ["adversarial", "likelihood"]
MODELS = [*OURS, *ZUKO_SETTINGS, "mixture"]
Run = dict[str, Any]


def fit_triflow(train: Tensor, valid: Tensor, **options: Any) -> Fitted:
    start, curve = time.process_time(), []

    def note(progress: triflow.training.Progress) -> None:
        curve.append((time.process_time() - start, progress.history.best_validation))

    flow = triflow.fit(train, validation=valid, progress=False, callbacks=[note], **options)
    return lambda rows: float(flow.log_prob(rows).detach().mean()), curve


def run(options: argparse.Namespace, name: str, model: str, setting: str, seed: int) -> Run:
    label = f"{name}-{model}{setting}-{options.steps}-{seed}"
    file = options.results / f"{label}.json"
    if not file.exists():
        train, valid, test = load_set(options.data, name)
        if model in OURS:
            score, curve = fit_triflow(
                train, valid, objective=model, steps=options.steps, seed=seed
            )
        elif model == "mixture":
            score, curve = fit_gaussian_mixture(train, valid, seed)
        else:
            score, curve = fit_zuko(model, setting, train, valid, options.steps or 6000, seed)
        file.write_text(json.dumps({"test": score(test), "curve": curve}))
    return {"set": name, "model": model, "setting": setting, **json.loads(file.read_text())}


def chosen(runs: list[Run], name: str, model: str) -> list[Run]:
    """All of our seeds; of a peer's settings, the best on the validation rows."""
    matching = [run for run in runs if (run["set"], run["model"]) == (name, model)]
    return matching if model in OURS else [max(matching, key=lambda run: run["curve"][-1][1])]


def describe(runs: list[Run]) -> str:
    test, seconds = np.mean([(run["test"], run["curve"][-1][0]) for run in runs], axis=0)
    return f"{test:.2f} ({seconds:.0f} s{runs[0]['setting'] and ', ' + runs[0]['setting']})"


def race(ours: list[Run], theirs: Run) -> str:
    """The CPU seconds that each side needs to reach the peer's final validation score."""

    def arrival(run: Run) -> float:
        return next((at for at, score in run["curve"] if score >= theirs["curve"][-1][1]), np.inf)

    mean = np.mean([arrival(run) for run in ours])
    return f"{mean:.1f} s / {arrival(theirs):.0f} s = {mean / arrival(theirs):.2f}"


def draw(runs: list[Run], options: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    for place, name in enumerate(options.sets, start=1):
        axes = figure.add_subplot(2, (len(options.sets) + 1) // 2, place)
        curves = [np.array(chosen(runs, name, model)[0]["curve"]) for model in options.models]
        for model, curve in zip(options.models, curves, strict=True):
            label = f"triflow, {model}" if model in OURS else model
            axes.plot(*curve.T, marker="o", markevery=[-1], markersize=4, label=label)
        low, high = np.percentile([curve[-1, 1] for curve in curves], [0, 100])
        reach = max(high - low, 0.2)
        axes.set(title=name, xscale="log", ylim=(low - 0.7 * reach, high + 0.15 * reach))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.supxlabel("CPU seconds")
    figure.supylabel("best validation log-likelihood (nats)")
    figure.savefig(options.results / "fit.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the .npz files")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--settings", default="ABC", help="those of zuko's to try")
    parser.add_argument("--steps", type=int, help="a budget in place of each model's own")
    parser.add_argument("--seeds", type=int, default=3, help="for triflow; peers get one")
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    parser.add_argument("--results", type=Path, default=Path("fit-results"))
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)

    cases = [
        (options, name, model, setting, seed)
        for name in options.sets
        for model in options.models
        for setting in ZUKO_SETTINGS.get(model, [""])
        for seed in range(options.seeds if model in OURS else 1)
        if setting in options.settings
    ]
    context = multiprocessing.get_context("spawn")
    with context.Pool(options.jobs, torch.set_num_threads, (1,)) as pool:
        runs = pool.starmap(run, cases, chunksize=1)

    raced = {"adversarial", "NSF"} <= set(options.models)
    print_header("Set", *options.models, *["Time to NSF's score"] * raced)
    for name in options.sets:
        cells = [describe(chosen(runs, name, model)) for model in options.models]
        if raced:
            cells.append(race(chosen(runs, name, "adversarial"), *chosen(runs, name, "NSF")))
        print_row(name, *cells)
    draw(runs, options)


if __name__ == "__main__":
    main()
