"""The demo, run as a user runs it."""

import re
import subprocess
import sys

import numpy as np
from matplotlib.image import imread

from triflow.cli import main
from triflow.demo.penguins import load_penguins


def test_the_demo_beats_a_gaussian_and_writes_its_files(tmp_path):
    command = [sys.executable, "-m", "triflow", "demo"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert float(re.search(r"gain +(\S+)", printed.stdout)[1]) > 0.3
    samples = np.loadtxt(tmp_path / "triflow-demo/penguin-samples.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(samples.mean(0), load_penguins().mean(0), rtol=0.04)
    assert imread(tmp_path / "triflow-demo/penguins.png").std() > 0.05


def test_an_unusable_folder_is_an_error_without_a_traceback(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["demo", "--output", str(tmp_path / "file")]) == 1
    assert "--output" in capsys.readouterr().err
