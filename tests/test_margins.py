"""Tails, clusters and grids, against the laws that the data were drawn from."""

import copy
import json
import re

import numpy as np
import pandas as pd
import pytest
import safetensors
import torch
from helpers import quick_fit, quick_table, reloaded, seeded
from scipy import integrate, stats

import triflow
from triflow import Tail
from triflow.cdfs import Mixture
from triflow.columns.outline import Outline, find_clusters
from triflow.demo.penguins import load_penguins
from triflow.flow.calibration import matching
from triflow.flow.calibration.far_quantiles import Draws, widened_noise
from triflow.supports import Positive, Real
from triflow.tables.margins.cutting import fit_segments
from triflow.tables.margins.grids import find_range
from triflow.tables.margins.preferences import Preference
from triflow.tables.schema.parts import Part

FAR = stats.norm.isf(1e-5)


def estimate(values):
    outline = Outline.of(values, np.ones(len(values)))
    return outline.upper_quantiles(np.array([0.004, 1e-3, 1e-4, 1e-5]))[-1]


def test_a_far_quantile_is_nearer_than_a_generalised_pareto_fit():
    errors = []
    for law in (stats.norm(10, 2), stats.weibull_min(1.5), stats.gamma(3), stats.t(4)):
        for seed in range(20):
            values = np.sort(law.rvs(3000, random_state=seed))
            shape, _, scale = stats.genpareto.fit(values[-300:] - values[-301], floc=0)
            pareto = values[-301] + stats.genpareto.isf(1e-4, shape, 0, scale)
            errors.append(np.log(np.array([estimate(values), pareto]) / law.isf(1e-5)))
    ours, theirs = np.abs(errors).mean(0)
    assert ours < 0.9 * theirs


def test_tails_that_are_drawn_from_the_posterior_cover_the_true_quantile():
    probabilities, is_covered = np.array([0.04, 1e-4]), []
    for seed in range(20):
        values = stats.gamma(3).rvs(300, random_state=seed)
        outline = Outline.of(values, np.ones(300), rng=np.random.default_rng(seed))
        draws = [outline.upper_quantiles(probabilities)[-1] for _ in range(19)]
        is_covered.append(min(draws) < stats.gamma(3).isf(1e-4) < max(draws))
    assert np.mean(is_covered) >= 0.75  # The extremes of 19 draws make an interval of 90%.


@pytest.fixture(scope="module")
def dependent():
    laws = [stats.weibull_min(1.5, scale=3), stats.norm(10, 2), stats.gamma(3)]
    z = np.random.default_rng(1).multivariate_normal(np.zeros(3), 0.5 + 0.5 * np.eye(3), 3000)
    x = np.column_stack(
        [law.ppf(stats.norm.cdf(scores)) for law, scores in zip(laws, z.T, strict=True)]
    )
    return x, [law.isf(1e-5) for law in laws]


@pytest.fixture(scope="module")
def flow(dependent):
    return quick_fit(
        dependent[0], 500, objective="likelihood", supports=[Positive(), Real(), Real()]
    )


def test_every_column_of_a_flow_has_its_tail(flow, dependent):
    drawn = flow.sample(2_000_000, generator=seeded()).numpy()
    assert np.quantile(drawn, 1 - 1e-5, axis=0) == pytest.approx(dependent[1], rel=0.2)


def test_a_rounded_column_of_a_table_has_its_tail(dependent):
    model = quick_table(pd.DataFrame(dependent[0][:, 2].round(2)), 1000, objective="likelihood")
    assert model.flow.from_normal([[FAR]]).item() / 100 == pytest.approx(dependent[1][2], rel=0.15)


def test_a_declared_tail_overrules_the_data():
    x = stats.expon.rvs(size=1000, random_state=0)
    plain, heavy = (
        quick_fit(x, 300, objective="likelihood", tails=tails).from_normal([[FAR]]).item()
        for tails in (None, {0: Tail("pareto", 2)})
    )
    assert plain == pytest.approx(stats.expon.isf(1e-5), rel=0.3)
    assert heavy > 5 * plain
    with pytest.raises(TypeError, match="must be a Tail"):
        quick_fit(x, tails={0: "heavy"})


