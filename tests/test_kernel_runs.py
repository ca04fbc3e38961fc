"""How the kernels are compiled, kept and run, in processes of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import triflow

SQUARES = """
import torch
from triflow.kernels.simd import Kernel, Pointer, Record, compiled

class Task(Record):
    squares: Pointer[int]

@compiled
def square(task, job, heap):
    task.squares[job] = job * job

def main():
    squares = torch.zeros(4, dtype=torch.int64)
    Kernel(square, Task, "squares")(Task(squares=squares), 4)
    print(squares.tolist())
"""

FORK = """
import multiprocessing, torch, triflow

def draw():
    return flow.sample(20_000, seed=0).sum().item()

flow = triflow.TriangularFlow(4, seed=0)
torch.set_num_threads(2)
expected = draw()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(abs(pool.apply_async(draw).get(60) - expected) < 0.1)
"""


def run(program, **options):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options)


def test_an_install_that_cannot_be_written_compiles_once_and_says_so(tmp_path):
    package = tmp_path / "triflow"
    shutil.copytree(Path(triflow.__file__).parent, package, ignore=shutil.ignore_patterns("__pyc*"))
    # A file in the cache folder's place stops even a user whom no permission would.
    (package / "kernels" / "simd" / "__pycache__").touch()
    (tmp_path / "squares.py").write_text(SQUARES)
    home = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME")}
    environment = os.environ | home | {"NUMBA_CACHE_DIR": ""}

    program = "import squares; squares.main()"
    first, second = (run(program, cwd=tmp_path, env=environment) for _ in range(2))
    assert first.stdout == second.stdout == "[0, 1, 4, 9]\n"
    assert "compiling its kernel for squares" in first.stderr
    assert "compiling" not in second.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_samples_after_its_parent_has_used_threads():
    assert run(FORK).stdout == "True\n"
