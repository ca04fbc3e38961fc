"""Nothing that identifies a person reaches a sample, a model file or a report."""

import base64
import itertools
import re
import uuid

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table, reloaded

import triflow
from triflow.tables import read_table
from triflow.tables.privacy.people import find_people
from triflow.tables.report.page import render_report
from triflow.training import run

pytestmark = pytest.mark.filterwarnings("ignore:column .* is left out")

RNG = np.random.default_rng(0)
WHO = RNG.integers(40, size=480)
BASE = pd.DataFrame(
    {"diagnosis": RNG.choice(["flu", "gout"], 40)[WHO], "cost": RNG.lognormal(size=480).round(2)}
)
GIVEN = ["Anna", "Omar", "Wei", "Lucas", "Priya", "José", "Emma", "Noah"]
FAMILY = ["Smith", "Müller", "Garcia", "Chen", "Patel"]
DIGITS = [str(number) for number in RNG.integers(2 * 10**9, 10**10, 40)]


def with_check_digit(digits):
    """A card number, by Luhn's formula."""
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[::-2])
    return digits + str(-(doubled + sum(map(int, digits[-2::-2]))) % 10)


PEOPLE = {
    "e-mail": ("x", [f"p{i}@example.org" for i in range(40)]),
    "phone": ("x", [f"({d[:3]}) {d[3:6]}-{d[6:]}" for d in DIGITS]),
    "dotted phone": ("x", [f"{d[:3]}.{d[3:6]}.{d[6:]}" for d in DIGITS]),
    "phone with a zero": ("x", [f"0{d[:4]} {d[4:]}" for d in DIGITS]),
    "account": ("x", [int(d) for d in DIGITS]),
    "iban": ("x", [f"DE8937040044{d}" for d in DIGITS]),
    "name": ("x", [f"{a} {b}" for a, b in itertools.product(GIVEN, FAMILY)]),
    "family name first": ("x", [f"{b}, {a}".upper() for a, b in itertools.product(GIVEN, FAMILY)]),
    "street": ("x", [f"{i + 101} Quince Road" for i in range(40)]),
    "uuid": ("x", [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(40)]),
    "code": ("x", [f"K{d[:6]}" for d in DIGITS]),
    "numbered": ("x", [f"patient {i}" for i in range(100, 140)]),
    "key": ("customerNo", range(700_001, 700_041)),
    "joined key": ("USERID", [float(d[:6]) for d in DIGITS]),
    "card": ("x", [with_check_digit(f"41111{d}") for d in DIGITS]),
    "account as text": ("x", [f"0{d}" if i == 0 else d for i, d in enumerate(DIGITS)]),
    "passport": ("passport_no", range(500, 540)),
    "titled": ("x", [f"Dr Zq{chr(97 + i % 26)}{chr(97 + i // 26)}x" for i in range(40)]),
    "name without a space": ("x", [a + b for a in "王李张刘陈杨黄赵" for b in "伟芳娜敏静"]),
    "unknown surname": (
        "last_name",
        [f"Zq{chr(97 + i % 26)}{chr(97 + i // 26)}x" for i in range(40)],
    ),
}


def everything_given_out(model, frame, folder):
    model.save(folder / "model")
    page = render_report(model, frame, frame, "report")
    pictures = [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page)]
    texts = [text for picture in pictures for text in re.findall(">([^<]+)</text", picture)]
    file = (folder / "model").read_bytes().decode("latin1")
    return "\n".join(
        [model.sample(2000, seed=0).to_csv(), file, re.sub('base64,[^"]+', "", page), *texts]
    )


@pytest.mark.parametrize("case", PEOPLE)
def test_a_column_of_people_is_left_out_however_often_they_come(case, tmp_path):
    name, values = PEOPLE[case]
    BASE.assign(**{name: np.array(values)[WHO]}).to_csv(tmp_path / "data.csv", index=False)
    frame = read_table(tmp_path / "data.csv")
    with pytest.warns(UserWarning, match=f"column '{name}' looks like .* is left out"):
        model = quick_table(frame)
    assert list(model.sample(1)) == ["diagnosis", "cost"]


