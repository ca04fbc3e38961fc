"""Long integers, Arrow types, zones and dates come back as they went in."""

import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dateutil import tz
from helpers import quick_table, reloaded

from triflow.tables import Time, read_table

RNG = np.random.default_rng(0)
N = 200
SECONDS = np.r_[0, RNG.integers(0, 400 * 86_400, N - 1)]
TIMES = pd.Series(pd.Timestamp("2023-05-17 00:54") + pd.to_timedelta(SECONDS, "s")).dt.as_unit("us")
DAYS = TIMES.dt.normalize()
MISSING = np.arange(N) % 10 == 9


def round_trip(cells, folder, **options):
    """Samples of the saved model, once all that must hold of any column has been checked."""
    frame = pd.DataFrame({"x": cells, "y": RNG.normal(size=N)})
    model = reloaded(quick_table(frame, **options), folder)
    drawn = model.sample(3000, seed=0)
    assert drawn.x.dtype == model.sample(0).x.dtype == frame.x.dtype
    assert model.log_prob(frame).isfinite().all()
    assert model.log_prob(drawn).isfinite().all()
    assert drawn.x.isna().mean() == pytest.approx(frame.x.isna().mean(), abs=0.03)
    assert model.sample(1, {"x": frame.x[1]}).x[0] == frame.x[1]
    filled = model.impute(frame[:10], seed=0).x
    assert filled.dtype == frame.x.dtype
    assert filled.notna().all()
    assert filled[:9].tolist() == frame.x[:9].tolist()
    return drawn.x.dropna()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (RNG.integers(200, 256, N), pa.uint8()),
        (RNG.integers(2**60, 2**61, N), pa.int64()),
        (RNG.normal(size=N).round(2), pa.float32()),
        (RNG.choice([*"abc"], N), pa.string()),
        (RNG.choice([*"abc"], N), pa.large_string()),
        (RNG.choice([*"abc"], N), pa.dictionary(pa.int8(), pa.string())),
        (RNG.random(N) < 0.5, pa.bool_()),
        ([Decimal(int(v)) / 100 for v in RNG.integers(1, 1000, N)], pa.decimal128(3, 2)),
        ([Decimal(int(v)) * 10**5 + 1 for v in RNG.integers(2**62, size=N)], pa.decimal128(38, 0)),
        (SECONDS, pa.duration("s")),
        (TIMES, pa.timestamp("ms", "+02:00")),
        (TIMES, pa.timestamp("ns")),
        (DAYS.dt.date, pa.date32()),
        (TIMES.dt.time, pa.time64("us")),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_arrow_types(values, kind, tmp_path):
    array = pa.array(values, mask=MISSING).cast(kind)
    cells = pd.Series(pd.arrays.ArrowExtensionArray(array))
    drawn = round_trip(cells, tmp_path)
    if not pa.types.is_dictionary(kind):
        assert cells.min() <= drawn.sort_values().iloc[len(drawn) // 2] <= cells.max()
    if pa.types.is_floating(kind):
        np.testing.assert_allclose(drawn.to_numpy(float), drawn.to_numpy(float).round(2), atol=1e-6)


@pytest.mark.parametrize(
    ("values", "dtype", "step"),
    [
        ([2**60 + 7 * int(k) for k in RNG.integers(5000, size=N)], "int64", 7),
        ([2**64 - 1 - 3 * int(k) for k in RNG.integers(5000, size=N)], "uint64", 3),
        ([int(k) for k in RNG.integers(-(2**63), 2**63 - 1, N)], "Int64", 1),
        ([10**30 + 11 * int(k) for k in RNG.integers(10**18, size=N)], object, 11),
    ],
    ids=["int64", "uint64", "whole range", "python"],
)
def test_long_integers_stay_exact(values, dtype, step, tmp_path):
    cells = pd.Series(values, dtype=dtype)
    drawn = [*map(int, round_trip(cells.mask(MISSING) if dtype == "Int64" else cells, tmp_path))]
    assert {(value - values[0]) % step for value in drawn} == {0}
    assert 0.3 < np.mean([value % 2 for value in drawn]) < 0.7
    assert np.mean([min(values) <= value <= max(values) for value in drawn]) > 0.9


def test_long_codes_are_not_merged(tmp_path):
    codes = [2**62 + 1, 2**62 + 2, 5]
    assert set(round_trip(RNG.choice(codes, N), tmp_path)) == set(codes)


@pytest.mark.parametrize(
    "zone",
    [tz.gettz("Europe/Paris"), tz.tzutc(), ZoneInfo("Asia/Kolkata"), "-03:30"],
    ids=["dateutil", "utc", "zoneinfo", "offset"],
)
def test_a_zone(zone, tmp_path):
    noon = (DAYS + pd.Timedelta(hours=12)).dt.tz_localize(zone).mask(MISSING)
    assert set(round_trip(noon, tmp_path).dt.hour) == {12}


@pytest.mark.parametrize("write", [pd.Timestamp, str], ids=["objects", "text"])
def test_several_offsets(write, tmp_path):
    offsets = ["-06:00", "+02:00", "+05:45"]
    cells = [write(f"{day:%F} 09:30:00{RNG.choice(offsets)}") for day in DAYS]
    drawn = round_trip(pd.Series(cells, dtype=object), tmp_path)
    assert {str(cell)[11:] for cell in drawn} == {f"09:30:00{offset}" for offset in offsets}


@pytest.mark.parametrize(
    "convert",
    [lambda t: t, lambda t: t.dt.date, lambda t: t.dt.tz_localize("UTC"), lambda t: t.astype(str)],
    ids=["timestamps", "dates", "zoned", "text"],
)
def test_an_open_end_in_9999_keeps_its_day_and_its_share(convert, tmp_path):
    days = DAYS.mask(np.arange(N) % 4 == 1, np.datetime64("9999-12-31", "us"))
    drawn = round_trip(convert(days).mask(MISSING), tmp_path).astype(str).str[:10]
    assert (drawn == "9999-12-31").mean() == pytest.approx(2 / 9, abs=0.03)
    assert drawn[drawn != "9999-12-31"].between("2021", "2027").all()


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("%Y%m%d", "int64"), ("%Y%m%d", float), ("%Y%m%d", "string"), ("%Y%m", "int32")],
)
def test_dates_as_numbers_give_only_real_dates(form, dtype, tmp_path):
    cells = DAYS.dt.strftime(form).mask(np.arange(N) % 7 == 6, "0" * len(f"{DAYS[0]:{form}}"))
    drawn = round_trip(cells.astype(dtype), tmp_path).astype("int64")
    assert (drawn == 0).mean() == pytest.approx(1 / 7, abs=0.03)
    assert (
        pd.to_datetime(drawn[drawn > 0].astype(str), format=form).dt.year.between(2021, 2026).all()
    )


