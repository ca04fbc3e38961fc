"""Laws that are learned through a measuring process, against their closed forms."""

import math
import random

import numpy as np
import pytest
import torch
from scipy import stats

import triflow
from triflow.supports import Interval, Periodic, Positive
from triflow.training.process.simulator import Simulator
from triflow.training.process.tracing import Particles, Tracer


def fit(y, observe, steps=800, **options):
    return triflow.fit(y, observe=observe, steps=steps, progress=False, **options)


def blur(x):
    return x + 0.35 * torch.randn_like(x)


def distance(draws, law):
    """The Kolmogorov distance between draws of one column and a law of scipy's."""
    return stats.kstest(draws.flatten(), law.cdf).statistic


def test_a_parabola_is_found_under_noise_of_twice_its_width_with_defaults():
    along, across = torch.randn(2, 25_000)
    x = torch.stack([along, along**2 + 0.15 * across], dim=1)
    flow = triflow.fit(blur(x[:5000]), observe=blur, progress=False)
    entropy = math.log(2 * math.pi * math.e * 0.15)
    assert -flow.log_prob(x[5000:]).mean() - entropy < 0.25  # A fit that ignores the noise has 0.9.
    assert flow.history.auc < 0.55


def test_a_selection_is_undone():
    def survey(x):
        return x[torch.rand(len(x)) < x[:, 0].sigmoid()]

    y = survey(torch.randn(10_000, 1))
    assert distance(y, stats.norm()) > 0.15
    assert distance(fit(y, survey).sample(20_000), stats.norm()) < 0.035


def test_the_terms_of_sums_are_found():
    y = stats.gamma(6).rvs(4000, random_state=0)
    flow = fit(y, lambda x: x.view(-1, 2).sum(1), supports=Positive())
    assert distance(flow.sample(20_000), stats.gamma(3)) < 0.035
    assert flow.dtype == torch.float64


def test_rates_are_found_from_counts_that_a_private_generator_draws():
    rng = np.random.default_rng(0)
    counts = stats.nbinom(3, 0.5).rvs(4000, random_state=1)  # This mixes Poisson's law by a gamma.
    flow = fit(counts, lambda rates: rng.poisson(rates.numpy()), supports=Positive())
    assert distance(flow.sample(20_000), stats.gamma(3)) < 0.04


def test_a_rounded_correlation_is_not_weakened():
    x = torch.randn(4000, 2) @ torch.tensor([[1, 0.8], [0, 0.6]])
    draws = fit(x.round(), torch.round, steps=1200).sample(20_000)
    # Rounding takes 0.065 off the correlation, and spreading the ties would take off 0.1.
    assert abs(draws.T.corrcoef()[0, 1] - x.T.corrcoef()[0, 1]) < 0.035


def test_an_input_of_another_scale_is_found_from_outputs_on_a_curve():
    def simulate(x):
        return torch.cat([x / 100, (x / 100) ** 2], dim=1)

    flow = fit(simulate(300 + 20 * torch.randn(3000, 1)), simulate, features=1)
    assert distance(flow.sample(20_000), stats.norm(300, 20)) < 0.05


def test_columns_that_are_never_seen_stay_at_their_start():
    y = stats.beta(2, 5).rvs(3000, random_state=0)
    supports = [Interval(0, 1), Interval(2, 6), Periodic(0, 24)]
    draws = fit(y, lambda x: x[:, 0], steps=500, features=3, supports=supports).sample(20_000)
    assert distance(draws[:, 0], stats.beta(2, 5)) < 0.04
    assert distance(draws[:, 1], stats.uniform(2, 4)) < 0.03
    assert distance(draws[:, 2], stats.uniform(0, 24)) < 0.03


def test_the_weights_of_the_observations_count():
    y = 1.5 * torch.randn(6000, dtype=torch.float64)
    weights = stats.norm(1, 0.8).pdf(y) / stats.norm(0, 1.5).pdf(y)
    draws = fit(y, blur, weights=weights).sample(20_000)
    assert distance(draws, stats.norm(1, math.sqrt(0.8**2 - 0.35**2))) < 0.04


def _thinned(x):
    return x[torch.rand(len(x)) < 0.5]


