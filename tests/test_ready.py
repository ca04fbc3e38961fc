"""Samples that load where the real table does, frames of other libraries, and the report."""

import base64
import re
import sqlite3
import uuid
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import orders, quick_table
from matplotlib.ticker import Formatter

import triflow
from triflow.cli import main
from triflow.tables import Number, fitting
from triflow.tables.report.page import render_report
from triflow.tables.report.plots import Variable, plot_marginals, plot_pairs

FORMS = {
    "row_id": r"[1-9]\d*",
    "order_id": r"ORD-\d{6}",
    "session_id": r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}",
    "email": r"\w+@example\.\w+",
    "phone": r"\+44 \d{4} \d{6}",
    "surname": r"[A-Z][A-Za-z]+",
    "customer_id": r"[1-9]\d{4}",
}


def customers(rows=300):
    rng = np.random.default_rng(0)
    numbers = rng.choice(10**6, rows, replace=False)
    return pd.DataFrame(
        {
            "row_id": np.arange(1, rows + 1, dtype="int32"),
            "order_id": [f"ORD-{number:06}" for number in numbers],
            "amount": rng.gamma(2, 9, rows).round(2),
            "session_id": [str(uuid.UUID(bytes=rng.bytes(16))) for _ in numbers],
            "email": [f"box{number}@post.test" for number in numbers],
            "phone": [
                f"+44 {7000 + number % 999} {number:06}" if number % 4 else None
                for number in numbers
            ],
            "surname": rng.choice(["Quillfeather", "Brambleworth", "Oakenshaw"], rows),
            "customer_id": rng.choice(rng.integers(10_000, 99_999, 100), rows),
            "note": "kept out",
        }
    )


def test_identifiers_come_back_in_their_form(tmp_path):
    real = customers()
    with pytest.warns(UserWarning, match="left out"):
        quick_table(real, kinds={"note": "ignore"}).save(tmp_path / "model")
    model, real = triflow.load(tmp_path / "model"), real.drop(columns="note")
    drawn = model.sample(3000, seed=0, identifiers=True)
    pd.testing.assert_series_equal(drawn.dtypes, real.dtypes)
    pd.testing.assert_frame_equal(drawn, model.sample(3000, seed=0, identifiers=True))
    pd.testing.assert_frame_equal(drawn[["amount"]], model.sample(3000, seed=0))
    for name, form in FORMS.items():
        ours = drawn[name].dropna().astype(str)
        assert ours.str.fullmatch(form).all(), name
        assert ours.is_unique == (name != "surname")
        assert drawn[name].isna().mean() == pytest.approx(real[name].isna().mean(), abs=0.04)
    with sqlite3.connect(":memory:") as base:
        base.execute("create table t (row_id integer primary key, order_id text unique not null)")
        assert (
            drawn[["row_id", "order_id"]].to_sql("t", base, if_exists="append", index=False) == 3000
        )


def test_a_model_file_is_the_same_whatever_the_identifiers_were(tmp_path):
    """Short values turn up in any file by chance, so two tables with other values are compared."""
    real = customers().drop(columns="note")
    other_digits = str.maketrans("123456789", "234567891")
    other = real.assign(
        row_id=real.row_id[::-1].to_numpy(),
        order_id=real.order_id.str.translate(other_digits),
        session_id=real.session_id.str.translate(other_digits),
        email=real.email.str.translate(other_digits),
        phone=real.phone.str[:5] + real.phone.str[5:].str.translate(other_digits),
        surname=real.surname.str[::-1].str.title(),
        customer_id=real.customer_id.astype(str).str.translate(other_digits).astype(int),
    )
    assert (real != other)[[*FORMS]].mean().min() > 0.7
    for name, frame in (("real", real), ("other", other)):
        with pytest.warns(UserWarning, match="left out"):
            quick_table(frame).save(tmp_path / name)
    assert (tmp_path / "real").read_bytes() == (tmp_path / "other").read_bytes()


def test_a_form_that_runs_out_grows_and_a_dtype_that_does_is_refused():
    frame = pd.DataFrame({"user_id": [f"U{i:02}" for i in range(90)], "x": np.arange(90) % 7})
    with pytest.warns(UserWarning, match="left out"):
        model = quick_table(frame.assign(id=np.arange(90, dtype="int8")))
    drawn = model.sample(120, seed=0, identifiers=True)
    assert drawn.user_id.is_unique
    assert drawn.user_id.str.fullmatch(r"U\d{2,3}").all()
    with pytest.raises(ValueError, match="'id' has no room"):
        model.sample(200, identifiers=True)


