"""Panels of visits whose course is known, and the commands for series."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import reloaded

import triflow
from triflow.cli import main


def visits(persons, seed=0):
    """Each visit is the last with a chance of 0.2, and a death always is."""
    rng, rows = np.random.default_rng(seed), []
    for person in range(persons):
        sex, day = (
            rng.choice(["f", "m"]),
            pd.Timestamp("2020-01-01") + pd.Timedelta(rng.integers(300), "D"),
        )
        usual = 70 + 10 * (sex == "m")
        weight, ward = usual + 8 * rng.standard_normal(), rng.choice([*"ABC"])
        while True:
            is_last = rng.random() < 0.2
            has_died = is_last and rng.random() < 0.5
            rows.append((f"P{person + 1000}", day, sex, round(weight, 1), ward, has_died))
            if is_last:
                break
            day += pd.Timedelta(rng.integers(20, 41), "D")
            weight = usual + 0.9 * (weight - usual) + 8 * 0.19**0.5 * rng.standard_normal()
            ward = ward if rng.random() < 0.85 else rng.choice([*"ABC"])
    return pd.DataFrame(rows, columns=["patient", "day", "sex", "weight", "ward", "died"])


@pytest.fixture(scope="module")
def real():
    return visits(600)


@pytest.fixture(scope="module")
def model(real):
    return triflow.fit_series(
        real, time="day", groups="patient", steps=200, critics=1, progress=False
    )


@pytest.fixture(scope="module")
def sample(model):
    return model.sample(2000, seed=0)


def test_new_persons_look_like_the_frame_and_have_made_up_keys(real, sample):
    assert sample.dtypes.equals(real.dtypes)
    assert sample.patient.nunique() == 2000
    assert sample.patient.str.fullmatch(r"P\d+").all()
    assert (sample.groupby("patient").sex.nunique() == 1).all()


def test_courses_have_the_true_starts_steps_gaps_and_ends(real, sample):
    persons = sample.groupby("patient")
    firsts, before = persons.first(), persons.shift().dropna()
    now = sample.loc[before.index]
    assert np.allclose(
        firsts.groupby("sex").weight.agg(["mean", "std"]), [[70, 8], [80, 8]], atol=1.2
    )
    assert now.weight.corr(before.weight) == pytest.approx((0.9 * 64 + 25) / 89, abs=0.025)
    assert (now.ward == before.ward).mean() == pytest.approx(0.9, abs=0.03)
    assert (now.day - before.day).dt.days.agg(["min", "max"]).tolist() == [20, 40]
    assert not before.died.any()
    assert sample.day.max() <= real.day.max()
    assert len(sample) / 2000 == pytest.approx(len(real) / 600, abs=0.3)


def test_no_real_course_is_copied(real, sample):
    def courses(frame):
        weights = frame.groupby("patient").weight.agg(tuple)
        return {course for course in weights if len(course) > 2}

    assert not courses(real) & courses(sample)


def test_the_privacy_rules_count_persons(real, tmp_path):
    frame = real[real.patient < "P1100"].copy()
    longest = frame.patient.value_counts().index[:2]
    frame.loc[frame.patient.isin(longest), "ward"] = "Secret ward"
    frame["email"] = frame.patient + "@example.org"
    with pytest.warns(UserWarning, match="'email' looks like"):
        model = triflow.fit_series(frame, time="day", groups="patient", steps=1, progress=False)
    model.save(tmp_path / "model")
    assert (frame.ward == "Secret ward").sum() > 20
    for secret in (b"Secret", b"example.org", b"P10"):
        assert secret not in (tmp_path / "model").read_bytes()


def test_the_probabilities_of_all_courses_sum_to_one():
    rng = np.random.default_rng(0)
    keys = np.arange(200).repeat(rng.integers(1, 4, 200))
    frame = pd.DataFrame({"key": keys, "ill": rng.random(len(keys)) < 0.3})
    model = triflow.fit_series(frame, groups="key", steps=150, critics=1, progress=False)
    courses = [np.array(states, bool) for k in range(1, 8) for states in np.ndindex(*[2] * k)]
    keys = np.arange(len(courses)).repeat([*map(len, courses)])
    terms = model.log_prob(pd.DataFrame({"key": keys, "ill": np.concatenate(courses)}))
    chances = np.exp(np.bincount(keys, terms))
    assert chances.sum() == pytest.approx(1, abs=1e-3)
    lengths = model.sample(3000, seed=0).groupby("key").size()
    assert (lengths == 1).mean() == pytest.approx(chances[:2].sum(), abs=0.03)
    assert lengths.max() == 3


def test_a_forecast_goes_on_from_each_persons_rows(model):
    history = pd.DataFrame(
        {
            "patient": ["a", "b"],
            "day": pd.Timestamp("2020-06-01"),
            "sex": "f",
            "weight": [60.0, 80.0],
        }
    ).assign(ward="A", died=False)
    paths = model.forecast(history, 3, 300, seed=0)
    nearest = paths[paths.step == 1]
    assert np.allclose(nearest.groupby("patient").weight.mean(), [61, 79], atol=1.2)
    assert (nearest.day - history.day[0]).dt.days.between(20, 40).all()
    assert paths.day.notna().all()


def test_a_panel_is_saved_and_diagnosed(model, real, tmp_path):
    loaded, others = reloaded(model, tmp_path), visits(150, seed=1)
    assert loaded.sample(20, seed=1).equals(model.sample(20, seed=1))
    assert torch.equal(loaded.log_prob(real), model.log_prob(real))
    assert triflow.diagnose(model, others, training=real).passed
    shuffled = others.assign(weight=others.weight.sample(frac=1, random_state=0).to_numpy())
    assert "weight" in triflow.diagnose(model, shuffled).retrain


def test_the_commands_fit_forecast_sample_and_score(real, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real[:300].to_csv("visits.csv", index=False, sep=";", decimal=",", date_format="%d.%m.%Y")

    def run(command):
        return main(command.split())

    assert run("fit visits.csv --time day --groups patient --steps 2 -q -o m.triflow") == 0
    assert (
        run("forecast m.triflow visits.csv --steps 2 -n 9 --quantiles .1 .9 -o q.csv --chart f.svg")
        == 0
    )
    bands = pd.read_csv("q.csv")
    assert [*bands] == ["patient", "quantile", "step", "day", "weight"]
    assert len(bands) == 4 * real[:300].patient.nunique()
    assert "<svg" in (tmp_path / "f.svg").read_text()
    assert run("sample m.triflow -n 7 -o new.csv") == 0
    assert pd.read_csv("new.csv").patient.nunique() == 7
    assert run("score m.triflow new.csv") == run("info m.triflow") == 0
    assert "Constant in a group: sex" in capsys.readouterr().out
    assert run("predict m.triflow visits.csv --column weight") == 1
    assert run("forecast m.triflow visits.csv --steps 2 --chart visits.csv") == 1
    assert "also an input" in capsys.readouterr().err


def test_ten_groups_that_all_start_together_are_enough():
    frame = pd.DataFrame(
        {"firm": np.arange(10).repeat(8), "year": np.tile(np.arange(1935, 1943), 10)}
    )
    frame["value"] = np.random.default_rng(0).normal(size=80)
    model = triflow.fit_series(frame, time="year", groups="firm", steps=2, progress=False)
    assert model.sample(5, seed=0).year.tolist() == frame.year[:40].tolist()
