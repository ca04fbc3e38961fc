"""The commands, run as a user runs them."""

import base64
import csv
import io
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from test_tables import ODD_WORDS, shop

import triflow
from triflow import files
from triflow.cli import commands, main
from triflow.demo.penguins import load_penguins
from triflow.tables import TableModel, read_table

NAME = "<script>$x^$"


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    frame = shop(400)[["kind", "price", "items"]].rename(columns={"items": NAME})
    frame.to_csv(folder / "data.csv", index=False)
    options = ["--steps", "20", "--kind", "price=number:0:50"]
    assert main(["fit", str(folder / "data.csv"), "-o", str(folder / "model"), *options]) == 0
    return folder


@pytest.fixture(autouse=True)
def inside(fitted, monkeypatch):
    monkeypatch.chdir(fitted)


def test_the_demo_models_the_whole_table(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # threads that wait for a busy core are very slow
    command = [sys.executable, "-m", "triflow", "demo"]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert float(re.search(r"independent columns: (\S+)", printed.stdout)[1]) > 2
    birds, drawn = load_penguins(), read_table(tmp_path / "triflow-demo/penguin-samples.csv")
    pd.testing.assert_series_equal(drawn.dtypes, birds.dtypes)
    masses = [frame.groupby("species").body_mass_g.mean() for frame in (drawn, birds)]
    pd.testing.assert_series_equal(*masses, rtol=0.05)


@pytest.mark.parametrize("name", ["new.csv", "new.csv.gz", "new.parquet"])
def test_samples_are_streamed_repeatable_and_can_be_scored(name, monkeypatch, capsys):
    monkeypatch.setattr(commands, "_CELLS_AT_ONCE", 1)
    contents = []
    for _ in range(2):
        assert main(["sample", "model", "-n", "2500", "--seed", "1", "-o", name]) == 0
        contents.append(Path(name).read_bytes())
    assert contents[0] == contents[1]
    frame = read_table(name)
    assert (len(frame), set(frame.kind)) == (2500, set(ODD_WORDS))
    assert frame.price[:1024].tolist() != frame.price[1024:2048].tolist()
    assert main(["score", "model", name, "-o", "scores.csv"]) == 0
    expected = triflow.load("model").log_prob(frame)
    assert pd.read_csv("scores.csv").log_prob.tolist() == pytest.approx(expected.tolist())
    assert f"{expected.mean():.4f} over 2,500 rows" in capsys.readouterr().out


@pytest.mark.parametrize(("options", "cell"), [([], "'=1+1"), (["--verbatim"], "=1+1")])
def test_a_formula_stays_text_in_a_spreadsheet(options, cell, capfd):
    assert main(["sample", "model", "-n", "3", "--given", "kind==1+1", "price=9.5", *options]) == 0
    rows = list(csv.reader(io.StringIO(capfd.readouterr().out)))
    assert [row[:2] for row in rows] == [["kind", "price"], *[[cell, "9.5"]] * 3]


def test_the_report_is_self_contained_and_keeps_text_as_text():
    assert main(["report", "model", "data.csv", "--training", "data.csv"]) == 0
    tags, words, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), words.append
    page.feed(Path("report.html").read_text("utf-8"))
    assert NAME in words
    assert not {"script", "b", "link"} & {name for name, _ in tags}
    sources = [value for _, attributes in tags for key, value in attributes if key == "src"]
    pictures = [ElementTree.fromstring(base64.b64decode(url.split(",")[1])) for url in sources]
    assert len(pictures) == 3
    assert {NAME, *ODD_WORDS} <= set(pictures[0].itertext())


def test_standard_input_gives_the_files_model(monkeypatch):
    european = pd.read_csv("data.csv", dtype={"kind": str}, keep_default_na=False).to_csv(
        index=False, sep=";", decimal=","
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(european.encode())))
    assert main(["fit", "-", "-o", "piped", "--steps", "20", "--kind", "price=number:0:50"]) == 0
    piped, plain = (triflow.load(name).sample(50, seed=0) for name in ("piped", "model"))
    pd.testing.assert_frame_equal(piped, plain)


