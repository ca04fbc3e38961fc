"""Files as people save them give the clean table, or an error that names the option."""

import datetime
import gzip
import io
import os
import threading
import unicodedata
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from triflow.tables import read_table
from triflow.tables.io.options import ColumnHint, FileOptions
from triflow.tables.io.writing import write_table
from triflow.tables.reading import read_for_model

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
    "empty rows": (lines("", ",,,", HEADER, "", *ROWS[:9], " ", *ROWS[9:], "", " "), None, {}),
    "padded end": (lines(HEADER, *ROWS, ",,,", ",,,", ""), None, {}),
    "old mac lines": (CLEAN.replace("\n", "\r").encode(), None, {}),
    "all in quotes": (FRAME.to_csv(index=False, quoting=1).encode(), None, {}),
    "spaces before quotes": (CLEAN.replace(',"', ', "').encode(), None, {}),
    "padded with NUL": (CLEAN.replace("NA,", "NA\0\0,", 1).encode() + b"\0\0", None, {}),
    "some trailing separators": (lines(HEADER, *ROWS[:9], ROWS[9] + ",,", *ROWS[10:]), None, {}),
    "another alphabet's separator": (
        FRAME.to_csv(index=False, sep="¦").encode(),
        None,
        {"separator": "¦"},
    ),
    "text after a quote": (CLEAN.replace('"a, b"', '"a" b').encode(), "line 5", None),
    "cut off in quotes": (lines("a,b", "1,x", '2,"y'), "line 3", None),
    "hexadecimal": (with_cell("count", "0x10"), "row 6 has '0x10'", None),
    "no such day": (with_cell("when", "2020-04-31"), "'when'.*no format", None),
    "stray after blank lines": (
        with_cell("count", "many").replace(b"\n", b"\n\n"),
        "row 11 ",
        None,
    ),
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


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize("columns", [["size", "word"], ["size"], ["word"]], ids=str)
def test_a_record_whose_cells_are_all_missing_is_kept(suffix, columns, tmp_path):
    frame = pd.DataFrame({"size": [0, 1.5, 0, 0, 2.5, 4.5], "word": [*"--a-bc"]})[columns]
    frame = frame.mask(frame.isin([0, "-"]))
    if suffix == "xlsx":
        content = workbook(data=frame)
    else:
        frame = frame.reindex(range(8))
        content = frame.to_csv(index=False, sep="\t" if suffix == "tsv" else ",").encode()
    (path := tmp_path / f"data.{suffix}").write_bytes(content)
    pd.testing.assert_frame_equal(read_table(path).reset_index(drop=True), frame)


@pytest.mark.parametrize(
    ("rows", "missing"),
    [
        (["a,b", "1,x", ",", "2,y"], [False, True, False]),
        (["a,b", "1,x", "2,y", ","], [False, False, True]),
        (["a", "1", "", "2"], [False, True, False]),
        (["a", "1", "2", "", "", ""], [False, False]),
        (["a\r\r", "1\r\r", "2"], [False, False]),
    ],
)
def test_an_empty_record_among_complete_ones_is_kept(read, rows, missing):
    assert read(*rows).a.isna().tolist() == missing


