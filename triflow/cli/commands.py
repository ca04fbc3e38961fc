"""What each command does. The docstrings are their help."""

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
from triflow.loading import load
from triflow.tables import Category, Number, TableModel, fit_table
from triflow.tables.io.options import FileOptions
from triflow.tables.io.writing import separator_for, write_table
from triflow.tables.kinds import NAMED
from triflow.tables.queries.laws import CategoryLaw
from triflow.tables.queries.time_laws import TimeLaw
from triflow.tables.reading import read_for_model, read_table

_CELLS_AT_ONCE = 2**19
_OTHER_FORMATS = re.compile(
    r"\.(?:csv|tsv|txt|parquet|pq|xls[xmb]?|ods|jsonl?|html?|gz|bz2|xz|zip|zst|tar|pkl|pickle|"
    r"joblib|pth?|onnx|npz|npy|h5|feather|arrow)"
)


def fit(options: Namespace) -> None:
    """learn a table, and write a model file"""
    _check_output(options.output, options.data, options.checkpoint)
    if _OTHER_FORMATS.fullmatch(options.output.suffix.lower()):
        raise ValueError(f"{options.output} names another format than a model's; try model.triflow")
    kinds = {name: _kind(kind) for name, kind in _pairs(options.kind, "--kind").items()}
    frame = read_table(options.data, kinds, **dataclasses.asdict(_layout(options)))
    own = {name: getattr(options, name) for name in ("objective", "steps", "checkpoint", "groups")}
    own |= {
        "rules": options.rule,
        "drop_rules": "all" if "all" in options.drop_rule else options.drop_rule,
    }
    model = fit_table(
        frame, options.seed, not options.quiet, kinds=kinds, order=options.first, **own
    )
    if (
        model.history and model.history.interrupted
    ):  # an earlier model is worth more than half of one
        raise KeyboardInterrupt
    model.save(options.output)
    if not options.quiet:
        print(f"Fitted {len(frame):,} rows, and wrote {options.output}", file=sys.stderr)


