"""Checkpoints, ranks and memory-mapped rows. The kills are real."""

import os
import signal
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import banana, quick_fit, same_state, score

import triflow
from triflow import Checkpoint, Stages

X = np.column_stack([banana(800), banana(800, seed=1)])
SCHEDULE = [Stages(block=3, steps=80), Stages([1], objective="likelihood", steps=20)]

# Trains, and kills itself at the given step of the given rank, between two checkpoints.
SCRIPT = """
import os, signal, sys
import torch, triflow
from triflow.training.checkpoints import CheckpointFile
from triflow.training.loop import Block
from test_resume import SCHEDULE, X

torch.set_num_threads(1)
rank, advance = os.environ.get("RANK", "0"), Block._advance

def advance_or_die(block, steps):
    losses = advance(block, steps)
    if sys.argv[1] in [f"{rank}:{step}" for step in steps]:
        os.kill(os.getpid(), signal.SIGKILL)
    return losses

Block._advance = advance_or_die
CheckpointFile.due = True  # or a slow disk would put the next save off
flow = triflow.fit(X, schedule=SCHEDULE, checkpoint=triflow.Checkpoint("run", 1e-9), progress=False)
flow.save(f"flow{rank}")

# A user's own group can follow a shared fit.
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


TIED_SCRIPT = """
import os, torch
from test_resume import tied_fit

torch.set_num_threads(1)
tied_fit().save(f"flow{os.environ['RANK']}")
"""


def tied_fit():
    """An embedding, a penalty and a joint game each tie the stages together."""
    torch.manual_seed(0)
    return quick_fit(
        X[:, :2],
        20,
        context=X[:, 2:] + X[:, :2],
        embedding=torch.nn.Linear(2, 2),
        penalty=lambda flow, _: 1e-4 * flow.layers.networks.weights[0].square().sum(),
        schedule=["batched", "joint"],
    )


def start(folder, death, rank, ranks, port, script=SCRIPT):
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    return subprocess.Popen(
        [sys.executable, "-c", script, death],
        cwd=folder,
        env=os.environ | shared | {"RANK": str(rank), "PYTHONPATH": paths},
        stderr=subprocess.PIPE,
        text=True,
    )


def launch(folder, death, ranks=1, script=SCRIPT):
    """The exit code and the errors of each process."""
    port = free_port()
    processes = [start(folder, death, rank, ranks, port, script) for rank in range(ranks)]
    try:
        return [(process.communicate(timeout=90)[1], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def unbroken():
    return triflow.fit(X, schedule=SCHEDULE, progress=False)


def test_a_killed_run_goes_on_to_the_same_flow(unbroken, tmp_path):
    assert launch(tmp_path, "0:43")[0][1] == -signal.SIGKILL
    seen = []
    flow = triflow.fit(
        X, schedule=SCHEDULE, checkpoint=tmp_path / "run", callbacks=[seen.append], progress=False
    )
    assert seen[0].step > 40
    assert same_state(flow, unbroken)
    assert flow.history.stage(1).validation == unbroken.history.stage(1).validation


@pytest.mark.parametrize("schedule", ["sequential", "joint"])
def test_a_run_can_stop_and_go_on_at_every_check(schedule, tmp_path):
    options = {"steps": 6, "schedule": schedule, "hidden_features": (8,)}
    for _ in range(13):
        flow = quick_fit(
            X[:, :2], checkpoint=Checkpoint(tmp_path / "run"), callbacks=[lambda _: True], **options
        )
    whole = quick_fit(X[:, :2], **options)
    assert not flow.history.interrupted
    assert flow.history.stage(1).validation == whole.history.stage(1).validation
    assert same_state(flow, whole)


def test_another_runs_file_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "run"
    quick_fit(X, steps=2, checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match="other rows"):
        quick_fit(X + 1, steps=2, checkpoint=path)
    with pytest.raises(ValueError, match="other options or seed"):
        quick_fit(X, steps=3, checkpoint=path)
    with pytest.raises(ValueError, match="other options or seed"):
        quick_fit(X, steps=2, checkpoint=path, tails={0: triflow.Tail("pareto", 0.5)})
    assert path.read_bytes() == content
    path.write_text("my notes")
    with pytest.raises(ValueError, match="not a checkpoint"):
        quick_fit(X, steps=2, checkpoint=path)
    assert path.read_text() == "my notes"


def test_a_dead_rank_gives_an_error_and_two_ranks_then_finish_one_flow(unbroken, tmp_path):
    (errors, code), (_, killed) = launch(tmp_path, "1:43", ranks=2)
    assert (code, killed) == (1, -signal.SIGKILL)
    assert "another rank has died" in errors
    assert "run.rank0" in errors

    assert [code for _, code in launch(tmp_path, "none", ranks=2)] == [0, 0]
    first, second = (triflow.load(tmp_path / f"flow{rank}") for rank in range(2))
    assert same_state(first, second)
    test = np.column_stack([banana(3000, seed=2), banana(3000, seed=3)])
    assert score(first, test) > score(unbroken, test) - 0.15
    assert score(first, test) > score(quick_fit(X, steps=1), test) + 0.5


def test_ranks_with_tied_stages_all_return_the_flow_of_one_process(tmp_path):
    assert [code for _, code in launch(tmp_path, "none", 2, TIED_SCRIPT)] == [0, 0]
    alone = tied_fit()
    for rank in range(2):
        flow = triflow.load(tmp_path / f"flow{rank}", embedding=torch.nn.Linear(2, 2))
        assert same_state(flow, alone)


def test_a_checkpoint_of_an_older_release_is_refused(tmp_path):
    torch.save({"triflow checkpoint 1": ({}, {})}, tmp_path / "run")
    with pytest.raises(ValueError, match=r"not a checkpoint of this release; .* delete the file"):
        quick_fit(X, steps=2, checkpoint=tmp_path / "run")


def test_memory_mapped_rows_are_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr("triflow.rows._SAMPLE_CELLS", 2**17)  # calibration is slow under tracing
    x = np.random.default_rng(0).integers(0, 10**6, size=(600_000, 16), dtype=np.int32)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    tracemalloc.start()  # it sees numpy's arrays, through which every row is read
    flow = quick_fit(mapped, steps=1, validation=x[:100], hidden_features=(4,), frequencies=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8 * x.nbytes
    assert torch.allclose(flow.sample(5000).mean(0), torch.tensor(5e5).double(), rtol=0.05)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    quick_fit(X, steps=2, checkpoint=(path := tmp_path / "run"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        quick_fit(X, steps=2, checkpoint=path)


def test_a_rank_that_waits_says_so(tmp_path):
    with start(tmp_path, "none", 0, 2, free_port()) as process:
        try:
            assert "distributed=False" in process.stderr.readline()
        finally:
            process.kill()
