"""The committee of critics, and the linear start of mixed columns."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    banana,
    between_checks,
    quick_fit,
    quick_table,
    random_flow,
    reloaded,
    same_state,
    score,
    seeded,
    take_slow_path,
)
from scipy import special
from sklearn.linear_model import LogisticRegression

import triflow
from triflow.rows import RowSource
from triflow.training import Options, feed, split_rows
from triflow.training.committee import Committee


def split_of(x, validation=None, **options):
    return split_rows(RowSource.checked(x, None), validation, Options(**options), seeded())


def test_every_row_trains_and_copies_share_a_fold():
    rows = split_of(np.tile(banana(200), (3, 1)), critics=5)
    assert rows.validation is None
    assert len(rows.training) == 600
    spared, *sizes = (rows.folds.of_rows + 1).bincount().tolist()
    assert spared < 60  # in what seem to be small clusters
    assert sizes == pytest.approx([(600 - spared) / 5] * 5, abs=3)
    assert (rows.folds.of_rows.view(3, -1).diff(dim=0) == 0).all()


@pytest.mark.parametrize(
    ("rows", "options", "count", "held_out"),
    [
        (400, {"validation": 0.25}, 8, 100),
        (400, {"objective": "likelihood"}, 1, 60),
        (400, {"critics": 1}, 1, 60),
        (400, {"schedule": ["batched", "joint"]}, 8, 60),
        (400, {"schedule": triflow.Stages(restart=True)}, 8, 60),
        (400, {"penalty": print}, 1, 60),
        (400, {"penalty": print, "critics": 3}, 3, 60),
        (20_000, {}, 1, 2000),
        (20_000, {"critics": 2}, 2, 0),
    ],
)
def test_rows_are_held_out_where_folds_cannot_stand_in(rows, options, count, held_out):
    split = split_of(banana(rows), **options)
    assert (split.folds.critics, len(split.validation or ())) == (count, held_out)


def test_rows_that_are_all_one_group_are_refused_clearly():
    with pytest.raises(ValueError, match="all rows are in one group"):
        quick_fit(banana(20), groups=np.zeros(20))
    with pytest.raises(ValueError, match="critics"):
        quick_fit(banana(20), critics=0)


def test_a_critic_learns_nothing_from_its_own_fold(monkeypatch):
    train, encode, states = Committee.train, feed.Feed.batch_of, []

    def spoiled(*arguments, **keywords):
        pool = encode(*arguments, **keywords)
        if states:  # the second run
            pool.encoded.points[:, pool.folds == 0] += 3
        return pool

    def noted(self, *arguments):
        train(self, *arguments)
        states.append(self.learner.values.view(5, -1).clone())

    monkeypatch.setattr(feed.Feed, "batch_of", spoiled)
    monkeypatch.setattr(Committee, "train", noted)
    for _ in range(2):
        quick_fit(banana(300), critics=5, callbacks=[lambda _: True])
    assert [torch.equal(*pair) for pair in zip(*states, strict=True)] == [True] + [False] * 4


@pytest.mark.parametrize("slow", [False, True])
def test_a_lone_critic_leaves_out_no_fold_of_a_later_phases_committee(slow, monkeypatch):
    if slow:
        take_slow_path(monkeypatch)
    schedule, states = [triflow.Stages(objective="hybrid"), "batched"], []
    between_checks(monkeypatch, lambda block: states.append(block.game.learners[1].values))
    for critics_later in (1, 5):
        flow, stop = random_flow(2), [lambda _: True]
        options = {"schedule": schedule, "critics": critics_later, "callbacks": stop}
        monkeypatch.setattr(triflow.checks, "draw_seed", lambda _: 0)
        triflow.train(flow, banana(300), validation=banana(50, 1), progress=False, **options)
    assert torch.equal(*states)


def test_a_committee_beats_likelihood_on_few_rows_and_the_history_is_honest():
    def rows(count, seed):
        z = np.random.default_rng(seed).normal(size=(count, 5))
        return np.sin(2 * z[:, 0]) + z[:, 1] * z[:, 2] + 0.3 * z[:, 4], z[:, :4]

    test, (y, context) = rows(5000, 9), rows(150, 0)
    ours, alone = (
        quick_fit(y, None, context=context, objective=objective)
        for objective in ("adversarial", "likelihood")
    )
    assert score(ours, *test) > score(alone, *test) + 0.05
    # It is the score of single critics on rows that they left out, which varies with the folds.
    other_folds = quick_fit(y, None, context=context, seed=1)
    recorded = (ours.history.best_validation + other_folds.history.best_validation) / 2
    assert score(ours, *test) - 0.3 < recorded < score(ours, y, context) - 0.1


def test_a_run_goes_on_exactly_after_critics_and_stages_have_ended(tmp_path):
    x = np.c_[banana(150), np.random.default_rng(1).normal(size=150)]
    options = {"steps": 160, "hidden_features": (8,), "batch_size": 32, "critics": 2}
    for stop in (30, 70, 100, 130, 999):
        until = [lambda progress, stop=stop: progress.step >= stop]
        flow = quick_fit(x, checkpoint=tmp_path / "run", callbacks=until, **options)
    whole = quick_fit(x, **options)
    assert len({stage.steps[-1] for stage in whole.history.stages}) > 1
    assert same_state(flow, whole)


@pytest.fixture(scope="module")
def staff():
    """Among 20 columns of noise, overtime moves the odds of leaving, and the rounded hours."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(["a", "b", "c"], (700, 20))).add_prefix("noise")
    overtime = rng.random(700) < 0.3
    leaves = rng.random(700) < special.expit(1.4 * overtime - 2.2)
    return frame.assign(
        overtime=overtime, leaves=leaves, hours=rng.normal(40 + 2 * overtime, 4).round()
    )


def test_a_weak_effect_is_there_from_the_start_and_is_saved(staff, tmp_path):
    model = reloaded(quick_table(staff), tmp_path)
    drawn = model.sample(20_000, seed=0)
    ours, theirs = (
        (
            LogisticRegression(C=1e6).fit(frame[["overtime"]], frame.leaves).coef_.item(),
            frame.groupby("overtime").hours.mean().diff().iloc[1],
        )
        for frame in (drawn, staff)
    )
    assert ours == pytest.approx(theirs, rel=0.2)
    # Its density is the law of its draws, and the noise costs little.
    assert model.rosenblatt(drawn, seed=0).leaves.std() == pytest.approx(12**-0.5, rel=0.01)
    fresh = drawn.assign(
        **{
            f"noise{k}": drawn[f"noise{k}"].to_numpy()[np.random.default_rng(k).permutation(20_000)]
            for k in range(20)
        }
    )
    noise = model.conditional_log_probs(fresh).filter(like="noise").to_numpy()
    assert noise.mean() > -np.log(3) - 0.015


def test_rows_with_the_same_values_in_another_order_are_no_copies():
    x = np.random.default_rng(0).normal(size=(300, 2))
    folds = split_of(np.r_[x, x[:, ::-1], x], critics=5).folds.of_rows.view(3, -1)
    assert torch.equal(folds[0], folds[2])
    assert (folds[0] == folds[1]).double().mean() < 0.35  # Unrelated rows share one in five.
