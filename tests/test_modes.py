"""torch's global modes, the machine's limits and misspelt options."""

import threading
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    banana,
    quick_fit,
    quick_table,
    random_flow,
    reloaded,
    same_state,
    seeded,
    take_slow_path,
)
from nflows.transforms import CompositeTransform, LULinear
from torch.utils._python_dispatch import TorchDispatchMode

import triflow
from triflow import memory, modes
from triflow.interop.nflows import NFlow, TriangularTransform
from triflow.reliability import failure_probability
from triflow.tables import read_table

X = banana(200).astype("float32")
FRAME = pd.DataFrame(X, columns=["a", "b"]).assign(c=[*"xy"] * 100)


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def autocast():
    return torch.autocast("cpu", dtype=torch.bfloat16)


def answers(flow):
    return [
        flow.log_prob(X),
        flow.inverse_rosenblatt(flow.rosenblatt(X)),
        flow.rsample(9, generator=seeded()),
        flow.sample(9, given={1: 2.0}, generator=seeded()),
        torch.tensor(failure_probability(flow, lambda x: 1 - x[:, 0], n=1000)),
        torch.tensor(triflow.diagnose(flow, X).classifier),
    ]


def test_autocast_changes_no_fit_and_no_answer():
    flow = quick_fit(X, 20)
    with autocast():
        other, inside = quick_fit(X, 20), answers(flow)
    assert same_state(flow, other)
    assert all(map(torch.equal, inside, answers(flow)))


def test_autocast_changes_no_compiled_density():
    flow, x = random_flow(2), torch.tensor(X)
    with autocast():
        inside = torch.compile(flow, fullgraph=True, backend="eager")(x)
    torch.testing.assert_close(inside, flow(x))


PRODUCTS = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
ROUNDINGS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "one backend": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "all backends": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
}


def precisions():
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "mixed"
    return overall, *(backend.fp32_precision for backend in PRODUCTS)


@pytest.fixture
def default_precision():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *PRODUCTS):
        backend.fp32_precision = "none"


