"""The second step of reading: find the header, and check that the rest is one table of records.

A grid of cells comes in, with any title, row numbers and padding. Named columns go out, which hold
the records' tidy cells and are ready for ``conversion``. What would silently be read as another
table is refused here: a wrong separator, a short row, stray quotes, no header or two.

A *record* is a row of data, and a *title* is any rows above the header. Throughout, ``fitted`` has
the names of a fitted model's columns, and is empty unless the file is read for a model.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from triflow.files import FilePath
from triflow.tables.io import dates, text
from triflow.tables.io.cells import (
    Grid,
    Records,
    TextColumn,
    all_match,
    as_mask,
    as_text,
    contains_any,
    first_values,
    is_among,
    is_blank,
    is_filled,
    map_distinct,
    row_at,
    tidied,
    tidy,
)
from triflow.tables.io.delimited import CURES
from triflow.tables.io.options import ColumnHint
from triflow.tables.io.writing import escape, unescape

# If this many rows at the top are all nearly empty, they are sparse records and not a title.
_MOST_TITLE_ROWS = 30
# The first rows are enough to tell a title from a header, and a header from data.
_INSPECTED_ROWS = 1000
# Beside names that are words, whole numbers in this range are taken for years that name columns.
_FIRST_YEAR = 1800
_LAST_YEAR = 2200
# So many increasing numbers in a row are column names, such as wavelengths, and hardly ever data.
_FEWEST_RISING = 9
_SEPARATOR_OPTIONS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','"}


class _BodyColumn(NamedTuple):
    """A column below the header: its heading or None, and its cells before and after tidying."""

    heading: Any
    written: pa.Array
    cells: pa.Array


def find_records(
    grid: Grid, skip_after_header: int, hints: Mapping[Any, ColumnHint], is_for_model: bool
) -> Records:
    """The named columns below the grid's header, each with its hint.

    Args:
        grid: All cells of the file.
        skip_after_header: How many filled rows below the header are no records.
        hints: What is known of some columns, by name.
        is_for_model: Whether the hints are those of a fitted model. Then their names help to find
            the header, and any other column is to stay text.
    """
    fitted = hints if is_for_model else {}
    tidy_grid = grid._replace(columns=[tidied(cells) for cells in grid.columns])
    filled_rows = _from_header_on(grid, tidy_grid.columns, fitted)
    no_records = f"{grid.path} has no rows below its header"
    if filled_rows.size <= skip_after_header:
        raise ValueError(no_records)
    header_row = filled_rows[0]
    header = _names_in(grid, header_row, fitted)
    width = max(position for position, name in enumerate(header, 1) if name is not None)

    if grid.separator and header[0] not in fitted:
        _check_separator(grid, filled_rows)
    _check_lengths(tidy_grid, filled_rows, width)
    if grid.separator:
        _check_no_rows_in_quotes(grid, grid.separator, fitted)

    start = filled_rows[skip_after_header] + 1
    body = _body_columns(header, grid, tidy_grid, start)
    headings, written, _ = zip(*body, strict=True)
    header_location = f"row {grid.row_numbers[header_row]}"
    names = _with_index_names(headings, grid.path, header_location)
    default_hint = ColumnHint("text" if is_for_model else None)
    columns = [
        _as_column(name, column, hints.get(name, default_hint))
        for name, column in zip(names, body, strict=True)
    ]

    is_full_length = grid.row_lengths[start:] >= width
    is_record = _is_record(columns, written, is_full_length, grid.separator, is_for_model)
    if not is_record.any():
        raise ValueError(no_records)
    if not is_record.all():
        columns = [column._replace(cells=column.cells.filter(is_record)) for column in columns]
    records = Records(grid.path, columns, grid.row_numbers[start:][is_record], grid.separator)

    _check_header_is_not_repeated(records)
    if fitted.keys().isdisjoint(headings) and _looks_like_data(headings, columns):
        raise ValueError(
            f"{header_location} of {grid.path} looks like data, not a header; add column names"
        )
    _check_names_differ(names, grid.path)
    return records


def index_names(count: int, taken: Collection[Any]) -> list[str]:
    """Names for the columns of an index that has none: "index", and then "index_2" and so on."""
    candidates = itertools.chain(["index"], (f"index_{k}" for k in itertools.count(2)))
    return list(itertools.islice((name for name in candidates if name not in taken), count))


def _has_a_cell(columns: Sequence[pa.Array], rows: int) -> np.ndarray:
    """Which rows have a filled cell in one of these columns."""
    has_a_cell = np.zeros(rows, dtype=bool)
    for cells in columns:
        has_a_cell |= is_filled(cells) if cells.null_count else True
    return has_a_cell


# The header and its names


def _from_header_on(
    grid: Grid, tidy_columns: Sequence[pa.Array], fitted: Collection[Any]
) -> np.ndarray:
    """The indices of the header's row and of the rows below it that are not empty."""
    has_a_cell = _has_a_cell(tidy_columns, len(grid.row_numbers))
    # A first row of the model's names is the header, even if those names are only spaces.
    if grid.columns and all(name in fitted for name in _names_in(grid, 0, fitted)):
        has_a_cell[0] = True
        return np.flatnonzero(has_a_cell)
    filled_rows = np.flatnonzero(has_a_cell)
    first_rows = [cells.take(filled_rows[:_INSPECTED_ROWS]) for cells in tidy_columns]
    return filled_rows[_count_title_rows([*itertools.filterfalse(is_blank, first_rows)]) :]


