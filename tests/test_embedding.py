"""A user's network for the context, on a task whose law is known."""

import copy

import numpy as np
import pytest
import torch
from helpers import quick_fit, same_state, score, seeded
from torch import nn

import triflow
from triflow.flow.inputs import as_context, without_embedding

BEST = -0.5 * np.log(2 * np.pi * np.e * 0.3**2)


def pictures(n, seed=0):
    """x is normal around twice the mean of a picture's first row."""
    items = torch.randn(n, 1, 4, 4, generator=seeded(seed))
    return 2 * items[:, 0, 0].mean(1, keepdim=True) + 0.3 * torch.randn(
        n, 1, generator=seeded(seed + 9)
    ), items


def network():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.01), nn.Linear(16, 2))


@pytest.fixture(scope="module")
def flow():
    torch.manual_seed(0)
    return quick_fit(pictures(2000)[0], 250, context=pictures(2000)[1], embedding=network())


def test_the_game_trains_the_network_up_to_the_true_law(flow):
    assert score(flow, *pictures(4000, 1)) == pytest.approx(BEST, abs=0.06)
    assert flow.history.best_validation == pytest.approx(BEST, abs=0.12)


def test_every_method_takes_the_items(flow):
    x, items = pictures(300, 1)
    assert (
        flow.sample(5, items[:3]).shape
        == flow.distribution(items[:3]).sample((5,)).shape
        == (5, 3, 1)
    )
    assert flow.sample(5, items[0].numpy(), qmc=True).shape == (5, 1)
    means = flow.conditional(0, context=items).mean()
    assert (means - 2 * items[:, 0, 0].mean(1)).abs().mean() < 0.1
    assert torch.allclose(flow.transform(items)(flow.to_normal(x, items)), x, atol=1e-3)
    assert not triflow.diagnose(flow, x, items).impossible
    wider = triflow.grow(
        flow, torch.cat([x, x**2 + items[:, 0, 1, :1]], 1), items, steps=2, progress=False
    )
    assert torch.equal(wider.conditional_log_probs(x.repeat(1, 2), items)[:, 0], flow(x, items))
    triflow.train(copy.deepcopy(flow), x, items, steps=2, progress=False)
    with pytest.raises(ValueError, match=r"shape \(..., 1, 4, 4\)"):
        flow.sample(1, torch.zeros(3, 16))


def test_a_file_holds_the_networks_weights_and_asks_for_its_code(flow, tmp_path):
    flow.save(tmp_path / "model")
    assert same_state(triflow.load(tmp_path / "model", embedding=network()), flow)
    with pytest.raises(ValueError, match=r"pass embedding=Sequential"):
        triflow.load(tmp_path / "model")
    with pytest.raises(ValueError, match="another cdf or embedding"):
        triflow.load(tmp_path / "model", embedding=nn.Linear(2, 2))


def test_tokens_and_passed_validation_rows_work_and_a_seed_repeats_the_fit():
    tokens = np.random.default_rng(0).integers(5, size=(300, 3))
    x = tokens[:, :1] + np.random.default_rng(1).normal(size=(300, 1))
    start = nn.Sequential(nn.Embedding(5, 2), nn.Dropout(0.2), nn.Flatten())
    state, options = (
        torch.get_rng_state(),
        {"context": tokens[50:], "validation": (x[:50], tokens[:50])},
    )
    flows = [quick_fit(x[50:], 30, embedding=copy.deepcopy(start), **options) for _ in range(2)]
    assert same_state(*flows)
    assert torch.equal(state, torch.get_rng_state())
    assert flows[0].history.best_validation == pytest.approx(
        score(flows[0], x[:50], tokens[:50]), abs=1e-3
    )


def two_columns(n, seed=0):
    """Each column follows another row of the picture, so the network must serve both."""
    x, items = pictures(n, seed)
    noise = 0.3 * torch.randn(n, 1, generator=seeded(seed + 5))
    return torch.cat([x, 2 * items[:, 0, 1].mean(1, keepdim=True) + noise], 1), items


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "sequential"},
        {"schedule": triflow.Stages(prefixes="generated", steps=20)},
        {"critics": 2},
    ],
    ids=["sequential", "joint", "committee"],
)
def test_any_phase_can_follow_the_one_in_which_the_network_learns(options):
    (x, items), states = two_columns(1500), []

    def note(progress):
        in_later_phase = progress.history.stages[0].steps[-1] > progress.step
        if in_later_phase:
            states.append(copy.deepcopy(progress.flow.embedding))

    wide = nn.Sequential(nn.Flatten(), nn.Linear(16, 6))
    flow = quick_fit(x, context=items, embedding=wide, callbacks=[note], **options)
    # Without the pictures, the score would be -2.9.
    assert score(flow, *two_columns(3000, 1)) == pytest.approx(2 * BEST, abs=0.15)
    assert states
    assert all(same_state(state, flow.embedding) for state in states)


def test_a_penalty_can_ask_about_items():
    x, items = pictures(500)
    blank = torch.zeros(1, 4, 4)

    def off_target(flow, _):
        return -3 * flow.log_prob(torch.ones(1), blank)

    flow = quick_fit(x, 60, context=items, embedding=network(), penalty=off_target)
    median = flow.conditional(0, context=blank).quantile(0.5)
    assert median.item() == pytest.approx(1, abs=0.15)  # The data alone say 0.


def test_a_run_with_a_network_goes_on_exactly_from_its_checkpoint(tmp_path):
    (x, items), start = two_columns(200), network()
    options = {"context": items, "steps": 30, "schedule": "sequential", "hidden_features": (8,)}
    whole = quick_fit(x, embedding=copy.deepcopy(start), **options)
    resumed = {"checkpoint": tmp_path / "run", **options}
    for stop in (12, 30, 12, 999):
        until = [lambda progress, stop=stop: progress.step >= stop]
        flow = quick_fit(x, embedding=start, callbacks=until, **resumed)
        start = network()  # The checkpoint has its weights.
    assert same_state(flow, whole)
    with pytest.raises(ValueError, match="other rows"):
        quick_fit(x, embedding=start, **resumed | {"context": items + 1})


def test_a_network_without_weights_only_makes_the_contexts():
    x, items = pictures(2000)
    flow = quick_fit(x, 5, context=items, embedding=nn.Flatten())
    assert score(flow, *pictures(2000, 1)) == pytest.approx(BEST, abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": None}, "an item for each row"),
        ({"context": torch.zeros(7, 16)}, "needs 50 items"),
        ({"context": torch.full((50, 16), np.nan)}, "holds nan"),
        ({"embedding": len}, "torch.nn.Module"),
    ],
)
def test_bad_input_is_refused(options, message):
    x, items = pictures(50)
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(x, **{"context": items, "embedding": network()} | options)


def test_training_on_embeds_each_context_once():
    """The widths agree, so a second pass through the network would raise no error."""
    x, context = torch.randn(2, 200, 2, generator=seeded())
    x = x + 3 * context.square()
    flow = quick_fit(x, 40, context=context, embedding=nn.Linear(2, 2))
    plain = copy.deepcopy(without_embedding(flow))
    options = {"steps": 20, "progress": False}
    triflow.train(plain, x, as_context(flow, context).detach(), **options)
    triflow.train(flow, x, context, **options)
    assert same_state(without_embedding(flow), plain)
