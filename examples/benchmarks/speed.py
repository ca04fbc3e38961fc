"""Microseconds a row for sampling, inverting and scoring, beside zuko, nflows and pyvinecopulib.

python examples/benchmarks/speed.py DATA/density
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import load_set, print_header, print_row
from peers import nflows_for_speed, zuko_for_speed
from torch import Tensor
from torch.special import ndtri

import triflow

# sample, inverse Rosenblatt map and log density, each of as many rows as its argument has
Operations = list[Callable[[Tensor], Any]]
BASELINE = "zuko NSF"


def real_rows(folder: Path, columns: int) -> Tensor:
    """htru2 for 8 columns; for 64, patches and a column of noise."""
    rows = load_set(folder, "htru2" if columns == 8 else "patches")[0]
    return torch.cat([rows, torch.randn(len(rows), columns - rows.shape[1])], dim=1)


def torch_models(rows: Tensor, steps: int) -> tuple[dict[str, Operations], int]:
    # The root search depends on the shape of the fit, so triflow's default model is trained.
    ours = triflow.fit(rows, steps=steps, progress=False)
    models = {}
    for name, coupling in ((BASELINE, False), ("zuko coupling", True)):
        law = zuko_for_speed(rows.shape[1], coupling).to(rows.device)()
        models[name] = [
            lambda u, law=law: law.sample((len(u),)),
            lambda u, law=law: law.transform.inv(ndtri(u)),
            law.log_prob,
        ]
    theirs = nflows_for_speed(rows.shape[1]).to(rows.device)
    models["nflows"] = [
        lambda u: theirs.sample(len(u)),
        lambda u: theirs._transform.inverse(ndtri(u)),
        theirs.log_prob,
    ]
    models["triflow"] = [lambda u: ours.sample(len(u)), ours.inverse_rosenblatt, ours.log_prob]
    return models, operations_per_row(ours)


def operations_per_row(flow: triflow.TriangularFlow) -> int:
    """The multiplications and additions in a draw's matrix products. The first layer needs none."""
    networks = flow.layers.networks
    first, *later = networks.weights
    return 2 * int(first.shape[1] * networks.mask.sum() + sum(w[1:].numel() for w in later))


def vine_model(rows: Tensor) -> Operations:
    import pyvinecopulib  # CPU only, so a GPU run does not need it

    vine = pyvinecopulib.Vinedist.from_data(rows[:300].double().numpy())
    return [
        lambda u: vine.sample(len(u), num_threads=torch.get_num_threads()),
        lambda u: vine.inverse_rosenblatt(u.double().numpy(), num_threads=torch.get_num_threads()),
        lambda x: vine.logpdf(x.double().numpy()),
    ]


@torch.no_grad()
def microseconds(operation: Callable[[Tensor], Any], points: Tensor) -> float:
    """The best time a row over batches that grow until a call takes a third of a second."""

    def seconds(batch: Tensor) -> float:
        start = time.perf_counter()
        operation(batch)
        if points.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    best, size = float("inf"), min(4096 if points.is_cuda else 64, len(points))
    while size <= len(points):
        fastest = min(seconds(points[:size]) for _ in range(3))
        best = min(best, 1e6 * fastest / size)
        if fastest > 1 / 3 and size >= (65_536 if points.is_cuda else 256):
            break
        size *= 4
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with htru2.npz and patches.npz")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--columns", type=int, nargs="+", default=[8, 64], choices=[8, 64])
    parser.add_argument("--steps", type=int, default=600, help="to train triflow for")
    parser.add_argument("--rows", type=int, default=2**18, help="the largest batch to try")
    options = parser.parse_args()
    torch.manual_seed(0)

    for columns in options.columns:
        rows = real_rows(options.data, columns).to(options.device)
        models, work = torch_models(rows, options.steps)
        if options.device == "cpu":
            models["pyvinecopulib"] = vine_model(rows)
        count, square = options.rows, torch.randn(1024, 1024, device=rows.device)
        u = torch.rand(count, columns, device=rows.device).clamp(1e-6, 1 - 1e-6)
        arguments = u, u, rows[torch.randint(len(rows), (count,))]
        for threads in options.threads:
            torch.set_num_threads(threads)
            print_header(
                f"d = {columns}",
                "sample",
                "inverse Rosenblatt",
                "log density",
                "one row's log density",
            )
            times = {}
            for name, operations in models.items():
                times[name] = list(map(microseconds, operations, arguments))
                one = [operations[2], rows[:1]]
                times[name].append(min(microseconds(*one) for _ in range(5)))
                print_row(name, *(f"{value:.4g}" for value in times[name]))
            pairs = zip(times[BASELINE], times["triflow"], strict=True)
            print_row(f"{BASELINE} / triflow", *(f"{theirs / ours:.1f}" for theirs, ours in pairs))
            peak = 2 * square.numel() / microseconds(square.T.__rmatmul__, square)
            share = work / times["triflow"][0] / peak
            print(f"\nSampling runs at {share:.0%} of a large product's {peak / 1000:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
