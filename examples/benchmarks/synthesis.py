"""The detection score on four tables of the TabSyn and TabDiff benchmark, in its splits.

python examples/benchmarks/synthesis.py DATA/synthesis

The folder has <name>_train.csv.gz and <name>_test.csv.gz, and columns.json with each table's types.
"""

import argparse
import json
import time
from pathlib import Path

import pandas as pd
import table_scores as scores
import torch
from common import print_header, print_row
from xgboost import XGBClassifier

import triflow

SETS = ["adult", "shoppers", "magic", "beijing"]


def detection_score(generated: pd.DataFrame, train: pd.DataFrame) -> float:
    """1 if boosted trees cannot tell them from the training rows, and 0 if they always can."""
    one_hot = (pd.get_dummies(rows).rename(columns=hash) for rows in (generated, train))
    aucs = scores.detection_aucs(*one_hot, XGBClassifier(n_jobs=1))
    return 1 - (2 * aucs.clip(0.5) - 1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    options = parser.parse_args()
    torch.set_num_threads(1)
    types = json.loads((options.data / "columns.json").read_text())

    print_header("Table", "Detection", "Nearer", "-inf", "CPU s")
    for name in options.sets:
        train, test = (pd.read_csv(options.data / f"{name}_{p}.csv.gz") for p in ("train", "test"))
        start = time.process_time()
        model = triflow.fit_table(train, steps=options.steps, progress=False)
        seconds, drawn = time.process_time() - start, model.sample(len(train), seed=0)
        refused = model.log_prob(test).isinf().double().mean()
        # Only the scores use the types. The fit has had to infer them.
        text = dict.fromkeys(types[name]["categorical"], str)
        drawn, train, test = (
            scores.as_numbers(rows.astype(text), train.astype(text))
            for rows in (drawn, train, test)
        )
        print_row(
            name,
            f"{detection_score(drawn, train):.3f}",
            f"{scores.nearer_share(drawn, test, train):.1%}",
            f"{refused:.2%}",
            f"{seconds:.0f}",
        )


if __name__ == "__main__":
    main()