def test_a_loop_of_the_users_can_match_the_tails(dependent):
    flow = triflow.TriangularFlow(1, supports=Positive(), seed=0)
    flow.calibrate(dependent[0][:, 0])
    optimizer = torch.optim.Adam(flow.parameters(), 3e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (-flow.log_prob(dependent[0][:, :1]).mean()).backward()
        optimizer.step()
    before = flow.from_normal([[FAR]]).item()
    flow.match_tails()
    assert before > 1.5 * dependent[1][0]
    assert flow.from_normal([[FAR]]).item() == pytest.approx(dependent[1][0], rel=0.15)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_stretch_moves_only_the_mass_beyond_its_first_probability(side):
    """The flow has learned a law that reaches past its calibration rows, as from censored ones."""
    flow = triflow.TriangularFlow(1, seed=0).double()
    flow.calibrate(side * stats.truncnorm(-3, 0.5).rvs(3000, random_state=0))
    flow.coordinates.spread *= 3
    u = torch.linspace(0.0025, 0.9975, 200).double()[:, None]  # 6 rows of 3,000 are 0.002
    before, far = flow.inverse_rosenblatt(u), flow.from_normal([[side * FAR]])
    flow.match_tails()
    torch.testing.assert_close(flow.inverse_rosenblatt(u), before)
    assert side * flow.from_normal([[side * FAR]]) < side * far


def far_too_heavy(x):
    """A flow that gives one row in 3,000 a wide component, as training can leave one."""
    flow = triflow.TriangularFlow(x.shape[1], cdf=Mixture(2), seed=0).double()
    flow.calibrate(x)
    with torch.no_grad():
        flow.layers.networks.biases[-1][:, -6:, 0] = torch.tensor([0, -8, 0, 0, 1, 9])
        flow.coordinates.spread *= 1.2
    return flow


def test_a_row_just_beyond_the_start_of_a_steep_stretch_keeps_its_density():
    flow = far_too_heavy(np.random.default_rng(0).normal(size=(3000, 1)))
    plain = copy.deepcopy(flow)
    flow.match_tails()
    assert flow.from_normal([[FAR]]) < plain.from_normal([[FAR]]) / 2
    x = plain.inverse_rosenblatt([[0.998]]) + torch.linspace(0, 0.3, 10)[:, None]
    assert (plain.log_prob(x) - flow.log_prob(x)).max() < 1


@pytest.mark.parametrize("as_table", [False, True], ids=["flow", "table"])
def test_a_stretch_that_would_cost_real_rows_begins_beyond_them(as_table):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.standard_t(3, (4000, 2)).round(2), columns=["a", "b"])
    options = {"objective": "likelihood", "tails": {"b": Tail("bounded", 1.5)}}
    fit = quick_table if as_table else quick_fit
    model = fit(x[:300], 100, validation=x[300:], **options)
    plain = copy.deepcopy(model)
    getattr(plain, "flow", plain).coordinates.margins.stretch.release()
    losses = plain.conditional_log_probs(x) - model.conditional_log_probs(x)
    assert np.sum(losses.to_numpy() if as_table else losses.detach().numpy(), 0).max() < 6


def test_widened_draws_find_quantiles_far_beyond_their_number():
    noise, weights = widened_noise(4, 30_000, seeded())
    total = stats.norm.isf(stats.logistic.sf(noise[:2].double())).sum(0).clip(min=-50)
    probabilities = np.array([1e-3, 1e-5, 1e-7, 1e-9])
    quantiles = Draws.of(total, weights).upper_quantiles(probabilities)
    assert quantiles[:3] == pytest.approx(stats.norm.isf(probabilities[:3], scale=2**0.5), rel=0.03)
    # Draws that are too rare to move a quantile still stay near the last knot.
    total[total.argsort()[-5:]] = 40
    assert Draws.of(total, weights).upper_quantiles(probabilities)[-1] > 35


def test_a_short_tail_is_widened_only_gently_beyond_the_probabilities_that_draws_can_check():
    stretch = triflow.TriangularFlow(1).coordinates.margins.stretch
    steps = np.arange(9.0)
    tail = matching._Tail(1, 0, np.logspace(-4, -8, 9), 2 + steps / 4, 2 + 10 * steps, scale=0.3)
    matching._match(stretch, tail, start=2)
    assert stretch.knots[:, 1, 0].tolist() == pytest.approx([2, 12, 22, 32, 33, 34, 35, 36, 37])


def test_far_knots_do_not_crowd_where_the_draws_have_run_out():
    images = matching._spread_untrusted(
        np.array([3.0, 3.9, 4.7, 4.8, 4.8, 4.9]), np.logspace(-4, -9, 6)
    )
    assert images.tolist() == pytest.approx([3.0, 3.9, 4.7, 5.5, 6.3, 7.1])


