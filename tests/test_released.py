"""Files of each format version still open, and give the outputs that they gave."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import reloaded

import triflow

FOLDER = Path(__file__).parent / "released"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
TABLES = json.loads((FOLDER / "expected_tables.json").read_text("utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_gives_its_outputs(name):
    network = torch.nn.Linear(4, 2) if name == "v2-embedding" else None
    model = triflow.load(FOLDER / f"{name}.triflow", embedding=network)
    for method, arguments, expected in EXPECTED[name]:
        if isinstance(arguments, str):
            arguments = [pd.read_csv(io.StringIO(arguments))]
        result = getattr(model, method)(*arguments).detach().double()
        torch.testing.assert_close(result, torch.tensor(expected).double(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", TABLES)
def test_a_released_table_gives_its_outputs_and_its_law(name, tmp_path):
    expected, model = TABLES[name], triflow.load(FOLDER / f"{name}.triflow")
    exact = {"keep_default_na": False, "na_values": [""]}
    rows = pd.read_csv(io.StringIO(expected["rows"]), **exact)
    context = rows if name == "v2-table-context" else None
    for twin in (model, reloaded(model, tmp_path)):
        scores = twin.conditional_log_probs(rows, context)
        u = twin.rosenblatt(rows, seed=0, context=context)
        assert twin.rules == expected.get("rules", [])
        np.testing.assert_allclose(scores, expected["conditional_log_probs"], atol=1e-3)
        np.testing.assert_allclose(u, expected["rosenblatt"], atol=1e-3)
    assert (list(u), model.summary.kind.tolist()) == (expected["order"], expected["kinds"])
    drawn = model.sample(20_000, seed=0, context=None if context is None else context[:1])
    assert drawn.isna().mean().to_dict() == pytest.approx(expected["missing"], abs=0.015)
    for column, quartiles in expected["quartiles"].items():
        cells = drawn[column].dropna().to_numpy()[:, None]
        assert ((cells < np.add(quartiles, -1e-3)).mean(0) < np.array([0.28, 0.53, 0.78])).all()
        assert ((cells <= np.add(quartiles, 1e-3)).mean(0) > np.array([0.22, 0.47, 0.72])).all()
