"""Sparse flows, and finding their order and parents."""

import networkx
import numpy as np
import pytest
import torch
from helpers import quick_fit, random_flow, score, seeded, take_slow_path
from scipy import stats

import triflow
from triflow.conditioners import StageNetworks

GRAPH = {0: [3], 1: [0], 2: [1, 4], 4: [3]}


def matrix_of(graph):
    return np.array([[parent in graph.get(j, ()) for parent in range(5)] for j in range(5)])


@pytest.mark.parametrize(
    "parents",
    [GRAPH, [[3], [0], [1, 4], [], [3]], matrix_of(GRAPH), networkx.DiGraph(matrix_of(GRAPH).T)],
    ids=["mapping", "lists", "matrix", "networkx"],
)
def test_a_conditional_depends_on_its_parents_and_on_nothing_else(parents):
    flow = random_flow(5, 1, torch.float64, parents=parents)
    context = torch.ones(1)
    x = flow.sample((), context)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.to_normal(x, context), x)
    assert np.array_equal(jacobian != 0, matrix_of(GRAPH) | np.eye(5, dtype=bool))
    normal = stats.norm.logpdf(flow.to_normal(x, context).detach()).sum()
    assert score(flow, x, context) == pytest.approx(normal + jacobian.logdet())


def test_a_sparse_flow_samples_its_own_density_and_inverts_its_map(tmp_path):
    random_flow(5, parents=GRAPH).save(tmp_path / "sparse")
    flow = triflow.load(tmp_path / "sparse")
    x = flow.sample(20_000, generator=seeded())
    z = flow.to_normal(x).detach()
    assert min(stats.kstest(column, "norm").pvalue for column in z.T) > 1e-3
    assert (torch.corrcoef(z.T) - torch.eye(5)).abs().max() < 0.025
    assert torch.allclose(flow.from_normal(z), x, atol=1e-3)
    flow.rsample(5).sum().backward()
    assert (flow.layers.networks.weights[-1].grad.flatten(1).norm(dim=1) > 0).all()


def test_independent_layers_are_sampled_together(monkeypatch):
    calls, original = [], StageNetworks.forward_some
    take_slow_path(monkeypatch)
    monkeypatch.setattr(
        StageNetworks, "forward_some", lambda *given: calls.append(given[1]) or original(*given)
    )
    triflow.TriangularFlow(6, parents={j: [0] for j in range(1, 6)}).sample(3)
    assert [[*range(6)[stages]] for stages in calls] == [[0], [1, 2, 3, 4, 5]]


def test_the_size_of_a_chain_is_proportional_to_its_length():
    def size(d):
        flow = triflow.TriangularFlow(d, parents={j: [j - 1] for j in range(1, d)})
        return sum(tensor.numel() for tensor in (*flow.parameters(), *flow.buffers()))

    assert size(1000) == pytest.approx(10 * size(100), rel=0.01)


def test_a_shuffled_markov_chain_is_found_from_a_thousand_rows():
    rng = np.random.default_rng(0)
    place = rng.permutation(40)
    law = stats.multivariate_normal(cov=0.8 ** abs(place[:, None] - place), seed=rng)
    flow = quick_fit(law.rvs(1000), steps=30, order="auto", parents="auto")
    test = law.rvs(5000)
    assert law.logpdf(test).mean() - score(flow, test) < 0.4
    edges = [abs(place[j] - place[p]) for j, seen in enumerate(flow.parents) for p in seen]
    assert edges.count(1) == 39
    assert len(edges) <= 43


def test_dependence_without_correlation_is_found():
    a, b, c, d, e = np.random.default_rng(0).normal(size=(5, 1500))
    x = np.column_stack([a**2 + 0.3 * b, c, a, np.exp(-(c**2)) * d, e])
    flow = quick_fit(x, steps=1, order="auto", parents="auto")
    edges = {frozenset((j, p)) for j, seen in enumerate(flow.parents) for p in seen}
    assert edges == {frozenset((0, 2)), frozenset((1, 3))}
    assert flow.parents[0] == (2,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parents": {0: [1], 1: [2], 2: [0]}}, "parents has a cycle"),
        ({"parents": {0: [0]}}, "parents has a cycle"),
        ({"parents": {0: [3]}}, "at most 2"),
        ({"parents": {0: [1]}, "order": [0, 1, 2]}, "before its parent 1"),
        ({"order": [0, 1, 1]}, "each column from 0 to 2 once"),
        ({"parents": "auto"}, "find them from rows"),
        ({"parents": np.ones((3, 3))}, "must be boolean"),
    ],
)
def test_a_bad_graph_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        triflow.TriangularFlow(3, **options)


def test_a_dense_flow_beyond_any_memory_is_refused():
    with pytest.raises(ValueError, match=r"needs about .* GB.*parents"):
        triflow.TriangularFlow(40_000)
    with pytest.raises(ValueError, match=r"needs about .* GB.*parents"):
        triflow.fit(np.zeros((10, 40_000), dtype=np.float32))


def test_a_smooth_curve_keeps_the_parents_that_its_ranks_blur():
    # Each point continues the line through the last two, up to a noise that is finer than ranks.
    steps = np.random.default_rng(0).normal(size=(200, 8)) * [1, 0.03, *[1e-4] * 6]
    steps[:, 1:] = steps[:, 1:].cumsum(1)
    flow = quick_fit(steps.cumsum(1), steps=1, parents="auto")
    assert all({column - 2, column - 1} <= {*flow.parents[column]} for column in range(3, 8))