class RoundedProducts(TorchDispatchMode):
    """Rounds the factors of float32 products to 10 bits, wherever the settings allow TF32."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        is_product = function.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm")
        if is_product and "tf32" in precisions() and arguments[-1].dtype == torch.float32:
            bits = (factor.contiguous().view(torch.int32) & -(2**13) for factor in arguments[-2:])
            arguments = *arguments[:-2], *(factor.view(torch.float32) for factor in bits)
        return function(*arguments, **options or {})


@pytest.mark.usefixtures("default_precision")
def test_tf32_changes_no_fit_and_no_answer(monkeypatch):
    take_slow_path(monkeypatch)
    with RoundedProducts():
        flow = quick_fit(X, 3)
        expected = answers(flow)
        torch.set_float32_matmul_precision("high")
        other, inside = quick_fit(X, 3), answers(flow)
    assert same_state(flow, other)
    assert all(map(torch.equal, inside, expected))


@pytest.mark.usefixtures("default_precision")
def test_tf32_spares_a_near_total_in_an_exported_flow():
    x = torch.randn(300, 3, generator=seeded())
    x[:, 2] = x[:, 0] + x[:, 1] + 1e-3 * x[:, 2]
    flow = triflow.TriangularFlow(3, seed=0)
    flow.calibrate(x)
    program = torch.export.export(flow, (x,)).module()
    torch.set_float32_matmul_precision("high")
    with RoundedProducts():
        torch.testing.assert_close(program(x), flow(x), atol=0.01, rtol=0)


@pytest.mark.usefixtures("default_precision")
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_callers_precision_returns_even_after_an_error(rounding):
    ROUNDINGS[rounding]()
    before = precisions()

    @modes.full_precision()
    def fail():
        with modes.full_precision():
            pass
        raise KeyError(precisions())

    with pytest.raises(KeyError, match="'highest', 'ieee', 'ieee'"):
        fail()
    assert precisions() == before
    if rounding == "all backends":  # They still inherit the setting.
        torch.backends.fp32_precision = "ieee"
        assert precisions() == ("highest", "ieee", "ieee")


@pytest.mark.usefixtures("default_precision")
def test_products_stay_exact_until_the_last_thread_is_done():
    has_entered, may_leave = threading.Event(), threading.Event()

    @modes.full_precision()
    def wait():
        has_entered.set()
        may_leave.wait()

    torch.set_float32_matmul_precision("high")
    first = threading.Thread(target=wait)
    first.start()
    has_entered.wait()
    with modes.full_precision():
        may_leave.set()
        first.join()
        assert precisions()[0] == "highest"
    assert precisions()[0] == "high"


@pytest.mark.parametrize("mode", [autocast, float64_by_default, lambda: torch.device("meta")])
def test_a_table_model_works_under_any_mode(mode, tmp_path):
    incomplete = FRAME[:5].assign(a=np.nan)
    expected = quick_table(FRAME).log_prob(FRAME)
    with mode():
        model = reloaded(quick_table(FRAME), tmp_path)
        model.train(FRAME, steps=1, progress=False, schedule=triflow.Stages(["a"], restart=True))
        scores, drawn = model.log_prob(FRAME), model.sample(2000, {"b": 1.0}, seed=0)
        filled, residuals = (
            model.impute(incomplete, seed=0),
            triflow.diagnose(model, FRAME).residuals,
        )
    assert scores.mean().item() == pytest.approx(expected.mean().item(), abs=0.05)
    assert (drawn.b == 1).all()
    assert filled.a.notna().all()
    assert residuals.mean() == pytest.approx(0.5, abs=0.05)


def test_a_flow_takes_conditions_where_float64_is_the_default():
    with float64_by_default():
        drawn = quick_fit(X, 5).sample(2000, given={1: 6.0}, generator=seeded())
    assert drawn[:, 0].unique().numel() > 1900


def test_a_flow_loaded_for_inference_can_train(tmp_path):
    flow = quick_fit(X, 1)
    with torch.inference_mode():
        loaded = reloaded(flow, tmp_path)
    for model in (flow, loaded):
        triflow.train(model, X, steps=30, progress=False)
    assert same_state(flow, loaded)


def test_a_float64_flow_composes_with_float32_transforms():
    flow, x = quick_fit(X.astype(float), 1), torch.tensor(X)
    chain = CompositeTransform([LULinear(2), TriangularTransform(flow), LULinear(2)])
    scores, forward = chain(x)
    back, inverse = chain.inverse(scores)
    torch.testing.assert_close((back, inverse), (x, -forward), atol=1e-3, rtol=1e-3)
    assert NFlow(flow).sample_and_log_prob(3)[0].dtype == torch.float64


def test_apples_gpu_is_refused_clearly():
    with pytest.raises(ValueError, match=r"float64.*device='cpu'"):
        quick_fit(X, device="mps")


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_counts(membership, file, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / file).parent.mkdir()
    (tmp_path / file).write_text("500000000\n")
    with pytest.raises(ValueError, match=r"there are 0\.5"):
        triflow.TriangularFlow(1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: triflow.fit(X, wieghts=1), r"^fit\(\) .* 'wieghts'; did you mean 'weights'"),
        (lambda: triflow.fit_table(FRAME, step=1), r"^fit_table\(\) .* mean 'steps'"),
        (lambda: triflow.fit_multiscale(X, sede=1), r"^fit_multiscale\(\) .* mean 'seed'"),
        (lambda: quick_table(FRAME).grow(FRAME, kind={}), r"TableModel.grow\(\) .* mean 'kinds'"),
        (lambda: read_table("a.csv", seperator=";"), r"^read_table\(\) .* mean 'separator'"),
    ],
)
def test_an_unknown_option_names_the_function_and_the_nearest_one(call, message):
    with pytest.raises(TypeError, match=message):
        call()
