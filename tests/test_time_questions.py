"""Ranges and laws of times and durations, against plain samples and the model's own scores."""

import datetime

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table
from scipy import stats

import triflow
from triflow.cli import main
from triflow.supports import Interval

START = pd.Timestamp("2024-01-01")


def stays(rows=400):
    rng = np.random.default_rng(0)
    arrival = START + pd.to_timedelta(rng.integers(0, 60 * 1440, rows), "min")
    day = START + pd.to_timedelta(rng.integers(0, 90, rows), "D")
    return pd.DataFrame(
        {
            "size": rng.normal(size=rows),
            "arrival": arrival,
            "seen": arrival + pd.to_timedelta(rng.gamma(3, 10, rows).round(), "min"),
            "wait": pd.to_timedelta(rng.gamma(3, 100, rows).round(), "s"),
            "booked": day.where(rng.random(rows) < 0.8),
            "until": pd.Series(rng.permutation(day), dtype="datetime64[us]").where(
                rng.random(rows) < 0.8, pd.Timestamp("9999-12-31")
            ),
            "month": rng.choice(pd.date_range(START, periods=30, freq="MS"), rows),
            "called": rng.permutation(arrival.strftime("%H:%M")),
            "paid": pd.DatetimeIndex(rng.permutation(arrival)).tz_localize("Asia/Tokyo"),
        }
    )


@pytest.fixture(scope="module")
def model():
    return quick_table(stays())


@pytest.fixture(scope="module")
def plain(model):
    return model.sample(60_000, seed=1)


def ranks(*samples):
    both = stats.rankdata(pd.concat(samples).to_numpy())
    return both[: len(samples[0])], both[len(samples[0]) :]


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("arrival", "2024-01-16 08:00", "2024-01-16 20:00"),
        ("arrival", pd.Timestamp("2024-01-17 18:00"), pd.Timestamp("2024-01-18 06:00")),
        ("arrival", pd.Timestamp("2024-02-20 12:00"), np.inf),
        ("seen", "2024-02-02", "2024-02-05"),
        ("wait", "8 min", pd.Timedelta(hours=1)),
        ("booked", datetime.date(2024, 1, 5), np.datetime64("2024-01-22")),
        ("until", "2024-02-01", "2024-02-09"),
        ("until", "2024-03-10", np.inf),
        ("month", "2024-03-15", "2024-09-15"),
        ("called", "09:00", "11:30"),
        ("paid", pd.Timestamp("2024-02-01", tz="UTC"), pd.Timestamp("2024-02-03", tz="UTC")),
    ],
)
def test_a_range_of_times_gives_the_plain_rows_that_lie_in_it(model, plain, name, low, high):
    def inside(rows):
        ends = [pd.Timestamp(end) if isinstance(end, datetime.date) else end for end in (low, high)]
        return rows[name] >= ends[0] if high is np.inf else rows[name].between(*ends)

    rows, truth = model.sample(600, {name: Interval(low, high)}, seed=0), plain[inside(plain)]
    assert inside(rows).all()
    for column in {name, "arrival"}:
        assert stats.ks_2samp(*ranks(rows[column], truth[column])).pvalue > 0.001


def test_a_range_of_times_may_be_a_minute_wide_or_lie_far_beyond_the_data(model):
    ranges = {"arrival": ("2024-01-17 23:59", "2024-01-18 00:00"), "wait": ("80 min", "90 min")}
    for name, (low, high) in ranges.items():
        rows = model.sample(300, {name: Interval(low, high)}, seed=0)
        assert rows[name].between(low, high).all()
        assert rows[name].nunique() > 1


