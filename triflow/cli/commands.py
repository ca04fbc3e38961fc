"""What each command does: check its output, read its inputs, call the library, and write.

A command takes the options that ``parser`` has parsed, and is described there. It refuses an input
by raising an error, which ``main`` prints.
"""

import dataclasses
import errno
import functools
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from triflow import checks
from triflow.files import check_replaceable, replacing
from triflow.flow import TriangularFlow
from triflow.flow.inputs import all_names
from triflow.loading import load
from triflow.series import SeriesModel, fit_series
from triflow.tables import Category, Number, TableModel, fit_table
from triflow.tables.io.options import FileOptions
from triflow.tables.io.writing import separator_for, write_table
from triflow.tables.kinds import NAMED, Kind
from triflow.tables.queries.laws import CategoryLaw
from triflow.tables.queries.time_laws import TimeLaw
from triflow.tables.reading import read_for_model, read_table
from triflow.tables.schema.inexact import Seen

# Samples are drawn and written in chunks of a few megabytes, but of enough rows to be efficient.
_CELLS_AT_ONCE = 2**19
_FEWEST_ROWS_AT_ONCE = 1024

_OTHER_FORMATS = re.compile(
    r"(?i)\.(?:csv|tsv|txt|parquet|pq|xls[xmb]?|ods|jsonl?|html?|gz|bz2|xz|zip|zst|tar|pkl|pickle|"
    r"joblib|pth?|onnx|npz|npy|h5|feather|arrow)"
)


def fit(options: Namespace) -> None:
    _check_output(options.output, options.data, options.checkpoint)
    if _OTHER_FORMATS.fullmatch(options.output.suffix):
        raise ValueError(f"{options.output} names another format than a model's; try model.triflow")
    kinds = {name: _as_kind(text) for name, text in _as_pairs(options.kind, "--kind").items()}
    frame = read_table(options.data, kinds, **_file_options(options))
    if options.time is None:
        fit_rows: Any = functools.partial(fit_table, order=options.first)
    elif options.first:
        raise ValueError("--first is for tables, and does not go with --time")
    else:
        fit_rows = functools.partial(fit_series, time=options.time)
    model = fit_rows(
        frame,
        seed=options.seed,
        progress=not options.quiet,
        groups=options.groups,
        kinds=kinds,
        rules=options.rule,
        drop_rules="all" if "all" in options.drop_rule else options.drop_rule,
        objective=options.objective,
        steps=options.steps,
        checkpoint=options.checkpoint,
    )
    # An interrupted fit must not overwrite an earlier model file.
    for flow in model.flows.values() if options.time else [model.flow]:
        checks.check_finished(flow.history)
    model.save(options.output)
    if not options.quiet:
        print(f"Fitted {len(frame):,} rows, and wrote {options.output}", file=sys.stderr)


