"""One column's law, against normal laws, and sums and integrals of a model's own density."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import normal_flow, quick_fit, quick_table, random_flow, scramble, stretched
from scipy import stats

import triflow
from triflow.supports import Interval, Periodic, Positive, Real
from triflow.tables import Category, Number

FLOW, COVARIANCE = normal_flow([[0, 0, 0], [0.8, 0, 0], [-0.5, 0.9, 0]], [1, 0.6, 0.05])
LEVELS = np.array([0.001, 0.05, 0.5, 0.8, 0.999])


def normal_given(column, given):
    others, values = [*given], np.array([*given.values()], dtype=float).reshape(len(given), -1)
    slopes = np.linalg.solve(COVARIANCE[np.ix_(others, others)], COVARIANCE[others, column])
    variance = COVARIANCE[column, column] - slopes @ COVARIANCE[others, column]
    return stats.norm(slopes @ values, variance**0.5)


@pytest.mark.parametrize(
    ("column", "given", "error"),
    [
        (1, {0: [-2.0, 0.0, 1.0]}, 1e-4),
        (1, {0: [-2.0, 0.0, 1.0], 2: [0.0, 1.0, -2.5]}, 3e-3),
        (0, {1: [-2.0, 0.0, 1.0], 2: [-1.0, 0.5, 0.0]}, 3e-3),
        (2, {0: [-2.0, 0.0, 1.0]}, 0.05),
        (0, {2: [-1.0, 0.0, 1.0]}, 0.05),
    ],
    ids=["layer", "quadrature", "quadrature of the first", "draws", "particles"],
)
def test_the_law_is_the_normal_one(column, given, error, monkeypatch):
    if error < 0.01:
        monkeypatch.setattr("triflow.inference.posterior.draw_noise", None)
    law, truth = FLOW.conditional(column, given), normal_given(column, given)
    deviation, y = truth.std()[0], truth.ppf(LEVELS[:, None])
    assert abs(law.mean().numpy() - truth.mean()).max() < max(error, 1e-3) * deviation
    assert law.std().numpy() == pytest.approx(truth.std(), rel=max(error, 3e-3))
    assert abs(law.cdf(y).numpy() - LEVELS[:, None]).max() < error / 2
    assert abs(law.quantile(LEVELS).numpy() - y).max() < 5 * error * deviation
    assert abs(law.log_prob(y).numpy() - truth.logpdf(y)).max() < 2 * error
    assert np.allclose(law.interval(0.9), truth.interval(0.9), atol=3 * error * deviation)
    assert stats.kstest(truth.cdf(law.sample(500, seed=0)).ravel(), "uniform").pvalue > 0.003


def test_a_layers_law_is_the_rosenblatt_map_also_far_out():
    flow = stretched(random_flow(2, 1, supports=[Real(), Positive()])).double()
    context, x = torch.randn(4, 1).double(), torch.rand(4, 2).double()
    law, chances = flow.conditional(1, {0: x[:, 0]}, context), [1e-12, 0.3, 1 - 1e-9]
    assert torch.allclose(law.cdf(x[:, 1]), flow.rosenblatt(x, context)[:, 1])
    assert torch.allclose(law.log_prob(x[:, 1]), flow.conditional_log_probs(x, context)[:, 1])
    assert np.allclose(law.cdf(law.quantile(chances)).T, chances, rtol=1e-6, atol=0)
    assert law.cdf([[-1.0], [np.inf]]).tolist() == [[0] * 4, [1] * 4]
    assert law.log_prob(-1).isneginf().all()


@pytest.mark.parametrize("support", [Real(), Periodic(-15, 15)], ids=["line", "circle"])
def test_quadrature_follows_a_law_with_several_modes(support):
    flow = triflow.TriangularFlow(3, supports={0: support}, hidden_features=(16, 16), seed=0)
    scramble(flow, 0.15).requires_grad_(False)
    grid, x = torch.linspace(-15, 15, 18_001).double(), flow.sample(6).double()
    rows = x[:, None].repeat(1, len(grid), 1)
    rows[..., 0] = grid
    shares = flow.log_prob(rows).softmax(1)
    law, mean = flow.conditional(0, {1: x[:, 1], 2: x[:, 2]}), shares @ grid
    assert (
        law.cdf(grid[::90, None]).T - (shares.cumsum(1) - shares / 2)[:, ::90]
    ).abs().max() < 0.01
    deviation = (shares @ grid**2 - mean**2).sqrt()
    assert ((law.mean() - mean).abs() < 0.02 * deviation).all()
    assert torch.allclose(law.std(), deviation, rtol=0.03)


def test_a_frames_rows_each_get_the_method_that_suits_them():
    FLOW.names = names = ("a", "b", "c")
    frame = pd.DataFrame([[1, 9, 0.5], [1, 9, np.nan], [np.nan, 9, 0.5]], columns=names)
    law = FLOW.conditional("b", frame)
    FLOW.names = None
    truths = [normal_given(1, given) for given in ({0: 1, 2: 0.5}, {0: 1}, {2: 0.5})]
    assert law.mean().numpy() == pytest.approx([truth.mean()[0] for truth in truths], abs=0.02)
    assert law.quantile(0.5).shape == law.cdf(0.0).shape == (3,)
    assert law.sample(0).shape == (0, 3)
    assert torch.equal(FLOW.conditional(1, frame.to_numpy()).mean(), law.mean())
    assert law.log_prob([0, np.nan, 0]).isnan().tolist() == [False, True, False]


def test_a_far_quantile_of_draws_gets_more_of_them():
    law = FLOW.conditional(1)
    assert law.quantile([1e-5]).item() == pytest.approx(stats.norm.ppf(1e-5), abs=0.3)
    with pytest.raises(ValueError, match="needs too many"):
        law.quantile(1e-9)


@pytest.fixture(scope="module")
def model():
    rng, rows = np.random.default_rng(0), 900
    kind = rng.choice([*"abcd"], rows)
    frame = pd.DataFrame(
        {
            "kind": kind,
            "group": np.where(kind < "c", "low", "high"),
            "price": pd.Series(rng.gamma(4, 1.5, rows).round(1)).mask(rng.random(rows) < 0.2, 5.0),
            "count": pd.Series(rng.binomial(3, 0.5, rows)).mask(rng.random(rows) < 0.1),
            "sold": rng.random(rows) < 0.5,
        }
    )
    frame["left"] = (30 - frame.price).round(1)
    kinds = {"price": Number(0, 30), "kind": Category([*"abcd"])}
    model = quick_table(frame, kinds=kinds, order=["kind", "price", "count", "sold"])
    scramble(model.flow, 0.1)
    cells = itertools.product("abcd", np.arange(301) / 10, [0, 1, 2, 3, np.nan], [False, True])
    model.rows = pd.DataFrame(cells, columns=["kind", "price", "count", "sold"]).assign(
        group=lambda x: np.where(x.kind < "c", "low", "high"),
        left=lambda x: (30 - x.price).round(1),
    )
    model.rows["p"] = model.log_prob(model.rows).exp().numpy()
    assert model.rows.p.sum() == pytest.approx(1, abs=1e-4)
    return model


def summed(model, column, query):
    shares = model.rows.query(query).groupby(column).p.sum()
    return shares / shares.sum()


@pytest.mark.parametrize(
    ("column", "given", "query", "error"),
    [
        ("price", {"kind": "b"}, "kind == 'b'", 1e-4),
        ("left", {"kind": "b"}, "kind == 'b'", 1e-4),
        ("price", {"kind": "b", "count": 2, "sold": True}, "kind == 'b' & count == 2 & sold", 3e-3),
        ("price", {"kind": "b", "count": None}, "kind == 'b' & count != count", 3e-3),
        ("price", {"sold": True}, "sold", 0.02),
        ("price", {"price": Interval(12, 20)}, "12 <= price <= 20", 0.02),
        ("kind", {"price": 5, "count": 0, "sold": False}, "price == 5 & count == 0 & ~sold", 1e-4),
        ("kind", {"sold": True, "group": "low"}, "sold & group == 'low'", 0.02),
        ("group", {"left": 21.5}, "price == 8.5", 1e-4),
        (
            "count",
            {"kind": {"a", "d"}, "left": Interval(0, 20)},
            "kind in ('a', 'd') & left <= 20",
            0.02,
        ),
        ("sold", {"count": {1, None}}, "count == 1 | count != count", 0.02),
    ],
)
def test_a_tables_law_is_the_sum_over_its_rows(model, column, given, query, error):
    law, truth = model.conditional(column, given), summed(model, column, query)
    masses = law.probabilities().iloc[0].reindex(truth.index, fill_value=0)
    assert abs((masses - truth).cumsum()).max() < error
    likeliest = truth.idxmax()
    assert law.log_prob(likeliest).exp().item() == pytest.approx(truth.max(), rel=4 * error)
    assert {*law.sample(50, seed=0)[:, 0].tolist()} <= {*truth.index[truth > 0]}
    if column not in ("kind", "group"):
        values = truth.index.to_numpy(float)
        assert law.mean().item() == pytest.approx(values @ truth, abs=max(0.01, 5 * error))
        assert abs(law.cdf(values).numpy() - truth.cumsum()).max() < error
        for chance, value in zip(LEVELS, law.quantile(LEVELS)[:, 0].tolist(), strict=True):
            assert (
                truth[values < value].sum() - error
                <= chance
                <= truth[values <= value].sum() + error
            )


def test_a_frame_is_read_as_it_comes(model):
    rows = model.sample(6, seed=0).set_axis([*"uvwxyz"])
    law = model.conditional("sold", rows)
    assert law.probabilities().index.equals(rows.index)
    assert law.probabilities().columns.tolist() == [False, True]
    scores = model.conditional_log_probs(rows).sold.to_numpy()
    assert law.log_prob(rows.sold).numpy() == pytest.approx(scores, abs=1e-4)
    assert model.conditional("kind", rows).quantile([0.5]).dtype == object
    assert model.conditional("price", rows).mean().numpy() == pytest.approx(rows.price)
    assert model.conditional("price", rows[:0]).quantile([0.1, 0.9]).shape == (2, 0)
    rows.loc["v", "kind"] = np.nan
    rows.loc["u", "count"] = 7
    with pytest.warns(UserWarning, match="'count' holds a value that the model cannot give in 1"):
        assert model.conditional("sold", rows).mean().isfinite().all()


def test_a_law_takes_a_context_with_categories_and_missing_cells():
    rng = np.random.default_rng(0)
    context = pd.DataFrame({"shop": rng.choice(["a", "b", None], 1500), "size": rng.random(1500)})
    context.loc[rng.random(1500) < 0.2, "size"] = np.nan
    means = context.shop.map({"a": 0, "b": 2}).fillna(5) + 3 * context["size"].fillna(-1)
    model = quick_table(pd.DataFrame({"y": rng.normal(means)}), 100, context=context)
    law = model.conditional("y", context=context[:200])
    assert abs(law.mean().numpy() - means[:200]).mean() < 0.15
    assert law.std().mean() == pytest.approx(1, abs=0.1)


def test_a_one_column_distribution_has_a_cdf_its_inverse_and_moments():
    flow = random_flow(1, 1, torch.float64).requires_grad_(False)
    law, u = flow.distribution(torch.tensor([[0.0], [1.0]])), (torch.arange(20_000) + 0.5) / 20_000
    values = law.icdf(u.double()[:, None, None])
    assert torch.allclose(law.cdf(values), u.double()[:, None, None])
    assert law.cdf(torch.zeros(2)).shape == (2,)
    assert torch.allclose(law.mean, values.mean(0), atol=2e-3)
    assert torch.allclose(law.stddev, values.std(0), rtol=5e-3)
    with pytest.raises(NotImplementedError, match="conditional"):
        FLOW.distribution().cdf(torch.zeros(3))
    with pytest.raises(TypeError, match=r"conditional\(column\).cdf"):
        flow.cdf(values)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: m.conditional("cost"), "'cost', which is not among"),
        (lambda m: m.conditional("price", {"colour": 1}), "'colour', which is not among"),
        (lambda m: m.conditional("price", pd.DataFrame({"kinds": ["a"]})), "'kinds', which is not"),
        (lambda m: m.conditional("price", pd.DataFrame({"kind": ["z"]})), "outside its support"),
        (lambda m: m.conditional("price", {"price": 1}), "whose law is asked for"),
        (lambda m: m.conditional("sold", {"kind": ["a", "b"], "count": [1, 2, 3]}), "has 2 values"),
        (lambda m: m.conditional("group").mean(), "are not numbers"),
        (lambda m: m.conditional("group").quantile(0.5), "have no order"),
        (lambda m: m.conditional("group").log_prob("mid"), "no category"),
        (lambda m: m.conditional("sold", {"price": Interval(40, 50)}).mean(), "support"),
        (lambda m: m.conditional("sold", {"kind": {"c"}, "group": "low"}).mean(), "impossible"),
        (lambda _: FLOW.conditional(3), "at most 2"),
        (lambda _: FLOW.conditional(0).quantile(1.5), r"lie in \[0, 1\]"),
        (lambda _: FLOW.conditional(0).probabilities(), "continuous"),
        (lambda _: FLOW.conditional(1, {0: [1, 2, 3]}).cdf([0, 1]), "one for each of the 3"),
    ],
)
def test_a_bad_question_is_refused_at_once(model, ask, message, monkeypatch):
    monkeypatch.setattr("triflow.inference.posterior.draw_noise", None)
    with pytest.raises((ValueError, TypeError), match=message):
        ask(model)


def test_rows_in_which_the_rules_leave_no_value_do_not_stop_the_others():
    rng = np.random.default_rng(0)
    (a, b), joint = rng.integers(0, 5, (2, 600)), rng.random(600) < 0.5
    partner = np.where(joint, rng.normal(size=600), np.nan)
    frame = pd.DataFrame({"a": a, "b": b, "total": a + b, "partner": partner, "joint": joint})
    model, rows = quick_table(frame), frame[:8].copy()
    for given in (rows, rows[["joint"]], rows[~rows.joint]):
        assert model.conditional("partner", given).mean().isfinite().tolist() == [*given.joint]

    rows.loc[2, ["a", "total"]] = 0, 8
    with pytest.warns(UserWarning, match="in 1 of 8 rows, such as the one at position 2"):
        means = model.conditional("b", rows).mean().numpy()
    assert means == pytest.approx(rows.b.mask(rows.index == 2), nan_ok=True)
    with pytest.raises(ValueError, match="impossible"):
        model.conditional("b", rows[2:3]).mean()


def test_a_looked_up_column_counts_the_entry_for_a_missing_key():
    rng = np.random.default_rng(0)
    card = pd.Series(rng.choice(["ad", "joke", None], 600, p=[0.2, 0.3, 0.5]))
    frame = pd.DataFrame({"card": card, "plain": card.isna(), "tip": rng.normal(size=600)})
    model = quick_table(frame)
    assert model.rules == ["plain == lookup(card)"]
    assert model.conditional("plain").mean().item() == pytest.approx(frame.plain.mean(), abs=0.03)
    assert model.conditional("plain", frame[:9]).mean().tolist() == [*frame.plain[:9]]


def test_the_probabilities_of_a_column_that_a_rule_leaves_missing_add_up_to_one():
    rng = np.random.default_rng(0)
    married = rng.random(600) < 0.4
    years = np.where(married, rng.integers(0, 90, 600), np.nan)
    model = quick_table(pd.DataFrame({"married": married, "years": years}))
    masses = model.conditional("years").log_prob(np.arange(200)[:, None]).exp()
    assert masses.sum().item() == pytest.approx(1, abs=0.05)


def test_an_estimated_probability_is_at_most_one_and_a_density_need_not_be():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    flag, amount = np.arange(3000) < 6, rng.gamma(2, 0.01, 3000) * (x > 0)
    frame = pd.DataFrame({"x": x, "y": rng.normal(size=3000), "flag": flag, "amount": amount})
    model = quick_table(frame, 200, objective="likelihood")
    chances = model.marginal_log_prob(frame[["flag"]][6:500]).exp()
    assert chances.max() <= 1
    assert chances.mean() == pytest.approx(0.998, abs=0.005)
    law = model.conditional("amount", {"x": np.r_[1, np.linspace(-3, -1, 200)]})
    assert 0.95 < law.log_prob(0)[1:].exp().min() <= law.log_prob(0).exp().max() <= 1
    density = stats.gamma(2, scale=0.01).pdf(0.02)
    assert law.log_prob(0.02)[0].exp() == pytest.approx(density, rel=0.25)


def test_quadrature_finds_the_many_narrow_modes_of_a_periodic_likelihood():
    rng = np.random.default_rng(0)
    angle = rng.normal(size=4000)
    rows = np.c_[angle, np.sin(4 * angle) + 0.03 * rng.normal(size=4000)]
    flow = quick_fit(rows, 300, objective="likelihood").requires_grad_(False)
    x, grid = flow.sample(24, seed=1), torch.linspace(-6, 6, 12_001, dtype=torch.float64)
    on_grid = x[:, None].repeat(1, len(grid), 1)
    on_grid[..., 0] = grid
    masses = flow.log_prob(on_grid).softmax(1)
    expected = (masses.cumsum(1) - masses / 2)[:, ::20]
    assert (flow.conditional(0, x).cdf(grid[::20, None]).T - expected).abs().max() < 0.03
