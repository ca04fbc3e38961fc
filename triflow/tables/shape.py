"""Find the header among a file's rows, and check that the rest is one table of records."""

import itertools
import re
import unicodedata

import numpy as np
import pandas as pd

from triflow.files import FilePath
from triflow.tables import dates, text
from triflow.tables.layout import Layout
from triflow.tables.sources import CURES, Grid
from triflow.tables.writing import unescape

_MOST_TITLE_ROWS = 30
_OTHER_SEPARATORS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','"}
_TOTAL = (
    r"(?i)(?:\w+ )?(?:sub-?)?(?:totals?|totale|totaal|sum|summe|somme|gesamt|итого|合计|合計)"
    r"(?: \w+)?:?|mean|average|all"
)
_FEWEST_SUMMED = 10


def cells_under_header(path: FilePath, grid: Grid, layout: Layout) -> pd.DataFrame:
    """Text cells, NaN where empty, indexed by the row numbers that a spreadsheet shows."""
    numbered = enumerate(([*map(_tidy, row)] for row in grid.rows), 1 + layout.skip_rows)
    rows = {number: row for number, row in numbered if any(row)}
    rows = dict(itertools.islice(rows.items(), _count_title_rows([*rows.values()]), None))
    if len(rows) < 2 + layout.skip_after_header:
        raise ValueError(f"{path} has no rows below its header")
    _check_lengths(path, rows, grid.separator)
    cells = _padded([*rows.values()]).set_axis(pd.Index(rows, name="row"))
    cells = cells.loc[:, (cells != "").any()]
    first = cells.iloc[1:, 0]
    # pandas and R write row numbers as a first column with no name.
    if not cells.iat[0, 0] and first.is_unique and first.str.isdigit().all():
        cells = cells.iloc[:, min(1, cells.shape[1] - 1) :]
    names, body = cells.iloc[0].map(unescape), cells.iloc[1 + layout.skip_after_header :]
    _check_header(path, names, body)
    return body.mask((body == "") | body.isin(layout.missing)).set_axis(names.tolist(), axis=1)


def check_no_total(path: FilePath, frame: pd.DataFrame) -> None:
    """Refuse a row that sums up others. It would pass for one record with huge values."""
    words = frame.select_dtypes(["object", "string"])
    labelled, lone = np.zeros((2, len(frame)), dtype=bool)
    for _, cells in words.items():
        counts = cells.astype(str).value_counts()
        totals = counts.index[text.matches(counts.index.to_series(), _TOTAL)]
        labelled |= cells.isin(totals).to_numpy()
        if counts.median() > 2:
            lone |= cells.isna().to_numpy() | cells.isin(counts.index[counts == 1]).to_numpy()
    for name, cells in frame.select_dtypes("number").items():
        values = cells.to_numpy(float, na_value=0.0)
        for place in _totals_among(values, labelled, lone)[:1]:
            raise ValueError(
                f"row {frame.index[place]} of {path} has the total of column {name!r}; remove "
                "that row"
            )


def _totals_among(values: np.ndarray, labelled: np.ndarray, lone: np.ndarray) -> list[int]:
    """``labelled`` rows have a word such as "Total", and ``lone`` ones an empty or unique label."""
    if not np.isfinite(values).all():
        return []
    places = range(7)
    unit = next((10.0**-k for k in places if (values.round(k) == values).all()), 1e-7)

    def is_sum(place: int, summed: np.ndarray, fewest: int, count: int = 1) -> bool:
        # A total of unrounded values misses that of the rounded ones by about this much.
        slack = unit * np.sqrt(len(summed)) * (unit < 1 or labelled[place]) + 1e-9 * abs(
            values[place]
        )
        close = abs(values[place] - summed.sum() / count) <= slack / np.sqrt(count)
        return bool(close and values[place] and np.count_nonzero(summed) >= fewest)

    marks = np.flatnonzero(labelled)
    records = values[~labelled]
    found = [p for p in marks[[0, -1]] if is_sum(p, records, 2)] if len(marks) else []
    if (
        len(marks) == 1
        and marks[0] == len(values) - 1
        and is_sum(-1, records, 2, len(records) or 1)
    ):
        found.append(marks[0])
    # Subtotals count only if all are, since a category named "all" matches now and then.
    blocks = [values[start + 1 : stop] for start, stop in itertools.pairwise([-1, *marks])]
    if len(marks) > 1 and all(map(is_sum, marks[:-1], blocks, itertools.repeat(2))):
        found.append(marks[0])
    for place, others in ((len(values) - 1, values[:-1]), (0, values[1:])):
        odd = (place and lone[place]) or abs(values[place]) > 2 * abs(others).max(initial=0)
        if odd and is_sum(place, others, _FEWEST_SUMMED):
            found.append(place)
    return found


