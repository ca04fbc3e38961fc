"""Rows that are one person's count once, with a key, with ``groups``, or with neither."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick_fit, quick_table, reloaded
from scipy import spatial

import triflow
from triflow.cli import main
from triflow.interop.sklearn import FlowRegressor
from triflow.tables.privacy.people import find_people
from triflow.tables.report.page import render_report
from triflow.training import run

pytestmark = pytest.mark.filterwarnings("ignore:column .* is left out", "ignore:.* rows repeat")
QUIET = {"steps": 1, "progress": False}


def visits(patients=100, visits_each=6, seed=0):
    """Their rows in a random order, and whose each is."""
    rng = np.random.default_rng(seed)
    born = pd.Timestamp("1940-01-01") + pd.to_timedelta(rng.integers(0, 20_000, patients), "D")
    traits = {
        "birth_date": born,
        "sex": rng.choice(["F", "M"], patients),
        "hiv": rng.choice(["neg", "pos"], patients, p=[0.7, 0.3]),
        "height": rng.normal(170, 9, patients).round(1),
        "weight": rng.normal(75, 12, patients),
        "survival": rng.integers(1000, 5000, patients),
    }
    who = rng.permutation(np.repeat(np.arange(patients), visits_each))
    frame = pd.DataFrame(traits).iloc[who].reset_index(drop=True)
    return frame.assign(pulse=rng.normal(70, 9, len(who)).round()), who


def same_partition(first, second):
    return len({*zip(first, second, strict=True)}) == len({*first}) == len({*second})


@pytest.mark.parametrize("named", [True, False], ids=["headings", "no headings"])
@pytest.mark.parametrize(
    ("columns", "patients", "visits_each"),
    [
        (["birth_date", "height"], 100, 6),
        (["birth_date", "height"], 100, 2),
        (["birth_date", "height", "sex", "hiv"], 8, 40),
        (["height", "survival", "sex"], 2000, 3),
        (["weight", "survival"], 300, np.arange(300) % 3 + 1),
    ],
)
def test_persons_are_found_without_a_key(columns, patients, visits_each, named):
    frame, who = visits(patients, visits_each)
    frame = frame[["pulse", *columns]]
    groups = find_people(frame if named else frame.set_axis(range(frame.shape[1]), axis=1)).groups
    assert (pd.Series(groups).groupby(who).nunique() == 1).all()
    assert groups.max() + 1 >= 0.99 * patients


@pytest.mark.parametrize("columns", [["birth_date"], ["survival", "hiv"]])
def test_one_telling_column_is_enough_where_its_heading_says_so(columns):
    frame, who = visits(40)
    assert same_partition(find_people(frame[["pulse", *columns]]).groups, who)


def test_one_frequent_visitor_is_one_person():
    frame, who = visits(400, np.r_[9, np.ones(399, int)])
    assert same_partition(find_people(frame).groups, who)


def test_rows_that_repeat_by_chance_or_by_a_formula_are_nobodys():
    rng = np.random.default_rng(0)
    years, school = rng.integers(1, 40, 3000), rng.integers(8, 20, 3000)
    day = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(0, 200, 3000), "D")
    size = rng.normal(50, 5, 3000)
    frames = [
        {"years": years, "square": years**2, "log": np.log(years), "senior": years > 30},
        {"years": years, "school": school, "product": years * school, "sum": years + school},
        {"years": years, "school": school, "ratio": (years / school + (size > 58) / 50).round(3)},
        {"length": size.round(1), "width": (size + rng.normal(0, 0.3, 3000)).round(1)},
        {"day": day, "rain": rng.gamma(2, 3, 200).round(1)[day.day_of_year - 1]},
        {"a": size * (size > 50), "b": rng.normal(size=3000) * (size > 50)},
    ]
    for columns in frames:
        assert find_people(pd.DataFrame(columns)).groups is None, [*columns]


@pytest.mark.parametrize("how", ["no key", "key", "groups", "labels"])
def test_no_sample_and_no_file_holds_a_person(how, tmp_path):
    frame, who = visits()
    frame["illness"] = np.where(who < 4, "kuru", np.where(who < 8, "yaws", "none"))
    extra = {"key": {"patient_id": who}, "groups": {"x": who}}.get(how, {})
    groups = {"groups": "x", "labels": who}.get(how)
    model = reloaded(quick_table(frame.assign(**extra), 60, groups=groups), tmp_path)
    drawn = model.sample(5000, seed=0)
    assert [*drawn] == [*frame]
    assert not model.rules
    assert {*drawn.illness} == {"none", "(other)"}
    assert drawn.birth_date.isin(frame.birth_date).mean() < 0.02
    assert not drawn.weight.isin(frame.weight).any()
    assert drawn.merge(frame, on=["height", "survival"]).shape[0] < 10

    numbers, others = ["height", "weight", "survival"], visits(2000, 1, seed=1)[0]
    nearest = spatial.KDTree(frame[numbers] / frame[numbers].std()).query
    ours, theirs = (nearest(rows[numbers] / frame[numbers].std())[0] for rows in (drawn, others))
    assert np.median(ours) > 0.85 * np.median(theirs)


def test_the_safe_reading_says_how_to_declare_the_other():
    rng = np.random.default_rng(0)
    places = pd.DataFrame(rng.uniform(0, 50, (40, 2)).round(3), columns=["u", "v"])
    frame = places.loc[np.arange(400) % 40].assign(reading=rng.normal(size=400))
    with pytest.warns(UserWarning, match=r"400 rows repeat 40 .*\['u', 'v'\].*groups=False"):
        assert not quick_table(frame).rules
    assert len(quick_table(frame, groups=False).sample(500, seed=0).merge(places)) > 490


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("product", [f"p{i}" for i in range(40)]),
        ("shop_id", range(100, 140)),
        ("x", [f"{a}{b}ton" for a in "bcdfghjk" for b in "aeiou"]),
    ],
)
def test_named_things_keep_their_lookups_beside_persons(name, labels):
    rng = np.random.default_rng(0)
    sizes = rng.gamma(4, 9, (2, 40)).round(2)
    things = pd.DataFrame({name: labels, "price": sizes[0], "width": sizes[1]})
    frame = visits(200, 4)[0][["birth_date", "height"]]
    frame = frame.join(things.loc[np.arange(800) % 40].reset_index(drop=True))
    drawn = quick_table(frame).sample(1000, seed=0)
    assert len(drawn.merge(things)) == 1000
    assert drawn.birth_date.isin(frame.birth_date).mean() < 0.03


def test_a_cap_an_odd_date_and_a_long_number_of_one_person_are_not_stored(tmp_path):
    frame, who = visits()
    frame = frame[["birth_date", "survival", "pulse"]].assign(share=who * 0.1)
    frame.loc[who == 0, ["birth_date", "survival"]] = pd.Timestamp("1901-02-03"), 77_777
    model = quick_table(frame, groups=who)
    drawn = model.sample(20_000, seed=0)
    assert (drawn.birth_date == "1901-02-03").sum() + (drawn.survival == 77_777).sum() < 3
    assert not model.schema.columns["share"].spellings


def test_a_measurement_that_is_constant_within_a_person_stays():
    frame, who = visits()
    model = quick_table(frame.assign(id=who, locker=500 + who, loan=97 * frame.survival + 10**5))
    assert [*model.schema.left_out] == ["id", "locker"]


@pytest.mark.parametrize("place", ["first", "last", "context", "with a rule"])
def test_a_small_pool_shows_nothing_of_its_persons(place):
    """Whatever their other cells are, the pool's rows look the same."""
    rng = np.random.default_rng(0)
    illness = rng.choice(["none", "asthma", "gout"], 300).astype(object)
    frame = pd.DataFrame({"illness": illness, "a": rng.normal(size=300), "b": rng.normal(size=300)})
    if place == "with a rule":
        frame["ward"] = np.where(illness == "none", "home", rng.choice(["east", "west"], 300))
    frame.loc[:2, ["illness", "a", "b"]] = [
        [f"rare {i}", 2.5 + i / 9, -2.5 - i / 7] for i in range(3)
    ]
    if place == "context":
        model = quick_table(frame[["a", "b"]], 100, context=frame[["illness"]])
        drawn = model.sample(2000, seed=0, context={"illness": "(other)"})
    else:
        model = quick_table(frame, 100, order=["a", "b"] if place == "last" else None)
        model.train(frame, steps=50, progress=False)
        drawn = model.sample(300, {"illness": "(other)"}, seed=0)
        assert model.log_prob(frame).isfinite().all()
    assert abs(drawn.a.mean()) < 0.4
    assert abs(drawn.b.mean()) < 0.4


