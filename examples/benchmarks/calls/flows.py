"""A flow as a module: its training, its methods and its files. Then the other ways to fit one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
import pyvinecopulib
import torch
import zuko
from peers import fit_zuko, zuko_for_speed
from torch import Tensor, nn
from torch.special import ndtr, ndtri

import triflow
from calls.cases import Call, Calls, Cases
from calls.inputs import FLOW_STEPS, NARROW, WIDE, Columns, Numbers, scratch

CASES = Cases()
BATCH = 256
FEW_STEPS = 50


def in_batches(method: Callable[[Tensor], object], rows: Tensor) -> dict[str, Call]:
    """zuko's coupling NSF at two batch sizes, since which is the faster depends on the cache."""

    def run(size: int) -> None:
        for batch in rows.split(size):
            method(batch)

    return {f"zuko coupling NSF, {size:,} at a time": partial(run, size) for size in (512, 4096)}


def coupling_law(given: Numbers) -> torch.distributions.Distribution:
    return zuko_for_speed(given.columns, coupling=True)()


@cache
def narrow_vine() -> pyvinecopulib.Vinedist:
    """A vine is the fastest peer only for one narrow row, so no wide one is fitted."""
    return pyvinecopulib.Vinedist.from_data(NARROW.x[:300].double().numpy())


def backward_pass(module: nn.Module, loss: Callable[[], Tensor]) -> Call:
    def run() -> None:
        module.zero_grad()
        loss().backward()

    return run


@CASES.add(f"`fit`, {FLOW_STEPS} steps", NARROW, WIDE, gradients=True)
def fit(given: Numbers) -> Calls:
    peer = partial(fit_zuko, "NSF", "B", given.x, given.held_out[:500], FLOW_STEPS, 0)
    # On the wide rows, zuko alone would take a tenth of the benchmark's time.
    return given.fit, {"zuko NSF, as many steps": peer} if given is NARROW else {}


@CASES.add(f"`train`, {FEW_STEPS} steps more", NARROW, WIDE)
def train(given: Numbers) -> Calls:
    copy = given.flow.marginal(given.columns)
    return partial(triflow.train, copy, given.x, steps=FEW_STEPS, progress=False), {}


@CASES.add(f"`grow` by a column, {FEW_STEPS} steps", NARROW, WIDE)
def grow(given: Numbers) -> Calls:
    smaller = given.flow.marginal(given.columns - 1)
    return partial(triflow.grow, smaller, given.x, steps=FEW_STEPS, progress=False), {}


@CASES.add("`TriangularFlow()`", NARROW, WIDE)
def build(given: Numbers) -> Calls:
    peer = partial(zuko_for_speed, given.columns)
    return partial(triflow.TriangularFlow, given.columns), {"zuko NSF": peer}


@CASES.add("`calibrate`", NARROW, WIDE)
def calibrate(given: Numbers) -> Calls:
    return partial(triflow.TriangularFlow(given.columns).calibrate, given.x), {}


@CASES.add("`match_tails`", NARROW, WIDE)
def match_tails(given: Numbers) -> Calls:
    return given.flow.marginal(given.columns).match_tails, {}


@CASES.add(
    f"`log_prob(x).backward()`, {BATCH} rows", NARROW, WIDE, gradients=True, most_ratio=1 / 6
)
def likelihood_step(given: Numbers) -> Calls:
    flow, peer, x = given.flow, zuko_for_speed(given.columns), given.x[:BATCH]
    ours = backward_pass(flow, lambda: -flow.log_prob(x).mean())
    return ours, {"zuko NSF": backward_pass(peer, lambda: -peer().log_prob(x).mean())}


def sampling_step(given: Numbers, inverted: bool) -> Calls:
    """A MAF takes a pass for each column to draw. Inverted, it takes as many to score a row."""
    flow, peer = given.flow, zuko.flows.MAF(given.columns, transforms=3, hidden_features=(64, 64))
    if inverted:
        peer = zuko.flows.Flow(peer.transform.inv, peer.base)
    ours = backward_pass(flow, lambda: flow.rsample(BATCH).square().mean())
    theirs = backward_pass(peer, lambda: peer().rsample((BATCH,)).square().mean())
    return ours, {"zuko MAF, inverted" if inverted else "zuko MAF": theirs}


SAMPLING_STEP = f"A step through `rsample`, {BATCH} rows", NARROW, WIDE
CASES.add(*SAMPLING_STEP, gradients=True, most_ratio=1 / 2)(partial(sampling_step, inverted=False))
CASES.add(*SAMPLING_STEP, gradients=True)(partial(sampling_step, inverted=True))


@CASES.add("`log_prob`, one row", WIDE)
@CASES.add("`log_prob`, one row", NARROW, most_seconds=75e-6)
def one_density(given: Numbers) -> Calls:
    row = given.x[:1]
    peers = {"zuko coupling NSF": partial(coupling_law(given).log_prob, row)}
    if given is NARROW:
        peers["pyvinecopulib"] = partial(narrow_vine().logpdf, row.double().numpy())
    return partial(given.flow.log_prob, row), peers


@CASES.add("`sample`, one row", WIDE)
@CASES.add("`sample`, one row", NARROW, most_seconds=49e-6)
def one_draw(given: Numbers) -> Calls:
    peers = {"zuko coupling NSF": partial(coupling_law(given).sample, (1,))}
    if given is NARROW:
        peers["pyvinecopulib"] = partial(narrow_vine().sample, 1)
    return partial(given.flow.sample, 1), peers


