"""Write the self-contained HTML page that compares a table model with real rows.

The ``report`` command calls ``render_report``. Each section is a list of HTML elements. All text
that comes from the user's table passes through ``_element``, which escapes it, or is inside a
picture. The page's content policy also forbids scripts and any request.
"""

import base64
import io
import warnings
from collections.abc import Sequence
from html import escape
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from triflow import checks
from triflow.diagnostics import diagnose
from triflow.diagnostics.diagnosis import MOST_ROWS, Diagnosis
from triflow.tables.model import TableModel, people_in
from triflow.tables.privacy.persons import Persons
from triflow.tables.queries import frames
from triflow.tables.queries.conditions import Translator
from triflow.tables.report.audit import broken_shares
from triflow.tables.report.plots import Variable, plot_marginals, plot_pairs
from triflow.tables.report.reproductions import count_reproductions
from triflow.tables.schema.inexact import Seen
from triflow.tables.summary import as_rows

_MOST_COLUMNS, _MOST_GIVEAWAYS = 60, 8
_FEWEST_GENERATED = 2000  # So many generated rows draw smooth histograms beside few real ones.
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
_HOW_TO_READ = (
    "<p>The checks hold for rows that the model was not trained on. With many rows they also "
    "find faults too small to matter, so judge by the AUC (0.5 is best) and the pictures too. "
    "This page names no category that the model does not, and shows no column that it leaves "
    "out. Its pictures show real numbers and dates. Samples carry no formal privacy "
    "guarantee.</p>"
)
_OF_CENSORED_CELLS = (
    "<p>Some real cells are censored. Each is drawn from the model within its range, so the checks "
    "and the pictures test how many values lie beyond a limit, but not how far.</p>"
)


def render_report(
    model: TableModel,
    frame: pd.DataFrame,
    training: pd.DataFrame | None,
    title: str,
    seed: int = 0,
    groups: Any = None,
) -> str:
    """Give the page as text.

    Args:
        model: The model to judge.
        frame: Real rows that it was not trained on.
        training: Its training rows. They add the checks for copied rows.
        title: The page's heading.
        seed: Makes the page repeatable.
        groups: Whose the rows are, as for ``diagnose``.
    """
    # Whose each row is gets inferred only once, for the held-out rows and then the training rows.
    seen = Seen.of(frame, "frame", model.schema)
    trained = None if training is None else Seen.of(training, "training", model.schema)
    people = people_in(model, seen.frame, trained and trained.frame, groups)
    held_out_count = len(frame)
    diagnosis = diagnose(model, frame, training=training, groups=people, seed=seed)

    shown = np.random.default_rng(seed).permutation(held_out_count)[:MOST_ROWS]
    real = _with_drawn_cells(model, seen.take(shown), seed)
    generated = model.sample(max(len(real), _FEWEST_GENERATED), seed=seed)
    # The training rows give a rule more evidence, so the audit takes them too.
    both = seen.followed_by(trained) if trained else seen
    audited = np.r_[shown, held_out_count : min(len(both), held_out_count + MOST_ROWS)]
    shares = broken_shares(
        model.schema, both.take(audited), people.persons.take(audited), generated
    )
    exact_training = trained and trained.frame

    elements = [
        f"<ul>{''.join(_element('li', line) for line in diagnosis.summary())}</ul>",
        _HOW_TO_READ,
        *([_OF_CENSORED_CELLS] if seen.inexact else []),
        "<h2>What gives the samples away</h2>",
        *_giveaways(diagnosis),
        "<h2>Real combinations in the samples</h2>",
        *_reproductions(model, exact_training, people.persons, held_out_count, real, generated),
        "<h2>Rules</h2>",
        *_broken_rules(shares),
        "<h2>Columns</h2>",
        _table(*as_rows(model.summary)),
        *_pictures(model, real, generated),
        "<h2>Stages</h2><p>A stage's residual is its conditional CDF at the real value. It should "
        "be uniform, and independent of the earlier columns. A star, or red, marks a failure.</p>",
        _table(*diagnosis.table()),
        _image(diagnosis.plot(), "Each stage's residuals"),
    ]
    return _PAGE.format(title=escape(title), body="\n".join(elements))