def _count_title_rows(columns: Sequence[pa.Array]) -> int:
    """How many of the first rows are a title: they are nearly empty, and a clear header follows."""
    if not columns:
        return 0
    filled = np.array([is_filled(cells) for cells in columns])  # (columns, rows)
    counts = filled.sum(0)
    width = counts.max()
    is_short = (counts < width) & (counts <= max(2, width / 2))
    # pandas leaves only the name of an index empty, at the start of the header.
    could_be_header = counts >= width - 1
    names_all_but_an_index = could_be_header[0] and filled[-counts[0] :, 0].all()
    # This is the first row that is not short. It is 0 if all the rows looked at are short.
    header_row = int(is_short[:_MOST_TITLE_ROWS].argmin())
    if not header_row or names_all_but_an_index or not could_be_header[header_row]:
        return 0
    for name, cells in zip(row_at(columns, header_row), columns, strict=True):
        if name and _could_be_a_cell(name, cells[header_row + 1 :]):
            return 0
    return header_row


def _names_in(grid: Grid, row: int, fitted: Collection[Any]) -> list[Any]:
    """The names in a row, and None for an empty cell.

    A model's column keeps its name, even if the file has it with other padding or letter case.
    """
    written = row_at(grid.columns, row)
    unmatched = {index: unescape(cell) for index, cell in enumerate(written) if cell is not None}
    names: list[Any] = [unescape(tidy(cell or "")) or None for cell in written]
    matched = set()
    for normalise in (str, tidy, lambda name: tidy(name).casefold()):
        by_spelling = {normalise(str(name)): name for name in fitted if name not in matched}
        for index, cell in unmatched.copy().items():
            if (name := by_spelling.pop(normalise(cell), None)) is not None:
                names[index] = name
                matched.add(name)
                del unmatched[index]
    return names


def _body_columns(header: list[Any], grid: Grid, tidy_grid: Grid, start: int) -> list[_BodyColumn]:
    """The table's columns from row ``start`` on.

    An empty column without a name is left out, and so is an unnamed first column of row numbers.
    """
    columns = [
        _BodyColumn(heading, written[start:], cells[start:])
        for heading, written, cells in zip(header, grid.columns, tidy_grid.columns, strict=True)
    ]
    first, *others = (
        column for column in columns if column.heading is not None or not is_blank(column.cells)
    )
    if first.heading is None:
        index = first.cells.drop_null()
        if all_match(index, r"\d+") and len(index.unique()) == len(index):
            return others
    return [first, *others]


def _with_index_names(headings: Sequence[Any], path: FilePath, header_location: str) -> list[Any]:
    """A name for each column. Only an index may lack one, which pandas and R write first."""
    index_columns = next(index for index, name in enumerate(headings) if name is not None)
    names = headings[index_columns:]
    if None in names:
        raise ValueError(
            f"column {headings.index(None, index_columns) + 1} of {path} has no name in "
            f"{header_location}; name it, or pass --skip-rows if that row is a title"
        )
    return [*index_names(index_columns, names), *names]


def _check_names_differ(names: list[Any], path: FilePath) -> None:
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"{path} has two columns named {name!r}; rename one, or pass --skip-rows")