@CASES.add("`sample`", NARROW, WIDE, most_ratio=1 / 12)
def sample(given: Numbers) -> Calls:
    law = coupling_law(given)
    peers = in_batches(lambda batch: law.sample((len(batch),)), given.x)
    return partial(given.flow.sample, given.rows), peers


@CASES.add("`sample_and_log_prob`", NARROW, WIDE)
def sample_and_log_prob(given: Numbers) -> Calls:
    law = coupling_law(given)
    peers = in_batches(lambda batch: law.rsample_and_log_prob((len(batch),)), given.x)
    return partial(given.flow.sample_and_log_prob, given.rows), peers


@CASES.add("`log_prob`", NARROW, WIDE)
def log_prob(given: Numbers) -> Calls:
    return partial(given.flow.log_prob, given.x), in_batches(coupling_law(given).log_prob, given.x)


@CASES.add("`conditional_log_probs`", NARROW, WIDE)
def conditional_log_probs(given: Numbers) -> Calls:
    return partial(given.flow.conditional_log_probs, given.x), {}


@CASES.add("`to_normal`", NARROW, WIDE)
def to_normal(given: Numbers) -> Calls:
    peers = in_batches(coupling_law(given).transform, given.x)
    return partial(given.flow.to_normal, given.x), peers


@CASES.add("`from_normal`", NARROW, WIDE)
def from_normal(given: Numbers) -> Calls:
    z = torch.randn_like(given.x)
    return partial(given.flow.from_normal, z), in_batches(coupling_law(given).transform.inv, z)


@CASES.add("`rosenblatt`", NARROW, WIDE)
def rosenblatt(given: Numbers) -> Calls:
    transform = coupling_law(given).transform
    peers = in_batches(lambda x: ndtr(transform(x)), given.x)
    return partial(given.flow.rosenblatt, given.x), peers


@CASES.add("`inverse_rosenblatt`", NARROW, WIDE)
def inverse_rosenblatt(given: Numbers) -> Calls:
    u, inverse = ndtr(torch.randn_like(given.x)), coupling_law(given).transform.inv
    peers = in_batches(lambda u: inverse(ndtri(u)), u)
    return partial(given.flow.inverse_rosenblatt, u), peers


@CASES.add("`marginal`", NARROW, WIDE)
def marginal(given: Numbers) -> Calls:
    return partial(given.flow.marginal, given.columns // 2), {}


@CASES.add("`save`, then `load`", NARROW, WIDE)
def save_and_load(given: Numbers) -> Calls:
    flow, peer, path = given.flow, zuko_for_speed(given.columns), scratch("flow")

    def ours() -> None:
        flow.save(path)
        triflow.load(path)

    def theirs() -> None:
        torch.save(peer.state_dict(), path)
        zuko_for_speed(given.columns).load_state_dict(torch.load(path))

    return ours, {"zuko NSF's `state_dict`": theirs}


@CASES.add("`fit_density`", Columns(3), Columns(12))
def fit_density(columns: Columns) -> Calls:
    def log_density(x: Tensor) -> Tensor:
        """A chain in which each column follows the sine of the one before."""
        return -x[:, 0].square() / 2 - 2 * (x[:, 1:] - (2 * x[:, :-1]).sin()).square().sum(1)

    return partial(triflow.fit_density, log_density, columns.count, progress=False), {}


@CASES.add("`bootstrap`, 2 refits", Numbers(100, 1), Numbers(1000, 3))
def bootstrap(given: Numbers) -> Calls:
    def far_quantile(flow: triflow.TriangularFlow) -> Tensor:
        return flow.conditional(0).quantile(0.99)

    return partial(triflow.bootstrap, far_quantile, given.x, refits=2, progress=False), {}


@CASES.add("`Cycle`", NARROW, WIDE)
def cycle(given: Numbers) -> Calls:
    return partial(triflow.Cycle(given.flow, given.flow), given.x), {}


@dataclass
class Pictures:
    """Square Brownian sheets, and a multiscale model of them."""

    count: int
    side: int
    basis: str

    def __str__(self) -> str:
        return f"{self.count} pictures of {self.side} x {self.side}, {self.basis}"

    @cached_property
    def x(self) -> np.ndarray:
        noise = np.random.default_rng(0).normal(size=(self.count, self.side, self.side))
        return (4 * noise.cumsum(1).cumsum(2)).round().astype(np.float32)

    def fit(self) -> triflow.multiscale.MultiscaleFlow:
        self.model = triflow.fit_multiscale(self.x, self.basis, steps=FEW_STEPS, progress=False)
        return self.model

    model = cached_property(fit)


PICTURES = [
    Pictures(*size, basis) for size in ((100, 8), (200, 32)) for basis in ("haar", "pixels")
]


@CASES.add(f"`fit_multiscale`, {FEW_STEPS} steps", *PICTURES)
def fit_multiscale(given: Pictures) -> Calls:
    return given.fit, {}


@CASES.add("A multiscale `log_prob`", *PICTURES)
def picture_density(given: Pictures) -> Calls:
    return partial(given.model.log_prob, given.x), {}


@CASES.add("A multiscale `sample`", *PICTURES)
def picture_sample(given: Pictures) -> Calls:
    return partial(given.model.sample, given.count), {}


@CASES.add("A multiscale `coarsen`, then `upsample`", *PICTURES)
def upsample(given: Pictures) -> Calls:
    model = given.model
    return lambda: model.upsample(model.coarsen(given.x, 1), 1), {}