def test_made_up_keys_join_no_rows():
    frame, who = visits()
    names = np.array([f"Anna {a}{b}son".title() for a in "bcdfghjklmnpqrstvwxz" for b in "aeiou"])
    frame = frame.assign(id=who, email=[f"p{i}@example.org" for i in who], name=names[who])
    drawn = quick_table(frame).sample(3000, seed=0, identifiers=True)
    assert all(drawn[name].is_unique for name in ("id", "email", "name"))


@pytest.fixture
def splits(monkeypatch):
    """For each run, its rows that train and those held out, and the same for each fold."""
    sides = []

    class Spy(run.Feed):
        def __init__(self, flow, rows, *completions, **options):
            index, folds = rows.training.index.numpy(), rows.folds.of_rows.numpy()
            sides.extend((index[folds != k], index[folds == k]) for k in {*folds} - {-1})
            if rows.validation:
                sides.append((index, rows.validation.index.numpy()))
            super().__init__(flow, rows, *completions, **options)

    monkeypatch.setattr(run, "Feed", Spy)
    return sides


def test_groups_stay_on_one_side_of_every_split(splits):
    rng = np.random.default_rng(0)
    who = rng.integers(30, size=300)
    frame = pd.DataFrame(rng.normal(size=(300, 3)), columns=[*"abc"])
    labelled = frame.assign(site=[f"s{number}" for number in who])
    weights = np.arange(300) % 7 > 0
    flow = quick_fit(labelled.drop(columns="c"), 1, groups="site")
    assert flow.names == ("a", "b")
    triflow.train(flow, frame[["a", "b"]], groups=who, critics=1, weights=weights, **QUIET)
    triflow.grow(flow, labelled, groups="site", objective="likelihood", **QUIET)
    model = quick_table(labelled.drop(columns="c"), groups="site")
    model.train(labelled, critics=1, **QUIET)
    assert [*model.grow(labelled, **QUIET).sample(1)] == [*"abc"]
    quick_table(frame, groups=labelled.site, objective="likelihood")
    triflow.bootstrap(lambda flow: 0, frame, refits=1, groups=who, critics=1, **QUIET)
    FlowRegressor(steps=1).fit(frame[["a", "b"]], frame.c, groups=who)
    assert len(splits) > 20
    for training, held_out in splits:
        assert len(held_out)
        assert {*who[training]}.isdisjoint(who[held_out])