def _with_drawn_cells(model: TableModel, seen: Seen, seed: int) -> pd.DataFrame:
    """Give the rows with a draw in place of each censored cell."""
    translator = Translator(model.codec, model.flow)
    no_context = torch.zeros(1, 0, dtype=torch.float64, device="cpu")
    parts = translator.completed(seen, no_context, checks.as_generator(seed))
    return frames.completed(translator, seen, parts)


def _giveaways(diagnosis: Diagnosis) -> list[str]:
    """List the columns by which a classifier tells generated rows from real ones."""
    if diagnosis.classifier.p >= diagnosis.level:
        return ["<p>Nothing: the classifier does no better than chance might.</p>"]
    falls = [(name, f"{fall:.3f}") for name, fall in diagnosis.giveaways.items() if fall > 0]
    return [
        "<p>The classifier's AUC falls by this much when one column is shuffled. A column counts "
        "if its own values are off, or its relation to others.</p>",
        _table(("column", "fall in AUC"), *falls[:_MOST_GIVEAWAYS]),
    ]


def _reproductions(
    model: TableModel,
    training: pd.DataFrame | None,
    persons: Persons,
    held_out_count: int,
    real: pd.DataFrame,
    generated: pd.DataFrame,
) -> list[str]:
    """Show how many generated rows, and how many ``real`` ones, match a rare training row.

    ``persons`` covers all ``held_out_count`` held-out rows, followed by the training rows.
    """
    if training is None:
        return ["<p>These are counted if the report gets the training rows too.</p>"]
    trained = held_out_count + np.arange(len(training))
    counts = count_reproductions(
        model.schema, training, persons.take(trained), real, generated.head(len(real))
    )
    if not counts:
        return ["<p>No combination of values is rare.</p>"]
    text = (
        f"Of {len(real):,} generated rows, and of as many held-out ones, so many have exactly "
        "the values that one to four training persons have in these columns. Chance gives some. "
        "Far more among the generated rows means that they copy people."
    )
    numbers = persons.numbers(held_out_count + len(training))
    if returning := np.isin(numbers[:held_out_count], numbers[trained]).sum():
        text += (
            f" Of all held-out rows, {returning:,} seem to be a training person's, which raises "
            "their count; hold out whole persons."
        )
    return [f"<p>{text}</p>", _table(("columns", "generated rows", "held-out rows"), *counts)]


def _broken_rules(shares: dict[str, float]) -> list[str]:
    worst_first = sorted(shares, key=shares.__getitem__, reverse=True)
    rows = [(text, f"{share:.2%}") for text in worst_first if (share := shares[text])]
    text = f"<p>Rules of the real rows: {len(shares)}. Broken by generated rows: {len(rows)}.</p>"
    return [text, _table(("rule", "generated rows that break it"), *rows)] if rows else [text]


def _pictures(model: TableModel, real: pd.DataFrame, generated: pd.DataFrame) -> list[str]:
    columns = [*model.schema.columns.values()]
    variables = [Variable.of(column, real, generated) for column in columns[:_MOST_COLUMNS]]
    elements = ["<h2>Marginals</h2>"]
    if len(columns) > _MOST_COLUMNS:
        elements += [f"<p>The first {_MOST_COLUMNS} of {len(columns)} columns.</p>"]
    elements += [_image(plot_marginals(variables), "Real and generated values of each column")]
    if len(columns) > 1:
        pairs = _image(plot_pairs(variables), "Real and generated pairs of columns")
        elements += ["<h2>Pairs</h2>", pairs]
    return elements


def _element(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _table(header: Sequence[object], *rows: Sequence[object]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<div><table>{line('th', header)}{body}</table></div>"


def _image(figure: Figure, description: str) -> str:
    """Embed a figure in an ``<img>`` element, as SVG.

    Labels are stored as text and not as outlines. The browser then draws them in its fonts, which
    also cover writing systems that matplotlib's font lacks, such as Chinese.
    """
    content = io.BytesIO()
    # With a fixed salt for the SVG's ids and with no date, the same figure gives the same bytes.
    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": ""}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        # Characters that matplotlib's font lacks do no harm, since it does not draw them.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(content, format="svg", dpi=130, metadata={"Date": None})
    data = base64.b64encode(content.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
