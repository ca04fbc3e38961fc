"""A table model is a flow: contexts, weights, families, Sobol draws and honest validation."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import banana, quick_fit, quick_table, random_flow, reloaded, score, seeded
from scipy import stats

import triflow
from triflow.cdfs import Spline
from triflow.flow.construction.config import to_config

RNG = np.random.default_rng(0)
CONTEXT = pd.DataFrame({"dose": RNG.normal(size=1500), "arm": RNG.choice(["a", "b", None], 1500)})
FRAME = pd.DataFrame(
    {"y": (2 * CONTEXT.dose + 3 * (CONTEXT.arm == "b") + RNG.normal(0, 0.5, 1500)).round(2)}
)
FRAME["high"] = RNG.random(1500) < stats.norm.cdf(FRAME.y)


@pytest.fixture(scope="module")
def conditional(tmp_path_factory):
    return reloaded(quick_table(FRAME, 150, context=CONTEXT), tmp_path_factory.mktemp("tables"))


def test_plain_numbers_are_fitted_as_fit_does():
    x, test = banana(1000), banana(3000, seed=1)
    model = quick_table(pd.DataFrame(x), 150)
    assert model.log_prob(pd.DataFrame(test)).mean() == pytest.approx(
        score(quick_fit(x, 150), test), abs=0.03
    )
    assert model.flow.rsample(2).requires_grad


def test_a_contexts_indicators_get_no_waves(conditional):
    assert conditional.flow.coordinates.indicators == (1, 2, 3)
    assert conditional.flow.coordinates.wiring.starts[:5] == [0, 14, 16, 18, 20]


@pytest.mark.parametrize("indicators", [[0, 2], [3], [0, 1, 2, 3]])
def test_a_flow_with_indicators_is_one_whose_waves_of_them_have_no_weight(indicators, tmp_path):
    narrow = reloaded(random_flow(2, 4, indicators=indicators), tmp_path)
    wide, state = random_flow(2, 4), narrow.state_dict()
    kept = [i for i in range(6 * 14) if i // 14 not in indicators or i % 14 < 2]
    name = "layers.networks.weights.0"
    first_weights = torch.zeros_like(wide.state_dict()[name])
    first_weights[..., kept] = state[name]
    wide.load_state_dict(state | {name: first_weights})
    assert "indicators" not in to_config(wide)
    x, context = torch.randn(50, 6, generator=seeded()).split([2, 4], dim=1)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert torch.allclose(narrow.log_prob(x, context), wide.log_prob(x, context), atol=1e-3)
            assert torch.allclose(*(f.from_normal(x, context) for f in (narrow, wide)), atol=1e-3)
    assert narrow.marginal(1).coordinates.indicators == tuple(indicators)
    with pytest.raises(ValueError, match="indicators"):
        triflow.TriangularFlow(2, 4, indicators=[4])


def test_samples_follow_the_context(conditional):
    drawn = conditional.sample(4000, context={"arm": "b", "dose": 1.0}, seed=0)
    assert (drawn.y.mean(), drawn.y.std()) == pytest.approx((5, 0.5), abs=0.15)
    by_row = conditional.sample(len(CONTEXT), {"high": True}, 0, context=CONTEXT[["arm", "dose"]])
    assert by_row.high.all()
    assert np.corrcoef(by_row.y, FRAME.y)[0, 1] > 0.9
    filled = conditional.impute(FRAME[:200].assign(y=np.nan), seed=0, context=CONTEXT[:200])
    assert (filled.y - FRAME.y[:200]).std() < 0.9


def test_scores_and_checks_take_the_context(conditional):
    truth = stats.norm.logpdf(FRAME.y, 2 * CONTEXT.dose + 3 * (CONTEXT.arm == "b"), 0.5) + np.log(
        0.01
    )
    assert conditional.conditional_log_probs(FRAME, CONTEXT).y.mean() == pytest.approx(
        truth.mean(), abs=0.06
    )
    drawn = conditional.sample(len(CONTEXT), seed=0, context=CONTEXT)
    assert triflow.diagnose(conditional, drawn, CONTEXT).passed
    assert not triflow.diagnose(conditional, drawn, CONTEXT[::-1]).passed
    grown = conditional.grow(
        FRAME.assign(z=FRAME.y.abs()), context=CONTEXT, steps=2, progress=False
    )
    assert list(grown.sample(1, context=CONTEXT[:1])) == ["y", "high", "z"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.sample(3), r"context is missing: this model needs \['dose', 'arm'\]"),
        (lambda m: m.sample(3, context=CONTEXT[:2]), "pass one, or one a row"),
        (lambda m: m.log_prob(FRAME, CONTEXT[["dose"]]), r"lacks the columns \['arm'\]"),
        (lambda m: m.sample(1, context={"dose": 0, "arm": "c"}), "'c' in column 'arm'"),
        (lambda m: m.flow.rsample(1, np.zeros(m.flow.context)), "'y' has discrete values"),
        (lambda _: quick_table(FRAME, context=CONTEXT[:9]), "context has 9 rows"),
        (lambda _: quick_table(FRAME, weights=-np.ones(1500)), "cannot be negative"),
    ],
)
def test_errors_name_the_cause(conditional, call, message):
    with pytest.raises(ValueError, match=message):
        call(conditional)


def test_weights_count_as_repeats_and_zero_removes_a_row():
    frame = pd.DataFrame(
        {"kind": ["a", "b"] * 400 + ["secret"] * 9, "x": RNG.normal(size=809).round(2)}
    )
    drawn = quick_table(frame, 60, weights=frame.kind.map({"a": 3, "b": 1, "secret": 0})).sample(
        5000, seed=0
    )
    assert drawn.kind.value_counts(normalize=True).to_dict() == pytest.approx(
        {"a": 0.75, "b": 0.25}, abs=0.03
    )


def test_another_family_gives_exact_probabilities():
    frame = pd.DataFrame({"count": RNG.poisson(6, 800)}).mask(RNG.random((800, 1)) < 0.2)
    model = quick_table(frame, 40, cdf=Spline(), kinds={"count": triflow.tables.Number(0, 60)})
    p = model.log_prob(pd.DataFrame({"count": [np.nan, *range(61)]})).exp().numpy()
    assert p.sum() == pytest.approx(1, abs=1e-4)
    counts = np.bincount(
        model.sample(20_000, seed=0)["count"].fillna(-1).astype(int) + 1, minlength=62
    )
    assert (abs(counts - 20_000 * p) <= 4 * (20_000 * p) ** 0.5 + 2).all()


def test_sobol_draws_have_a_smaller_error(conditional):
    means = [
        [
            conditional.sample(256, seed=seed, context=CONTEXT[:1], qmc=qmc).y.mean()
            for seed in range(12)
        ]
        for qmc in (False, True)
    ]
    assert np.mean(means[1]) == pytest.approx(np.mean(means[0]), abs=0.03)
    assert np.std(means[1]) < 0.2 * np.std(means[0])


def test_several_imputations_differ_only_in_the_missing_cells(conditional):
    rows = FRAME[:6].assign(y=FRAME.y[:6].mask([True, False] * 3))
    copies = conditional.impute(rows, seed=0, context=CONTEXT[:6], n=5)
    assert len(copies) == 5
    assert (pd.concat([copy.y for copy in copies], axis=1).nunique(axis=1) > 1).tolist() == [
        True,
        False,
    ] * 3


def test_validation_rows_shape_nothing_but_the_supports():
    training, held_out = FRAME[:1000], FRAME[1000:]
    other = held_out.assign(y=(held_out.y / 2).round(2), high=True)
    first, second = (quick_table(training, validation=rows) for rows in (held_out, other))
    assert to_config(first.flow) == to_config(second.flow)
    assert torch.equal(first.flow.coordinates.regression, second.flow.coordinates.regression)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_table_trains_and_samples_on_a_gpu():
    model = quick_table(FRAME, 20, device="cuda")
    scores = model.log_prob(model.sample(100, {"high": True}, seed=0))
    assert scores.isfinite().all()
    torch.testing.assert_close(
        model.log_prob(FRAME), model.to("cpu").log_prob(FRAME), atol=1e-3, rtol=0
    )