@pytest.mark.filterwarnings("default:::triflow")
def test_the_commands_take_rules_and_keep_identifiers_unique_across_pieces(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triflow.cli.commands._CELLS_AT_ONCE", 1)
    customers()[["row_id", "amount"]].assign(cap=100.5 + np.arange(300) % 9).to_csv(
        "t.csv", index=False
    )
    fit = ["fit", "t.csv", "-o", "m", "--steps", "1", "-q", "--rule"]
    assert main([*fit, "amount >= cap"]) == 1
    assert "is broken by" in capsys.readouterr().err
    assert main([*fit, "amount <= cap", "--drop-rule", "all"]) == 0
    assert triflow.load("m").rules == ["amount <= cap"]
    assert main(["sample", "m", "-n", "3000", "--identifiers", "-o", "s.csv"]) == 0
    assert pd.read_csv("s.csv").row_id.tolist() == [*range(1, 3001)]


@pytest.mark.parametrize("library", ["polars", "arrow"])
def test_a_frame_of_another_library_gives_pandas_results(library):
    real = orders().drop(columns=["floor", "heavier"]).astype({"till": "category"})
    real["count"] = real["items"].astype("Int16").mask(real.weight > 1) % 3
    frame = pl.from_pandas(real) if library == "polars" else pa.Table.from_pandas(real)
    model, plain = quick_table(frame), quick_table(real)
    assert model.rules == plain.rules
    assert abs(model.log_prob(frame).mean() - plain.log_prob(real).mean()) < 0.05
    assert pl.from_pandas(model.sample(50, seed=0)).schema == pl.DataFrame(frame).schema
    assert model.impute(frame[:20], ["score"], seed=0).score.notna().all()
    assert len(triflow.diagnose(model, frame, training=frame).residuals) == len(real)


def test_the_report_names_what_gives_samples_away_and_the_rules_that_they_break():
    rng = np.random.default_rng(0)
    a, b = np.sort(rng.random((2, 1500)), 0)
    real = pd.DataFrame({"a": a, "b": b, "<c>": rng.normal(size=1500), "d": rng.normal(size=1500)})
    model = quick_table(real, drop_rules="all")
    page = render_report(model, real.assign(**{"<c>": real["<c>"] + 1.5}), None, "")
    assert re.search(r"fall in AUC</th></tr><tr><td>&lt;c&gt;</td><td>0\.[1-4]", page)
    share = float(re.search(r"<td>b &gt;= a</td><td>([\d.]+)%", page)[1]) / 100
    assert share == pytest.approx(model.sample(20_000, seed=1).eval("b < a").mean(), abs=0.02)
    assert share > 0


def test_the_report_seeks_persons_once_and_keeps_the_users_text_as_text(monkeypatch):
    rng = np.random.default_rng(0)
    low, high = np.sort(rng.random((2, 400)), 0)
    real = pd.DataFrame({"<b>": low, "$x^$": high, "kind": rng.choice(["<i>", "$y_$"], 400)})
    model = quick_table(real[:300], drop_rules="all")
    spy = mock.Mock(wraps=fitting.find_people)
    monkeypatch.setattr(fitting, "find_people", spy)
    monkeypatch.setattr("triflow.diagnostics.samples._STEPS", 2)
    page = render_report(model, real[300:], real[:300], "<u>")
    assert spy.call_count == 1
    assert "<td>`$x^$` &gt;= `&lt;b&gt;`</td>" in page
    assert not re.search("<[biu]>", page)
    marginals = base64.b64decode(re.search(r'base64,([^"]+)', page)[1]).decode()
    assert {"&lt;b&gt;", "$x^$", "&lt;i&gt;", "$y_$"} <= {*re.findall(">([^<]+)</text", marginals)}


def durations(rows=600):
    rng = np.random.default_rng(0)
    minutes = rng.integers(1, 150, rows) * (np.arange(rows) % 4 > 0)
    return pd.DataFrame(
        {
            "wait": pd.to_timedelta(minutes, "min"),
            "late": pd.to_timedelta(rng.choice([-1, 0, 2, 30], rows), "D").as_unit("s"),
            "lap": pd.to_timedelta(rng.integers(0, 900, rows), "ms").as_unit("ns"),
        }
    )


def test_the_summary_gives_a_durations_support_as_durations():
    support = quick_table(durations()).summary.support
    assert re.fullmatch(r"0 seconds to inf by 1 minute; 2\d% at 0 seconds", support.wait)
    assert support.late == "-1 day to 30 days, 4 values"
    assert support.lap == "0 seconds to inf by 0.001 seconds"
    continuous = quick_table(durations()[["lap"]], kinds={"lap": Number(0, 2e6, step=0)})
    assert continuous.summary.support.lap == "0 seconds to 2 seconds"


@pytest.mark.parametrize(("name", "unit"), [("wait", "min"), ("late", "d"), ("lap", "ms")])
def test_the_reports_plots_mark_durations_with_a_unit(name, unit):
    real = durations()[[name]]
    variable = Variable.of(quick_table(real).schema.columns[name], real, real)
    (histogram,) = plot_marginals([variable]).axes
    scatter, _ = plot_pairs([variable, variable]).axes
    expected = real[name] / pd.Timedelta(1, unit.replace("d", "D"))
    np.testing.assert_allclose(scatter.collections[0].get_offsets()[:, 0], expected)
    for axis in histogram.xaxis, scatter.xaxis, scatter.yaxis:
        labels = [label.get_text() for label in axis.get_ticklabels()]
        assert labels == [Formatter.fix_minus(f"{tick:g} {unit}") for tick in axis.get_ticklocs()]
        assert axis.get_view_interval()[1] == pytest.approx(expected.max(), rel=0.25)
