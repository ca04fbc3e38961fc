"""Series and panels, beside a vector autoregression."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy import signal
from series_peers import VectorAutoregression

import triflow
from calls.cases import Calls, Cases

CASES = Cases()
SEASON, PATHS, STEPS = 24, 1000, 48
PEER = f"A VAR({SEASON}) in numpy"


@dataclass
class Series:
    """Correlated autoregressions with a daily wave."""

    times: int
    columns: int

    def __str__(self) -> str:
        return f"{self.times:,} times x {self.columns}"

    @cached_property
    def x(self) -> np.ndarray:
        errors = np.random.default_rng(0).standard_t(5, (self.times, self.columns)).cumsum(1)
        wave = 3 * np.sin(2 * np.pi * np.arange(self.times) / SEASON)
        return wave[:, None] + signal.lfilter([1], [1, -0.8], errors, axis=0)

    def fit(self) -> triflow.series.SeriesModel:
        self.model = triflow.fit_series(self.x, progress=False)
        return self.model

    model = cached_property(fit)


@dataclass
class Panel:
    """Yearly measurements that wander, until each person drops out."""

    persons: int

    def __str__(self) -> str:
        return f"{self.persons:,} persons"

    def fit(self) -> triflow.series.SeriesModel:
        rng = np.random.default_rng(0)
        keys = np.arange(self.persons).repeat(rng.geometric(0.2, self.persons))
        frame = pd.DataFrame({"key": keys, "level": rng.normal(size=len(keys))})
        frame["level"] = frame.groupby("key").level.cumsum().round(1)
        frame["is_high"] = frame.level + rng.normal(size=len(keys)) > 1
        self.model = triflow.fit_series(frame, groups="key", progress=False)
        return self.model

    model = cached_property(fit)


SERIES = Series(500, 2), Series(10_000, 8)
PANELS = Panel(100), Panel(5000)


@CASES.add("`fit_series`", *SERIES)
def fit_series(given: Series) -> Calls:
    return given.fit, {PEER: partial(VectorAutoregression, given.x, SEASON)}


@CASES.add(f"`forecast`, {PATHS:,} paths of {STEPS} steps", *SERIES)
def forecast(given: Series) -> Calls:
    peer = partial(VectorAutoregression(given.x, SEASON).paths, given.x, STEPS, PATHS)
    return partial(given.model.forecast, given.x, STEPS, PATHS), {PEER: peer}


@CASES.add("A series' `log_prob`", *SERIES)
def series_density(given: Series) -> Calls:
    return partial(given.model.log_prob, given.x), {}


@CASES.add("`fit_series` of a panel", *PANELS)
def fit_panel(given: Panel) -> Calls:
    return given.fit, {}


@CASES.add("A panel's `sample`", *PANELS)
def panel_sample(given: Panel) -> Calls:
    return partial(given.model.sample, given.persons), {}
