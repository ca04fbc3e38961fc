"""Find the header among a file's rows, and check that the rest is one table of records."""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triflow.files import FilePath
from triflow.tables.io import dates
from triflow.tables.io.cells import (
    Grid,
    all_match,
    as_mask,
    as_text,
    contains_any,
    is_filled,
    map_distinct,
    tidied,
    tidy,
)
from triflow.tables.io.delimited import CURES
from triflow.tables.io.expected import Expected
from triflow.tables.io.layout import Layout
from triflow.tables.io.writing import escape, unescape
from triflow.tables.schema import text

_MOST_TITLE_ROWS = 30
_LOOKED_AT = 1000  # Rows that tell a title from a header, and a header from data.
_OTHER_SEPARATORS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','"}
_UNKNOWN = Expected()


class Records(NamedTuple):
    """The tidy cells below the header by column name, and the rows' numbers in a spreadsheet."""

    columns: dict[Any, pa.Array]
    row_numbers: np.ndarray


def find_records(
    path: FilePath, grid: Grid, layout: Layout, fitted: Mapping[Any, Expected]
) -> Records:
    """``fitted`` has the columns of the model for which the file is read, if there is one."""
    tidy_columns = [tidied(cells) for cells in grid.columns]
    filled_rows = np.flatnonzero(_has_a_cell(tidy_columns, len(grid.row_numbers)))
    filled_rows = _from_header_on(grid, tidy_columns, filled_rows, fitted)
    if len(filled_rows) <= layout.skip_after_header:
        raise ValueError(f"{path} has no rows below its header")
    header_row = filled_rows[0]
    header = _names_in(grid, header_row, fitted)
    width = max(place for place, name in enumerate(header, 1) if name is not None)
    if grid.separator and header[0] not in fitted:
        _check_separator(path, grid, filled_rows)
    _check_lengths(path, grid, tidy_columns, filled_rows, width)
    if grid.separator:
        _check_no_rows_in_quotes(path, grid, grid.separator, fitted)

    start = filled_rows[layout.skip_after_header] + 1
    places = _places_of_columns(header, [cells[start:] for cells in tidy_columns])
    header = [header[place] for place in places]
    names = _with_index_names(path, header, grid.row_numbers[header_row])
    expected = [fitted.get(name, _UNKNOWN) for name in names]
    written = [grid.columns[place][start:] for place in places]
    columns = [*map(_values, written, (tidy_columns[place][start:] for place in places), expected)]
    is_record = _is_record(grid, start, width, written, columns, expected, bool(fitted))
    if not is_record.any():
        raise ValueError(f"{path} has no rows below its header")
    if not is_record.all():
        columns = [cells.filter(is_record) for cells in columns]
    row_numbers = grid.row_numbers[start:][is_record]

    _check_one_header(path, names, columns, row_numbers, expected)
    if not any(name in fitted for name in header) and _looks_like_data(header, columns):
        raise ValueError(
            f"row {grid.row_numbers[header_row]} of {path} looks like data, not a header; add "
            "column names"
        )
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise ValueError(f"{path} has two columns named {name!r}; rename one, or pass --skip-rows")
    return Records(dict(zip(names, columns, strict=True)), row_numbers)


def index_names(count: int, taken: Collection[Any]) -> list[str]:
    """Names for the columns of an index that has none: "index", and then "index_2" and so on."""
    candidates = itertools.chain(["index"], (f"index_{k}" for k in itertools.count(2)))
    return list(itertools.islice((name for name in candidates if name not in taken), count))


def _count(cells: pa.Array) -> int:
    return len(cells) - cells.null_count


def _has_a_cell(columns: Sequence[pa.Array], rows: int) -> np.ndarray:
    filled = np.zeros(rows, dtype=bool)
    for cells in columns:
        filled |= is_filled(cells)
    return filled


def _names_in(grid: Grid, row: int, fitted: Collection[Any]) -> list[Any]:
    """The names in a row, and None for an empty cell.

    A model's column keeps its name, even if the file has it with other padding or letter case.
    """
    written = [cells[row].as_py() for cells in grid.columns]
    names: list[Any] = [unescape(tidy(cell or "")) or None for cell in written]
    unmatched = {place: unescape(cell) for place, cell in enumerate(written) if cell is not None}
    lacking = set(fitted)
    for spell in (str, tidy, lambda name: tidy(name).casefold()):
        known = {spell(str(name)): name for name in fitted if name in lacking}
        for place, cell in list(unmatched.items()):
            if (name := known.pop(spell(cell), None)) is not None:
                names[place] = name
                lacking.remove(name)
                del unmatched[place]
    return names


def _places_of_columns(header: list[Any], body: Sequence[pa.Array]) -> list[int]:
    """Where the table's columns are. Row numbers with no name are none, and nor is a margin."""
    places = [
        place for place, cells in enumerate(body) if header[place] is not None or _count(cells)
    ]
    if header[places[0]] is not None:
        return places
    index = body[places[0]].drop_null()
    are_row_numbers = all_match(index, r"\d+") and len(index.unique()) == len(index)
    return places[1:] if are_row_numbers else places