def _looks_like_data(headings: tuple[str | None, ...], columns: Sequence[TextColumn]) -> bool:
    """Whether the row that was taken for the header is more likely the first record."""
    named = [column for name, column in zip(headings, columns, strict=True) if name]
    is_unnamed_series = headings == (None, "0")  # pandas writes one with this header.
    if is_unnamed_series or _are_numeric_headings([column.name for column in named]):
        return False
    if all(_could_be_a_cell(name, cells) for name, cells, _ in named):
        return True
    # A word could be a name or a cell, so only the columns of numbers decide. The row is data if
    # each of those has a number as its name.
    numeric_column_names = [name for name, cells, _ in named if _begins_with_numbers(cells)]
    return bool(numeric_column_names) and all(map(_is_numeric, numeric_column_names))


def _are_numeric_headings(names: list[str]) -> bool:
    """Whether the numeric names are plausible in a header: years, wavelengths or 0, 1, 2."""
    numbers = [name.replace(",", ".") for name in names if _is_numeric(name)]
    values = np.array(numbers, dtype=float)
    are_whole = "." not in "".join(numbers)
    has_words = len(numbers) < len(names)
    are_years = are_whole and all(_FIRST_YEAR <= value <= _LAST_YEAR for value in values)
    if numbers and has_words and are_years:
        return True
    steps = np.diff(values)
    if not steps.size or steps.min() <= 0:
        return False
    return len(numbers) >= _FEWEST_RISING or (are_whole and (not has_words or steps.max() == 1))


def _could_be_a_cell(name: str, cells: pa.Array) -> bool:
    """Whether a name could be a cell of its column.

    It could if it is a number or a date, if a cell equals it, or if the first cells differ from it
    only in their digits, as "u17" does from "u1".
    """
    if _is_numeric(name) or dates.has_date_shape(name):
        return True
    is_repeated = pc.equal(cells[:_INSPECTED_ROWS], name).true_count
    shapes = {re.sub(r"\d+", "0", cell or "") for cell in cells[:50].to_pylist()}
    return is_repeated or shapes <= {re.sub(r"\d+", "0", name)}


def _begins_with_numbers(cells: pa.Array) -> bool:
    values = first_values(cells)
    return bool(values) and all(map(_is_numeric, values))


def _is_numeric(cell: str) -> bool:
    """Whether the cell is a number, with a decimal point or comma."""
    return bool(re.fullmatch(text.NUMBER, cell.replace(",", ".")))


# The records


def _as_column(name: Any, column: _BodyColumn, hint: ColumnHint) -> TextColumn:
    """The tidy cells, unescaped. A model's category is kept even if tidying would change it."""
    _, written, cells = column
    if contains_any(cells, "'") and pc.starts_with(cells, "'").true_count:
        cells = map_distinct(cells, unescape)
    untidy = {value: value for value in hint.categories if (unescape(tidy(value)) or None) != value}
    if untidy:
        by_spelling = untidy | {escape(value): value for value in hint.categories}
        indices = pc.index_in(written, as_text(by_spelling.keys()))
        cells = pc.coalesce(as_text(by_spelling.values()).take(indices), cells)
    return TextColumn(name, cells, hint)


def _is_record(
    columns: Sequence[TextColumn],
    written: Sequence[pa.Array],
    is_full_length: np.ndarray,
    separator: str | None,
    is_for_model: bool,
) -> np.ndarray:
    """Which rows below the header are records, as "Empty rows" in docs/commands.md lists.

    A row whose values are all missing is a record too. But empty rows at the end of a file, or
    anywhere in a sheet, may only be layout. Such rows count as records if every column has other
    missing values too. ``is_full_length`` marks the rows written with all their separators.
    """
    is_certain = _has_a_cell([column.cells for column in columns], len(is_full_length))
    if is_certain.all():
        return is_certain
    for cells in written:  # A row with a quoted empty cell, "", was written on purpose.
        is_certain |= is_full_length & as_mask(pc.equal(cells, ""))
    is_single_column = len(columns) == 1
    if separator or is_for_model or is_single_column:
        # An empty row that lies before the last record is a record too.
        last_record = np.flatnonzero(is_certain).max(initial=0)
        is_certain[:last_record] |= is_full_length[:last_record]

    is_doubtful = is_full_length & ~is_certain
    # A spreadsheet pads a file with several rows of separators, and seldom with one.
    is_one_last_row = separator and not is_single_column and is_doubtful.sum() == 1
    are_all_incomplete = all(
        hint.may_be_missing or cells.filter(is_certain).null_count for _, cells, hint in columns
    )
    return is_certain | is_doubtful if is_one_last_row or are_all_incomplete else is_certain


