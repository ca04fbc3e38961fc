"""A model reads its own samples, and a few more rows of the file that it was fitted to."""

import datetime
import tempfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import quick_table, reloaded, seeded
from hypothesis import example, given, settings
from hypothesis import strategies as st

import triflow
from triflow.cli import main
from triflow.tables import read_table

N = 60
RNG = np.random.default_rng(0)
WHOLE = RNG.integers(-50, 50, N)
TIMES = pd.Series(np.datetime64("2021-01-01", "us") + 1_000_003 * RNG.integers(10**8, size=N))
DAYS = TIMES.dt.normalize()
OFFSETS = [datetime.timezone(datetime.timedelta(hours=hours)) for hours in (-6, 2)]


def categories(levels, dtype=None):
    return pd.Series(levels, dtype=dtype).sample(N, replace=True, random_state=0, ignore_index=True)


def in_arrow(values, kind):
    return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values).cast(kind)))


TYPED_COLUMNS = {
    "integers": pd.Series(WHOLE, dtype="Int64"),
    "long integers": pd.Series(WHOLE * 7 + 2**62, dtype="Int64"),
    "three decimals": pd.Series(RNG.uniform(1, 9, N).round(3)),
    "unrounded": pd.Series(RNG.normal(size=N) * 1e-9),
    "float32": pd.Series(np.r_[[0.1] * 20, RNG.normal(size=N - 20)], dtype="float32"),
    "decimals": pd.Series([Decimal(int(value)) / 100 for value in WHOLE]),
    "booleans": pd.Series(WHOLE > 0, dtype="boolean"),
    "times": TIMES,
    "zoned": TIMES.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
    "offsets": pd.Series([t.replace(tzinfo=OFFSETS[k % 2]) for k, t in enumerate(TIMES)]),
    "dates": DAYS.dt.date,
    "open starts": DAYS.mask(WHOLE > 0, np.datetime64("0001-01-01", "us")),
    "times of day": TIMES.dt.time,
    "dates as text": DAYS.dt.strftime("%m/%d/%y"),
    "dates as numbers": DAYS.dt.strftime("%Y%m%d").astype("Int64"),
    "dates as digits": DAYS.dt.strftime("%Y%m%d").mask(WHOLE > 20, "00000000"),
    "durations": pd.Series(pd.to_timedelta(WHOLE * 97, "min")),
    "whole days": pd.Series(pd.to_timedelta(WHOLE % 3, "D")),
    "arrow durations": in_arrow(WHOLE, pa.duration("s")),
    "arrow times": in_arrow(DAYS, pa.timestamp("ms", "+02:00")),
    "date categories": categories(DAYS[:3]).astype("category"),
    "duration categories": categories(pd.to_timedelta([1, 2], "D")).astype("category"),
    "number categories": categories([0.1, 2.0, -3.5], "float32").astype("category"),
    "months": categories(DAYS[:3].dt.to_period("M")).astype("category"),
    "bins": pd.Series(pd.cut(WHOLE, [-50, 0, 50])),
    "mixed": categories([1, "a", 2.5], object),
}
AWKWARD_WORDS = ["", " ", "a ", "NA", "007", "1,5", "=1", "'=1", "'", "+49 30", "a;b", "a\tb", '"']
AWKWARD_WORDS += ["x,1\ny,2\nz", "a\r", "é", "e\u0301", "\xa0", "Total", "1/2/24", "True", "name"]
WORDS = st.sampled_from(AWKWARD_WORDS) | st.text(" \n,;|\"'=-1aé", max_size=4)
COLUMNS = st.sampled_from(list(TYPED_COLUMNS)) | st.lists(
    WORDS, min_size=2, max_size=4, unique=True
)