def _with_index_names(path: FilePath, header: list[Any], header_number: int) -> list[Any]:
    """pandas and R write an index as first columns with no names. All others need one."""
    count = next(place for place, name in enumerate(header) if name is not None)
    if None in header[count:]:
        raise ValueError(
            f"column {header.index(None, count) + 1} of {path} has no name in row {header_number}; "
            "name it, or pass --skip-rows if that row is a title"
        )
    return index_names(count, header) + header[count:]


def _values(written: pa.Array, tidy_cells: pa.Array, expected: Expected) -> pa.Array:
    """The tidy cells without their escapes. A category that tidying would change stays whole."""
    cells = tidy_cells
    if contains_any(cells, "'") and pc.starts_with(cells, "'").true_count:
        cells = map_distinct(cells, unescape)
    changed = [value for value in expected.categories if unescape(tidy(value)) != value]
    changed += [value for value in expected.categories if not value]
    if not changed:
        return cells
    by_spelling = {value: value for value in changed}
    by_spelling |= {escape(value): value for value in expected.categories}
    places = pc.index_in(written, as_text(by_spelling))
    return pc.coalesce(as_text(by_spelling.values()).take(places), cells)


def _is_record(
    grid: Grid,
    start: int,
    width: int,
    written: Sequence[pa.Array],
    columns: Sequence[pa.Array],
    expected: Sequence[Expected],
    is_for_model: bool,
) -> np.ndarray:
    """Which rows from ``start`` on are records. A row whose cells are all missing is one too.

    Empty rows at the end of a file, or anywhere in a sheet, may only be layout. They are records if
    no column is complete without them.
    """
    filled = _has_a_cell(columns, len(columns[0]))
    if filled.all():
        return filled
    has_all_cells = grid.row_lengths[start:] >= width
    certain = filled.copy()
    for cells in written:  # Two quotes were written on purpose.
        certain |= has_all_cells & as_mask(pc.equal(cells, ""))
    if grid.separator or is_for_model or len(columns) == 1:
        last = np.flatnonzero(certain).max(initial=0)
        certain[:last] = has_all_cells[:last] | filled[:last]
    doubtful = has_all_cells & ~certain
    # A spreadsheet pads a file with several rows of separators, and seldom with one.
    is_lone = grid.separator and len(columns) > 1 and doubtful.sum() == 1
    all_incomplete = all(
        known.may_be_missing or not is_filled(cells)[certain].all()
        for cells, known in zip(columns, expected, strict=True)
    )
    return certain | doubtful if is_lone or all_incomplete else certain


def _from_header_on(
    grid: Grid, tidy_columns: Sequence[pa.Array], filled_rows: np.ndarray, fitted: Collection[Any]
) -> np.ndarray:
    """The header's place, and those of the filled rows below it."""
    # A model's names are a header even if they are blank.
    if len(grid.row_numbers) and all(name in fitted for name in _names_in(grid, 0, fitted)):
        return np.r_[0, filled_rows[filled_rows > 0]]
    return filled_rows[_count_title_rows(tidy_columns, filled_rows) :]


def _count_title_rows(columns: Sequence[pa.Array], filled_rows: np.ndarray) -> int:
    """Nearly empty first rows are a title, if the row after them is clearly a header."""
    if not len(filled_rows):
        return 0
    first_rows = [cells.take(filled_rows[:_LOOKED_AT]) for cells in columns]
    filled = np.array([is_filled(cells) for cells in first_rows if _count(cells)])
    counts = filled.sum(0)
    width = counts.max()
    short = ((counts < width) & (counts <= max(2, width / 2)))[:_MOST_TITLE_ROWS]
    # pandas leaves only the names of an index empty, at the start of the header.
    names_all_but_an_index = filled[-counts[0] :, 0].all() and counts[0] >= width - 1
    if not short[0] or short.all() or names_all_but_an_index:
        return 0
    start = int(short.argmin())
    names = [cells[start].as_py() for cells in first_rows]
    like_cells = (
        _is_like_a_cell(name, cells[start + 1 :])
        for name, cells in zip(names, first_rows, strict=True)
        if name
    )
    return start if counts[start] >= width - 1 and not any(like_cells) else 0


def _check_separator(path: FilePath, grid: Grid, filled_rows: np.ndarray) -> None:
    if len(filled_rows) < 2 or grid.row_lengths[filled_rows[0]] > 1:
        return
    name, first_cell = (cell or "" for cell in grid.columns[0].take(filled_rows[:2]).to_pylist())
    for mark, option in _OTHER_SEPARATORS.items():
        if (
            mark != grid.separator
            and mark in name.strip()
            and (mark in first_cell or mark in ";\t")
        ):
            raise ValueError(
                f"{path} has one column, {name[:60]!r}; pass --separator {option}, or "
                "--skip-rows if that is a title"
            )