def test_info_shows_what_was_inferred(capsys):
    assert main(["info", "model"]) == 0
    assert re.search(r"price +rounded +0 to 50 by 0.01", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit absent.csv -o new", "absent.csv: No such file"),
        ("fit data.csv -o ./data.csv", "also an input"),
        ("fit data.csv -o absent/new", "folder is missing"),
        ("fit data.csv -o new --kind colour=category", "'colour', which is not among"),
        ("fit data.csv -o new --kind price", "COLUMN=VALUE"),
        ("sample model -o model", "also an input"),
        ("sample data.csv", "not a triflow model file"),
        ("sample model -n -1", "at least 0"),
        ("sample model --given price=60 -o new", "outside its support"),
        ("sample model --given price=cheap", "'cheap'"),
        ("report model data.csv -o data.csv", "also an input"),
        ("sample model -o new.xlsx", "format that is not written"),
        ("score model data.csv -o new.csv.zip", "format that is not written"),
        ("report model data.csv -o new.pdf", "another format than HTML"),
        ("fit data.csv -o new.json", "another format"),
        ("sample model -o /dev/null", "a pipe or a device"),
        ("demo -o data.csv", "--output"),
    ],
)
def test_a_mistake_gives_one_line_and_changes_no_file(command, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    assert re.fullmatch(f"triflow: error: .*{message}.*\n", capsys.readouterr().err)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_an_interrupted_sample_leaves_the_earlier_file(monkeypatch):
    Path("kept.csv").write_text("earlier")
    chunks = [triflow.load("model").sample(5)]

    def one_chunk(*_):
        if not chunks:
            raise KeyboardInterrupt
        return chunks.pop()

    monkeypatch.setattr(TableModel, "sample", one_chunk)
    assert main(["sample", "model", "-n", "1000000", "-o", "kept.csv"]) == 130
    assert Path("kept.csv").read_text() == "earlier"
    assert not list(Path().glob(".triflow*"))


def test_predict_adds_the_law_to_each_row_and_keeps_the_other_columns(capsys):
    rows = read_table("data.csv")[:20].reset_index(drop=True).assign(note="007", when="01/02/2024")
    rows.drop(columns="price").to_csv("new.csv", index=False)
    assert main(["predict", "model", "new.csv", "--column", "price", "--quantiles", "0.9"]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out), dtype={"note": str})
    law = triflow.load("model").conditional("price", rows[["kind", NAME]])
    assert predicted.price_mean.to_numpy() == pytest.approx(law.mean().numpy())
    assert predicted["price_q0.9"].tolist() == law.quantile(0.9).tolist()
    assert predicted[["note", "when"]].equals(rows[["note", "when"]])
    assert main(["predict", "model", "data.csv", "--column", "kind", "-o", "kinds.csv"]) == 0
    probabilities = read_table("kinds.csv").filter(like="kind_p_")
    assert probabilities.sum(axis=1).to_numpy() == pytest.approx(1)
    assert main(["predict", "model", "new.csv", "--column", "cost"]) == 1
    assert "'cost', which is not among" in capsys.readouterr().err


@pytest.mark.parametrize("options", [[], ["--point"]])
def test_impute_fills_the_missing_values_and_changes_no_other_cell(options, capsys):
    as_text = {"dtype": str, "keep_default_na": False, "na_values": ""}
    rows = pd.read_csv("data.csv", **as_text)[:30].assign(note="1.50")
    rows.loc[:9, "price"] = rows.loc[5:14, NAME] = None
    rows.to_csv("incomplete.csv", index=False)
    assert main(["impute", "model", "incomplete.csv", "-o", "filled.csv", *options]) == 0
    filled = pd.read_csv("filled.csv", **as_text).replace("^'", "", regex=True)
    assert filled.notna().all(axis=None)
    assert filled.where(rows.notna()).astype({"price": float}).equals(rows.astype({"price": float}))
    assert f"Filled {rows.isna().sum().sum()} of" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_a_signal_while_writing_leaves_no_temporary_file(name, tmp_path):
    (path := tmp_path / "kept.csv").write_text("earlier")
    # The module is run alone, since importing the package would take seconds.
    program = (
        "import runpy, signal, sys\n"
        f"signal.signal(signal.{name}, signal.SIG_DFL)\n"
        "with runpy.run_path(sys.argv[1])['replacing'](sys.argv[2]):\n"
        f"    signal.raise_signal(signal.{name})\n"
    )
    ended = subprocess.run([sys.executable, "-c", program, files.__file__, path], check=False)
    assert ended.returncode == -getattr(signal, name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_hangup_that_is_ignored_does_not_stop_the_writing(tmp_path):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with files.replacing(tmp_path / "new") as file:
            signal.raise_signal(signal.SIGHUP)
            file.write(b"whole")
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert (tmp_path / "new").read_bytes() == b"whole"
