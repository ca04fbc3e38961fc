"""What the generator learns from the finished critics and their guests."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import banana, quick_fit, quick_table, reloaded, score, seeded
from scipy import special, stats

import triflow
from triflow.adversarial import stage_game
from triflow.training import recipe
from triflow.training.last_phase import LastPhase, seating


def spy_on_last_phases(monkeypatch):
    phases, run = [], LastPhase.run

    def spied(phase, records):
        phases.append(phase)
        return run(phase, records)

    monkeypatch.setattr(LastPhase, "run", spied)
    return phases


def last_phase_of(monkeypatch, *arguments, **options):
    phases = spy_on_last_phases(monkeypatch)
    return quick_fit(*arguments, **options), phases[-1]


def waves(rows, seed):
    z = np.random.default_rng(seed).normal(size=(rows, 4))
    return np.sin(2 * z[:, 0]) * z[:, 1] + np.cos(z[:, 2]) + 0.05 * z[:, 3], z[:, :3]


def student_pair(rows, seed=0):
    return stats.multivariate_t([0, 0], [[1, 0.6], [0.6, 1]], df=3, seed=seed).rvs(rows)


def test_the_generator_meets_new_prefixes_and_new_contexts(monkeypatch):
    x, context = banana(200), banana(200, seed=1)
    _, phase = last_phase_of(monkeypatch, x, 16, context=context)
    pool = phase.prefixes.draw(5000, 0).batch
    # A context can be blended with itself, as it is among its own neighbours.
    new = recipe.NEW_PREFIXES * np.array([1, 1 - 1 / recipe.NEIGHBOURS])
    for drawn, real, share in zip(pool[:2], (x, context), new, strict=True):
        is_real = np.isin(np.float32(drawn[:, 0]), np.float32(real[:, 0]))
        assert is_real.mean() == pytest.approx(1 - share, abs=0.03)


def test_the_generator_keeps_most_of_what_a_process_knows(monkeypatch):
    (y, context), test = waves(300, 0), waves(3000, 1)
    flow, phase = last_phase_of(monkeypatch, y, None, context=context)
    assert phase.seating.weights[0, 1 + seating.PROCESS] > 0.5
    monkeypatch.setattr(seating.Seating, "_invite", lambda *_: {})
    assert score(flow, *test) > score(quick_fit(y, None, context=context), *test) + 0.1


def test_a_guest_that_is_too_costly_does_not_sit(monkeypatch):
    y, context = waves(2 * recipe.PROCESS_GUEST.most_rows, 0)
    _, phase = last_phase_of(monkeypatch, y, 20, context=context)
    assert seating.PROCESS not in phase.seating.guests[0]


def test_a_lookups_rare_exceptions_seat_no_guest_and_cost_later_stages_no_trust(monkeypatch):
    rng = np.random.default_rng(0)
    weeks = rng.geometric(0.03, 2000)
    frame = pd.DataFrame({"weeks": weeks, "log": np.log(weeks), "age": rng.normal(size=2000)})
    phases = spy_on_last_phases(monkeypatch)
    model = quick_table(frame, 20, groups=False)
    seats = phases[0].seating
    assert model.flow.names == ("weeks", "log", "age")
    assert not seats.guests[1]
    assert (seats.tabulated(seats.trial).weights > 0.99).double().mean() > 0.95


def test_guests_teach_only_through_the_discriminator(monkeypatch):
    monkeypatch.setenv("TRIFLOW_KERNELS", "off")
    monkeypatch.setattr(stage_game, "discriminator_logit", lambda critic, _: 0 * critic)
    flow, phase = last_phase_of(monkeypatch, student_pair(300), 30)
    assert phase.seating.sits.any()
    assert flow.layers.is_untrained


def test_a_model_file_does_not_grow_with_the_rows_that_a_process_held(tmp_path):
    def size(rows):
        y, context = waves(rows, 0)
        flow = reloaded(quick_fit(y, 60, context=context, hidden_features=[8]), tmp_path)
        return sum(tensor.numel() for tensor in flow.state_dict().values())

    assert size(200) == size(800)


def clayton_pair(rows):
    rng = np.random.default_rng(0)
    ratios = rng.exponential(size=(rows, 2)) / rng.gamma(1 / 1.4, size=(rows, 1))
    return special.ndtri((1 + ratios) ** (-1 / 1.4))


def normal_pair(rows):
    return stats.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], seed=0).rvs(rows)


def low_together(x):
    is_low = x < np.quantile(x, 1e-4, axis=0)
    return is_low.all(1).sum() / is_low[:, 0].sum()


@pytest.mark.parametrize("pair", [student_pair, clayton_pair, normal_pair])
def test_extremes_far_beyond_the_rows_come_together_as_often_as_they_should(pair):
    drawn = quick_fit(pair(2000), None).sample(4_000_000, generator=seeded()).numpy()
    assert low_together(drawn) == pytest.approx(low_together(pair(4_000_000)), abs=0.08)


def test_intervals_from_fifteen_rows_cover_new_ones():
    rng, covered = np.random.default_rng(0), []
    for _ in range(12):
        context = rng.normal(size=(515, 4))
        y = context @ rng.normal(size=(4, 1)) + rng.normal(size=(515, 1))
        chances = quick_fit(y[:15], None, context=context[:15]).rosenblatt(y[15:], context[15:])
        covered.append((abs(chances - 0.5) < 0.45).double().mean())
    assert 0.86 < np.mean(covered) < 0.95


def test_many_rows_get_wider_networks_whose_state_loads_into_a_new_module():
    x = banana(60_000)
    flow = triflow.TriangularFlow(2)
    triflow.train(flow, x, steps=20, progress=False)
    fresh = triflow.TriangularFlow(2)
    assert min(flow.architecture.hidden_features) > max(fresh.architecture.hidden_features)
    fresh.load_state_dict(flow.state_dict())
    assert torch.equal(fresh.log_prob(x[:100]), flow.log_prob(x[:100]))


def test_a_model_that_grows_on_more_rows_keeps_its_widths():
    frame = pd.DataFrame(banana(12_000), columns=["a", "b"]).assign(b=lambda rows: rows.b.round())
    table = quick_table(frame[["a"]].head(100))
    grown = table.grow(frame, steps=2, progress=False)
    assert grown.flow.architecture == table.flow.architecture
    flow = quick_fit(banana(100)[:, :1], 2)
    assert (
        triflow.grow(flow, banana(12_000), steps=2, progress=False).architecture
        == flow.architecture
    )


def test_chosen_widths_are_kept_and_refuse_a_state_of_others():
    flow = quick_fit(banana(60_000), 2, hidden_features=(8, 8, 8))
    assert flow.architecture.hidden_features == (8, 8, 8)
    with pytest.raises(RuntimeError, match="size mismatch"):
        flow.load_state_dict(triflow.TriangularFlow(2).state_dict())
