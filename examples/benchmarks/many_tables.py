"""triflow beside sequential CART, on tables that are picked at random from a large collection.

python examples/benchmarks/many_tables.py RDATASETS/csv
"""

import argparse
import itertools
import multiprocessing
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import table_scores as scores
import torch
from common import print_header, print_row
from table_peers import with_cart

import triflow

FEWEST_ROWS, MOST_ROWS, COLUMNS = 900, 2000, range(4, 41)
# The defaults were tuned on these.
TUNED_ON = """attrition College CPS1988 births14 credit_data diamonds flchain HMDA hotel_rates
mlc_churn OJ Sacramento storms txhousing Wage""".split()  # noqa: SIM905


def pick(folder: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    files = [*{file.stem: file for file in sorted(folder.rglob("*.csv"))}.values()]
    for place in np.random.default_rng(0).permutation(len(files)):
        frame = pd.read_csv(files[place], low_memory=False).drop(
            columns="rownames", errors="ignore"
        )
        fits = len(frame) >= FEWEST_ROWS and frame.shape[1] in COLUMNS
        if fits and files[place].stem not in TUNED_ON:
            yield files[place].stem, frame.sample(min(len(frame), 2 * MOST_ROWS), random_state=0)


def measure(steps: int | None, table: tuple[str, pd.DataFrame]) -> list[float] | None:
    """Both AUCs, both shares of nearer rows, and the share of held-out rows at -inf."""
    warnings.simplefilter("ignore", UserWarning)
    count = min(len(table[1]) * 2 // 3, MOST_ROWS)
    train, test = table[1][:count], table[1][count:]
    try:
        model = triflow.fit_table(train, steps=steps, progress=False)
        refused = model.log_prob(test).isinf().double().mean().item()
    except ValueError:  # such as numbers among words, whose kind a user would declare
        return None
    rows = model.sample(count, seed=0)
    generated = rows, with_cart(train[rows.columns], 0)
    *both, train, test = (
        scores.as_numbers(frame[rows.columns], train) for frame in (*generated, train, test)
    )
    aucs = [scores.detection_auc(sample, test) for sample in both]
    return [*aucs, *(scores.nearer_share(sample, test, train) for sample in both), refused]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with CSV files, at any depth")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--steps", type=int, help="a budget in place of triflow's own")
    options = parser.parse_args()
    tables, found = [*itertools.islice(pick(options.data), options.count)], []

    def show(name: str, figures: list[float]) -> None:
        print_row(name, *(f"{x:.3f}" for x in figures[:2]), *(f"{x:.2%}" for x in figures[2:]))

    print_header("Table", "AUC", "CART's", "Nearer", "CART's", "-inf")
    with multiprocessing.get_context("spawn").Pool(2, torch.set_num_threads, (1,)) as pool:
        results = pool.imap(partial(measure, options.steps), tables)
        for (name, _), figures in zip(tables, results, strict=True):
            if figures:
                show(name, figures)
                found.append(figures)
    show("Median", np.median(found, 0))
    auc, peer, nearer, _, refused = np.transpose(found)
    print(
        f"\nOf {len(found)} tables, {sum(auc <= peer - 0.02)} lead CART by 0.02 and "
        f"{sum(auc >= peer + 0.02)} trail by as much; {sum(auc > 0.6)} have an AUC over 0.6, "
        f"{sum(nearer > 0.55)} over 55% nearer, and {sum(refused > 0.005)} over 0.5% at -inf."
    )


if __name__ == "__main__":
    main()
