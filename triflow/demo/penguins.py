"""Fit the table of Palmer penguins, and show how well that went.

``triflow demo`` runs this. It uses only what a user would: ``fit_table``, ``diagnose``, samples and
the report.
"""

import time
from importlib import resources
from pathlib import Path

import pandas as pd
from scipy import stats

from triflow import checks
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
    held_out_count = len(birds) // 5
    held_out, training = birds[:held_out_count], birds[held_out_count:]
    print(f"{CREDIT}\nFitting {len(training)} birds; {held_out_count} are held out.\n", flush=True)
    start = time.perf_counter()
    model = fit_table(training)
    checks.check_finished(model.history)
    print(f"Fitted in {time.perf_counter() - start:.1f} s.")

    independent = fit_table(training, progress=False, parents={}, objective="likelihood")
    gains = (model.log_prob(held_out) - independent.log_prob(held_out)).numpy()
    gain = f"{gains.mean():.2f} +- {stats.sem(gains):.2f}"
    print(f"\nHeld-out gain over independent columns: {gain} nats")
    print(f"\n{diagnose(model, held_out, training=training)}")
    given = {"body_mass_g": 5000, "sex": "female"}
    new_birds = model.sample(4, given, seed=0)
    print(f"\nNew birds, given {given}:\n{new_birds.to_string(index=False)}")

    model.save(folder / "penguins.triflow")
    write_table(folder / "penguin-samples.csv", [model.sample(1000, seed=0)])
    with replacing(folder / "report.html") as file:
        file.write(render_report(model, held_out, training, CREDIT).encode())
    print(f"\nWrote penguins.triflow, penguin-samples.csv and report.html to {folder}")
