"""Which holes of a table are structural, and the flow of its complete values."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table, reloaded, same_state
from scipy.special import expit

import triflow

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


def test_a_rule_that_may_be_an_accident_is_named_in_a_warning():
    frame = employees("number")[:300]
    frame["employer"] = frame.employer.mask(frame.index % 3 == 0)
    with pytest.warns(UserWarning, match=r"pairs\(status, employer\).*drop_rules"):
        quick_table(frame)
    model = quick_table(frame, drop_rules=["pairs(status, employer)"])
    assert model.impute(frame[:20], seed=0).notna().all(axis=None)


@pytest.mark.parametrize(("hidden", "with_key"), [(0, False), (0.3, False), (0, True)])
def test_a_hole_whose_key_is_a_hole_is_structural_as_often_as_in_truth(hidden, with_key):
    rng = np.random.default_rng(0)
    joint, lacks_key = rng.random((2, ROWS)) < [[0.3], [0.4]]
    is_seen = joint & (rng.random(ROWS) >= hidden) & ~(with_key & lacks_key)
    frame = pd.DataFrame({"joint": np.where(joint, "yes", "no"), "income": rng.normal(size=ROWS)})
    frame = frame.mask(np.c_[lacks_key, ~is_seen])
    model = quick_table(frame, rules=["pairs(joint, income)"])
    for rows in model.impute(frame, seed=0), model.complete.sample(4000, seed=0):
        assert rows.income.notna().equals(rows.joint == "yes")
        assert rows.income.notna().mean() == pytest.approx(joint.mean(), abs=0.04)


def regression(rows=600):
    """y = x + z / 2 + noise, and x is hidden mostly where y is large."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, rows))
    whole = pd.DataFrame({"x": x, "z": z, "y": x + z / 2 + noise})
    return whole, whole.assign(x=whole.x.mask(rng.random(rows) < expit(1.5 * whole.y)))


@pytest.fixture(scope="module")
def model():
    return quick_table(regression()[1], 30)


def test_an_early_column_is_filled_from_later_ones_wherever_it_is_hidden(model):
    whole, frame = regression()
    filled = model.impute(frame, seed=0, point=True)[frame.x.isna()]
    # Given z and y, x is normal around (y - z / 2) / 2.
    errors = filled.x - (filled.y - filled.z / 2) / 2
    assert errors.notna().all()
    assert (errors**2).mean() ** 0.5 < 0.2
    complete = model.complete.sample(4000, seed=0)
    assert complete.notna().all(axis=None)
    assert complete.x.mean() == pytest.approx(whole.x.mean(), abs=0.15)
    assert model.sample(4000, seed=0).x.isna().mean() == pytest.approx(0.5, abs=0.06)


def test_a_hidden_category_is_filled_by_its_effect_on_a_later_number():
    rng = np.random.default_rng(0)
    kind = rng.choice([*"abcd"], ROWS)
    y = rng.normal(pd.Series(kind).map({"a": 0, "b": 1, "c": -1, "d": 0}))
    frame = pd.DataFrame({"kind": np.where(rng.random(ROWS) < expit(y), None, kind), "y": y})
    filled = quick_table(frame).impute(frame, seed=0).groupby("kind").y
    assert filled.mean().tolist() == pytest.approx([0, 1, -1, 0], abs=0.2)
    assert (filled.size() / ROWS).tolist() == pytest.approx([0.25] * 4, abs=0.04)


@pytest.mark.parametrize("decimals", [12, 1])
def test_draws_keep_to_a_sharp_line_with_holes_in_both_columns(decimals):
    rng = np.random.default_rng(2)
    x, side = rng.uniform(0, 100, 200), rng.random(200)
    frame = pd.DataFrame({"x": x, "y": 3 * x + rng.normal(size=200)}).round(decimals)
    frame = frame.mask(np.c_[side < 0.25, side > 0.75])
    filled = quick_table(frame, 30).impute(pd.concat([frame] * 3), seed=0)
    errors = (filled.y - 3 * filled.x)[np.tile(frame.isna().any(axis=1), 3)]
    assert errors.std() == pytest.approx(1, abs=0.3)


