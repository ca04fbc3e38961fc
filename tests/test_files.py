"""Files as people save them give the clean table, or an error that names the option."""

import gzip
import io
import os
import threading
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from triflow.tables import read_table
from triflow.tables.writing import write_table

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "größe": RNG.normal(size=30).round(2),
        "count": RNG.integers(100, size=30),
        "word": ["NA", "007", "=1+1", "a, b", "é"] * 6,
        "when": pd.date_range("2020-01-01", periods=30).as_unit("us"),
    }
)
CLEAN = FRAME.to_csv(index=False)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")
HEADER, *ROWS = CLEAN.splitlines()


def lines(*rows):
    return "\n".join(rows).encode()


def workbook(**sheets):
    content, plain = io.BytesIO(), {"options": {"strings_to_formulas": False}}
    with pd.ExcelWriter(content, engine="xlsxwriter", engine_kwargs=plain) as writer:
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, index=False)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read_lines(*rows, **options):
        (tmp_path / "data.csv").write_bytes(lines(*rows))
        return read_table(tmp_path / "data.csv", **options)

    return read_lines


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
    "tabs": (FRAME.to_csv(index=False, sep="\t").encode(), None, {}),
    "semicolons": (FRAME.to_csv(index=False, sep=";").encode(), None, {}),
    "bars": (FRAME.to_csv(index=False, sep="|").encode(), None, {}),
    "european": (EUROPEAN.encode(), None, {}),
    "stated separator": (lines("sep=;", EUROPEAN), None, {}),
    "quoted commas": (FRAME.to_csv(index=False, decimal=",").encode(), None, {}),
    "decomposed letters": (unicodedata.normalize("NFD", CLEAN).encode(), None, {}),
    "no-break spaces": (CLEAN.replace("a, b", "a,\xa0b").encode(), None, {}),
    "title": (lines("Results", HEADER, *ROWS), None, {}),
    "padded title": (lines("Results,,,", "", HEADER, *ROWS), None, {}),
    "title over semicolons": (lines("Sales, 2020", "", EUROPEAN), None, {}),
    "full title": (lines("a,b,c,d", HEADER, *ROWS), "row 2 has", {"skip_rows": 1}),
    "workbook": (workbook(data=FRAME), None, {}),
    "notes beside it": (workbook(notes=FRAME[:1], data=FRAME), None, {}),
    "two sheets": (workbook(a=FRAME[:20], b=FRAME), "--sheet", {"sheet": "b"}),
    "gzip": (gzip.compress(CLEAN.encode()), None, {}),
    "cut-off gzip": (gzip.compress(CLEAN.encode())[:99], "cannot be unpacked", None),
    "json lines": (FRAME.iloc[:, :3].to_json(orient="records", lines=True).encode(), "JSON", None),
    "stray quotes": (lines("a,b", *["x,1"] * 9, '"x,2', 'y",3', "y,4"), "stray quotes", None),
    "ids and no header": (lines(*(f"u{i},w{i}x,{i}.5" for i in range(20))), "like data", None),
    "names and no header": (lines("Ann,1.5", "Bo,2.5", "Cy,0.5"), "like data", None),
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
    assert [time.isoformat()[11:] for time in frame["at"][:2]] == [
        "10:00:00+01:00",
        "10:00:00+02:00",
    ]


@pytest.mark.parametrize("name", ["plain", "european", "workbook", "gzip"])
def test_a_pipe_gives_all_its_rows(name, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[CASES[name][0]], daemon=True).start()
    pd.testing.assert_frame_equal(read_table(pipe).reset_index(drop=True), FRAME)


@pytest.mark.parametrize(
    ("rows", "values"),
    [
        (["Art;Preis, EUR", "a;1,5", "b;12,25"], [1.5, 12.25]),
        (["a;b", "0,5;1,234", "1,5;2,500"], [1.234, 2.5]),
        (["a;b", "0,5;1.234", "1,5;900"], [1234, 900]),
        (["a;b", "x;1.234,5", "y;7"], [1234.5, 7]),
        (["a;b", "x;1\xa0234,5", "y;7"], [1234.5, 7]),
        (["a,b", 'x,"1,234.5"', "y,7"], [1234.5, 7]),
        (["a,b", "x,1.234", "y,2.500"], [1.234, 2.5]),
        (["a,b", "x;y;z,1", "u;v;w,2"], [1, 2]),
        (["country,2019,2020", "x,1,2", "y,3,4"], [2, 4]),
        (["a,b", '"two, short\nlines",1', "x,2"], [1, 2]),
        (["n", *"0001001000100", "3"], [*map(int, "00010010001003")]),
    ],
)
def test_the_other_cells_settle_what_a_mark_means(read, rows, values):
    assert read(*rows).iloc[:, -1].tolist() == values