# Files that are no single table


def _check_separator(grid: Grid, filled_rows: np.ndarray) -> None:
    """Refuse a header of one cell that seems to hold several names."""
    if len(filled_rows) < 2 or grid.row_lengths[filled_rows[0]] > 1:
        return
    name, first_cell = grid.columns[0].take(filled_rows[:2]).fill_null("").to_pylist()
    for mark, option in _SEPARATOR_OPTIONS.items():
        # A real name may hold a comma or a bar, so those count only if the first record has one.
        is_telling = mark in ";\t" or mark in first_cell
        if mark != grid.separator and mark in name.strip() and is_telling:
            raise ValueError(
                f"{grid.path} has one column, {name[:60]!r}; pass --separator {option}, or "
                "--skip-rows if that is a title"
            )


def _check_lengths(tidy_grid: Grid, filled_rows: np.ndarray, width: int) -> None:
    """Refuse a row that ends before the last of ``width`` names, or has cells beyond the header."""
    path, columns, row_numbers, row_lengths, separator = tidy_grid
    header_row = filled_rows[0]
    header_length = row_lengths[header_row]
    is_short = row_lengths < width
    is_odd = is_short | _has_a_cell(columns[header_length:], len(row_lengths))
    odd_rows = filled_rows[is_odd[filled_rows]]
    if not odd_rows.size:
        return
    row = odd_rows[0]
    fault = f"row {row_numbers[row]} of {path} has {row_lengths[row]} cells"
    if is_short[row]:
        raise ValueError(
            f"{fault}, and the header has {width}; complete or remove that row, or check "
            "--separator and --skip-rows"
        )
    names = row_at(columns[:header_length], header_row)
    header = (separator or ",").join(name or "" for name in names)
    raise ValueError(f"{fault}, under a header of {header_length}, {header[:60]!r}; {CURES}")


def _check_header_is_not_repeated(records: Records) -> None:
    """Refuse a record that equals the header, unless a real record could well do so."""
    path, columns, row_numbers, _ = records
    are_categories = all(str(name) in hint.categories for name, _, hint in columns)
    has_number = any(_is_numeric(str(column.name)) for column in columns)
    if len(columns) == 1 or are_categories or has_number:
        return
    is_repeat: Any = True
    for name, cells, _ in columns:
        is_repeat = pc.and_(is_repeat, pc.equal(cells, str(name)))
        if not is_repeat.true_count:
            return
    number = row_numbers[as_mask(is_repeat)][0]
    raise ValueError(f"row {number} of {path} repeats the header; remove it, or add a header")


def _check_no_rows_in_quotes(grid: Grid, separator: str, fitted: Mapping[Any, ColumnHint]) -> None:
    """Refuse a cell that runs from one stray quote to the next, and so has swallowed rows."""
    has_line_break = np.zeros_like(grid.row_numbers, dtype=bool)
    for cells in grid.columns:
        if contains_any(cells, "\r\n"):
            known = set(map(str, fitted)).union(*(hint.categories for hint in fitted.values()))
            is_known = is_among(cells, [*known, *map(escape, known)])
            is_suspect = pc.and_not(pc.match_substring_regex(cells, r"[\r\n]"), is_known)
            has_line_break |= as_mask(is_suspect)
    indices = np.flatnonzero(has_line_break)
    suspects = (cells.take(indices).fill_null("").to_pylist() for cells in grid.columns)
    for index, *row in zip(indices, *suspects, strict=True):
        if _has_swallowed_rows(row[: grid.row_lengths[index]], separator):
            raise ValueError(
                f"row {grid.row_numbers[index]} of {grid.path} has a quoted cell that runs over "
                "several rows of the table; remove the stray quotes, or double them"
            )


def _has_swallowed_rows(row: list[str], separator: str) -> bool:
    """Whether each line of a row with line breaks would be a whole row without the quotes."""
    lines = [line.split(separator) for line in separator.join(row).splitlines() if line]
    if len(row) < 2 or len(lines) < 2 or any(len(line) != len(row) for line in lines):
        return False
    # Two lines can match by chance, so they must also agree in a column of numbers.
    return len(lines) > 2 or any(
        all(re.fullmatch(r" *[+-]?[\d.,]+ *", cell) for cell in cells)
        for cells in zip(*lines, strict=True)
    )
