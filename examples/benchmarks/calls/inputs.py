"""The made-up inputs, and the models that are fitted to them. No default was tuned on these.

Each is built when a case first needs it. A case that times ``fit`` leaves its model for the others.
"""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import triflow

# Sampling is timed on trained flows, since its cost depends on what they have learned.
FLOW_STEPS = 600
FACTORS = 4
SCRATCH = tempfile.TemporaryDirectory()


def scratch(name: str) -> Path:
    """A path in a folder that is removed at exit."""
    return Path(SCRATCH.name) / name


def curved_rows(rows: int, columns: int, seed: int = 0) -> Tensor:
    """Standardised, skewed columns that depend on a few hidden factors, and so on each other."""
    law, draws = torch.Generator().manual_seed(columns), torch.Generator().manual_seed(seed)
    mean_loadings, spread_loadings = torch.randn(2, FACTORS, columns, generator=law) / 2
    factors = torch.randn(rows, FACTORS, generator=draws)
    means, spreads = factors @ mean_loadings, 0.5 * (factors @ spread_loadings).sigmoid()
    x = means + (2 * means).sin() / 2 + spreads * torch.randn(rows, columns, generator=draws)
    x = x + x.relu().square() / 4
    return (x - x.mean(0)) / x.std(0)


def orders(rows: int, measurements: int, seed: int = 0) -> pd.DataFrame:
    """A shop's orders, with categories, times, rules, missing cells and some further numbers."""
    rng = np.random.default_rng(seed)
    product = rng.zipf(1.5, rows) % 24
    quantity = 1 + rng.poisson(1 + product % 3)
    price = (quantity * rng.lognormal(2 + product / 12, 0.3)).round(2)
    express = rng.random(rows) < price / (price + 100)
    postage = (express * rng.gamma(9, 1, rows)).round(2)
    placed = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(10**6, size=rows), "min")
    hours = rng.gamma(4, np.where(express, 5, 20)).round()
    frame = pd.DataFrame(
        {
            "product": [f"model {chr(ord('A') + code)}" for code in product],
            "department": np.array(["garden", "kitchen", "toys", "tools"])[product % 4],
            "quantity": quantity,
            "service": np.where(express, "express", "standard"),
            "price": price,
            "postage": postage,
            "total": (price + postage).round(2),
            "placed": placed,
            "delivered": placed + pd.to_timedelta(hours, "h"),
            "rating": pd.Series(1 + rng.binomial(4, 100 / (100 + hours))).mask(quantity % 4 == 0),
        }
    )
    further = pd.DataFrame(curved_rows(rows, measurements, seed).double().numpy().round(2))
    return frame.join(further.add_prefix("size_"))


@dataclass
class Columns:
    """The input of a case that needs no rows."""

    count: int

    def __str__(self) -> str:
        return f"{self.count} columns"


@dataclass
class Numbers:
    """Continuous rows, and a flow of them."""

    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.columns}"

    @cached_property
    def x(self) -> Tensor:
        return curved_rows(self.rows, self.columns)

    @cached_property
    def held_out(self) -> Tensor:
        return curved_rows(self.rows, self.columns, seed=1)

    def fit(self) -> triflow.TriangularFlow:
        self.flow = triflow.fit(self.x, steps=FLOW_STEPS, progress=False)
        return self.flow

    flow = cached_property(fit)


@dataclass
class Orders:
    """A table, and a model of it."""

    rows: int
    measurements: int

    def __str__(self) -> str:
        return f"{self.rows:,} x {self.frame.shape[1]}, mixed"

    @cached_property
    def frame(self) -> pd.DataFrame:
        return orders(self.rows, self.measurements)

    @cached_property
    def held_out(self) -> pd.DataFrame:
        return orders(self.rows, self.measurements, seed=1)

    def fit(self) -> triflow.tables.TableModel:
        self.model = triflow.fit_table(self.frame, progress=False)
        return self.model

    model = cached_property(fit)

    def with_missing_cells(self, rows: int) -> pd.DataFrame:
        """Held-out rows, of which a tenth of the cells are hidden, but no times."""
        frame = self.held_out[:rows]
        hidden = np.random.default_rng(0).random(frame.shape) < 0.1
        return frame.mask(hidden & ~frame.columns.isin(["placed", "delivered"]))


NARROW, WIDE = Numbers(4096, 8), Numbers(8192, 64)
SHORT, LONG = Orders(1000, 2), Orders(20_000, 10)
