"""The game on whole rows."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import banana, between_checks, quick_fit, quick_table, random_flow, same_state, score
from torch import nn

import triflow
from triflow import Joint, Stages, adversarial
from triflow.theory import HolderPenalty

TRAIN, VALID = banana(3000), banana(1000, seed=1)
SMALL = {"hidden_features": (16, 16), "frequencies": 0, "validation": VALID}


class Undecided(nn.Linear):
    def forward(self, rows):
        return 0 * super().forward(rows)


@pytest.mark.parametrize(
    "schedule", ["joint", Joint(loss="non-saturating"), Joint("pair"), Joint("mlp")], ids=repr
)
def test_each_discriminator_teaches_the_generator(schedule):
    flow = quick_fit(TRAIN, schedule=schedule, steps=300, batch_size=128, validation=VALID)
    start = sum(stage.validation[0] for stage in flow.history.stages)
    assert score(flow, VALID) > start + 0.4  # the truth is 0.8 above the start


def test_the_generator_stands_still_when_the_discriminator_is_one_half(monkeypatch):
    seen = []
    between_checks(monkeypatch, lambda block: seen.append(block.generator.values.clone()))
    triflow.train(random_flow(2), TRAIN, schedule=Joint(Undecided(2, 1)), steps=40, progress=False)
    assert torch.equal(seen[0], seen[-1])


def test_a_users_network_sees_the_context_and_is_trained_in_place():
    network, state = adversarial.mlp(2, seed=0), torch.get_rng_state()
    before = copy.deepcopy(network)
    flow = quick_fit(TRAIN[:, 1], context=TRAIN[:, 0], schedule=Joint(network), steps=20)
    assert not same_state(network, before)
    again = quick_fit(TRAIN[:, 1], context=TRAIN[:, 0], schedule=Joint(before), steps=20)
    assert same_state(network, before)
    assert same_state(flow, again)
    assert torch.equal(state, torch.get_rng_state())


def test_a_polish_follows_the_stages_and_keeps_one_best_state_for_all():
    staged = quick_fit(TRAIN, steps=40, **SMALL)
    polished = quick_fit(TRAIN, steps=40, schedule=["batched", "joint"], **SMALL)
    first, second = polished.history.stages
    assert first.steps[-1] > staged.history.stages[0].steps[-1]
    assert first.steps[-1] - first.best_step == second.steps[-1] - second.best_step
    assert score(polished, VALID) == pytest.approx(polished.history.best_validation, abs=1e-4)
    assert score(polished, VALID) > score(staged, VALID)


def test_the_hybrid_joint_game_adds_the_likelihood():
    """The discriminator says nothing, so the whole gain is the likelihood's."""
    schedule = Joint(Undecided(2, 1), generator_pace=0.5)
    flow = quick_fit(TRAIN, 80, schedule=schedule, objective="hybrid", batch_size=64, **SMALL)
    assert score(flow, VALID) > sum(stage.validation[0] for stage in flow.history.stages) + 0.4


@pytest.mark.parametrize(
    "options", [{"schedule": "sequential"}, {"schedule": Stages([1])}, {"critics": 2}], ids=str
)
def test_a_penalty_gets_the_whole_flow_under_any_schedule(options):
    """It asks that the second column be 1 where the first is 0. In the data it is about 0."""

    def off_target(flow, _):
        return -3 * flow.conditional_log_probs(torch.tensor([0.0, 1.0]))[1]

    flow = quick_fit(TRAIN, 60, penalty=off_target, batch_size=64, **SMALL, **options)
    assert flow.conditional(1, {0: 0.0}).quantile(0.5).item() == pytest.approx(1, abs=0.15)
    assert flow.conditional(0).quantile(0.5).item() == pytest.approx(0, abs=0.15)


def test_a_table_takes_a_penalty_that_needs_no_draws():
    def against_first_category(flow, _):
        return 5 * flow.log_prob(torch.zeros(1)).exp()

    frame = pd.DataFrame({"kind": ["a", "b"] * 100})
    model = quick_table(frame, 60, objective="likelihood", penalty=against_first_category)
    # The best p minimises 5 p - log(p (1 - p)) / 2.
    probability = model.flow.log_prob(torch.zeros(1)).exp().item()
    assert probability == pytest.approx((6 - 26**0.5) / 10, abs=0.02)


def test_a_flow_grows_by_the_joint_game():
    first = quick_fit(TRAIN[:, 0], 5)
    grown = triflow.grow(first, TRAIN, schedule="joint", steps=80, progress=False)
    assert torch.equal(grown.conditional_log_probs(VALID)[:, 0], first(VALID[:, :1]))
    (record,) = grown.history.stages
    assert record.best_validation > record.validation[0] + 0.05


def test_the_coupled_discriminator_follows_its_generator_but_passes_it_no_gradient():
    flow, x = random_flow(2), torch.randn(10, 2, requires_grad=True)
    discriminator = adversarial.CoupledDiscriminator(flow)
    assert not discriminator(x).any()
    with torch.no_grad():
        flow.layers.networks.biases[-1] += 0.1
    logits = discriminator(x)
    torch.testing.assert_close(logits, discriminator.critic(x) - flow(x))
    logits.sum().backward()
    assert x.grad.any()
    assert all(parameter.grad is None for parameter in flow.parameters())
    assert not set(discriminator.parameters()) & set(flow.parameters())


def test_losses_have_the_papers_factor():
    real, fake = torch.tensor([0.9, 0.6]).logit(), torch.tensor([0.2]).logit()
    expected = (np.log([0.9, 0.6]).mean() + math.log(0.8)) / 2
    assert adversarial.empirical_loss(real, fake) == pytest.approx(expected)
    assert adversarial.minimax_loss(fake) == pytest.approx(math.log(0.8) / 2)
    assert adversarial.non_saturating_loss(fake) == pytest.approx(-math.log(0.2) / 2)


BAD_OPTIONS = [
    (lambda: {"schedule": Joint("cnn")}, "discriminator, if no module, must be one of"),
    (lambda: {"schedule": Joint(loss="hinge")}, "loss must be one of"),
    (lambda: {"schedule": Joint(nn.Linear(2, 3))}, "one logit a row"),
    (lambda: {"schedule": Joint(nn.Identity())}, "no parameters"),
    (lambda: {"schedule": []}, "schedule, if no Stages or Joint, must be one of"),
    (lambda: {"schedule": "joint", "objective": "likelihood"}, "joint game is adversarial"),
    (lambda: {"schedule": Stages(prefixes="generated", objective="likelihood")}, "real prefixes"),
    (lambda: {"penalty": 0.1}, "penalty must be a function"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS, ids=[row[1] for row in BAD_OPTIONS])
def test_errors_name_the_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quick_fit(TRAIN, **options())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["coupled", "pair", "mlp"])
def test_a_penalised_game_on_a_gpu(kind):
    x = torch.rand(2000, 2, device="cuda").sqrt()
    flow = quick_fit(x, steps=60, bound=9, schedule=Joint(kind), penalty=HolderPenalty(1e-4))
    assert flow.sample(1).is_cuda
    assert score(flow, x) > 0.01  # the start, which is uniform, scores 0
