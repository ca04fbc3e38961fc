"""Peak memory beyond the input and the result, for ten million rows of 8 columns. Linux only.

python examples/benchmarks/memory.py
"""

import argparse
import multiprocessing

import torch
from common import print_header, print_row, status_megabytes

import triflow

COLUMNS = 8
METHODS = ["sample", "log_prob", "inverse_rosenblatt"]


@torch.no_grad()
def measure(method: str, rows: int) -> tuple[float, float]:
    """The size of the result, and the rest of the rise in resident memory."""
    flow = triflow.TriangularFlow(COLUMNS)
    argument = rows if method == "sample" else torch.rand(rows, COLUMNS)
    before = status_megabytes("VmRSS")
    size = getattr(flow, method)(argument).nbytes / 1e6
    return size, status_megabytes("VmHWM") - before - size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    options = parser.parse_args()
    print_header("Method", "Result (MB)", "Beyond input and result (MB)")
    for method in METHODS:
        # A new process each time, because the peak never falls.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            size, extra = pool.apply(measure, (method, options.rows))
        print_row(f"`{method}`", f"{size:.0f}", f"{extra:.0f}")


if __name__ == "__main__":
    main()
