"""Files of each format version still open, and give the outputs that they gave."""

import io
import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import triflow

FOLDER = Path(__file__).parent / "released"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_file_gives_its_outputs(name):
    model = triflow.load(FOLDER / f"{name}.triflow")
    for method, arguments, expected in EXPECTED[name]:
        if isinstance(arguments, str):
            arguments = [pd.read_csv(io.StringIO(arguments))]
        result = getattr(model, method)(*arguments).detach().double()
        torch.testing.assert_close(result, torch.tensor(expected).double(), atol=1e-3, rtol=1e-4)
