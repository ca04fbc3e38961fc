"""The sampler on its own, against weights whose laws and means are known."""

import math

import pytest
import torch
from helpers import seeded
from scipy import stats

from triflow.inference.sampler import (
    LENIENT,
    ROUGH,
    ConditioningError,
    Weights,
    draw_noise,
)
from triflow.inference.sampler.importance import Proposal, log_importance
from triflow.inference.sampler.tempering import temper


def unconstrained(log_weight):
    return Weights(log_weight, torch.zeros(len(log_weight)))


def constraint(violation):
    return Weights(torch.zeros(len(violation)), violation.clamp(min=0))


@pytest.mark.parametrize("width", [2, 40], ids=["importance", "tempering"])
def test_each_condition_gets_its_normal_posterior_and_evidence(width):
    seen, error = torch.tensor([-3.0, 0.5]), 0.05

    def weigh(noise, condition):
        return unconstrained(
            torch.distributions.Normal(noise[:, 0], error).log_prob(seen[condition])
        )

    sample = draw_noise(weigh, 2, width, 1000, seeded())
    variance = 1 + error**2
    for condition, value in enumerate(seen.tolist()):
        posterior = stats.norm(value / variance, error / variance**0.5)
        assert stats.kstest(sample.noise[condition, :, 0], posterior.cdf).statistic < 0.07
        assert stats.kstest(sample.noise[condition, :, 1], "norm").statistic < 0.07
        evidence = stats.norm.logpdf(value, scale=variance**0.5)
        assert sample.log_mean_weight[condition].item() == pytest.approx(evidence, abs=0.25)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_tempering_meets_a_constraint_and_then_a_weight_in_any_units(unit):
    def weigh(noise, _):
        return Weights(3 * noise[:, 1] - 1e5, unit * (6 - noise[:, 0]).clamp(min=0))

    start = torch.randn(1, 4000, 3, generator=seeded(1))
    sample = temper(weigh, torch.arange(1), start, 6, seeded())
    assert stats.kstest(sample.noise[0, :, 0], stats.truncnorm(6, math.inf).cdf).statistic < 0.06
    assert stats.kstest(sample.noise[0, :, 1], stats.norm(3).cdf).statistic < 0.06
    truth = stats.norm.logsf(6) + 4.5 - 1e5
    assert sample.log_mean_weight.item() == pytest.approx(truth, abs=0.6)


def test_broken_rules_are_mended_one_at_a_time():
    sample = draw_noise(lambda z, _: constraint((z < 1.3).sum(1).float()), 1, 8, 200, seeded())
    assert (sample.noise >= 1.3).all()
    assert sample.log_mean_weight.item() == pytest.approx(8 * stats.norm.logsf(1.3), abs=0.5)


def test_a_weight_with_a_spike_has_the_right_mean():
    def weigh(noise, _):
        on_spike = (noise[:, 0] - 0.5).abs() < 2e-3
        return unconstrained(torch.where(on_spike & (noise[:, 1] > 0), math.log(750), 0.0))

    truth = math.log(1 + 749 * 2e-3 * stats.norm.pdf(0.5))
    errors = [
        draw_noise(weigh, 1, 2, 1, seeded(seed), ROUGH).log_mean_weight - truth for seed in range(8)
    ]
    assert torch.cat(errors).square().mean().sqrt() < 0.15


def test_an_impossible_condition_raises_or_leaves_the_others_alone():
    def weigh(noise, condition):
        return constraint(noise[:, 0].square() + 2 * condition - 1)

    with pytest.raises(ConditioningError, match="impossible or too unlikely"):
        draw_noise(weigh, 2, 2, 10, seeded())
    sample = draw_noise(weigh, 2, 2, 10, seeded(), LENIENT)
    assert sample.log_mean_weight.exp().tolist() == pytest.approx([0.6827, 0], abs=0.01)
    assert sample.effective_size[1] == 0


def test_a_weight_that_the_particles_cannot_follow_raises():
    def needle(noise, _):
        return unconstrained(torch.where((noise - 3).norm(dim=1) < 0.1, 0.0, -torch.inf))

    def ragged(noise, _):
        return unconstrained(40 * (1e4 * noise).sin().prod(1))

    for weigh in (needle, ragged):
        with pytest.raises(ConditioningError, match="effective sample size"):
            draw_noise(weigh, 32, 12, 100, seeded())


def test_importance_weights_match_scipy():
    factor = torch.tensor([[[2.0, 0], [1, 0.5]]], dtype=torch.float64)
    centres = torch.tensor([[[3.0, 0], [-1, 2]]], dtype=torch.float64)
    pair = Proposal(centres, torch.tensor([[0.25, 0.75]], dtype=torch.float64), factor)
    noise = pair.draw(torch.randn(1, 50, 2, dtype=torch.float64, generator=seeded()), seeded(1))
    first, second = (
        stats.multivariate_normal(centre, factor[0] @ factor[0].T).pdf(noise[0])
        for centre in centres[0]
    )
    normal = stats.norm.pdf(noise[0]).prod(1)
    expected = normal / (0.1 * normal + 0.9 * (0.25 * first + 0.75 * second))
    weights = log_importance([Proposal.centred(1, 2), pair], [1, 9], noise).exp()
    assert weights[0].numpy() == pytest.approx(expected)
