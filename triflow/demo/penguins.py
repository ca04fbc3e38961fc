"""Fit the table of Palmer penguins, and show how well that went."""

import time
from importlib import resources
from pathlib import Path

import pandas as pd
from scipy import stats

from triflow.diagnostics import diagnose
from triflow.files import replacing
from triflow.tables import fit_table, read_table
from triflow.tables.io.writing import write_table
from triflow.tables.report.page import render_report

CREDIT = "Palmer penguins: Horst, Hill and Gorman; Palmer Station LTER; CC0"


def load_penguins() -> pd.DataFrame:
    """All 344 birds, with their missing cells."""
    with resources.as_file(resources.files("triflow.demo") / "penguins.csv") as path:
        return read_table(path, missing=["NA"])


def run_demo(folder: Path) -> None:
    """Print held-out quality, and write a model, samples and a report into the folder."""
    birds = load_penguins().sample(frac=1, random_state=0)
    test, known = birds[: len(birds) // 5], birds[len(birds) // 5 :]
    print(f"{CREDIT}\nFitting {len(known)} birds; {len(test)} are held out.\n", flush=True)
    start = time.perf_counter()
    model = fit_table(known)
    if model.history and model.history.interrupted:
        raise KeyboardInterrupt
    print(f"Fitted in {time.perf_counter() - start:.1f} s.")

    apart = fit_table(known, progress=False, parents={}, objective="likelihood")
    gain = (model.log_prob(test) - apart.log_prob(test)).numpy()
    print(
        f"\nHeld-out gain over independent columns: {gain.mean():.2f} +- {stats.sem(gain):.2f} nats"
    )
    print(f"\n{diagnose(model, test, training=known)}")
    given = {"body_mass_g": 5000, "sex": "female"}
    print(f"\nNew birds, given {given}:\n{model.sample(4, given, seed=0).to_string(index=False)}")

    model.save(folder / "penguins.triflow")
    write_table(folder / "penguin-samples.csv", [model.sample(1000, seed=0)])
    with replacing(folder / "report.html") as file:
        file.write(render_report(model, test, known, CREDIT).encode())
    print(f"\nWrote penguins.triflow, penguin-samples.csv and report.html to {folder}")
