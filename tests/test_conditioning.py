"""Conditional draws against quadrature of the flow's own density, and Sobol draws."""

import numpy as np
import pytest
import torch
from helpers import banana, quick_fit, random_flow, seeded
from scipy import stats

import triflow
from triflow.supports import Positive, Real

GRID = torch.linspace(-9, 9, 601, dtype=torch.float64)


@pytest.fixture(scope="module")
def flow():
    """x1 = x0^2 + noise, so that x0 has two modes given x1; x2 follows both."""
    x = banana(4000)
    third = 0.8 * x[:, 0] + 0.3 * x[:, 1] + 0.4 * np.random.default_rng(1).normal(size=4000)
    return quick_fit(np.column_stack([x, third]), 300, objective="likelihood").requires_grad_(False)


def distance(sample, grid, density):
    """Kolmogorov's distance from the law with this density."""
    cdf = ((density.cumsum(0) - density / 2) / density.sum()).numpy()
    return stats.kstest(sample.numpy(), lambda x: np.interp(x, grid.numpy(), cdf)).statistic


@pytest.mark.parametrize("deviations", [1, 4])
@pytest.mark.parametrize("column", [0, 1, 2])
def test_draws_match_quadrature(flow, column, deviations):
    plain = flow.sample(20_000, generator=seeded())[:, column]
    value = float(plain.median() + deviations * plain.clamp(-10, 10).std())
    x = flow.sample(4000, given={column: value}, generator=seeded())
    assert (x[:, column] == value).all()
    assert len(x.unique(dim=0)) > 3800

    free = [j for j in range(3) if j != column]
    grids = [[GRID, 4 * GRID + 25, 2 * GRID + 8][j] for j in free]
    rows = torch.full((601, 601, 3), value, dtype=torch.float64)
    rows[..., free] = torch.stack(torch.meshgrid(*grids, indexing="ij"), dim=-1)
    density = flow.log_prob(rows).exp()
    for axis in range(2):
        assert distance(x[:, free[axis]], grids[axis], density.sum(1 - axis)) < 0.045


def test_one_value_a_row_and_imputation_give_uniform_ranks(flow):
    truth = flow.sample(300, generator=seeded(1))
    by_row = flow.sample(300, given={1: truth[:, 1], 2: truth[:, 2]}, generator=seeded())
    holes = truth.clone()
    holes[:, 0] = torch.nan
    rows = truth[:, None].repeat(1, 601, 1)
    rows[..., 0] = GRID
    weights = flow.log_prob(rows).softmax(1)
    for drawn in (by_row, flow.impute(holes, generator=seeded(2))):
        assert torch.equal(drawn[:, 1:], truth[:, 1:])
        ranks = (weights * (drawn[:, :1] > GRID)).sum(1)
        assert stats.kstest(ranks, "uniform").pvalue > 0.005


def test_imputed_rows_of_any_pattern_follow_the_flow(flow):
    x = flow.sample(500, generator=seeded())
    missing = torch.rand(x.shape, generator=seeded(1)) < 0.4
    filled = flow.impute(x.masked_fill(missing, torch.nan), n=2, generator=seeded())
    assert torch.equal(filled[0][~missing], x[~missing])
    assert (filled[0] != filled[1])[missing].float().mean() > 0.95
    assert min(stats.kstest(u, "uniform").pvalue for u in flow.rosenblatt(filled[0]).T) > 0.003


@pytest.mark.parametrize("parents", [None, {0: [2], 1: [0]}], ids=["dense", "sparse"])
def test_leading_columns_are_exact_and_need_no_particles(parents, monkeypatch):
    monkeypatch.setattr("triflow.inference.posterior.draw_noise", None)
    flow = random_flow(3, 1, order=[2, 0, 1], parents=parents)
    context, values = torch.tensor([[-1.0], [2.0]]), torch.tensor([5.0, -1.0])
    x = flow.sample(3000, context, given={2: values}, generator=seeded())
    assert torch.equal(x[..., 2], values.expand(3000, 2))
    u = flow.rosenblatt(x, context).detach()[..., :2].flatten(1)
    assert min(stats.kstest(column, "uniform").pvalue for column in u.T) > 0.003


def test_a_late_column_of_a_long_normal_chain_matches_the_closed_form():
    places = np.arange(12)
    law = stats.multivariate_normal(cov=0.9 ** abs(places[:, None] - places), seed=0)
    flow = quick_fit(law.rvs(20_000), 1, parents={j: [j - 1] for j in range(1, 12)})
    x = flow.sample(1500, given={11: 2.0}, generator=seeded())
    assert np.abs(x.mean(0).numpy() - 2 * law.cov[11]).max() < 0.2


def test_a_seed_repeats_the_draws_and_spares_the_global_state(flow):
    state = torch.get_rng_state()
    for options in ({"given": {2: 1.0}}, {"qmc": True}):
        first, again, other = (flow.sample(5, generator=seeded(s), **options) for s in (0, 0, 1))
        assert torch.equal(first, again)
        assert not torch.equal(first, other)
        assert flow.sample(0, generator=seeded(), **options).shape == (0, 3)
    assert torch.equal(state, torch.get_rng_state())


def test_sobol_points_have_the_same_law_and_a_far_smaller_error(flow):
    def means(**options):
        draws = (flow.sample(1024, generator=seeded(seed), **options) for seed in range(20))
        return torch.stack([x.tanh().mean(0) for x in draws])

    sobol, truth = means(qmc=True), flow.sample(400_000, generator=seeded()).tanh().mean(0)
    assert torch.allclose(sobol.mean(0), truth, atol=0.005)
    assert (sobol.std(0) < means().std(0) / 5).all()
    assert (flow.sample(4, given={0: 1.0}, qmc=True)[:, 0] == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {2: 1.0}}, "columns in given must be at most 1"),
        ({"given": {"wave": 1.0}}, "these columns have no names"),
        ({"given": {1: -1.0}}, r"column 1 of given holds -1.0.*Positive"),
        ({"given": {0: np.nan}}, r"given\[0\] holds nan"),
        ({"given": {0: [1.0, 2.0]}}, "one for each row"),
        ({"given": [1.0]}, "given must map"),
        ({"given": {1: 1.0}, "qmc": True}, "first in order"),
        ({"given": {0: 1.0}, "context": [np.nan]}, "context holds nan"),
    ],
)
def test_a_bad_condition_is_refused(options, message):
    flow = triflow.TriangularFlow(2, 1, [Real(), Positive()])
    with pytest.raises((ValueError, TypeError), match=message):
        flow.sample(3, **{"context": [0.0]} | options)