@pytest.mark.parametrize(
    "cells",
    [
        pd.Series(["a@example.org", "b@example.org"] * 20, name="x", dtype="category"),
        pd.Series(["only@example.org"] * 40, name="x"),
        pd.Series([1, 2, 3, 4] * 10, name="patient_id"),
        pd.Series([4111111111111111] * 40, name="card"),
    ],
    ids=["categorical", "constant", "few keys", "one card"],
)
def test_a_few_people_are_people_too(cells):
    assert list(find_people(cells.to_frame()).reasons) == [cells.name]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("shop_id", [f"S{i:04}" for i in range(40)]),
        ("store", [f"{a} {b}" for a, b in itertools.product(GIVEN, FAMILY)]),
        ("product_name", [f"Widget {d[:3]}" for d in DIGITS]),
        ("ean", [int(f"400{d}") for d in DIGITS]),
        ("phone_seconds", [int(d[:4]) for d in DIGITS]),
        ("account_balance", [int(d) for d in DIGITS]),
        ("number_of_customers", range(40)),
        ("customer_type", ["new", "regular"] * 20),
        ("phone", ["yes", "no"] * 20),
        ("member", [0, 1] * 20),
        ("x", [1_700_000_001 + 86_413 * i for i in range(40)]),
        ("x", [f"{10 * i}.000-{10 * i + 9}.999" for i in range(1, 41)]),
        ("x", ["Green", "Brown", "White", "Black", "Red"] * 8),
        ("city", ["Charlotte", "Austin", "Sydney", "Florence", "Victoria"] * 8),
        ("zip", [d[:5] for d in DIGITS]),
    ],
)
def test_shops_products_and_measurements_stay(name, values):
    assert find_people(BASE.assign(**{name: np.array(values)[WHO]})).reasons == {}


def test_a_column_that_maps_one_to_one_onto_a_key_is_left_out_too():
    words = np.array([f"{a}{b}berry" for a in "bcdfghjk" for b in "aeiou"])
    frame = pd.DataFrame({"email": np.array(PEOPLE["e-mail"][1])[WHO], "fruit": words[WHO]})
    assert find_people(frame).reasons["fruit"] == "another name for 'email'"


def test_long_text_and_a_column_named_index_are_left_out():
    notes = [f"the visitor said that nothing much had changed, part {i}" for i in range(6)]
    frame = BASE.assign(notes=notes + ["none"] * 474, index=7 * np.arange(480))
    assert list(quick_table(frame).sample(1)) == ["diagnosis", "cost"]


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("uuid", r"[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}"),
        ("street", r"\d+ \w+.*"),
        ("name", r"\S+ \S+.*"),
    ],
)
def test_made_up_values_have_the_form_of_the_real_ones(case, pattern):
    real = np.array(PEOPLE[case][1])
    made_up = quick_table(BASE.assign(x=real[WHO])).sample(50, seed=0, identifiers=True).x
    assert made_up.str.fullmatch(pattern).all()
    assert not made_up.isin(real).any()


def test_nothing_of_a_person_is_given_out(tmp_path):
    words = np.array([f"{a}{b}berry" for a in "bcdfghjk" for b in "aeiou"])
    weights = RNG.normal(70, 9, 40).round(5)
    frame = BASE.assign(
        email=np.array(PEOPLE["e-mail"][1])[WHO],
        alias=words[WHO],
        locker=(7919 * WHO + 123_457),
        weight=weights[WHO],
        born=pd.Timestamp("1950-01-01") + pd.to_timedelta(397 * WHO, "D"),
    )
    frame.loc[WHO == 3, "diagnosis"] = "kuru"  # a dozen rows, all one person's
    model = quick_table(frame, 30)
    assert list(model.schema.left_out) == ["email", "alias", "locker"]
    assert "carried along" not in set(model.summary.kind)
    held_out = frame.assign(diagnosis=frame.diagnosis.mask(frame.index == 0, "yaws"))
    given_out = everything_given_out(model, held_out, tmp_path)
    assert "gout" in given_out
    assert not re.search("example.org|berry|kuru|yaws", given_out)
    drawn = model.sample(2000, seed=0)
    assert drawn.weight.isin(weights).mean() < 0.01
    assert drawn.born.isin(frame.born).mean() < 0.02


def test_a_label_that_fixes_a_persons_traits_is_a_key():
    frame = BASE.assign(x=WHO, sex=RNG.choice(["f", "m"], 40)[WHO])
    assert list(find_people(frame).reasons) == ["x"]
    assert not find_people(frame.assign(sex=RNG.permutation(frame.sex))).reasons


def test_a_shop_stays_though_its_manager_and_its_phone_go():
    shop = WHO % 8
    frame = BASE.assign(
        shop=shop, manager=np.array(GIVEN)[shop], shop_phone=np.array(PEOPLE["phone"][1])[shop]
    )
    assert list(find_people(frame).reasons) == ["manager", "shop_phone"]