def check_samples_are_read_back(frame, kinds, count, folder):
    quick_table(frame, drop_rules="all", kinds=kinds).save(model := folder / "model")
    drawn = triflow.load(model).sample(count, seed=seeded(0))
    expected = triflow.load(model).log_prob(drawn)
    for suffix in ("csv", "tsv", "parquet"):
        rows, scores = str(folder / f"rows.{suffix}"), str(folder / "scores.csv")
        assert main(["sample", str(model), "-n", str(count), "--seed", "0", "-o", rows, "-q"]) == 0
        assert main(["score", str(model), rows, "-o", scores]) == 0
        np.testing.assert_allclose(pd.read_csv(scores).log_prob, expected, rtol=1e-6)


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(
    columns=st.dictionaries(WORDS, COLUMNS, min_size=1, max_size=3),
    missing_share=st.sampled_from([0, 0.6]),
    count=st.sampled_from([1, 3, 40]),
)
@example({name: name for name in TYPED_COLUMNS}, 0, 1)
@example({name: name for name in TYPED_COLUMNS}, 0.3, 40)
@example({"words": ["", "a"]}, 0.6, 1)
@example({"x": "dates as numbers"}, 0.9, 1)
@example({"words": AWKWARD_WORDS}, 0.3, 200)
def test_score_reads_whatever_sample_writes_as_the_same_rows(columns, missing_share, count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame()
    for name, column in columns.items():
        is_typed = isinstance(column, str)
        cells = TYPED_COLUMNS[column] if is_typed else categories(column).astype("category")
        shuffled = cells.iloc[rng.permutation(N)].reset_index(drop=True)
        frame[name] = shuffled.mask(rng.random(N) < missing_share)
    kinds = {name: "category" for name, column in columns.items() if not isinstance(column, str)}
    with tempfile.TemporaryDirectory() as folder:
        check_samples_are_read_back(frame, kinds, count, Path(folder))


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores_of(*rows):
    Path("later.csv").write_text("\n".join(rows) + "\n")
    assert main(["score", "model", "later.csv", "-o", "scores.csv"]) == 0
    return pd.read_csv("scores.csv").log_prob.tolist()


@pytest.mark.parametrize(
    ("fitted", "options", "later", "value"),
    [
        (DAYS.dt.strftime("%d/%m/%Y"), {}, "01/02/2022", pd.Timestamp("2022-02-01")),
        (DAYS.dt.strftime("%m/%d/%Y"), {}, "01/02/2022", pd.Timestamp("2022-01-02")),
        (DAYS.dt.strftime("%d/%m/%Y"), {}, "1.2.22", pd.Timestamp("2022-02-01")),
        (DAYS.dt.strftime("%d/%m/%Y"), {}, "2022-01-02", pd.Timestamp("2022-01-02")),
        (DAYS.dt.strftime("%j of %Y"), {"date_format": "%j of %Y"}, "032 of 2022", "2022-02-01"),
        (DAYS.dt.strftime("%d/%m/%y"), {"last_year": 1999}, "01/02/22", "1922-02-01"),
        ([f"{value % 3},{value % 1000}" for value in WHOLE], {}, "1,234", 1.234),
        ([f"{value % 3},{value % 1000}" for value in WHOLE], {}, "1.234", 1234),
        ([f"{value % 3}.{value % 1000}" for value in WHOLE], {}, "1.234", 1.234),
        ([f"{1200 + value:,}" for value in WHOLE], {"thousands": ","}, "1,234", 1234),
        ([*WHOLE[5:], *"?????"], {"missing": ["?"]}, "?", np.nan),
    ],
)
def test_one_more_row_is_read_as_the_fitted_file_was(fitted, options, later, value, tmp_path):
    pd.DataFrame({"x": fitted, "y": WHOLE % 2}).to_csv("data.csv", sep=";", index=False)
    model = reloaded(quick_table(read_table("data.csv", **options)), tmp_path)
    model.save("model")
    expected = model.log_prob(pd.DataFrame({"x": [value], "y": [1]}))
    assert expected.isfinite().all()
    assert scores_of("x;y", f"{later};1") == pytest.approx(expected.tolist())


def test_a_mark_that_the_fitted_file_did_not_have_is_not_guessed(capsys):
    pd.DataFrame({"x": WHOLE / 4, "y": WHOLE % 2}).to_csv("data.csv", index=False)
    assert main(["fit", "data.csv", "-o", "model", "--steps", "1", "-q"]) == 0
    Path("later.csv").write_text("x;y\n1,250;1\n")
    assert main(["score", "model", "later.csv"]) == 1
    assert "--decimal ','" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "later", "message"),
    [
        (WHOLE, "1:30:00", "holds numbers, but row 2"),
        (TYPED_COLUMNS["durations"], "90", "holds durations, but row 2"),
    ],
)
def test_numbers_and_durations_are_not_taken_for_each_other(cells, later, message, capsys):
    quick_table(pd.DataFrame({"x": cells})).save("model")
    Path("later.csv").write_text(f"x\n{later}\n")
    assert main(["score", "model", "later.csv"]) == 1
    assert message in capsys.readouterr().err


def test_names_match_in_any_letter_case_unless_another_matches_exactly():
    model = quick_table(pd.DataFrame({"size": WHOLE / 4, "kind": WHOLE % 2}))
    model.save("model")
    expected = model.log_prob(pd.DataFrame({"size": [1.5], "kind": [1]})).tolist()
    assert scores_of("Size,KIND ,size", "9,1,1.5") == pytest.approx(expected)


def test_scores_line_up_with_the_rows_of_a_sheet_and_of_a_padded_file():
    frame = pd.DataFrame({"x": WHOLE / 4, "y": WHOLE % 2})
    model = quick_table(frame)
    model.save("model")
    first, second = model.log_prob(frame[:2]).tolist()
    frame.reindex([0, -1, 1]).to_excel("later.xlsx", index=False, engine="xlsxwriter")
    assert main(["score", "model", "later.xlsx", "-o", "scores.csv"]) == 0
    assert pd.read_csv("scores.csv").log_prob.tolist() == pytest.approx([first, -np.inf, second])
    rows = frame[:2].to_csv(index=False).splitlines()
    assert scores_of(*rows, ",", ",") == pytest.approx([first, second])


def test_text_that_is_passed_through_survives_being_written_and_read_again():
    notes = ["+49 30 1234", "=1+1", "'quoted'", "-", "@home"]
    quick_table(pd.DataFrame({"x": WHOLE / 4})).save("model")
    pd.DataFrame({"note": notes, "x": None}).to_csv("0.csv", index=False)
    for source, output in (("0.csv", "1.csv"), ("1.csv", "2.csv"), ("2.csv", "3.parquet")):
        assert main(["impute", "model", source, "-o", output]) == 0
    assert pd.read_csv("2.csv").note[1] == "'=1+1"
    assert pd.read_parquet("3.parquet").note.tolist() == notes