def test_merged_cells_have_their_value_in_each_row_and_column(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.merge_range("B2:D2", "Sales")
        sheet.write_row("B3", ["region", "plan", "result"])
        sheet.merge_range("B4:B5", "north")
        sheet.merge_range("B7:B8", "south")
        sheet.merge_range("C4:D4", 7)
        sheet.write_column("C5", [1, 2, 3, 4])
        sheet.write_column("D5", [5, 6, 8, 9])
    frame = read_table(path)
    assert frame.region.fillna("none").tolist() == ["north", "north", "none", "south", "south"]
    assert frame.result.tolist() == [7, 5, 6, 8, 9]


def test_merged_cells_of_an_open_document(tmp_path):
    def cell(word, span=""):
        content = f"<text:p>{word}</text:p>"
        return f'<table:table-cell office:value-type="string" {span}>{content}</table:table-cell>'

    rows = [
        cell("shop") + cell("region"),
        cell("a") + cell("north", 'table:number-rows-spanned="2"'),
        cell("b") + "<table:covered-table-cell/>",
        cell("c") + "<table:table-cell/>",
    ]
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path := tmp_path / "data.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="one">{sheet}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(path).region.fillna("none").tolist() == ["north", "north", "none"]


@pytest.mark.parametrize(
    ("cells", "options"),
    [
        (["0 days 01:30:00", "1 days 13:30:00", "-1 days +23:00:00"], {}),
        (["1:30:00", '"1 day, 13:30:00"', '"-1 day, 23:00:00"'], {}),
        (["1:30:00", "37:30:00", "-1:00:00"], {}),
        (["PT1H30M", "P1DT13H30M", "-PT3600S"], {}),
        (["1:30", "37:30", "-1:00"], {"date_format": "%H:%M"}),
        (["90:00", "2250:00", "-60:00"], {"date_format": "%M:%S"}),
    ],
    ids=["pandas", "python", "spreadsheet", "iso", "hours", "minutes"],
)
def test_durations_are_read(read, cells, options):
    rows = ["x,y", *(f"{cell},1" for cell in [*cells, "NA"])]
    minutes = read(*rows, **options).x / pd.Timedelta(minutes=1)
    np.testing.assert_array_equal(minutes, [90, 2250, -60, np.nan])
    if options:
        with pytest.raises(ValueError, match="hours or with minutes"):
            read(*rows)


def test_durations_with_a_stray_word_do_not_become_categories(read):
    with pytest.raises(ValueError, match="holds durations, but row 22 has 'sick'"):
        read("x,y", *(f"0 days 0{i % 9}:30:00,1" for i in range(20)), "sick,1")


def test_durations_of_a_workbook_are_read(tmp_path):
    durations = [datetime.timedelta(minutes=minutes) for minutes in (90, 2250, 0)]
    with xlsxwriter.Workbook(path := tmp_path / "data.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["worked", *durations], book.add_format({"num_format": "[h]:mm"}))
    assert read_table(path).worked.tolist() == durations


def test_times_of_day_and_a_few_terms_are_no_durations(read):
    frame = read("at,term", "01:30:00,30 days", "23:00:00,60 days")
    assert frame["at"].tolist() == [datetime.time(1, 30), datetime.time(23)]
    assert frame.term.tolist() == ["30 days", "60 days"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("labels", [FRAME.when, FRAME.word], ids=["times", "words"])
def test_an_unnamed_index_that_holds_data_is_a_column(labels, suffix, tmp_path):
    frame = pd.DataFrame({"city": [f"place {name}" for name in FRAME.word]}, labels.to_numpy())
    getattr(frame, f"to_{suffix}")(path := tmp_path / f"data.{suffix}")
    assert read_table(path).to_dict("list") == {"index": [*labels], "city": [*frame.city]}


def test_dates_in_several_formats_keep_their_days_and_centuries(read):
    cells = ["31/01/1912 10:30", "1/2/24", "29/02/2024", "3 May 2024"]
    days = ["1912-01-31 10:30", "2024-02-01", "2024-02-29", "2024-05-03"]
    assert read("x,y", *(f"{cell},1" for cell in cells)).x.tolist() == [*map(pd.Timestamp, days)]
    with pytest.raises(ValueError, match="no format that fits"):
        read("x,y", "30/01/2024,1", "31/04/2024,1")


@pytest.mark.parametrize(
    ("stray", "message"), [("1,5", "--decimal"), ("007", None), ("many", "row 5002 has 'many'")]
)
def test_a_late_cell_counts_as_much_as_an_early_one(read, stray, message):
    rows = ["x;y", *(f"{i % 97}.25;a" for i in range(5000)), f"{stray};a"]
    if message:
        with pytest.raises(ValueError, match=message):
            read(*rows)
    else:
        assert read(*rows).x.iloc[-1] == stray


def test_a_row_longer_than_arrows_block_is_read(read):
    assert read("x,y", "a,1", "b" * 3_000_000 + ",2").x.str.len().tolist() == [1, 3_000_000]


def test_two_digits_before_the_sign_for_year_are_the_year(read):
    frame = read("x,y", "24年1月5日,1", "23年12月6日,1")
    assert frame.x.tolist() == [pd.Timestamp("2024-01-05"), pd.Timestamp("2023-12-06")]


def test_hints_alone_settle_a_row_that_has_several_readings(tmp_path):
    (path := tmp_path / "data.csv").write_bytes(lines("Day;mass;note", "01/02/2024;1.234;5"))
    hints = {
        "day": ColumnHint("dates", date_format="%m/%d/%Y"),
        "mass": ColumnHint("numbers", decimal=","),
    }
    frame = read_for_model(path, hints, FileOptions())
    assert frame.loc[2].to_dict() == {"day": pd.Timestamp("2024-01-02"), "mass": 1234, "note": "5"}


def test_a_last_row_of_means_is_found(read):
    values = np.random.default_rng(1).normal(20, 5, 60).round(2)
    rows = [f"{'ab'[i % 2]},{value}" for i, value in enumerate(values)]
    assert len(read("x,y", *rows, f"Mean,{values.mean() + 0.03:.2f}")) == 61
    with pytest.raises(ValueError, match=r"row 62 .* total"):
        read("x,y", *rows, f"Mean,{values.mean():.2f}")