@pytest.mark.parametrize("cell", ["1.234", "1,234"])
def test_a_mark_that_nothing_settles_is_refused(read, cell):
    with pytest.raises(ValueError, match="three decimals or be in thousands"):
        read("a;b", f"x;{cell}", "y;900")
    assert read("a;b", f"x;{cell}", "y;900", decimal=cell[1]).b.tolist() == [1.234, 900]


@pytest.mark.parametrize("cell", ["{}kg", "₹{}", "{} years", "USD {}", "{}m²", "{}°C", "{},50 €"])
def test_numbers_with_a_unit_do_not_become_categories(read, cell):
    with pytest.raises(ValueError, match="remove units"):
        read("a;b", *(f"x;{cell.format(i)}" for i in range(30)))


@pytest.mark.parametrize("mark", ["?", "-", "unknown", "#DIV/0!"])
def test_few_numbers_with_a_mark_for_missing_do_not_either(read, mark):
    rows = [f"x,{cell}" for cell in [1, 2, 3, mark] * 10]
    with pytest.raises(ValueError, match="--missing"):
        read("a,b", *rows)
    assert read("a,b", *rows, missing=[mark]).b.sum() == 60


@pytest.mark.parametrize("cells", [["1st", "2nd", "3rd"], ["1", "2", "3+"], ["2", "4", "more"]])
def test_categories_with_digits_stay_categories(read, cells):
    assert set(read("a,b", *(f"x,{cell}" for cell in cells * 10)).b) == set(cells)


@pytest.mark.parametrize("label", ["Total", "Yhteensä", ""])
@pytest.mark.parametrize("mean", [0, 20])
def test_a_total_is_found_despite_signs_and_rounding(read, label, mean):
    values = np.random.default_rng(1).normal(mean, 5, 60)
    rows = [f"{'ab'[i % 2]},{value:.2f}" for i, value in enumerate(values)]
    assert len(read("x,y", *rows, f"{label},1.25")) == 61
    with pytest.raises(ValueError, match=r"row 62 .* total"):
        read("x,y", *rows, f"{label},{values.sum():.2f}")


def test_subtotals_are_found(read):
    with pytest.raises(ValueError, match=r"row 4 .* total"):
        read("x,y", "a,1", "a,2", "a total,3", "b,4", "b,5", "b total,9")


def test_very_long_cells_are_read(read):
    cells = ["a", "b", "1" * 300_000 + "x", "word " * 50_000 + "end"]
    assert read("x,y", *(f"{cell},1" for cell in cells)).x.tolist() == cells


def test_parquet_keeps_exact_types_whoever_wrote_it(tmp_path):
    table = pa.table(
        {
            "count": pa.array([2**62 + 1, None], pa.int64()),
            "price": pa.array([Decimal("9.99"), None], pa.decimal128(18, 2)),
            "kind": pa.array(["a", "b"]).dictionary_encode(),
            "at": pa.array([0, 1], pa.timestamp("ms", "+02:00")),
        }
    )
    pq.write_table(table, path := tmp_path / "data.parquet")
    for _ in range(2):
        frame = read_table(path)
        assert frame["count"].tolist() == [2**62 + 1, pd.NA]
        assert frame.price.dtype == pd.ArrowDtype(pa.decimal128(18, 2))
        assert frame.kind.tolist() == ["a", "b"]
        assert frame["at"].dt.hour.tolist() == [2, 2]
        table.to_pandas(types_mapper=pd.ArrowDtype).to_parquet(path)


def test_parquet_takes_chunks_whose_objects_differ(tmp_path):
    bins = pd.cut([1, 7], [0, 5, 10])
    frame = pd.DataFrame(
        {"price": [Decimal("9.99"), Decimal("10.00")], "bin": bins, "note": [None, "a"]}
    )
    write_table(path := tmp_path / "rows.parquet", [frame[:1], frame[1:]])
    assert pq.read_table(path).to_pydict() == {
        "price": frame.price.tolist(),
        "bin": ["(0, 5]", "(5, 10]"],
        "note": [None, "a"],
    }


@pytest.mark.parametrize("name", ["a.tsv", "a.csv.bz2", "a.CSV.XZ", "a.tsv.gz"])
def test_an_output_has_the_format_of_its_name(name, tmp_path):
    write_table(tmp_path / name, [FRAME[:9], FRAME[9:]], verbatim=True)
    again = pd.read_csv(tmp_path / name, sep="\t" if "tsv" in name else ",")
    assert again["count"].tolist() == FRAME["count"].tolist()


@pytest.mark.parametrize("name", ["a.csv.zip", "a.csv.xz", "a.csv.bz2", "a.xlsx", "a.parquet"])
def test_an_input_that_is_not_what_its_name_says_is_refused(name, tmp_path):
    (tmp_path / name).write_text(CLEAN, "utf-8")
    with pytest.raises(ValueError, match=r"cannot be (read|unpacked) as"):
        read_table(tmp_path / name)