@pytest.mark.parametrize(
    ("observe", "multiple", "rows", "has_layout"),
    [
        (lambda x: x, 1, 1, True),
        (lambda x: x.view(-1, 3).sum(1), 3, 3, True),
        (lambda x: x[: len(x) // 2] + x[len(x) // 2 :][: len(x) // 2], 1, 2, True),
        (lambda x: x.sort(0).values, 1, 1, False),
        (lambda x: x.repeat(2, 1), 1, 1, False),
        (_thinned, 1, 1, False),
        (lambda x: _thinned(x[0::2] + x[1::2]), 2, 2, False),
    ],
)
def test_each_output_is_traced_to_the_rows_that_made_it(observe, multiple, rows, has_layout):
    simulator = Simulator(observe, 1, torch.float32, torch.device("cpu"))
    x = torch.rand(2**12, 1)
    assert simulator.row_multiple(x) == multiple
    tracer = Tracer(simulator, multiple, x, torch.Generator().manual_seed(0))
    assert bool(tracer.layout) == has_layout
    _, outputs, sources = tracer.simulate(Particles.evenly_weighted(x, x))
    assert (rows * x[sources].mean(1) - outputs).abs().max() < 0.01


def test_a_process_that_begins_to_drop_rows_is_still_traced():
    simulator = Simulator(lambda x: x[x < 1], 1, torch.float32, torch.device("cpu"))
    x = torch.rand(2**12, 1)
    tracer = Tracer(simulator, 1, x, torch.Generator().manual_seed(0))
    _, outputs, sources = tracer.simulate(Particles.evenly_weighted(2 * x, x))
    assert (2 * x[sources].mean(1) - outputs).abs().max() < 0.01


def test_a_seed_repeats_a_process_that_uses_the_global_generators_and_leaves_them_alone():
    def observe(x):
        x += torch.randn_like(x) + random.random() / 100
        return x.numpy() + np.random.normal(size=x.shape)

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    y = 2 * torch.randn(300)
    before = states()
    first = fit(y, observe, steps=100)
    assert states() == before
    observe(y.clone())
    assert torch.equal(first.log_prob(y[:, None]), fit(y, observe, steps=100).log_prob(y[:, None]))


def test_observations_that_the_process_cannot_give_are_warned_of():
    with pytest.warns(UserWarning, match="does not explain the observations") as caught:
        fit(3 * torch.randn(2000), torch.randn_like, steps=100)
    assert caught[0].filename == __file__


def test_ctrl_c_gives_the_law_so_far():
    large_calls = []

    def observe(x):
        large_calls.append(len(x) > 40_000)
        if sum(large_calls) == 3:
            raise KeyboardInterrupt
        return blur(x)

    with pytest.warns(UserWarning, match="interrupted") as caught:
        flow = fit(5 + torch.randn(500), observe)
    assert caught[0].filename == __file__
    assert flow.history.interrupted
    assert flow.history.rounds == 2
    assert flow.sample(5000).mean() == pytest.approx(5, abs=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observe": lambda x: x[:, 5]}, r"observe raised IndexError.*shape \(\d+, 2\)"),
        ({"observe": lambda x: x[:, :1]}, r"must return shape \(m, 2\).* into \(\d+, 1\)"),
        ({"observe": lambda x: x.sum()}, "must return shape"),
        ({"observe": lambda x: None}, "the result of observe holds None"),
        ({"observe": torch.log}, "observe returned nan"),
        ({"observe": lambda x: x.where(x < 3, math.inf)}, "observe returned inf"),
        ({"observe": lambda x: x[:0]}, "dropped nearly all"),
        ({"observe": "blur"}, "observe must be a function"),
        ({"observe": None, "features": 2}, "features goes with observe"),
        ({"features": 0}, "features"),
        ({"supports": [Positive()]}, "supports must have 2 entries"),
        ({"context": torch.zeros(50, 1)}, "no context"),
        ({"checkpoint": "run"}, "no checkpoint"),
        ({"order": "auto"}, "list the order"),
        ({"schedule": triflow.Stages([7])}, "Stages"),
        ({"x": triflow.Observed(torch.eye(50, 2), noise=1)}, "must be plain"),
    ],
)
def test_bad_input_is_refused_before_training(options, message, monkeypatch):
    monkeypatch.setattr("triflow.training.run.Run.complete", lambda _: pytest.fail("it trained"))
    with pytest.raises((TypeError, ValueError), match=message):
        triflow.fit(**{"x": torch.randn(50, 2), "observe": blur} | options)