def sample(options: Namespace) -> None:
    output = _table_output(options.output, options.model)
    model = _load_model(options.model, TableModel, SeriesModel)
    count = checks.check_count(options.n, "-n")
    seed = torch.Generator().seed() if options.seed is None else options.seed
    generator = checks.as_generator(seed)
    if isinstance(model, SeriesModel):
        if options.given:
            raise ValueError(
                "--given is for tables; to go on from given rows, use triflow forecast"
            )
        write_table(output, [model.sample(count, generator)], options.verbatim)
        return
    names = _names_by_text(model)
    pairs = _as_pairs(options.given, "--given", names)
    given = {names.get(text, text): value or None for text, value in pairs.items()}
    id_maker = options.identifiers and model.schema.maker(
        checks.draw_seed(checks.as_generator(seed))
    )
    chunk_size = max(_CELLS_AT_ONCE // len(names), _FEWEST_ROWS_AT_ONCE)

    def chunks() -> Iterator[pd.DataFrame]:
        with tqdm(total=count, unit=" rows", delay=1, disable=options.quiet) as bar:
            # Without rows there is still one empty chunk, which gives the header.
            for start in range(0, count or 1, chunk_size):
                size = min(chunk_size, count - start)
                rows = model.sample(size, given, generator)
                yield id_maker.added_to(rows) if id_maker else rows
                bar.update(size)

    has_empty_text = any("" in hint.categories for hint in model.column_hints().values())
    write_table(output, chunks(), options.verbatim, has_empty_text)


def forecast(options: Namespace) -> None:
    output = _table_output(options.output, options.model, options.data)
    if options.chart:
        _check_output(options.chart, options.model, options.data)
        if options.chart.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ValueError(f"{options.chart} names no format of a chart; try fan.png")
    model = _load_model(options.model, SeriesModel)
    if model.layers.design.known:
        raise ValueError(f"{options.model} needs a context for the future; forecast it in Python")
    history = _read_rows(options.data, model, options)
    keywords = {name: getattr(options, name) for name in ("quantiles", "chart", "seed")}
    write_table(output, [model.forecast(history, options.steps, options.n, **keywords)])


def predict(options: Namespace) -> None:
    output = _table_output(options.output, options.model, options.data)
    model, frame, context = _model_and_rows(options)
    column = _names_by_text(model).get(options.column, options.column)
    given = frame.filter([*model.schema.columns])
    if context is None and set(given) <= {column}:
        raise ValueError(f"{options.data} has none of the model's other columns to predict from")
    model.schema.check_names([column], "--column")
    if lacking := [name for name in model.schema.columns if name not in (column, *frame)]:
        warnings.warn(
            f"{options.data} lacks the columns {lacking}; they are taken as unknown", stacklevel=1
        )
    law = model.conditional(column, given, context, seed=options.seed)
    added = pd.DataFrame(_summarise(law, options.quantiles), frame.index).add_prefix(f"{column}_")
    if taken := [name for name in added if name in frame]:
        raise ValueError(f"{options.data} has a column {taken[0]!r} already; rename it")
    write_table(output, [frame.join(added)])


def _summarise(law: Any, probabilities: list[float]) -> dict[str, Any]:
    """The columns that ``predict`` adds, keyed by the suffix of each name, such as "q0.5"."""
    if isinstance(law, CategoryLaw):
        by_category = law.probabilities()
        return {"predicted": by_category.dropna().idxmax(axis=1), **by_category.add_prefix("p_")}
    columns = {"mean": law.mean(), "std": law.std()}
    for probability, quantiles in zip(probabilities, law.quantile(probabilities), strict=True):
        columns[f"q{probability:g}"] = quantiles
    if isinstance(law, TimeLaw):
        for time, probability in law.sentinel_probabilities().items():
            columns[f"p_{time}".removesuffix(" 00:00:00")] = probability
    return {name: np.asarray(values) for name, values in columns.items()}


def impute(options: Namespace) -> None:
    output = _table_output(options.output, options.model, options.data)
    model, frame, context = _model_and_rows(options)
    names = _names_by_text(model)
    columns = options.column and [names.get(text, text) for text in options.column]
    filled = model.impute(frame, columns, seed=options.seed, context=context, point=options.point)
    write_table(output, [filled])
    seen, left = (Seen.of(rows, "frame", model.schema) for rows in (frame, filled))
    before, after = (rows.frame.isna().values.sum() for rows in (seen, left))
    cells = "missing or censored cells" if seen.inexact else "missing cells"
    print(f"Filled {before - after:,} of {before:,} {cells}", file=sys.stderr)


def score(options: Namespace) -> None:
    output = _table_output(options.output, options.model, options.data)
    model, frame, context = _model_and_rows(options, SeriesModel)
    scores = model.log_prob(frame, context).numpy()
    if options.output:
        write_table(output, [pd.DataFrame({"log_prob": scores})])
    rows_are_on_stdout = options.output and not output
    say = functools.partial(print, file=sys.stderr if rows_are_on_stdout else sys.stdout)
    say(f"mean log_prob {scores.mean():.4f} over {scores.size:,} rows")
    possible = scores[np.isfinite(scores)]
    if 0 < possible.size < scores.size:
        say(f"mean log_prob {possible.mean():.4f} over the {possible.size:,} possible ones")


def report(options: Namespace) -> None:
    from triflow.tables.report.page import render_report  # matplotlib is slow to import.

    _check_output(options.output, options.model, options.data, options.training)
    if options.output.suffix.lower() not in ("", ".html", ".htm"):
        raise ValueError(f"{options.output} names another format than HTML; try report.html")
    model, frame, _ = _model_and_rows(options)
    training = options.training and _read_rows(options.training, model, options)
    title = f"{options.model.name} beside {options.data.name}"
    page = render_report(model, frame, training, title, options.seed, options.groups)
    with replacing(options.output) as file:
        file.write(page.encode())
    print(f"Wrote {options.output}", file=sys.stderr)


def info(options: Namespace) -> None:
    model = load(options.model)
    if isinstance(model, TableModel):
        print(f"{model}\n\nOrder: {_listed(model.flow.names or ())}")
    elif isinstance(model, SeriesModel):
        print(model)
    elif isinstance(model, TriangularFlow):
        print(f"A flow with {model.extra_repr()}\nSupports: {model.supports}\nOrder: {model.order}")
        for title, names in zip(("Columns", "Context"), all_names(model), strict=True):
            if names:
                print(f"{title}: {_listed(names)}")
    else:
        print(f"A multiscale flow of items of shape {model.basis.shape}")


def _listed(names: Collection[Any]) -> str:
    return ", ".join(map(str, names))


def demo(options: Namespace) -> None:
    from triflow.demo import run_demo  # matplotlib is slow to import.

    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"{error}; choose another folder with --output") from error
    run_demo(options.output)


