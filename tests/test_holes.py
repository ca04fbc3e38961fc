"""Which holes of a table are structural, and the flow of its complete values."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table
from scipy.special import expit

ROWS = 1200


def employees(kind):
    """Only those at work have an employer, which is a name, a few codes, a number or a time."""
    rng = np.random.default_rng(0)
    status = rng.choice(["at work", "on leave", "retired"], ROWS)
    rare = [f"shop {number}" for number in rng.integers(0, 150, ROWS)]
    employer = {
        "name": np.where(rng.random(ROWS) < 0.1, rare, rng.choice([*"abc"], ROWS)),
        "code": rng.integers(0, 4, ROWS),
        "number": rng.normal(size=ROWS),
        "time": pd.to_datetime(rng.integers(10**9, 11 * 10**8, ROWS), unit="s"),
    }[kind]
    employer = pd.Series(employer).where(status != "retired")
    return pd.DataFrame({"status": status, "employer": employer})


@pytest.mark.parametrize("first", ["status", "employer"])
@pytest.mark.parametrize("kind", ["name", "code", "number", "time"])
def test_a_hole_stays_where_a_rule_says_that_the_value_does_not_exist(kind, first):
    frame = employees(kind)
    rows = frame[:30].assign(employer=frame.employer.where(frame.index < 0))
    filled = quick_table(frame, order=[first]).impute(rows, seed=0)
    assert filled.employer.isna().equals(rows.status == "retired")


def test_a_key_stays_missing_if_its_lookup_has_the_entry_of_a_missing_key():
    rooms = pd.Series(np.random.default_rng(0).choice([1, 2, 3, np.nan], 400))
    frame = pd.DataFrame({"rooms": rooms, "rent": rooms.map({1: 7, 2: 9, 3: 9}).fillna(0)})
    model = quick_table(frame, order=["rooms"])
    filled = model.impute(pd.DataFrame({"rooms": np.nan, "rent": [0, 7]}), seed=0)
    assert model.rules == ["rent == lookup(rooms)"]
    assert filled.rooms.fillna(-1).tolist() == [-1, 1]


@pytest.mark.parametrize("pattern", ["together", "dropout"])
@pytest.mark.parametrize("first", ["early", "late"])
def test_columns_that_go_missing_together_are_filled(pattern, first):
    rng = np.random.default_rng(0)
    early, late, stay = rng.normal(size=(3, 400))
    late[stay < (0 if pattern == "dropout" else -0.5)] = np.nan
    early[stay < -0.5] = np.nan
    frame = pd.DataFrame({"early": early, "late": late})
    model = quick_table(frame, order=[first])
    assert len(model.rules) == 1
    for name in frame:
        assert model.impute(frame[:40], [name], seed=0)[name].notna().all()


@pytest.mark.parametrize(("grades", "slope"), [(3, 6), (4, 4), (6, 3)])
def test_holes_that_depend_steeply_on_a_grade_are_filled(grades, slope):
    rng = np.random.default_rng(1)
    grade = rng.integers(0, grades, 200 * grades)
    hidden = rng.random(len(grade)) < expit(slope * (grade - (grades - 1) / 2))
    hidden |= grade == grades - 1
    frame = pd.DataFrame({"grade": grade, "x": np.where(hidden, np.nan, rng.normal(grade))})
    assert quick_table(frame).impute(frame[:60], seed=0).x.notna().all()
