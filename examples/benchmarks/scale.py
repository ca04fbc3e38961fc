"""Time and memory of training at ten times the rows and the columns, and on two ranks. Linux only.

python examples/benchmarks/scale.py
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import print_header, print_row, status_megabytes

import triflow


def chain(rows: int, columns: int) -> np.ndarray:
    x = np.random.default_rng(0).standard_normal((rows, columns), dtype=np.float32)
    for column in range(1, columns):
        x[:, column] = np.sin(2 * x[:, column - 1]) + 0.5 * x[:, column]
    return x


def measure(file: Path, steps: int) -> tuple[float, float, float]:
    """Seconds to fit, the rise in resident memory, and microseconds to draw a row."""
    torch.set_num_threads(1)
    x = np.load(file, mmap_mode="r")
    parents = {j: range(max(j - 3, 0), j) for j in range(x.shape[1])}
    before, start = status_megabytes("VmRSS"), time.perf_counter()
    flow = triflow.fit(x, parents=parents, steps=steps, progress=False)
    fitted, memory = time.perf_counter(), status_megabytes("VmHWM") - before
    flow.sample(4096)
    return fitted - start, memory, 1e6 * (time.perf_counter() - fitted) / 4096


def as_a_rank(steps: int) -> None:
    torch.set_num_threads(1)
    x, start = chain(6000, 64), time.perf_counter()
    flow = triflow.fit(x[:5000], steps=steps, progress=False)
    if os.environ["RANK"] == "0":
        print(time.perf_counter() - start, flow.log_prob(x[5000:]).mean().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40, help="the ranks take 20 times as many")
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--columns", type=int, default=1024)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return as_a_rank(20 * options.steps)

    print_header("Rows", "Columns", "Fit (s)", "Memory (MB)", "Sample (µs a row)")
    shapes = [(options.rows * factor, options.columns // 10) for factor in (1, 10, 100)]
    for rows, columns in [*shapes, (options.rows, options.columns)]:
        with tempfile.TemporaryDirectory() as folder:
            np.save(file := Path(folder, "x.npy"), chain(rows, columns))
            # A new process each time, because the peak never falls.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results = pool.apply(measure, (file, options.steps))
        print_row(f"{rows:,}", f"{columns:,}", *(f"{value:.1f}" for value in results))

    print_header("Ranks, at d = 64", "Fit (s)", "Test log-likelihood")
    for ranks in (1, 2):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", __file__, f"--steps={options.steps}"]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        print_row(ranks, *(f"{float(value):.2f}" for value in printed.split()))


if __name__ == "__main__":
    main()