def read_column(cells, folder, **options):
    pd.DataFrame({"x": cells, "y": 1}).to_csv(folder / "data.csv", index=False)
    return read_table(folder / "data.csv", **options).x.reset_index(drop=True)


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("%m/%d/%y", "D"),
        ("%d.%m.%y", "D"),
        ("%d-%b-%y", "D"),
        ("%d%b%Y", "D"),
        ("%B %d, %Y", "D"),
        ("%A, %d %B %Y", "D"),
        ("%Y年%m月%d日", "D"),
        ("%d/%m/%Y, %H:%M", "min"),
        ("%m/%d/%Y %I:%M:%S %p", "s"),
        ("%Y%m%dT%H%M%S", "s"),
        ("%a %b %d %H:%M:%S %Y", "s"),
        ("%Y-%m-%d %H:%M:%S+01", "s"),
        ("%Y-%m-%dT%H:%M:%S.%fZ", "s"),
        ("%a, %d %b %Y %H:%M:%S -0500", "s"),
        ("%a %b %d %H:%M:%S +0000 %Y", "s"),
    ],
)
def test_common_spellings_are_dates_in_files_and_in_frames(form, unit, tmp_path):
    cells = TIMES.dt.strftime(form)
    for written in (cells, cells.str.replace(r"(?<=[ /])0(?=\d[ /,])|^0", "", regex=True)):
        assert read_column(written, tmp_path).dt.tz_localize(None).equals(TIMES.dt.floor(unit))
    drawn = quick_table(cells.to_frame("x")).sample(50, seed=0).x
    assert drawn.tolist() == [f"{datetime.datetime.strptime(cell, form):{form}}" for cell in drawn]