@pytest.mark.parametrize("kinds", [{}, {"patient": "ignore"}])
def test_one_persons_rows_stay_on_one_side(kinds, monkeypatch):
    sides = []

    class Spy(run.Feed):
        def __init__(self, flow, rows, *completions, **options):
            who, folds = WHO[rows.training.index], rows.folds.of_rows.numpy()
            sides.extend([set(who[folds != k]), set(who[folds == k])] for k in set(folds) - {-1})
            if rows.validation:
                sides.append([set(who), set(WHO[rows.validation.index])])
            super().__init__(flow, rows, *completions, **options)

    monkeypatch.setattr(run, "Feed", Spy)
    frame, quiet = (
        BASE.assign(patient=WHO, doctor_id=RNG.integers(3, size=480)),
        {"steps": 1, "progress": False},
    )
    model = quick_table(frame, kinds=kinds)
    model.train(frame, critics=1, **quiet)
    model.grow(frame.assign(more=RNG.normal(size=480)), validation=0.15, **quiet)
    assert len(sides) >= 5 + 1 + 6
    for training, validation in sides:
        assert training.isdisjoint(validation)
        assert 4 <= len(validation) <= 10


def test_a_declared_key_is_kept_but_carries_nothing_along():
    model = quick_table(BASE.assign(patient=WHO), kinds={"patient": "category"})
    assert set(model.flow.names) == {"diagnosis", "cost", "patient"}


def test_rare_categories_pool_and_score_unseen_ones(tmp_path):
    frame = pd.DataFrame({"x": ["a"] * 88 + ["five"] * 5 + ["four"] * 4 + [*"pqr"]})
    model = reloaded(quick_table(frame), tmp_path)
    assert b"four" not in (tmp_path / "model").read_bytes()
    assert set(model.sample(2000, seed=0).x) == {"a", "five", "(other)"}
    probabilities = model.log_prob(
        pd.DataFrame({"x": ["a", "five", "four", "new", "(other)"]})
    ).exp()
    assert probabilities.tolist() == pytest.approx([0.88, 0.05, 0.07, 0.07, 0.07], abs=0.025)
    assert probabilities[2] == probabilities[3] == probabilities[4]
    with pytest.raises(ValueError, match=r"'fiv' .* rare categories go by the name '\(other\)'"):
        model.sample(1, {"x": "fiv"})
    listed = quick_table(frame.astype("category")).sample(2000, seed=0).x
    assert {*listed} == {*listed.cat.categories} == {"a", "five", "(other)"}
    for declared in (
        quick_table(frame, kinds={"x": "category"}),
        quick_table(frame.astype("category"), kinds={"x": "category"}),
    ):
        assert set(declared.sample(2000, seed=0).x) == set(frame.x)


def test_a_lookup_holds_for_named_categories_and_is_learned_for_the_pool():
    makers = {"a": "A", "b": "A", "c": "B", "d": "B", "p": "A", "q": "B", "r": "B"}
    products = [*"abcd" * 50, *"pqr" * 4]
    model = quick_table(pd.DataFrame({"maker": map(makers.get, products), "product": products}))
    rows = pd.DataFrame(itertools.product("AB", [*"abcd", "(other)"]), columns=["maker", "product"])
    with pytest.warns(UserWarning, match="4 of 10 rows"):
        probabilities = model.log_prob(rows).exp().numpy()
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert (probabilities[[4, 9]] > 0.01).all()
    for given, expected in (
        ({}, probabilities),
        ({"maker": "B"}, probabilities * (rows.maker == "B")),
    ):
        drawn = model.sample(8000, given, seed=0)
        counts = drawn.value_counts().reindex(pd.MultiIndex.from_frame(rows), fill_value=0)
        assert (counts.to_numpy()[expected == 0] == 0).all()
        np.testing.assert_allclose(counts / 8000, expected / expected.sum(), atol=0.02)
    assert triflow.diagnose(model, model.sample(500, seed=1)).passed


def test_spellings_that_look_the_same_are_one_category():
    cells = (
        ["São Paulo"] * 9 + ["Sa\u0303o Paulo", "São\xa0Paulo", " São Paulo"] + ["rio", "Rio"] * 6
    )
    with pytest.warns(UserWarning, match="letter case.*'[Rr]io' and '[Rr]io'"):
        model = quick_table(pd.DataFrame({"city": cells}))
    assert set(model.sample(500, seed=0).city) == {"São Paulo", "rio", "Rio"}
    assert len(model.log_prob(pd.DataFrame({"city": cells[:12]})).unique()) == 1