@pytest.mark.parametrize("name", ["arrival", "seen", "wait", "booked", "until", "month", "paid"])
def test_the_law_of_a_time_is_that_of_the_plain_rows(model, plain, name):
    law, cells = model.conditional(name), plain[name].dropna()
    points = cells.sort_values().iloc[[len(cells) // 10, len(cells) // 2]]
    shares = [(cells <= point).mean() for point in points]
    assert law.cdf(points).tolist() == pytest.approx(shares, abs=0.02)
    median = law.quantile(0.5)[0]
    assert (cells < median).mean() - 0.02 < 0.5 < (cells <= median).mean() + 0.02
    assert model.conditional(name, seed=1).sample(7).shape == (7, 1)
    cells = cells[cells.dt.year < 9999] if name == "until" else cells
    assert abs(law.mean()[0] - cells.mean()) < 0.05 * cells.std()
    assert law.std()[0] / cells.std() == pytest.approx(1, abs=0.05)


def test_an_open_end_has_a_probability_and_is_no_part_of_a_mean():
    rng, never = np.random.default_rng(0), pd.Timestamp("9999-12-31")
    x = rng.normal(size=3000)
    days = pd.to_timedelta((100 * x + rng.normal(0, 10, 3000)).round(), "D")
    end = pd.Series(START + days, dtype="datetime64[us]")
    frame = pd.DataFrame({"x": x, "end": end.mask(rng.logistic(size=3000) < 2 * x, never)})
    model, given = quick_table(frame, 200, objective="likelihood"), np.array([-1.0, 0.0, 1.5])
    # Among so many rows each has few draws, and the last next to no ordinary one.
    law = model.conditional("end", {"x": np.tile(given, 700)})
    chances = law.sentinel_probabilities()[never].to_numpy().reshape(-1, 3).mean(0)
    assert chances == pytest.approx(stats.logistic.cdf(2 * given), abs=0.04)
    days = (law.mean() - np.datetime64(START)) / np.timedelta64(1, "D")
    assert days == pytest.approx(np.tile(100 * given, 700), abs=12)
    holes = pd.DataFrame({"x": [-1.0, -0.5, 1.5], "end": frame.end[:3].where([False] * 3)})
    assert model.impute(holes, point=True, seed=0).end.dt.year.tolist() == [2023, 2023, 9999]


@pytest.mark.parametrize("name", ["booked", "until", "month"])
def test_the_days_of_a_date_have_their_shares(model, plain, name):
    law, shares = model.conditional(name), plain[name].value_counts(normalize=True)
    assert law.log_prob(shares.index[:3]).exp().tolist() == pytest.approx([*shares[:3]], rel=0.15)
    assert law.log_prob(shares.index[0] + pd.Timedelta(hours=1)).item() == -np.inf
    chances = law.probabilities().iloc[0]
    assert abs(chances.sub(shares, fill_value=0)).max() < 0.008


def test_a_time_that_follows_another_has_its_layers_law(model, plain):
    rows, wait = plain[:300], plain.seen - plain.arrival
    law = model.conditional("seen", rows[["size", "arrival"]])
    scores = model.conditional_log_probs(rows).seen.to_numpy()
    assert law.log_prob(rows.seen).numpy() == pytest.approx(scores, abs=1e-4)
    low, high = law.interval(0.8)
    assert rows.seen.between(low, high).mean() == pytest.approx(0.8, abs=0.07)
    assert abs((law.mean() - rows.arrival).mean() - wait.mean()) < pd.Timedelta(minutes=1)
    assert law.cdf(rows.seen.mask(rows.index == 0)).isnan().tolist()[:2] == [True, False]


def test_midnight_is_possible_although_no_row_has_it(model):
    real = stays()
    assert (real.arrival != real.arrival.dt.normalize()).all()
    midnight = real.arrival.dt.normalize()
    moved = real.assign(arrival=midnight, seen=midnight + (real.seen - real.arrival))
    assert model.log_prob(moved).isfinite().all()


def test_a_time_of_day_comes_as_one(model, plain):
    law = model.conditional("called")
    assert isinstance(law.quantile(0.5)[0], datetime.time)
    assert law.cdf("06:00").item() == pytest.approx((plain.called <= "06:00").mean(), abs=0.01)


def test_the_command_predicts_a_time(model, plain, tmp_path):
    model.save(tmp_path / "model")
    plain[["size", "arrival"]][:5].to_csv(tmp_path / "new.csv", index=False)
    paths = [str(tmp_path / name) for name in ("model", "new.csv", "out.csv")]
    assert main(["predict", *paths[:2], "--column", "seen", "-o", paths[2]]) == 0
    predicted = pd.read_csv(paths[2], parse_dates=["arrival", "seen_q0.5"])
    assert (predicted["seen_q0.5"] - predicted.arrival).dt.seconds.between(900, 2700).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"arrival": Interval("2024-02-01", "2024-01-01")}, "low end before its high end"),
        ({"arrival": Interval(0, 5)}, "must hold times, not numbers"),
        ({"arrival": Interval("soon", np.inf)}, "'soon'"),
        ({"booked": Interval("2024-01-09 10:00", "2024-01-09 11:00")}, "outside its support"),
        ({"wait": Interval(0, 60)}, "need a unit"),
        ({"size": Interval("2024-01-01", np.inf)}, "must be numbers"),
        ({"size": pd.Interval(0, 1)}, "triflow.supports.Interval"),
        ({"seen": Interval(-np.inf, "2024-01-10"), "arrival": "2024-02-01"}, "impossible"),
    ],
)
def test_a_bad_range_of_times_is_refused(model, given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.sample(5, given)


def test_a_flow_takes_no_range_of_times():
    times = Interval(START, np.inf)
    with pytest.raises(TypeError, match="must be numbers"):
        triflow.TriangularFlow(1, supports=times)
    with pytest.raises(TypeError, match="must be numbers"):
        triflow.TriangularFlow(1).sample(1, given={0: times})


def test_predict_gives_the_probability_of_an_open_end_and_the_mean_of_the_others(model, tmp_path):
    model.save(tmp_path / "model")
    stays()[:3].drop(columns="until").to_parquet(tmp_path / "rows.parquet")
    files = [str(tmp_path / name) for name in ("model", "rows.parquet", "out.csv")]
    assert main(["predict", *files[:2], "--column", "until", "-o", files[2]]) == 0
    predicted = pd.read_csv(files[2])
    assert predicted["until_p_9999-12-31"].between(0.1, 0.3).all()
    assert predicted.until_mean.str.startswith("2024").all()