def _check_lengths(
    path: FilePath, grid: Grid, columns: Sequence[pa.Array], filled_rows: np.ndarray, width: int
) -> None:
    """``width`` counts the header's cells up to its last name."""
    header_length = grid.row_lengths[filled_rows[0]]
    too_long = _has_a_cell(columns[header_length:], len(grid.row_lengths))
    too_short = grid.row_lengths < width
    for row in filled_rows[(too_long | too_short)[filled_rows]][:1]:
        fault = f"row {grid.row_numbers[row]} of {path} has {grid.row_lengths[row]} cells"
        if too_short[row]:
            raise ValueError(
                f"{fault}, and the header has {width}; complete or remove that row, or check "
                "--separator and --skip-rows"
            )
        names = [cells[filled_rows[0]].as_py() or "" for cells in columns[:header_length]]
        header = (grid.separator or ",").join(names)
        raise ValueError(f"{fault}, under a header of {header_length}, {header[:60]!r}; {CURES}")


def _check_one_header(
    path: FilePath,
    names: Sequence[Any],
    columns: Sequence[pa.Array],
    row_numbers: np.ndarray,
    expected: Sequence[Expected],
) -> None:
    written = [str(name) for name in names]
    known = zip(written, expected, strict=True)
    are_categories = all(name in column.categories for name, column in known)
    if len(names) == 1 or are_categories or any(map(_is_numeric, written)):
        return
    repeats = np.ones(len(row_numbers), dtype=bool)
    for name, cells in zip(written, columns, strict=True):
        repeats &= as_mask(pc.equal(cells, name))
        if not repeats.any():
            return
    number = row_numbers[repeats][0]
    raise ValueError(f"row {number} of {path} repeats the header; remove it, or add a header")


def _check_no_rows_in_quotes(
    path: FilePath, grid: Grid, separator: str, fitted: Mapping[Any, Expected]
) -> None:
    has_line_break = np.zeros(len(grid.row_numbers), dtype=bool)
    for cells in grid.columns:
        if contains_any(cells, "\r\n"):
            known = [*map(str, fitted), *(c for each in fitted.values() for c in each.categories)]
            is_known = as_mask(pc.is_in(cells, as_text([*known, *map(escape, known)])))
            has_line_break |= as_mask(pc.match_substring_regex(cells, r"[\r\n]")) & ~is_known
    places = np.flatnonzero(has_line_break)
    rows = zip(*(cells.take(places).to_pylist() for cells in grid.columns), strict=True)
    for place, row in zip(places, rows, strict=True):
        if _swallows_rows([cell or "" for cell in row[: grid.row_lengths[place]]], separator):
            raise ValueError(
                f"row {grid.row_numbers[place]} of {path} has a quoted cell that runs over several "
                "rows of the table; remove the stray quotes, or double them"
            )


def _swallows_rows(row: list[str], separator: str) -> bool:
    """Whether each line of a row with line breaks would be a whole row without the quotes."""
    lines = [line.split(separator) for line in separator.join(row).splitlines() if line]
    if len(row) < 2 or len(lines) < 2 or any(len(line) != len(row) for line in lines):
        return False
    return len(lines) > 2 or any(
        all(re.fullmatch(r" *[+-]?[\d.,]+ *", cell) for cell in cells)
        for cells in zip(*lines, strict=True)
    )


def _is_numeric(cell: str) -> bool:
    return bool(re.fullmatch(text.NUMBER, cell.replace(",", ".")))


def _is_like_a_cell(name: str, cells: pa.Array) -> bool:
    """Whether a name could be a cell of its column."""
    if _is_numeric(name) or dates.has_date_shape(name):
        return True
    shapes = {re.sub(r"\d+", "0", cell or "") for cell in cells[:50].to_pylist()}
    is_repeated = pc.equal(cells[:_LOOKED_AT], name).true_count > 0
    return is_repeated or shapes <= {re.sub(r"\d+", "0", name)}


def _looks_like_data(header: list[str | None], columns: Sequence[pa.Array]) -> bool:
    named = [(name, cells) for name, cells in zip(header, columns, strict=True) if name]
    names = [name for name, _ in named]
    if _count_up(names) or header == [None, "0"]:  # The second is a series with no names at all.
        return False
    if all(_is_like_a_cell(name, cells) for name, cells in named):
        return True
    if not any(map(_is_numeric, names)):
        return False
    over_numbers = [
        name
        for name, cells in named
        if (first := cells[:20].drop_null().to_pylist()) and all(map(_is_numeric, first))
    ]
    return bool(over_numbers) and all(map(_is_numeric, over_numbers))


def _count_up(names: list[str]) -> bool:
    """Numbers can be names if they count up, as years, wavelengths and indices do."""
    numbers = [name for name in names if _is_numeric(name)]
    values = np.array([float(number.replace(",", ".")) for number in numbers])
    are_whole = not any("." in number or "," in number for number in numbers)
    are_all_names = len(numbers) == len(names)
    if numbers and are_whole and not are_all_names and ((values >= 1800) & (values <= 2200)).all():
        return True
    steps = np.diff(values)
    if not len(steps) or (steps <= 0).any():
        return False
    return len(steps) > 7 or (are_whole and (are_all_names or steps.max() == 1))
