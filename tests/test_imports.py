"""Each use of triflow imports only the libraries that it needs, and every name stays reachable."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

import triflow
from triflow.cli import parser
from triflow.training.options import OBJECTIVES


def modules_after(program, *arguments):
    """Run a program in a fresh interpreter, and give the names of the modules that it imported."""
    command = [sys.executable, "-c", f"import sys\n{program}\nprint(*sys.modules)", *arguments]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return set(printed.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("--help", 0), ("fit --help", 0), ("", 2), ("fit a.csv -o b --objective other", 2)],
)
def test_help_and_usage_errors_import_no_numerical_library(arguments, code):
    program = f"""
from triflow.cli import main
try:
    main(sys.argv[1:])
except SystemExit as exit:
    code = exit.code
assert code == {code}
"""
    assert not {"torch", "numpy", "pandas"} & modules_after(program, *arguments.split())


def test_the_command_offers_the_objectives_that_training_has():
    assert parser._OBJECTIVES == OBJECTIVES


def test_a_flow_scores_draws_and_loads_without_the_libraries_of_tables(tmp_path):
    program = """
import torch, triflow
with torch.inference_mode():  # The names are first used in this mode, which must leave no trace.
    triflow.TriangularFlow(3).save(sys.argv[1])
flow = triflow.load(sys.argv[1])
flow.log_prob(flow.rsample((5,))).sum().backward()
with torch.no_grad():
    flow.log_prob(flow.sample(5))
ours = [module for name, module in sys.modules.items() if name.startswith("triflow")]
constants = [value for module in ours for value in vars(module).values() if torch.is_tensor(value)]
assert constants and not any(constant.is_inference() for constant in constants)
"""
    unneeded = {"pandas", "pyarrow", "scipy.special", "matplotlib", "pywt", "triflow.tables"}
    assert not unneeded & modules_after(program, tmp_path / "flow")


def test_names_are_listed_and_reachable_before_their_first_use():
    program = """
import triflow
assert {*triflow.__all__, "__version__"} <= {*dir(triflow)}
assert not any(hasattr(triflow, name) for name in ("nothing", "flow.module", "__wrapped__", ""))
assert "torch" not in sys.modules
triflow.training.Options, triflow.flow.Conditional, triflow.supports.Positive
"""
    assert "triflow.training" in modules_after(program)


def test_type_checkers_see_the_objects_that_python_gives():
    tree = ast.parse(Path(triflow.__file__).read_text())
    (for_type_checkers,) = (node.body for node in tree.body if isinstance(node, ast.If))
    homes = {alias.name: line.module for line in for_type_checkers for alias in line.names}
    assert sorted(homes) == triflow.__all__
    for name, module in homes.items():
        assert getattr(triflow, name) is getattr(importlib.import_module(module), name)
