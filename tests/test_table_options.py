"""The options of a table fit have their documented effects, alone and together."""

import numpy as np
import pandas as pd
import pytest
from helpers import quick_table

import triflow
from triflow.supports import Interval
from triflow.tables import Category, Number, Time, read_table
from triflow.training import run

pytestmark = pytest.mark.filterwarnings("ignore:column .* is left out")


@pytest.fixture
def nests():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"nest": np.arange(300) // 3, "mass": rng.normal(size=300)})


@pytest.fixture
def splits(monkeypatch):
    """The rows of each run, as they reach the loop."""
    seen, build = [], run.Feed

    def recording(flow, split, *arguments, **options):
        seen.append(split)
        return build(flow, split, *arguments, **options)

    monkeypatch.setattr(run, "Feed", recording)
    return seen


@pytest.mark.parametrize("by_name", [True, False])
def test_validation_rows_keep_their_contexts_beside_groups(nests, splits, by_name):
    frame = nests if by_name else nests[["mass"]]
    context = pd.DataFrame({"day": np.sqrt(np.arange(300.0))})
    groups = "nest" if by_name else nests.nest[:240]
    validation = frame[240:], context[240:]
    quick_table(frame[:240], context=context[:240], groups=groups, validation=validation)
    held_out = splits[0].validation[:]
    assert held_out.x[:, 0].tolist() == nests.mass[240:].tolist()
    assert (held_out.context[:, 0].diff() > 0).all()
    assert len(splits[0].training) == 240


def test_rows_of_weight_zero_leave_the_other_groups_whole(nests, splits):
    quick_table(nests, groups="nest", weights=(nests.nest % 2).to_numpy(), validation=0.3)
    training, held_out = (
        nests.nest[nests.mass.isin(rows[:].x[:, 0].tolist())] for rows in splits[0][:2]
    )
    assert {*training} | {*held_out} == {*range(1, 100, 2)}
    assert not {*training} & {*held_out}


def test_a_wide_table_gets_sparse_parents_that_include_what_its_rules_read():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.gamma(4, 3, (400, 62)).round(2)).add_prefix("x")
    frame["total"] = frame[["x0", "x30", "x61"]].sum(axis=1).round(2)
    model = quick_table(frame, objective="likelihood")
    assert max(map(len, model.flow.parents)) < 20
    assert model.sample(200, seed=0).eval("total - x0 - x30 - x61").abs().max() < 1e-9


def test_a_declared_step_is_the_grid_and_other_values_are_refused():
    frame = pd.DataFrame({"dose": np.random.default_rng(0).integers(1, 200, 300) * 0.5})
    drawn = quick_table(frame, kinds={"dose": Number(step=0.25)}).sample(2000, seed=0).dose
    assert (drawn % 0.25 == 0).all()
    with pytest.raises(ValueError, match="off its step"):
        quick_table(frame, kinds={"dose": Number(step=2)})


def test_a_declared_tail_changes_how_far_a_table_reaches():
    frame = pd.DataFrame({"loss": np.random.default_rng(0).gamma(3, 100, 1000).round()})
    light, heavy = (
        quick_table(frame, tails={"loss": tail}).conditional("loss").quantile(1 - 1e-6).item()
        for tail in (triflow.Tail("normal"), triflow.Tail("pareto", 2))
    )
    assert heavy > 5 * light


def test_a_declared_date_format_is_used_to_read_a_file(tmp_path):
    (tmp_path / "days.csv").write_text("day,count\n01/02/2024,1\n03/04/2024,2\n")
    frame = read_table(tmp_path / "days.csv", kinds={"day": Time("%d/%m/%Y")})
    assert frame.day.dt.month.tolist() == [2, 4]


def test_a_model_grows_by_a_copy_without_training(nests):
    small = quick_table(nests[["mass"]])
    grown = small.grow(nests[["mass"]].assign(double=2 * nests.mass), steps=1, progress=False)
    drawn = grown.sample(50, seed=0)
    assert drawn.mass.equals(small.sample(50, seed=0).mass)
    assert np.allclose(drawn.double, 2 * drawn.mass)


def test_numeric_categories_take_a_range_and_a_constant_has_a_law():
    sizes = np.random.default_rng(0).choice([2, 4, 6, 8], 300)
    model = quick_table(pd.DataFrame({"size": sizes, "rate": 1.5}), kinds={"size": Category()})
    assert {*model.sample(200, given={"size": Interval(3, 7)}, seed=0)["size"]} == {4, 6}
    with pytest.raises(ValueError, match="size"):
        model.sample(1, given={"size": Interval(4.5, 5.5)})
    assert model.conditional("rate").mean().tolist() == [1.5]


def test_a_declared_centre_follows_its_category():
    rng = np.random.default_rng(0)
    town = rng.integers(3, size=300)
    height = (np.array([10, 500, 2000])[town] + rng.normal(size=300)).round(2)
    frame = pd.DataFrame({"town": np.array([*"abc"])[town], "height": height})
    model = quick_table(frame, rules=["near(height, town)"], drop_rules="all")
    medians = model.sample(600, seed=0).groupby("town").height.median()
    assert medians.tolist() == pytest.approx([10, 500, 2000], abs=0.5)


def test_a_monthly_date_follows_an_earlier_one():
    rng = np.random.default_rng(0)
    start = rng.integers(0, 400, 600).astype("M8[M]")
    months = {"start": start, "end": start + rng.integers(1, 4, 600)}
    model = quick_table(pd.DataFrame({name: at.astype("M8[s]") for name, at in months.items()}))
    drawn = model.sample(500, seed=0)
    assert (drawn.end - drawn.start).dt.days.between(28, 92).mean() > 0.99


def test_a_count_of_days_follows_from_two_dates():
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 400), "D")
    nights = rng.integers(1, 30, 400)
    frame = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(nights, "D")})
    rule = "nights == (end - start) / 1 day"
    drawn = quick_table(frame.assign(nights=nights), rules=[rule]).sample(200, seed=0)
    assert ((drawn.end - drawn.start).dt.days == drawn.nights).all()
