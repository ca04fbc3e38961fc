"""A new conditional flow in a loop of the user's own, as the head of an encoder."""

import copy

import pytest
import torch
from helpers import quick_fit, seeded
from torch import nn

import triflow
from triflow import TriangularFlow


def noisy_sums(rows, seed):
    """Ten inputs, and two columns that are sums of them plus normal noise of deviation 0.3."""
    inputs, noise = torch.randn(rows, 12, generator=seeded(seed)).split([10, 2], dim=1)
    return inputs, inputs.unflatten(1, (2, 5)).sum(2) / 5**0.5 + 0.3 * noise


def adam_loop(parameters, log_prob, steps, rate=3e-3):
    adam = torch.optim.Adam(parameters, lr=rate)
    for _ in range(steps):
        adam.zero_grad()
        (-log_prob().mean()).backward()
        adam.step()


def wave_weights(flow):
    networks = flow.layers.networks
    return networks.weights[0].where(networks.sizes == 0, 0)


def test_a_head_on_an_encoder_comes_near_the_true_law():
    torch.manual_seed(0)
    encoder, flow = nn.Linear(10, 16), TriangularFlow(2, 16)
    (inputs, x), (new_inputs, new_x) = noisy_sums(800, 1), noisy_sums(2000, 2)
    adam_loop([*encoder.parameters(), *flow.parameters()], lambda: flow(x, encoder(inputs)), 30)
    truth = -2 * torch.distributions.Normal(0, 0.3).entropy()
    assert flow(new_x, encoder(new_inputs)).mean() > truth - 0.4  # With waves it is over 1 below.


def test_waves_wait_for_train_unless_the_flow_has_no_context():
    inputs, x = noisy_sums(100, 1)
    head, plain = TriangularFlow(2, 10), TriangularFlow(2)
    adam_loop([*head.parameters(), *plain.parameters()], lambda: head(x, inputs) + plain(x), 3)
    assert wave_weights(plain).any()
    assert not wave_weights(head).any()

    resumed = TriangularFlow(2, 10)
    resumed.load_state_dict(head.state_dict())
    adam_loop(resumed.parameters(), lambda: resumed(x, inputs), 1)
    assert not wave_weights(resumed).any()

    triflow.train(head, x, inputs, steps=1, progress=False)
    adam_loop(head.parameters(), lambda: head(x, inputs), 1)
    assert wave_weights(head).any()


@pytest.mark.parametrize("parents", [None, {1: [0], 2: [1]}])
def test_a_state_that_has_learned_from_waves_loads_within_a_larger_module(parents):
    inputs, x = torch.randn(300, 4, generator=seeded()).cumsum(1).sin().split([1, 3], dim=1)
    fitted = quick_fit(x, 50, context=inputs, parents=parents, objective="likelihood")
    assert wave_weights(fitted).any()
    model = nn.Sequential(TriangularFlow(3, 1, parents=parents))
    model.load_state_dict(nn.Sequential(fitted).state_dict())
    assert model[0](x, inputs).equal(fitted(x, inputs))


def test_waves_that_are_asked_for_learn_at_once():
    (inputs, x), flow = noisy_sums(100, 1), TriangularFlow(2, 10, frequencies=3)
    adam_loop(flow.parameters(), lambda: flow(x, inputs), 3)
    assert wave_weights(flow).any()


def test_calibration_without_the_context_fits_the_margins_and_leaves_the_context_alone():
    (inputs, x), flow = noisy_sums(2000, 1), TriangularFlow(2, 10)
    flow.calibrate(500 + 40 * x)
    truth = -2 * torch.distributions.Normal(0, 40 * (1 + 0.3**2) ** 0.5).entropy()
    assert flow(500 + 40 * x, inputs).mean().item() == pytest.approx(truth.item(), abs=0.1)
    _, features = flow.coordinates.of_context(inputs)
    assert features.equal(TriangularFlow(2, 10).coordinates.of_context(inputs)[1])


def test_a_head_soon_hears_a_weak_context():
    torch.manual_seed(0)
    flow, (inputs, x) = TriangularFlow(2, 10), noisy_sums(2000, 1)
    context = 0.05 * inputs  # An untrained encoder's outputs are about this small.
    adam_loop(flow.parameters(), lambda: flow(x, context), 40, rate=1e-3)
    ignoring_it = -2 * torch.distributions.Normal(0, (1 + 0.3**2) ** 0.5).entropy()
    assert flow(x, context).mean() > ignoring_it + 0.3  # Plain starting weights gain 0.1.


def test_undoing_the_gain_restores_untrained_networks_and_changes_no_density():
    (inputs, x), flow = noisy_sums(100, 1), TriangularFlow(2, 10, seed=0)
    networks = flow.layers.networks
    plain = copy.deepcopy(networks)
    plain.reset(seeded(0))
    adam_loop(flow.parameters(), lambda: flow.conditional_log_probs(x, inputs)[:, 0], 3)
    before = flow(x, inputs)
    networks.set_amplified(False)
    assert flow(x, inputs).equal(before)
    for weight, plain_weight in zip(networks.weights, plain.weights, strict=True):
        assert weight[1].equal(plain_weight[1])


def test_a_calibrated_context_is_not_amplified():
    (inputs, x), flow = noisy_sums(100, 1), TriangularFlow(2, 10)
    flow.calibrate(x)
    assert flow.layers.networks.is_amplified
    flow.calibrate(x, inputs)
    assert not flow.layers.networks.is_amplified
    assert not quick_fit(x, 1, context=inputs).layers.networks.is_amplified
