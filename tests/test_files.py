"""Files as people save them give the clean table, or an error that names the option."""

import gzip

import numpy as np
import pandas as pd
import pytest

from triflow.tables import read_table

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "größe": RNG.normal(size=30).round(2),
        "count": RNG.integers(100, size=30),
        "word": ["NA", "007", "=1+1", "a, b", "é"] * 6,
        "when": pd.to_datetime(pd.date_range("2020-01-01", periods=30).astype(str)),
    }
)
CLEAN = FRAME.to_csv(index=False)
HEADER, *ROWS = CLEAN.splitlines()


def lines(*rows):
    return "\n".join(rows).encode()


def with_cell(column, cell):
    frame = FRAME.astype(object).assign(when=FRAME.when.astype(str))
    frame.loc[4, column] = cell
    return frame.to_csv(index=False).encode()


# name: (the file, what the error says without options, the options that cure it)
CASES = {
    "plain": (CLEAN.encode(), None, {}),
    "byte order mark": (CLEAN.encode("utf-8-sig"), None, {}),
    "windows lines": (CLEAN.replace("\n", "\r\n").encode(), None, {}),
    "empty rows": (lines("", HEADER, "", *ROWS[:9], ",,,", *ROWS[9:], "", " "), None, {}),
    "trailing separator": (lines(*(row + "," for row in (HEADER, *ROWS))), None, {}),
    "the same below the header": (lines(HEADER, *(row + "," for row in ROWS)), None, {}),
    "row numbers": (FRAME.to_csv().encode(), None, {}),
    "day first": (FRAME.to_csv(index=False, date_format="%d.%m.%Y").encode(), None, {}),
    "cp1252": (CLEAN.encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
    "tabs": (FRAME.to_csv(index=False, sep="\t").encode(), "--separator tab", {"separator": "\t"}),
    "european": (
        FRAME.to_csv(index=False, sep=";", decimal=",").encode(),
        "--separator ';'",
        {"separator": ";", "decimal": ","},
    ),
    "quoted commas": (
        FRAME.to_csv(index=False, decimal=",").encode(),
        "--decimal",
        {"decimal": ","},
    ),
    "title": (lines("Results", HEADER, *ROWS), "--skip-rows", {"skip_rows": 1}),
    "padded title": (lines("Results,,,", "", HEADER, *ROWS), "--skip-rows", {"skip_rows": 1}),
    "units": (lines(HEADER, "m,1,,", *ROWS), "--skip-after-header", {"skip_after_header": 1}),
    "stray word": (with_cell("count", "many"), "'count' .* row 6 has 'many'.*--missing", None),
    "stray date": (with_cell("when", "soon"), "'when' holds dates.*'soon'", None),
    "currency": (with_cell("count", "$5"), "currency signs", None),
    "total": (lines(HEADER, *ROWS, "Total,12,,"), "row 32 has 'Total'", None),
    "bare total": (lines(HEADER, *ROWS, f",{FRAME['count'].sum()},Sum,"), "row 32 .* total", None),
    "spaces": (CLEAN.replace("007", " 007 ").encode(), None, {}),
    "cut off": (lines(HEADER, *ROWS, "0.5,1"), "row 32 .* has 2 cells", None),
    "too long": (lines(HEADER, *ROWS, "1,2,a,2020-01-01,9"), "row 32 .* has 5 cells", None),
    "no header": (lines(*ROWS), "looks like data", None),
    "two files": (lines(HEADER, *ROWS, HEADER, *ROWS), "repeats the header", None),
    "same names": (lines("a,a,b,c", *ROWS), "two columns named 'a'", None),
    "open quote": (
        lines(HEADER, *ROWS[:20], '1,2,"a,2020-01-01', *ROWS[24:27]),
        "quotes|cells",
        None,
    ),
    "header alone": (lines(HEADER), "no rows", None),
    "empty": (b"", "no rows", None),
}


@pytest.mark.parametrize("case", CASES)
def test_a_file_gives_the_clean_table_or_an_error_with_its_cure(case, tmp_path):
    content, message, options = CASES[case]
    (path := tmp_path / "data.csv").write_bytes(content)
    if message:
        with pytest.raises(ValueError, match=message):
            read_table(path)
    if options is not None:
        frame = read_table(path, **options).reset_index(drop=True)
        pd.testing.assert_frame_equal(frame, FRAME)


def test_day_and_month_are_never_guessed(tmp_path):
    FRAME[:12].to_csv(path := tmp_path / "data.csv", index=False, date_format="%d/%m/%Y")
    with pytest.raises(ValueError, match=r"could be %d/%m/%Y or %m/%d/%Y.*--date-format"):
        read_table(path)
    assert read_table(path, date_format="%d/%m/%Y").when.tolist() == FRAME.when[:12].tolist()


def test_a_thousands_mark_is_never_guessed(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(lines("mass", *['"3,600"', '"12,050"', "900"] * 4))
    with pytest.raises(ValueError, match="--thousands"):
        read_table(path)
    assert read_table(path, thousands=",").mass.tolist() == [3600, 12_050, 900] * 4


def test_missing_words_codes_booleans_and_offsets(tmp_path):
    rows = ["1,007,TRUE,2020-01-01T10:00+01:00", "NA,010,,2020-07-01T10:00+02:00", "?,011,false,"]
    (path := tmp_path / "data.csv.gz").write_bytes(gzip.compress(lines("n,code,flag,at", *rows)))
    frame = read_table(path, missing=["?"])
    assert frame.n.tolist() == [1, pd.NA, pd.NA]
    assert frame.code.tolist() == ["007", "010", "011"]
    assert frame.flag.tolist() == [True, pd.NA, False]
    assert frame["at"].dt.hour.tolist()[:2] == [9, 8]