def _table_output(output: Path | None, *inputs: Path) -> Path | None:
    """A checked file for rows, or None for standard output."""
    if output is None or str(output) == "-":
        return None
    _check_output(output, *inputs)
    separator_for(output)  # This refuses the name of a format that is not written.
    return output


def _check_output(output: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that is an input or that cannot be written."""
    if str(output) == "-":
        raise ValueError("this output cannot go to standard output; name a file")
    target = output.resolve()
    for path in filter(None, inputs):
        is_hard_link = target.exists() and path.exists() and target.samefile(path)
        if path.resolve() == target or is_hard_link:
            raise ValueError(f"the output {output} is also an input; choose another name")
    check_replaceable(output)
    if not os.access(target.parent, os.W_OK):
        cause = "this folder is missing, or cannot be written to"
        raise OSError(errno.EACCES, cause, target.parent)


def _load_model(path: Path, *kinds: type) -> Any:
    model = load(path)
    if not isinstance(model, kinds):
        wanted = "table model" if TableModel in kinds else "model of a series"
        raise ValueError(f"{path} is no {wanted}; open it in Python with triflow.load")
    return model


def _model_and_rows(
    options: Namespace, *kinds: type
) -> tuple[Any, pd.DataFrame, pd.DataFrame | None]:
    """The model, the rows of the data file, and those again as a context if the model takes one.

    The model must be of a table, or of one of the further ``kinds``.
    """
    model = _load_model(options.model, TableModel, *kinds)
    frame = _read_rows(options.data, model, options)
    context_codec = (
        model.context_codec if isinstance(model, TableModel) else model.layers.design.known
    )
    return model, frame, frame if context_codec else None


def _read_rows(path: Path, model: TableModel | SeriesModel, options: Namespace) -> pd.DataFrame:
    return read_for_model(path, model.column_hints(), FileOptions(**_file_options(options)))


def _file_options(options: Namespace) -> dict[str, Any]:
    """Those of a command's options that say how a file is written."""
    names = [field.name for field in dataclasses.fields(FileOptions)]
    return {name: getattr(options, name) for name in names if name in options}


def _names_by_text(model: TableModel) -> dict[str, Any]:
    """Map each column's name as it is typed to the real name, which may be a number."""
    return {str(name): name for name in model.schema.columns}


def _as_pairs(entries: list[str], option: str, names: Collection[str] = ()) -> dict[str, str]:
    """The values of COLUMN=VALUE entries. A name may hold an equals sign if it is in ``names``."""
    pairs = {}
    for entry in entries:
        fitting_names = [name for name in names if entry.startswith(f"{name}=")]
        name = max(fitting_names, key=len, default=entry.partition("=")[0])
        if "=" not in entry or name in pairs:
            raise ValueError(f"{option} takes COLUMN=VALUE, once for each column, not {entry!r}")
        pairs[name] = entry.removeprefix(f"{name}=")
    return pairs


def _as_kind(text: str) -> Kind | str:
    """The kind for "ordered:S,M,L" or "integer:0:120". Any other text is left to ``fit_table``."""
    name, _, details = text.partition(":")
    if name == "ordered":
        return Category(details.split(","))
    kind = NAMED.get(name)
    bounds = details.split(":")
    if isinstance(kind, Number) and len(bounds) == 2:
        low, high = (float(bound) if bound else None for bound in bounds)
        return Number(low, high, kind.step)
    return text
