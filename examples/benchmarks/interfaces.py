"""The CPU time of every public call and command, beside its fastest peer, worst ratio first.

python examples/benchmarks/interfaces.py RDATASETS/csv
python examples/benchmarks/interfaces.py --only 'sample|predict'

The cases are in ``calls/``. Each result goes to stderr as it comes. A case that fails does not
stop the others.
"""

import argparse
import os
import re
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import pyarrow
import torch
from calls import commands, estimators, flows, queries, series, tables
from calls.cases import Call, Case
from common import print_header, print_row
from threadpoolctl import threadpool_limits

# A call is repeated for this many seconds, and its fastest run counts.
REPEAT_FOR = 0.25


class Result(NamedTuple):
    case: Case
    seconds: float
    peer: str | None
    peer_seconds: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds if self.peer else 0.0

    def cells(self) -> list[str]:
        beside = [self.peer, as_time(self.peer_seconds), f"{self.ratio:.3g}"]
        ours = [self.case.name, str(self.case.input), as_time(self.seconds)]
        return [*ours, *(beside if self.peer else [""] * 3), self.verdict()]

    def verdict(self) -> str:
        if (most := self.case.most_ratio) is not None:
            return f"{most:.3g}: {'met' if self.ratio <= most else 'missed'}"
        if (most := self.case.most_seconds) is not None:
            return f"{as_time(most)}: {'met' if self.seconds <= most else 'missed'}"
        return ""


def as_time(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.0f} µs"


def cpu_seconds() -> float:
    """The CPU time of this process, and of the commands that it has run."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def seconds_of(call: Call, warm_up: bool) -> float:
    if warm_up:
        call()
    runs: list[float] = []
    while sum(runs) < REPEAT_FOR:
        start = cpu_seconds()
        call()
        runs.append(cpu_seconds() - start)
    return min(runs)


def measure(case: Case, warm_up: bool) -> Result:
    torch.manual_seed(0)
    ours, peers = case.prepare(case.input)
    with torch.set_grad_enabled(case.gradients):
        seconds = seconds_of(ours, warm_up)
        peer_seconds = {name: seconds_of(call, warm_up) for name, call in peers.items()}
    fastest = min(peer_seconds, key=peer_seconds.get, default=None)
    return Result(case, seconds, fastest, peer_seconds.get(fastest, 0.0))


def use_one_thread() -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # These reach the commands.
    torch.set_num_threads(1)
    pyarrow.set_cpu_count(1)
    threadpool_limits(1)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, nargs="?", help="adds the cases on two real tables")
    parser.add_argument("--only", default="", help="a regular expression for the calls' names")
    parser.add_argument("--small", action="store_true", help="only each call's smallest input")
    options = parser.parse_args()
    use_one_thread()
    warnings.simplefilter("ignore", UserWarning)

    cases = [
        *flows.CASES,
        *queries.CASES,
        *tables.CASES,
        *series.CASES,
        *estimators.CASES,
        *commands.CASES,
    ]
    if options.data:
        cases += estimators.real_cases(options.data)
    results: list[Result] = []
    failures: list[str] = []
    for case in cases:
        # A call's smallest input comes first, and warms it up for the others.
        is_first = all(result.case.name != case.name for result in results)
        if not re.search(options.only, case.name) or (options.small and not is_first):
            continue
        try:
            results.append(measure(case, warm_up=is_first and case.warm_up))
        except Exception:
            traceback.print_exc()
            failures.append(f"{case.name} ({case.input})")
        else:
            print(*filter(None, results[-1].cells()), sep=" | ", file=sys.stderr)

    print_header("Call", "Input", "triflow", "Peer", "Its time", "Ratio", "Target")
    for result in sorted(results, key=lambda result: (-result.ratio, -result.seconds)):
        print_row(*result.cells())
    if failures:
        raise SystemExit("These cases failed: " + "; ".join(failures))


if __name__ == "__main__":
    main()