def sample(options: Namespace) -> None:
    """draw new rows, as CSV, TSV or Parquet"""
    output = _table_output(options.output, options.model)
    model, count = _load(options.model), checks.check_count(options.n, "-n")
    names = {str(name): name for name in model.schema.columns}
    given = {names.get(k, k): v or None for k, v in _pairs(options.given, "--given", names).items()}
    seed = torch.Generator().seed() if options.seed is None else options.seed
    generator, size = checks.as_generator(seed), max(_CELLS_AT_ONCE // len(names), 1024)
    maker = (
        model.schema.maker(checks.draw_seed(checks.as_generator(seed)))
        if options.identifiers
        else None
    )

    def chunks() -> Iterator[pd.DataFrame]:
        with tqdm(total=count, unit=" rows", delay=1, disable=options.quiet) as bar:
            for start in range(0, max(count, 1), size):
                rows = model.sample(min(size, count - start), given, generator)
                yield maker.added_to(rows) if maker else rows
                bar.update(min(size, count - start))

    has_empty_text = any("" in column.categories for column in model.column_hints().values())
    write_table(output, chunks(), options.verbatim, has_empty_text)


def predict(options: Namespace) -> None:
    """add one column's predicted law to each row: its mean and quantiles, or its chances"""
    output = _table_output(options.output, options.model, options.data)
    model = _load(options.model)
    column = {str(name): name for name in model.schema.columns}.get(options.column, options.column)
    frame = _read_for(model, options, options.data)
    given = frame[[name for name in frame if name in model.schema.columns]]
    if not len(given.columns.drop(column, errors="ignore")) and not model.context_codec:
        raise ValueError(f"{options.data} has none of the model's other columns to predict from")
    model.schema.check_names([column], "--column")
    if lacking := [name for name in model.schema.columns if name not in (column, *frame)]:
        warnings.warn(
            f"{options.data} lacks the columns {lacking}; they are taken as unknown", stacklevel=1
        )
    law = model.conditional(column, given, _context_in(model, frame), seed=options.seed)
    if isinstance(law, CategoryLaw):
        chances = law.probabilities()
        found = {"predicted": chances.dropna().idxmax(axis=1)}
        found |= {f"p_{value}": own for value, own in chances.items()}
    else:
        found = {"mean": np.asarray(law.mean()), "std": np.asarray(law.std())}
        quantiles = zip(options.quantiles, law.quantile(options.quantiles), strict=True)
        found |= {f"q{chance:g}": np.asarray(own) for chance, own in quantiles}
        if isinstance(law, TimeLaw):
            for time, chance in law.sentinel_probabilities().items():
                found[f"p_{str(time).removesuffix(' 00:00:00')}"] = chance.to_numpy()
    added = pd.DataFrame(found, frame.index).add_prefix(f"{column}_")
    for name in added.columns.intersection(frame.columns):
        raise ValueError(f"{options.data} has a column {name!r} already; rename it")
    write_table(output, [frame.join(added)])


def impute(options: Namespace) -> None:
    """fill a table's missing cells"""
    output = _table_output(options.output, options.model, options.data)
    model = _load(options.model)
    names = {str(name): name for name in model.schema.columns}
    columns = options.column and [names.get(name, name) for name in options.column]
    frame = _read_for(model, options, options.data)
    context = _context_in(model, frame)
    filled = model.impute(frame, columns, options.seed, context=context, point=options.point)
    write_table(output, [filled])
    before, after = (int(own.isna().to_numpy().sum()) for own in (frame, filled))
    print(f"Filled {before - after:,} of {before:,} missing cells", file=sys.stderr)


def score(options: Namespace) -> None:
    """print the mean log-probability of a table's rows"""
    output = _table_output(options.output, options.model, options.data)
    model = _load(options.model)
    frame = _read_for(model, options, options.data)
    scores = model.log_prob(frame, _context_in(model, frame)).numpy()
    if options.output:
        write_table(output, [pd.DataFrame({"log_prob": scores})])
    say = functools.partial(print, file=sys.stderr if options.output and not output else sys.stdout)
    say(f"mean log_prob {scores.mean():.4f} over {len(scores):,} rows")
    if 0 < (possible := np.isfinite(scores)).sum() < len(scores):
        say(
            f"mean log_prob {scores[possible].mean():.4f} over the {possible.sum():,} possible ones"
        )


def report(options: Namespace) -> None:
    """compare the model with held-out rows, on one HTML page"""
    from triflow.tables.report.page import render_report  # matplotlib is slow to import

    _check_output(options.output, options.model, options.data, options.training)
    if options.output.suffix.lower() not in ("", ".html", ".htm"):
        raise ValueError(f"{options.output} names another format than HTML; try report.html")
    model = _load(options.model)
    frame, training = _read_for(model, options, options.data), options.training
    title = f"{options.model.name} beside {options.data.name}"
    training = training and _read_for(model, options, training)
    page = render_report(model, frame, training, title, options.seed, options.groups)
    with replacing(options.output) as file:
        file.write(page.encode())
    print(f"Wrote {options.output}", file=sys.stderr)


def info(options: Namespace) -> None:
    """show what a model file holds"""
    model = load(options.model)
    if isinstance(model, TableModel):
        print(f"{model}\n\nOrder: {', '.join(map(str, model.flow.names or ()))}")
    elif isinstance(model, TriangularFlow):
        print(f"A flow with {model.extra_repr()}\nSupports: {model.supports}\nOrder: {model.order}")
        for title, names in zip(("Columns", "Context"), model.all_names, strict=True):
            if names:
                print(f"{title}: {', '.join(map(str, names))}")
    else:
        print(f"A multiscale flow of items of shape {model.basis.shape}")


def demo(options: Namespace) -> None:
    """fit the Palmer penguins, and write a model, samples and a report"""
    from triflow.demo import run_demo  # matplotlib is slow to import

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
    separator_for(output)
    return output


def _check_output(output: Path, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that is an input or that cannot be written."""
    if str(output) == "-":
        raise ValueError("this output cannot go to standard output; name a file")
    for path in filter(None, inputs):
        if path.resolve() == output.resolve() or (
            output.exists() and path.exists() and output.samefile(path)
        ):
            raise ValueError(f"the output {output} is also an input; choose another name")
    check_replaceable(output)
    if not os.access(folder := output.resolve().parent, os.W_OK):
        raise OSError(errno.EACCES, "this folder is missing, or cannot be written to", str(folder))


def _load(path: Path) -> TableModel:
    if not isinstance(model := load(path), TableModel):
        raise ValueError(f"{path} is no table model; open it in Python with triflow.load")
    return model


def _layout(options: Namespace) -> FileOptions:
    return FileOptions(
        **{own.name: getattr(options, own.name) for own in dataclasses.fields(FileOptions)}
    )


def _read_for(model: TableModel, options: Namespace, path: Path) -> pd.DataFrame:
    return read_for_model(path, model.column_hints(), _layout(options))


def _context_in(model: TableModel, frame: pd.DataFrame) -> pd.DataFrame | None:
    return frame if model.context_codec else None


def _pairs(entries: list[str], option: str, names: Collection[str] = ()) -> dict[str, str]:
    """A name may hold an equals sign too, if it is one of ``names``."""
    pairs = {}
    for entry in entries:
        known = [name for name in names if entry.startswith(f"{name}=")]
        name = max(known, key=len, default=entry.partition("=")[0])
        if "=" not in entry or name in pairs:
            raise ValueError(f"{option} takes COLUMN=VALUE, once for each column, not {entry!r}")
        pairs[name] = entry[len(name) + 1 :]
    return pairs


def _kind(text: str) -> Any:
    name, _, details = text.partition(":")
    if name == "ordered":
        return Category(details.split(","))
    kind, ends = NAMED.get(name), details.split(":")
    if isinstance(kind, Number) and len(ends) == 2:
        low, high = (float(end) if end else None for end in ends)
        return Number(low, high, kind.step)
    return text