@pytest.mark.parametrize("seed", range(5))
def test_a_point_mass_in_a_tail_is_not_taken_for_a_power_law(seed):
    rng = np.random.default_rng(seed)
    fares = np.r_[rng.lognormal(2.3, 0.65, 1660), 52 + rng.uniform(-0.25, 0.25, 40)]
    assert estimate(fares) < 5 * stats.lognorm(0.65, scale=np.exp(2.3)).isf(1e-5)


def test_broad_lumps_side_by_side_are_no_clusters():
    rng = np.random.default_rng(0)
    assert not find_clusters(np.sort(rng.uniform(0, 1, 800) + 2 * rng.integers(12, size=800)))


def test_a_tail_that_seems_to_end_leaves_room_for_the_next_rows():
    birds = load_penguins()[["bill_depth_mm"]].dropna()
    model = quick_table(birds[birds.bill_depth_mm >= 13.5])
    # Were the edge sharp, the 7 rows that would fill the gap are all absent with a chance of e^-7.
    assert model.log_prob(pd.DataFrame({"bill_depth_mm": [13.2]})) > -7 - np.log(len(birds))


def with_cluster(rows, centre, deviation, seed=0):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.r_[rng.normal(size=2000 - rows), rng.normal(centre, deviation, rows)])


@pytest.mark.parametrize("as_table", [False, True], ids=["flow", "table"])
@pytest.mark.parametrize(
    ("rows", "centre", "deviation"), [(5, -999, 0), (5, 40, 0.5), (20, 1e6, 1e-2), (1000, 100, 1)]
)
def test_a_cluster_keeps_its_share_and_the_gap_stays_empty(rows, centre, deviation, as_table):
    x = with_cluster(rows, centre, deviation)
    if as_table:
        drawn = quick_table(pd.DataFrame(x.round(3)), 100).sample(200_000, seed=0)[0].to_numpy()
    else:
        drawn = quick_fit(x, 100).sample(200_000, generator=seeded())[:, 0].numpy()
    near = abs(drawn - centre) < 8 * deviation + 0.01
    assert near.mean() * 2000 == pytest.approx(rows, abs=1.5 * rows**0.5)
    assert (~near & (abs(drawn) > 7)).mean() < 5e-4


def test_a_pile_at_a_cap_leaves_the_rows_below_it_their_share():
    rng = np.random.default_rng(0)
    bulk = stats.truncnorm(-np.inf, 1.8).rvs(3970, random_state=rng)
    x = np.r_[bulk, rng.normal(1.85, 1e-3, 30)]
    flow = quick_fit(rng.permutation(x)[:, None], 500)
    assert flow.coordinates.margins.clustered
    drawn = flow.sample(200_000, generator=seeded())[:, 0].numpy()
    shares, seen = (np.histogram(rows, [1.65, 1.8, 1.86])[0] / len(rows) for rows in (drawn, x))
    assert shares == pytest.approx(seen, rel=0.35)


@pytest.mark.parametrize("law", [stats.norm(), stats.cauchy(), stats.uniform(), stats.lognorm(1)])
def test_a_plain_law_seldom_seems_to_have_a_cluster(law):
    clusters = [find_clusters(np.sort(law.rvs(1000, random_state=seed))) for seed in range(200)]
    assert np.mean([*map(bool, clusters)]) < 0.05


def test_the_density_stays_exact_and_smooth_through_clusters_and_tails(tmp_path):
    flow = reloaded(quick_fit(with_cluster(30, 12, 0.2), 100).double(), tmp_path)
    assert flow.coordinates.margins.clustered
    assert flow.coordinates.margins.stretch.is_matched(0)
    x = torch.linspace(-12, 20, 200_001, dtype=torch.float64, requires_grad=True)
    log_density, u = flow.log_prob(x), flow.rosenblatt(x)[:, 0]
    density = log_density.detach().exp()
    assert integrate.trapezoid(density, x.detach()) == pytest.approx(1, abs=1e-6)
    torch.testing.assert_close(torch.autograd.grad(u.sum(), x)[0], density, rtol=1e-5, atol=1e-12)
    assert log_density.diff().abs().max() < 0.05
    z = torch.tensor(
        [[-7.0], [-4.4], [0.3], [2.3], [4.5], [7]], dtype=torch.float64, requires_grad=True
    )
    torch.testing.assert_close(flow.to_normal(flow.from_normal(z)), z)
    assert torch.autograd.gradcheck(flow.from_normal, z)


