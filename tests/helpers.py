"""Flows and data that several test files use."""

import numpy as np
import pandas as pd
import pytest
import torch

import triflow
from triflow.cdfs import CDF, Mixture, Spline
from triflow.conditioners import StageNetworks
from triflow.training import loop


class SinhLogistic(CDF):
    """A user's family, with only the required methods: its log-odds are y + exp(a) asinh(y)."""

    size = 1

    def log_odds(self, y, parameters):
        return y + parameters[0].exp() * torch.asinh(y)

    def log_density(self, y, parameters):
        log_odds = self.log_odds(y, parameters)
        slope = 1 + parameters[0].exp() / (1 + y**2).sqrt()
        return slope.log() + log_odds - 2 * torch.logaddexp(log_odds, torch.zeros_like(log_odds))


FAMILIES = [Mixture(), Spline(), SinhLogistic()]
every_family = pytest.mark.parametrize("cdf", FAMILIES, ids=lambda cdf: type(cdf).__name__)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def scramble(flow, strength=0.08):
    """Make each layer of a new flow depend on all that it may see."""
    generator = seeded(1)
    for module in flow.modules():
        if isinstance(module, StageNetworks):
            module.admit_waves()
            module.set_amplified(False)
    with torch.no_grad():
        for parameter in flow.parameters():
            parameter += strength * torch.randn(parameter.shape, generator=generator)
    return flow


def random_flow(features, context=0, dtype=torch.float32, **options):
    """An untrained flow with correlated columns, and nonlinear dependence on top."""
    flow = triflow.TriangularFlow(
        features, context, hidden_features=(16, 16, 16), seed=0, **options
    )
    width = features + context
    rows = torch.randn(300, width, generator=seeded()) @ (torch.eye(width) + 0.3)
    x = torch.stack([s.from_line(rows[:, j]) for j, s in enumerate(flow.supports)], dim=1)
    flow.calibrate(x, rows[:, features:] if context else None)
    return scramble(flow).to(dtype)


def banana(n, seed=0):
    """x0 ~ N(0, 1) and x1 ~ N(x0^2, 0.5^2)."""
    z = np.random.default_rng(seed).normal(size=(n, 2))
    return np.column_stack([z[:, 0], z[:, 0] ** 2 + 0.5 * z[:, 1]])


def banana_log_density(x):
    return -0.5 * x[:, 0] ** 2 - 2 * (x[:, 1] - x[:, 0] ** 2) ** 2 - np.log(np.pi)


def quick_fit(x, steps=200, **options):
    return triflow.fit(x, steps=steps, progress=False, **options)


def score(flow, x, *context):
    with torch.no_grad():
        return flow.log_prob(x, *context).mean().item()


def same_state(first, second):
    first, second = first.state_dict(), second.state_dict()
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def quick_table(frame, steps=1, **options):
    return triflow.fit_table(frame, steps=steps, progress=False, **options)


def reloaded(model, folder):
    model.save(folder / "model")
    return triflow.load(folder / "model")


def between_checks(monkeypatch, action):
    """Call ``action(block)`` before each run of steps."""
    advance = loop.Block._advance

    def spied(block, steps):
        action(block)
        return advance(block, steps)

    monkeypatch.setattr(loop.Block, "_advance", spied)


def take_slow_path(monkeypatch):
    monkeypatch.setenv("TRIFLOW_KERNELS", "off")


def stretched(flow):
    """With tails that begin early, so that many rows lie in them."""
    stretch = flow.coordinates.margins.stretch
    stretch.knots[:] = torch.linspace(1, 3, 9)[:, None, None]
    stretch.images[:] = 1 + (stretch.knots - 1) ** 1.2 * torch.tensor([[0.7], [1.5]])
    return flow


def visits(rows=400):
    """Categories, holes, a heap, a partial lookup, and times whose parts are missing as one."""
    rng = np.random.default_rng(0)
    z, shop = rng.normal(size=(3, rows)), rng.choice([*"abcdef"], rows)
    rare = rng.random(rows) < 0.04
    return pd.DataFrame(
        {
            "shop": np.where(rare, [f"stall {i % 40}" for i in range(rows)], shop),
            "town": np.where(rare, rng.choice(["x", "y"], rows), np.where(shop < "c", "x", "y")),
            "weight": z[0],
            "paid": np.where(z[0] < -0.5, 0, np.exp(z[0] + z[1]).round(1)),
            "score": np.where(z[1] > 1, np.nan, z[2] + z[1]),
            "time": pd.to_datetime(
                np.where(z[2] > 1, np.nan, 1e7 * rng.random(rows)).round(), unit="s"
            ),
        }
    )


def orders(rows=400):
    """The visits, with a rule of each kind."""
    frame, rng = visits(rows), np.random.default_rng(1)
    items = rng.integers(1, 9, rows)
    return frame.assign(
        items=items,
        returned=rng.integers(0, items + 1),
        due=frame.paid + items,
        left=frame.time + pd.to_timedelta(rng.integers(60, 900, rows), "s"),
        floor=(100 * frame.shop.str[0].map(ord) + rng.normal(size=rows)).round(1),
        till=np.where(frame.town == "x", rng.choice([*"pq"], rows), rng.choice([*"qrs"], rows)),
        heavier=frame.weight.where(rng.random(rows) < 0.9) + 2 * rng.random(rows),
    )


class Normal(CDF):
    """The standard normal law, with a parameter that does nothing."""

    size = 1

    def log_odds(self, y, parameters):
        return torch.special.log_ndtr(y) - torch.special.log_ndtr(-y) + 0 * parameters[0]

    def log_density(self, y, parameters):
        return -0.5 * (y**2 + np.log(2 * np.pi)) + 0 * parameters[0]


def normal_flow(effects, spreads, **options):
    """Exactly x = effects @ x + spreads * noise, within six of zero, and that normal law."""
    effects, spreads = np.array(effects, dtype=float), np.array(spreads, dtype=float)
    flow = triflow.TriangularFlow(len(spreads), cdf=Normal(), hidden_features=[4], **options)
    flow = flow.double().requires_grad_(False)
    flow.coordinates.margins.knee[:] = flow.coordinates.margins.gain[:] = 1e6
    flow.coordinates.spread[:] = torch.tensor(spreads)
    for column, parents in enumerate(flow.parents):
        flow.coordinates.regression[column, : len(parents)] = torch.tensor(
            effects[column, [*parents]]
        )
    root = np.linalg.inv(np.eye(len(spreads)) - effects) * spreads
    return flow, root @ root.T