def _padded(rows: list[list[str]]) -> pd.DataFrame:
    width = max(map(len, rows))
    return pd.DataFrame([row + [""] * (width - len(row)) for row in rows], dtype=object)


def _tidy(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", re.sub("[\xa0\u2007\u2009\u202f]", " ", cell))
    return cell.strip()


def _count_title_rows(rows: list[list[str]]) -> int:
    """Nearly empty first rows are a title, if the row after them is clearly a header."""
    filled = [sum(map(bool, row)) for row in rows[:1000]]
    width = max(filled, default=0)
    short = [count < width and count <= max(2, width / 2) for count in filled[:_MOST_TITLE_ROWS]]
    if not short or not short[0] or all(short):
        return 0
    start = short.index(False)
    cells = _padded(rows[start:1000])
    like_cells = _like_cells(cells.iloc[0], cells.iloc[1:])[cells.iloc[0] != ""]
    return start if filled[start] >= width - 1 and not like_cells.any() else 0


def _check_lengths(path: FilePath, rows: dict[int, list[str]], separator: str | None) -> None:
    header, first = itertools.islice(rows.values(), 2)
    width = max(place for place, name in enumerate(header, 1) if name)
    for mark, option in _OTHER_SEPARATORS.items() if separator and len(header) == 1 else ():
        if mark != separator and mark in header[0] and (mark in first[0] or mark in ";\t"):
            raise ValueError(
                f"{path} has one column, {header[0][:60]!r}; pass --separator {option}, or "
                "--skip-rows if that is a title"
            )
    for number, row in rows.items():
        if len(row) < width:
            raise ValueError(
                f"row {number} of {path} has {len(row)} cells, and the header has {width}; "
                "complete or remove that row, or check --separator and --skip-rows"
            )
        if any(row[len(header) :]):
            raise ValueError(
                f"row {number} of {path} has {len(row)} cells, under a header of {len(header)}, "
                f"{(separator or ',').join(header)[:60]!r}; {CURES}"
            )
        if separator and _swallows_rows(separator.join(row), separator, len(row)):
            raise ValueError(
                f"row {number} of {path} has a quoted cell that runs over several rows of the "
                "table; remove the stray quotes, or double them"
            )


def _swallows_rows(record: str, separator: str, width: int) -> bool:
    """Whether each line of a record with line breaks would be a whole row without the quotes."""
    if width < 2 or ("\n" not in record and "\r" not in record):
        return False
    lines = [line.split(separator) for line in record.splitlines() if line]
    if len(lines) < 2 or any(len(line) != width for line in lines):
        return False
    numbers = pd.DataFrame(lines).apply(lambda cells: text.matches(cells, r"[+-]?[\d.,]+"))
    return len(lines) > 2 or bool(numbers.all().any())


def _like_cells(names: pd.Series, body: pd.DataFrame) -> pd.Series:
    """Which names could be a cell of their column."""
    numbered = names.str.replace(r"\d+", "0", regex=True)
    shapes = body.iloc[:50].replace(r"\d+", "0", regex=True)
    alike = (body.iloc[:1000] == names).any() | (shapes == numbered).all()
    return alike | _is_numeric(names) | dates.is_date(names)


def _is_numeric(cells: pd.Series) -> pd.Series:
    return text.is_number(cells.str.replace(",", "."))


def _check_header(path: FilePath, names: pd.Series, body: pd.DataFrame) -> None:
    if (names == "").any():
        raise ValueError(
            f"column {(names == '').argmax() + 1} of {path} has no name in row {names.name}; name "
            "it, or pass --skip-rows if that row is a title"
        )
    numbers = _is_numeric(names)
    for row in body.index[(body == names).all(axis=1) & (len(names) > 1) & ~numbers.any()]:
        raise ValueError(f"row {row} of {path} repeats the header; remove it, or add a header")
    # Numbers can be names if they count up, as years, wavelengths and indices do.
    values = names[numbers].str.replace(",", ".").astype(float)
    steps, whole = values.diff()[1:], not names[numbers].str.contains("[.,]").any()
    years = len(values) and whole and values.between(1800, 2200).all()
    counting = len(steps) and (steps > 0).all() and (len(steps) > 7 or (whole and steps.max() == 1))
    counting = counting or (years and not numbers.all())
    counting = counting or (whole and numbers.all() and len(steps) and (steps > 0).all())
    like_cells = _like_cells(names, body)
    numeric = body.iloc[:20].apply(lambda cells: (_is_numeric(cells) | (cells == "")).all())
    numeric &= (body.iloc[:20] != "").any()
    if (like_cells.all() or (numeric.any() and numbers[numeric].all())) and not counting:
        raise ValueError(
            f"row {names.name} of {path} looks like data, not a header; add column names"
        )
    for name in names[names.duplicated()]:
        raise ValueError(f"{path} has two columns named {name!r}; rename one, or pass --skip-rows")