def test_an_extreme_earlier_column_does_not_blow_up_a_later_one(flow, dependent):
    drawn = flow.sample(20_000, given={0: 1e30}, generator=seeded())
    assert drawn[:, 1:].abs().median(0).values.max() < 30 * dependent[0].max()


@pytest.mark.parametrize(("step", "slip"), [(1, 0.5), (25, 3), (0.01, 1 / 300)])
def test_one_odd_value_does_not_change_the_grid(step, slip):
    x = step * np.random.default_rng(0).normal(200, 50, 400).round()
    x[0] += slip
    model = quick_table(frame := pd.DataFrame({"x": x.round(12)}))
    steps = model.sample(5000, seed=0).x / step
    np.testing.assert_allclose(steps, steps.round(), atol=1e-6)
    assert model.log_prob(frame).isfinite().all()
    by_law = model.conditional("x").log_prob(frame.x[0]).item()
    assert by_law == pytest.approx(model.log_prob(frame)[0].item(), abs=1e-3)
    with pytest.raises(ValueError, match="outside its support"):
        model.sample(1, {"x": frame.x[0]})


def test_a_declared_bound_a_rounding_error_beyond_the_training_rows_is_possible():
    values, bound = np.r_[np.linspace(0, 0.2, 30), [0.3] * 5], 0.1 + 0.2
    span = find_range(values, Part("x", step=0, high=bound))
    margin = fit_segments(values, np.ones(35), span, Preference(0))
    assert margin.encode(torch.tensor([0.3, bound], dtype=torch.float64)).log_size.isfinite().all()


def test_a_common_cap_and_a_rare_slip_together_leave_the_grid_alone():
    x = 100 * np.random.default_rng(0).normal(2000, 500, 600).round()
    x = np.r_[x.clip(max=270_001), 14_999, 14_999]
    drawn = quick_table(pd.DataFrame({"x": x})).sample(5000, seed=0).x
    assert set(drawn[drawn % 100 != 0]) == {270_001}
    assert (drawn == 270_001).mean() == pytest.approx((x == 270_001).mean(), abs=0.02)


@pytest.mark.parametrize(
    "kind", ["whole", "continuous", "with missing values", "with zeros", "three rows"]
)
def test_no_rare_value_is_stored_or_is_a_bump(kind, tmp_path):
    rng = np.random.default_rng(0)
    salary = np.r_[rng.lognormal(15, 0.5, 499), 987_654_321.4321]
    salary = {
        "whole": salary.round(),
        "continuous": salary,
        "with missing values": np.where(np.arange(500) % 9, salary, np.nan),
        "with zeros": salary.round() * (np.arange(500) > 470),
        "three rows": np.where(np.arange(500) > 496, salary.round(), np.nan),
    }[kind]
    model = reloaded(quick_table(pd.DataFrame({"salary": salary}), 20), tmp_path)
    with safetensors.safe_open(tmp_path / "model", "np") as file:
        header = json.dumps(json.loads(file.metadata()["triflow"])["table"])
        stored = [file.get_tensor(name).ravel() for name in file.keys()]  # noqa: SIM118
    stored = np.concatenate([*stored, [*map(float, re.findall(r"\d+\.?\d*(?:e[+-]\d+)?", header))]])
    rare = salary[salary > 0]
    assert abs(stored[:, None] - rare).min() > 1e-2
    assert abs(stored / rare.max() - 1).min() > 0.01
    beside = pd.DataFrame({"salary": (np.sort(rare)[[0, -1], None] + [-1000, 0, 1000]).ravel()})
    assert model.log_prob(beside).view(2, 3).diff().abs().max() < 0.1


def test_heavy_tails_get_bent_margins_although_their_relation_is_straight():
    # Straight margins would leave sharper peaks, but could not give these power-law tails.
    for seed in range(3):
        x = stats.multivariate_t(np.zeros(5), 0.6 + 0.4 * np.eye(5), df=3, seed=seed).rvs(2000)
        flow = triflow.TriangularFlow(5)
        flow.calibrate(x)
        assert flow.coordinates.margins.knee.max() < 5


@pytest.mark.parametrize("seed", [3, 11, 27])
def test_a_few_counts_that_crowd_at_their_bound_stay_likely(seed):
    rng = np.random.default_rng(seed)
    counts = np.where(rng.random(12) < 0.4, rng.uniform(0, 5, 12), rng.uniform(0, 400, 12)).round()
    frame = pd.DataFrame({"count": counts})
    assert quick_table(frame, groups=False).log_prob(frame).min() > -10
