"""The flow inside torch's tools, scikit-learn and sbi."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import banana, random_flow, score, scramble, seeded
from sbi.inference import NPE
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from torch import distributions, nn

import triflow
from triflow.interop.sbi import builder
from triflow.interop.sklearn import FlowClassifier, FlowDensity, FlowRegressor
from triflow.supports import Interval, Periodic, Positive, Real

MIXED = [Real(), Positive(), Interval(-1, 2)]


def test_importing_triflow_loads_no_optional_library():
    code = "import sys; from triflow import *; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, text=True
    )
    assert not {"sbi", "pyro", "sklearn", "nflows", "matplotlib"} & set(loaded.stdout.split())


def test_the_distribution_has_torchs_shapes_support_and_gradients():
    flow, context = random_flow(3, 2, supports=MIXED), torch.randn(4, 2, requires_grad=True)
    law = flow.distribution(context).expand((5, 4))
    x = law.rsample((6,))
    assert (law.batch_shape, law.event_shape, x.shape) == ((5, 4), (3,), (6, 5, 4, 3))
    assert torch.equal(law.log_prob(x), flow.log_prob(x, context))
    assert torch.autograd.grad(x.sum(), context)[0].abs().min() > 0
    assert law.support.check(x).all()
    assert not law.support.check(torch.tensor([[0, -1.0, 0], [0, 1, 3]])).any()
    assert law.log_prob(distributions.biject_to(law.support)(torch.randn(3))).isfinite().all()


def test_the_distribution_composes_with_torchs_own():
    flow = random_flow(2)
    shifted = distributions.TransformedDistribution(
        flow.distribution().expand((3,)), distributions.AffineTransform(1.0, 2.0)
    )
    x = shifted.sample((5,))
    assert x.shape == (5, 3, 2)
    torch.testing.assert_close(shifted.log_prob(x), flow.log_prob((x - 1) / 2) - np.log(4))


@pytest.mark.parametrize(
    "options", [{"supports": MIXED}, {"supports": Periodic(0, 1), "parents": {2: [0]}}], ids=str
)
def test_the_density_compiles_whole_and_exports(options):
    flow, context = scramble(triflow.TriangularFlow(3, 1, **options)), torch.randn(9, 1)
    x = flow.sample((), context)
    compiled = torch.compile(flow, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, context), flow(x, context))
    rows = torch.export.Dim("rows", min=2)
    program = torch.export.export(flow, (x, context), dynamic_shapes=({0: rows}, {0: rows}))
    torch.testing.assert_close(program.module()(x[:4], context[:4]), flow(x[:4], context[:4]))


def one_rank_of_two(rank, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(random_flow(2))
    for _ in range(2):  # the second pass fails if a parameter went unused
        model.zero_grad()
        model(torch.tensor(banana(64)).float().chunk(2)[rank]).mean().backward()
    torch.save([parameter.grad for parameter in model.parameters()], f"{folder}/{rank}")
    torch.distributed.destroy_process_group()


def test_data_parallel_ranks_get_the_gradient_of_the_whole_batch(tmp_path):
    torch.multiprocessing.start_processes(one_rank_of_two, (tmp_path,), 2, start_method="spawn")
    flow = random_flow(2)
    whole = torch.autograd.grad(flow(torch.tensor(banana(64)).float()).mean(), [*flow.parameters()])
    torch.testing.assert_close(torch.load(tmp_path / "1"), list(whole))


def test_it_learns_as_the_generator_of_a_users_gan():
    model = nn.ModuleDict({"flow": triflow.TriangularFlow(1, seed=0)})
    model["critic"] = nn.Sequential(nn.Linear(1, 16), nn.SiLU(), nn.Linear(16, 1))
    groups = [
        {"params": model[name].parameters(), "lr": lr}
        for name, lr in (("flow", 1e-3), ("critic", 2e-2))
    ]
    optimizer, softplus = torch.optim.Adam(groups, betas=(0.5, 0.99)), nn.functional.softplus
    for _ in range(200):
        optimizer.zero_grad()
        fake, real = (
            model["critic"](model["flow"].rsample(128)),
            model["critic"](torch.randn(128, 1) + 2),
        )
        softplus(-fake).mean().backward(inputs=[*model["flow"].parameters()], retain_graph=True)
        (softplus(fake) + softplus(-real)).mean().backward(inputs=[*model["critic"].parameters()])
        optimizer.step()
    assert model["flow"].sample(4000, generator=seeded()).median() == pytest.approx(2, abs=0.35)


@pytest.mark.parametrize("kind", [FlowDensity, FlowRegressor, FlowClassifier])
def test_an_estimator_passes_scikit_learns_checks(kind):
    results = check_estimator(
        kind(steps=1, objective="likelihood", hidden_features=(4,)),
        expected_failed_checks={
            "check_sample_weight_equivalence_on_dense_data": "It leaves nine rows, and wants "
            "random batches to give the same fit to seven digits."
        },
        on_skip=None,
    )
    assert sum(result["status"] == "passed" for result in results) > 30


def test_the_predictors_find_known_laws_from_a_frame_with_categories_and_missing_values():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"y": rng.normal(size=2000), "shop": rng.choice(["a", "b", None], 2000)})
    means = X.y + X.shop.map({"a": 1, "b": -1}).fillna(0)
    regressor = FlowRegressor(steps=20).fit(X, rng.normal(means, 0.5))
    assert abs(regressor.predict(X[:200]) - means[:200]).mean() < 0.08
    assert regressor.predict_law(X[:200]).std().mean() == pytest.approx(0.5, abs=0.04)
    unseen = pd.DataFrame({"y": [np.nan, 2], "shop": ["a", "new"]})
    assert regressor.predict(unseen) == pytest.approx([1, 2], abs=0.3)
    labels = np.where(rng.logistic(size=2000) < means, "no", "yes")
    classifier = FlowClassifier(steps=20).fit(X, labels)
    assert abs(classifier.predict_proba(X)[:, 0] - stats.logistic.cdf(means)).mean() < 0.04


def test_the_estimators_fit_the_weighted_law():
    # Weights of exp(y) move a standard normal's mean to 1.
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(4000, 1)), rng.normal(size=4000)
    weights, options = np.exp(y), {"steps": 20, "objective": "likelihood"}
    regressor = FlowRegressor(**options).fit(X, y, sample_weight=weights)
    assert regressor.predict(X[:100]).mean() == pytest.approx(1, abs=0.1)
    density = FlowDensity(**options).fit(y[:, None], sample_weight=weights)
    assert density.score(y[:, None], sample_weight=weights) == pytest.approx(
        -stats.norm.entropy(), abs=0.08
    )
    labels = np.digitize(y, [-2, 0])
    classifier = FlowClassifier(**options).fit(X, labels, sample_weight=weights * (labels > 0))
    below = stats.norm.cdf(-1) - stats.norm.cdf(-3)
    assert classifier.predict_proba(X).mean(0) == pytest.approx([0, below, 1 - below], abs=0.03)


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical, pl.Enum(["S", "M", "L"])], ids=str)
def test_a_polars_frame_gives_the_predictions_of_a_pandas_one(kind):
    rng = np.random.default_rng(0)
    columns = {"size": rng.choice(["S", "M", "L", None], 200).tolist(), "x": [None, *range(199)]}
    X, y = pd.DataFrame(columns), rng.normal(size=200)
    if isinstance(kind, pl.Enum):
        X = X.astype({"size": pd.CategoricalDtype(["S", "M", "L"], ordered=True)})
    polar = pl.DataFrame(columns).cast({"size": kind})
    expected = FlowRegressor(steps=2, objective="likelihood").fit(X, y).predict(X)
    predicted = FlowRegressor(steps=2, objective="likelihood").fit(polar, y).predict(polar)
    np.testing.assert_allclose(predicted, expected)


def test_an_enum_comes_back_with_all_its_levels_in_their_order():
    sizes = pl.Series(["L", "S", "L", None] * 10, dtype=pl.Enum(["S", "M", "L"]))
    frame = pl.DataFrame({"size": sizes, "x": np.arange(40) % 7})
    model = triflow.fit_table(frame, steps=2, progress=False)
    for rows in (model.sample(50, seed=0), model.impute(frame, seed=0)):
        drawn = pa.array(rows["size"]).to_pandas()
        assert drawn.dtype == pd.CategoricalDtype(["S", "M", "L"], ordered=True)
        assert set(drawn.dropna()) == {"S", "L"}
        assert pl.from_pandas(rows, schema_overrides=frame.schema).schema == frame.schema


def test_pyro_takes_the_distribution_as_a_prior_and_as_a_guide():
    import pyro

    flow = random_flow(3, supports=MIXED)

    def model():
        with pyro.plate("rows", 4):
            return pyro.sample("x", flow.distribution())

    trace = pyro.poutine.trace(model).get_trace()
    x = trace.nodes["x"]["value"]
    assert x.shape == (4, 3)
    assert torch.allclose(trace.log_prob_sum(), flow.log_prob(x).sum())
    assert pyro.infer.Trace_ELBO().loss(model, model) == pytest.approx(0, abs=1e-4)
    assert pyro.infer.autoguide.AutoNormal(
        model, init_loc_fn=pyro.infer.autoguide.init_to_sample
    )()["x"].shape == (4, 3)
    assert pickle.loads(pickle.dumps(flow.distribution())).to_event(0).event_shape == (3,)


def test_the_transform_has_autograds_determinant_and_gives_the_flows_density():
    flow, context = random_flow(3, 1, torch.float64, supports=MIXED), torch.ones(1).double()
    transform, z = flow.transform(context), torch.randn(3).double()
    jacobian = torch.autograd.functional.jacobian(transform, z)
    assert torch.allclose(transform.log_abs_det_jacobian(z, transform(z)), jacobian.logdet())
    base = distributions.Independent(distributions.Normal(0 * z, 1), 1)
    law = distributions.TransformedDistribution(base, transform)
    x = law.sample((5,))
    assert torch.allclose(law.log_prob(x), flow.log_prob(x, context))


def test_a_grid_search_prefers_the_trained_estimator():
    pipeline = make_pipeline(StandardScaler(), FlowDensity(objective="likelihood"))
    search = GridSearchCV(pipeline, {"flowdensity__steps": [1, 60]}, cv=2).fit(banana(1000))
    assert search.best_params_ == {"flowdensity__steps": 60}
    assert search.best_estimator_[-1].sample(5, random_state=0).shape == (5, 2)


@pytest.mark.filterwarnings("ignore:Maximum number of epochs")
def test_sbi_learns_a_known_normal_posterior(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # sbi writes logs
    prior = distributions.MultivariateNormal(torch.zeros(2), torch.eye(2))
    theta = prior.sample((2000,))
    inference = NPE(prior, density_estimator=builder(), show_progress_bars=False)
    inference.append_simulations(theta, theta + 0.5 * torch.randn(2000, 2)).train(max_num_epochs=3)
    observed = torch.tensor([1.0, -0.5])
    posterior = inference.build_posterior().set_default_x(observed)
    truth = distributions.MultivariateNormal(0.8 * observed, 0.2 * torch.eye(2))
    draws = posterior.sample((2000,), show_progress_bars=False)
    assert abs(score(posterior, draws) - score(truth, draws)) < 0.05
    assert torch.allclose(draws.mean(0), truth.mean, atol=0.08)


def test_sbi_standardises_before_an_embedding_network():
    theta, x = torch.randn(2, 200, 2, generator=seeded())
    scaled = x * torch.tensor([1e3, 1e-9]) + torch.tensor([5e3, 0])
    network = nn.Linear(2, 3)
    first, second = (builder(network, seed=0)(theta, data) for data in (x, scaled))
    torch.testing.assert_close(first.embedding_net(x), second.embedding_net(scaled))
