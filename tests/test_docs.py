"""The code in the manual runs."""

import re
from functools import partial
from pathlib import Path

import pytest

import triflow

ROOT = Path(__file__).parents[1]
PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.filterwarnings("ignore:column 'ring_id' looks like")  # that example needs it left out
@pytest.mark.parametrize("page", PAGES)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triflow.training.recipe.default_steps", lambda *_: 3)
    monkeypatch.setattr("triflow.training.density.GOOD_SHARE", 0)
    monkeypatch.setattr(
        "triflow.bootstrapping.fit_flow", partial(triflow.fit, steps=1, objective="likelihood")
    )
    code = re.sub(r"steps=\d+", "steps=3", "\n".join(PAGES[page]))
    exec(compile(code, page, "exec"), {})