def test_a_flow_with_groups_does_not_learn_its_persons_by_heart():
    rng = np.random.default_rng(0)
    persons, fresh = rng.normal(size=(60, 6)), rng.normal(size=(2000, 6))
    who = np.arange(1200) % 60
    x = np.c_[persons[who], rng.normal(size=1200)]
    flow = quick_fit(x, 150, groups=who)
    nearest = spatial.KDTree(persons).query
    drawn = flow.sample(2000)[:, :6]
    assert np.median(nearest(drawn)[0]) > 0.9 * np.median(nearest(fresh)[0])
    assert flow.marginal(6).log_prob(fresh).mean() > -6 * 1.419 - 0.5


@pytest.mark.parametrize(
    ("groups", "cause"),
    [("patient", "'patient', which is not in"), (np.arange(5), "a label for each of the 600 rows")],
)
def test_bad_groups_are_refused(groups, cause):
    frame = visits()[0][["height", "pulse"]]
    for fit in (quick_fit, quick_table):
        with pytest.raises(ValueError, match=cause):
            fit(frame, groups=groups)


def test_held_out_visits_of_training_persons_do_not_excuse_copying():
    """This flow gives only its forty persons, who also have the held-out rows."""
    rng = np.random.default_rng(0)
    persons, who = 100 * rng.normal(size=(40, 1)), np.arange(800) % 40
    x = persons[who] + 0.01 * rng.normal(size=(800, 1))
    flow, frame = Copier(persons), pd.DataFrame({"a": x[:, 0], "who": who})
    assert triflow.diagnose(flow, x[400:], training=x[:400]).copying.p > 0.01
    labelled = triflow.diagnose(flow, x[400:], training=x[:400], groups=(who[400:], who[:400]))
    named = triflow.diagnose(flow, frame[400:], training=frame[:400], groups="who")
    assert labelled.copying == named.copying
    assert named.copying.p < 1e-6


class Copier(triflow.TriangularFlow):
    def __init__(self, persons):
        super().__init__(1, hidden_features=[4])
        self.persons = torch.tensor(persons)
        self.calibrate(persons)

    def sample(self, count, context, generator):
        rows = self.persons[torch.randint(len(self.persons), (count,), generator=generator)]
        return rows + 0.01 * torch.randn(rows.shape, generator=generator)


