"""What the three experiments share: their options, their workers and their tables."""

import argparse
import multiprocessing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats


def make_parser(description: str | None, figure: str, seeds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--figure", type=Path, default=Path(figure), help="the picture to write")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--jobs", type=int, default=2, help="processes, of one thread each")
    return parser


def run_all(function: Callable[..., Any], cases: Sequence[tuple], jobs: int) -> dict[tuple, Any]:
    """``function(*case)`` for each case."""
    with multiprocessing.get_context("spawn").Pool(jobs, torch.set_num_threads, (1,)) as pool:
        return dict(zip(cases, pool.starmap(function, cases, chunksize=1), strict=True))


def mean_and_error(values: Sequence[float], style: str) -> str:
    return f"{np.mean(values):{style}} ± {stats.sem(values):{style}}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, cells)) + " |")
