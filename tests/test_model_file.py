"""Saving and loading."""

import errno
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from helpers import SinhLogistic, banana, quick_fit, quick_table, random_flow, same_state, seeded

import triflow
from triflow.cdfs import Mixture, Spline
from triflow.storage import read_model, write_model
from triflow.supports import Interval, Positive, Real


@pytest.fixture
def path(tmp_path):
    random_flow(2).save(tmp_path / "model.triflow")
    return tmp_path / "model.triflow"


def rewrite_header(path, change):
    """The file is left with no checksum."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["triflow"])
    del header["checksum"]
    change(header)
    tensors = safetensors.torch.load(path.read_bytes())
    path.write_bytes(safetensors.torch.save(tensors, {"triflow": json.dumps(header)}))


@pytest.mark.parametrize("cdf", [Mixture(np.int64(5)), Spline(7)], ids=repr)
def test_a_saved_flow_comes_back_whole(cdf, dtype, tmp_path):
    supports = [Interval(-1, 2), Real(), Positive(), Interval(4, np.inf)]
    flow = random_flow(4, 2, dtype, cdf=cdf, supports=supports, order=[3, 1, 0, 2], frequencies=2)
    flow.save(str(tmp_path / "modèle 1"))
    state = torch.get_rng_state()
    loaded = triflow.load(tmp_path / "modèle 1")
    assert torch.equal(state, torch.get_rng_state())
    assert (loaded.cdf, loaded.supports, loaded.order) == (cdf, tuple(supports), (3, 1, 0, 2))
    ours, theirs = (twin.sample(20, [1, 2], generator=seeded()) for twin in (flow, loaded))
    assert theirs.dtype == dtype
    assert torch.equal(ours, theirs)
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert os.listdir(tmp_path) == ["modèle 1"]


def test_float64_data_stay_float64_through_a_file(path):
    x = banana(200) + 1.7e9
    flow = quick_fit(x, steps=10)
    flow.save(path)
    assert torch.equal(triflow.load(path).log_prob(x), flow.log_prob(x))
    assert triflow.load(path).sample(1).dtype == torch.float64


def test_a_users_family_is_passed_to_load(path):
    with pytest.raises(ValueError, match="leave the cdf argument out"):
        triflow.load(path, cdf=Spline())
    flow = random_flow(2, cdf=SinhLogistic())
    flow.save(path)
    with pytest.raises(ValueError, match="pass cdf=SinhLogistic"):
        triflow.load(path)
    assert same_state(triflow.load(path, cdf=SinhLogistic()), flow)


@pytest.mark.parametrize("length", [0, 3, 8, 20, 100, 5000, -1])
def test_a_truncated_file_says_so(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        triflow.load(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("a,b\n1,2\n3,4\n"),
        lambda path: path.write_text("hello"),
        lambda path: torch.save(random_flow(2), path),
        lambda path: safetensors.torch.save_file({"weight": torch.ones(2)}, path),
    ],
    ids=["csv", "short", "pickle", "safetensors"],
)
def test_a_foreign_file_says_so(path, write):
    write(path)
    with pytest.raises(ValueError, match="not a triflow model file"):
        triflow.load(path)


def test_a_newer_format_says_so(path):
    rewrite_header(path, lambda header: header.update(format_version=99, flow=None))
    with pytest.raises(ValueError, match=r"newer format version 99.*upgrade"):
        triflow.load(path)


def test_a_configuration_that_does_not_match_the_tensors_says_so(path):
    rewrite_header(path, lambda header: header["flow"].update(hidden_features=[3, 3]))
    with pytest.raises(ValueError, match="damaged"):
        triflow.load(path)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_whole(path, monkeypatch, fault):
    def fail(_):
        raise fault

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(fault)):
        random_flow(3).save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_a_diverged_flow_does_not_replace_a_good_file(path):
    before, flow = path.read_bytes(), random_flow(2)
    next(flow.parameters()).data.fill_(np.nan)
    with pytest.raises(ValueError, match="not finite"):
        flow.save(path)
    assert path.read_bytes() == before


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        random_flow(2).save(tmp_path / "absent" / "model")


def test_a_changed_bit_anywhere_is_refused(path):
    content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    for place in [*range(0, header - 8, 7), *range(header, len(content), 501)]:
        path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|not a triflow model|newer format"):
            triflow.load(path)


def test_a_file_without_a_checksum_opens(path):
    rewrite_header(path, lambda header: None)
    assert same_state(triflow.load(path), random_flow(2))


@pytest.mark.parametrize("kind", ["flow", "table"])
def test_a_header_that_claims_a_huge_model_is_refused_before_it_is_built(kind, path, monkeypatch):
    if kind == "table":
        quick_table(pd.DataFrame(banana(50))).save(path)
    rewrite_header(
        path, lambda header: header.get("table", header)["flow"].update(hidden_features=[8000] * 3)
    )
    monkeypatch.delattr("triflow.conditioners.StageNetworks.reset")
    with pytest.raises(ValueError, match="far larger than the file"):
        triflow.load(path)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ValueError, match="a pipe or a device"):
        random_flow(2).save(pipe)
    assert pipe.is_fifo()


def first(entries, key):
    return next(entry for entry in entries if entry.get(key))


def relations(table, key):
    return first([column["relations"] or {} for column in table["flow"]["supports"]], key)[key]


MISMATCHES = {
    "v2-table-rules": [
        lambda table, _: table["columns"].pop(),
        lambda table, _: table["learned"].pop(),
        lambda table, _: table["carried"].pop(),
        lambda table, _: first(table["columns"], "levels")["levels"].pop(),
        lambda table, _: first(table["columns"], "levels")["levels"].append("more"),
        lambda table, _: table["flow"]["supports"][0].update(column=50),
        lambda table, _: relations(table, "cases")[0][1].append(1e9),
        lambda table, _: relations(table, "lows")[0][1].append(1.0),
    ],
    "v2-table-dates": [lambda table, _: first(table["columns"], "sentinels")["sentinels"].pop()],
    "v2-table-heaps": [lambda table, _: first(table["flow"]["supports"], "heaps")["heaps"].pop()],
    "v2-table-context": [lambda table, _: table["context"]["plans"].pop()],
    "v2-context": [
        lambda _, tensors: tensors["coordinates.order"].add_(1),
        lambda _, tensors: tensors.update(
            {"coordinates.spread": tensors["coordinates.spread"] > 0}
        ),
    ],
    "v2-multiscale": [lambda model, _: model["basis"]["shape"].append(4)],
}


@pytest.mark.parametrize(
    ("name", "change"), [(name, change) for name in MISMATCHES for change in MISMATCHES[name]]
)
def test_sizes_that_disagree_are_refused_under_a_valid_checksum(name, change, path):
    kind, config, tensors = read_model(Path(__file__).parent / "released" / f"{name}.triflow")
    change(config, tensors)
    write_model(path, kind, config, SimpleNamespace(state_dict=lambda: tensors))
    with pytest.raises(ValueError, match=r"cannot load .* damaged"):
        triflow.load(path)