def test_the_complete_values_keep_a_total_whose_terms_have_holes():
    rng = np.random.default_rng(0)
    a, b = rng.poisson(20, (2, 300))
    whole = pd.DataFrame({"a": a, "b": b, "total": a + b})
    frame = whole.mask(rng.integers(0, 6, (300, 1)) == np.arange(3))
    model = quick_table(frame)
    assert (model.impute(frame, seed=0) == whole).all(axis=None)
    assert model.complete.sample(200, seed=0).eval("total == a + b").all()


def test_the_second_flow_is_saved_grown_and_trained_with_the_first(model, tmp_path):
    _, frame = regression()
    loaded = reloaded(model, tmp_path)
    assert loaded.impute(frame[:20], seed=0).equals(model.impute(frame[:20], seed=0))
    assert same_state(reloaded(model.complete, tmp_path).flow, model.complete.flow)

    wider = frame.assign(w=(frame.y > 0).mask(frame.index % 4 == 0))
    grown = loaded.grow(wider, steps=1, progress=False)
    assert grown.complete.sample(50, seed=0).notna().all(axis=None)
    for first, second in (loaded, grown), (loaded.complete, grown.complete):
        assert same_state(first.flow.layers, second.flow.marginal(3).layers)

    history = loaded.train(frame, steps=5, progress=False)
    assert history is loaded.history
    assert [stage.steps[-1] for stage in loaded.complete.history.stages] == [5, 5, 5]


def test_a_fit_that_was_stopped_in_either_flow_resumes_to_the_same_model(model, tmp_path):
    _, frame = regression()
    for is_complete in False, True:
        stop = [lambda progress, now=is_complete: progress.flow.types[0].has_density == now]
        stopped = quick_table(frame, 30, checkpoint=tmp_path / "run", callbacks=stop)
        assert stopped.history.interrupted
        assert (stopped.complete is not stopped) == is_complete
    resumed = quick_table(frame, 30, checkpoint=tmp_path / "run")
    assert same_state(resumed.flow, model.flow)
    assert same_state(resumed.complete.flow, model.complete.flow)


def test_one_flow_serves_for_a_few_holes_and_for_observed_rows(tmp_path):
    whole, frame = regression(200)
    few = quick_table(whole.assign(x=whole.x.mask(whole.index < 5)))
    assert few.complete is few
    only = reloaded(quick_table(triflow.Observed(frame)), tmp_path)
    assert only.complete is only
    only.train(frame, steps=1, progress=False)
    assert only.sample(200, seed=0).notna().all(axis=None)


def test_guesses_do_not_make_a_rare_value_look_common():
    rng = np.random.default_rng(0)
    size = rng.normal(size=400)
    claim = np.where(size > 0, np.exp(size), 0)
    claim[(size > 1) & (size < size.max())] = np.nan
    (_, column) = quick_table(pd.DataFrame({"size": size, "claim": claim})).complete.flow.types
    assert str(np.nanmax(claim))[:10] not in str(column.to_config())
    assert column.heaps == [0]


def test_a_long_table_with_holes_in_many_columns_keeps_its_clusters():
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(8, 6))
    whole = pd.DataFrame(rng.normal(centres[rng.integers(8, size=2400)], 0.3)).round(1)
    frame = whole.mask(rng.random(whole.shape) < 0.3)
    model = quick_table(triflow.Observed(frame), 200, objective="likelihood")
    errors = (model.impute(frame[:200], seed=0) - whole[:200]).to_numpy()[frame[:200].isna()]
    # Two draws from one cluster differ by 0.29 in the median, and two from any by 2.9.
    assert np.median(abs(errors)) < 0.45