def test_the_report_counts_reproduced_persons_beside_held_out_ones():
    frame, who = visits(150)
    frame = frame[["birth_date", "sex", "height", "pulse"]]
    training, held_out = frame[who < 100], frame[who >= 100]
    counts = {}
    for groups in (None, False):
        page = render_report(quick_table(training, groups=groups), held_out, training, "", seed=1)
        row = re.search(r"<td>birth_date, sex, height</td><td>(\d+)</td><td>(\d+)<", page)
        counts[groups] = int(row[1]), int(row[2])
        assert "seem to be a training person's" not in page
    assert counts[None] == (0, 0)
    assert counts[False][0] > 0.1 * len(held_out)
    assert counts[False][1] == 0
    page = render_report(quick_table(training), frame, training, "")
    assert "600 seem to be a training person's" in page


@pytest.mark.filterwarnings("default:::triflow")
def test_the_commands_take_groups(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame, who = visits()
    frame[["birth_date", "height", "pulse"]].assign(k=3 * who**2).to_csv("t.csv", index=False)
    fit = ["fit", "t.csv", "--steps", "1", "-q", "-o"]
    assert main([*fit, "found"]) == 0
    assert "--no-groups" in capsys.readouterr().err
    assert main([*fit, "things", "--no-groups"]) == main([*fit, "m", "--groups", "k"]) == 0
    assert not capsys.readouterr().err
    assert "height == lookup(birth_date)" in triflow.load("things").rules
    assert [*triflow.load("m").sample(1)] == ["birth_date", "height", "pulse"]
    assert main(["report", "found", "t.csv", "--training", "t.csv", "--groups", "k"]) == 0
    assert main([*fit, "m", "--groups", "nobody"]) == 1


def test_too_few_persons_are_refused_and_any_column_can_be_the_key():
    with pytest.raises(ValueError, match=r"only 3 persons.*groups=False"):
        quick_table(visits(3, 20)[0])
    model = quick_table(visits()[0], groups="birth_date")
    assert model.sample(200, seed=0, identifiers=True).birth_date.is_unique


def test_repeated_visits_do_not_fail_a_true_model():
    flow, who = triflow.TriangularFlow(3, seed=0), np.arange(1500) % 150
    x = flow.sample(150)[who]
    assert not triflow.diagnose(flow, x).passed
    assert triflow.diagnose(flow, x, groups=who).passed
    frame, who = visits(200)
    assert len(triflow.diagnose(quick_table(frame[who < 120]), frame[who >= 120]).residuals) == 80


@pytest.mark.parametrize("name", ["postcode", "job_title", "store"])
def test_a_place_or_a_job_that_each_person_has_alone_names_no_thing(name):
    frame, who = visits(40)
    labels = np.array([f"{a}{b}ton" for a in "bcdfghjk" for b in "aeiou"])
    frame = frame[["birth_date", "survival", "pulse"]].assign(**{name: labels[who]})
    if name != "store":
        frame = frame.rename(columns={"birth_date": "since", "survival": "salary"})
    assert same_partition(find_people(frame).groups, who)


def test_groups_with_missing_labels_or_too_few_labels_hide_nobody_less():
    frame, who = visits()
    frame = frame[["birth_date", "height", "hiv", "pulse"]].assign(empty=np.nan)
    model = quick_table(frame.assign(patient=who), groups=np.where(who < 20, np.nan, who))
    assert not model.rules
    assert model.sample(3000, seed=0).birth_date.isin(frame.birth_date).mean() < 0.015
    with pytest.raises(ValueError, match="only 4 persons"):
        quick_table(frame[["height", "pulse"]], groups=who % 4)


def test_a_rare_true_shows_nothing_of_its_persons():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"ill": np.arange(300) < 3, "a": rng.normal(size=300)})
    frame.loc[:2, "a"] = [2.6, 2.7, 2.8]
    assert abs(quick_table(frame, 100).sample(500, {"ill": True}, seed=0).a.mean()) < 0.4


def test_a_long_number_that_one_person_repeats_is_not_kept_as_a_code(tmp_path):
    frame, who = visits()
    numbers = np.random.default_rng(0).integers(10**17, 10**18, 100)
    model = quick_table(frame[["sex", "height", "pulse"]].assign(x=numbers[who]))
    model.save(tmp_path / "model")
    assert not any(str(number).encode() in (tmp_path / "model").read_bytes() for number in numbers)
    assert not model.sample(2000, seed=0).isin(numbers).any(axis=None)
