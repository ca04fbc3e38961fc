"""Run the code of the manual's guides, and write what it prints and draws back into them.

python examples/guides.py predict forecasting extremes inference synthetic anomalies incomplete
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib
import torch

DOCS = Path(__file__).resolve().parents[1] / "docs"
BLOCK = re.compile(r"(```python\n(.*?)```\n)(?:\n```text\n.*?```\n)?", re.DOTALL)


def refresh(page: Path) -> None:
    names: dict[str, object] = {}

    def with_output(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(block[2], names)
        return block[1] + f"\n```text\n{printed.getvalue()}```\n" * bool(printed.getvalue())

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        page.write_text(BLOCK.sub(with_output, page.read_text("utf-8")), "utf-8")
        for picture in Path().glob("*.png"):
            shutil.copy(picture, DOCS / "figures")
        os.chdir(DOCS)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pages", nargs="+")
matplotlib.use("agg")
for name in parser.parse_args().pages:
    refresh(DOCS / f"{name}.md")