@pytest.mark.parametrize(("first", "last"), [(-70, -25), (2, 8)], ids=["births", "expiries"])
def test_a_century_that_had_to_be_chosen_is_said(first, last, tmp_path):
    year = datetime.date.today().year
    days = pd.Series([datetime.datetime(year + k, 3, 25) for k in range(first, last)])
    with pytest.warns(UserWarning, match=f"read as {year + first} to {year + last - 1}"):
        assert read_column(days.dt.strftime("%m/%d/%y"), tmp_path).tolist() == days.tolist()


def test_a_century_or_an_order_in_doubt_is_refused(tmp_path):
    days = pd.Series([datetime.datetime(year, 3, 25) for year in range(1905, 2000)])
    cells = days.dt.strftime("%d-%b-%y")
    with pytest.raises(ValueError, match=r"century is in doubt.*--last-year"):
        read_column(cells, tmp_path)
    assert read_column(cells, tmp_path, last_year=2000).tolist() == days.tolist()
    model = quick_table(cells.to_frame("x"), kinds={"x": Time(last_year=2000)})
    assert model.log_prob(days.to_frame("x")).equal(model.log_prob(cells.to_frame("x")))
    with pytest.raises(ValueError, match="could be %d-%m-%y or %y-%m-%d"):
        read_column(DAYS.dt.strftime("%y-%m-%d"), tmp_path)


def test_a_date_is_never_dropped_as_an_identifier():
    serials = pd.DataFrame({"date_key": np.arange(45_000, 45_000 + N), "x": np.arange(N) % 7})
    assert list(quick_table(serials).sample(1)) == ["date_key", "x"]
    with pytest.raises(ValueError, match="seems to hold dates"):
        quick_table(DAYS.dt.strftime("%d janv. %Y").to_frame("x"))


def test_imputation_keeps_a_categorical_that_lacks_some_categories():
    sizes = pd.Categorical(RNG.choice([*"SML"], N), [*"SML"], ordered=True)
    rows = pd.DataFrame({"x": pd.Categorical(["M", *[None] * 40], ordered=True)})
    filled = quick_table(pd.DataFrame({"x": sizes})).impute(rows, seed=0).x
    assert (filled.dtype, set(filled)) == (sizes.dtype, {*"SML"})


def test_lists_are_named_as_the_cause():
    with pytest.raises(TypeError, match="'x' holds lists"):
        quick_table(pa.table({"x": [[1, 2]] * 20, "y": [1, 2] * 10}).to_pandas())


@pytest.mark.parametrize("scale", [1e-15, 1, 1e15])
def test_the_summary_has_no_bound_that_the_values_do_not_have(scale):
    model = quick_table(pd.DataFrame({"x": scale * RNG.normal(size=N)}, dtype=float) * 1.000001)
    assert model.summary.support.x.startswith("-inf to inf")


@pytest.mark.parametrize("cap", [97, 99])
def test_a_short_scale_with_a_cap_and_a_slip_keeps_its_grid(cap):
    rng = np.random.default_rng(0)
    marks = np.r_[rng.choice([*range(0, 95, 5), cap], 600), 42, cap - 1]
    model = quick_table(pd.DataFrame({"mark": marks}))
    assert {*model.sample(5000, seed=0).mark} <= {*range(0, 100, 5), cap}
    assert model.log_prob(pd.DataFrame({"mark": marks})).isfinite().all()


def test_a_rounded_copy_has_the_chance_of_all_values_that_round_to_it():
    fine = np.r_[np.random.default_rng(0).integers(100, 400, 600), 99, 402]
    model = quick_table(pd.DataFrame({"fine": fine, "coarse": (fine / 3).round().astype(int)}))
    share = (model.sample(50_000, seed=0).coarse == 80).mean()
    assert model.conditional("coarse").log_prob(80).exp().item() == pytest.approx(share, rel=0.15)
    assert {*model.sample(50, {"coarse": 80}, seed=0).fine} == {239, 240, 241}


def test_unrounded_values_that_many_rows_share_come_back_as_they_are():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"score": np.log(rng.integers(1, 60, 1000)), "x": rng.normal(size=1000)})
    assert quick_table(frame).sample(2000, seed=0).score.isin(frame.score).mean() > 0.98
