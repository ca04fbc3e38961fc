"""One self-contained HTML page that compares a table model with real rows."""

import base64
import io
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from triflow.diagnostics import diagnose
from triflow.diagnostics.diagnosis import MOST_ROWS, Diagnosis
from triflow.tables.model import TableModel
from triflow.tables.privacy.people import find_people
from triflow.tables.report.audit import broken_shares
from triflow.tables.report.plots import plot_marginals, plot_pairs
from triflow.tables.report.reproductions import count_reproductions
from triflow.tables.summary import as_rows

_MOST_COLUMNS, _MOST_GIVEAWAYS = 60, 8
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem;
  color: #222; background: #fff; overflow-wrap: break-word }}
img {{ max-width: 100% }} div {{ overflow-x: auto }} table {{ border-collapse: collapse }}
th, td {{ text-align: left; padding: .2rem 1.2rem .2rem 0; border-bottom: 1px solid #ddd }}
</style></head><body><h1>{title}</h1>
{body}
</body></html>
"""


def render_report(
    model: TableModel,
    frame: pd.DataFrame,
    training: pd.DataFrame | None,
    title: str,
    seed: int = 0,
    groups: Any = None,
) -> str:
    """The page. ``frame`` should be held out, and ``training`` adds the checks for copied rows.

    ``groups`` is as for ``diagnose``.
    """
    diagnosis = diagnose(model, frame, training=training, groups=groups, seed=seed)
    real = frame.sample(min(len(frame), MOST_ROWS), random_state=seed)
    generated = model.sample(max(len(real), 2000), seed=seed)
    columns = [*model.schema.columns.values()]
    shown = columns[:_MOST_COLUMNS]
    parts = [
        "<ul>" + "".join(f"<li>{escape(line)}</li>" for line in diagnosis.summary()) + "</ul>",
        "<p>The checks hold for rows that the model was not trained on. With many rows they also "
        "find faults too small to matter, so judge by the AUC (0.5 is best) and the pictures too. "
        "This page names no category that the model does not, and shows no column that it leaves "
        "out. Its pictures show real numbers and dates. Samples carry no formal privacy "
        "guarantee.</p>",
        *_giveaways(diagnosis),
        "<h2>Real combinations in the samples</h2>",
        *_reproductions(model, frame, real, training, groups, seed),
        *_rules(
            model, real if training is None else pd.concat([real, training[:MOST_ROWS]]), generated
        ),
        "<h2>Columns</h2>",
        _table(as_rows(model.summary)),
        "<h2>Marginals</h2>",
        f"<p>The first {len(shown)} of {len(columns)} columns.</p>" * (len(shown) < len(columns)),
        _image(plot_marginals(shown, real, generated), "Real and generated values of each column"),
    ]
    if len(shown) > 1:
        pairs = _image(plot_pairs(shown, real, generated), "Real and generated pairs of columns")
        parts += ["<h2>Pairs</h2>", pairs]
    parts += [
        "<h2>Stages</h2><p>A stage's residual is its conditional CDF at the real value. It should "
        "be uniform, and independent of the earlier columns. A star, or red, marks a failure.</p>",
        _table(diagnosis.table()),
        _image(diagnosis.plot(), "Each stage's residuals"),
    ]
    return _PAGE.format(title=escape(title), body="\n".join(parts))


def _giveaways(diagnosis: Diagnosis) -> list[str]:
    heading = "<h2>What gives the samples away</h2>"
    if diagnosis.classifier.p >= diagnosis.level:
        return [heading, "<p>Nothing: the classifier does no better than chance might.</p>"]
    falls = [(name, f"{fall:.3f}") for name, fall in diagnosis.giveaways.items() if fall > 0]
    return [
        heading,
        "<p>The classifier's AUC falls by this much when one column is shuffled. A column counts "
        "if its own values are off, or its relation to others.</p>",
        _table([("column", "fall in AUC"), *falls[:_MOST_GIVEAWAYS]]),
    ]


def _reproductions(
    model: TableModel,
    frame: pd.DataFrame,
    held_out: pd.DataFrame,
    training: pd.DataFrame | None,
    groups: Any,
    seed: int,
) -> list[str]:
    """``held_out`` are the rows of ``frame`` that the page compares."""
    if training is None:
        return ["<p>These are counted if the report gets the training rows too.</p>"]
    people = model.people_in(frame, training, groups)
    is_held_out = np.arange(len(frame) + len(training)) < len(frame)
    generated = model.sample(len(held_out), seed=seed)
    persons = people.persons.take(~is_held_out)
    rows = [
        (", ".join(map(str, columns)) if len(columns) < generated.shape[1] else "all", *counts)
        for columns, *counts in count_reproductions(
            model.schema, training, persons, held_out, generated
        )
    ]
    said = (
        f"Of {len(generated):,} generated rows, and of as many held-out ones, so many have exactly "
        "the values that one to four training persons have in these columns. Chance gives some. "
        "Far more among the generated rows means that they copy people."
    )
    numbers = people.persons.numbers(len(is_held_out))
    if returning := np.isin(numbers[is_held_out], numbers[~is_held_out]).sum():
        said += (
            f" Of all held-out rows, {returning:,} seem to be a training person's, which raises "
            "their count; hold out whole persons."
        )
    table = _table([("columns", "generated rows", "held-out rows"), *rows])
    return [f"<p>{said}</p>", table] if rows else ["<p>No combination of values is rare.</p>"]


def _rules(model: TableModel, real: pd.DataFrame, generated: pd.DataFrame) -> list[str]:
    shares = broken_shares(
        model.schema, real, find_people(real, model.schema.columns).persons, generated
    )
    broken = sorted((own for own in shares.items() if own[1]), key=lambda own: -own[1])
    said = f"<p>Rules of the real rows: {len(shares)}. Broken by generated rows: {len(broken)}.</p>"
    rows = [("rule", "generated rows that break it"), *((text, f"{s:.2%}") for text, s in broken)]
    return ["<h2>Rules</h2>", said, _table(rows) * bool(broken)]


def _table(rows: Sequence[Sequence[object]]) -> str:
    lines = (
        "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return "<div><table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table></div>"


def _image(figure: Figure, description: str) -> str:
    content = io.BytesIO()
    # Text stays text in the picture, so the browser's fonts draw any script.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", dpi=130, metadata={"Date": None})
    data = base64.b64encode(content.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
