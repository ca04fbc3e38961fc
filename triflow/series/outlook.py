"""Keep far forecasts on track, with a second shared layer that looks ahead directly.

A path is drawn one step at a time, so a small bias of each step adds up. The *outlook* is the law
of a number at any lead, given only the real history, so its errors cannot add up. But it says
nothing of how times and columns go together. So at each lead the paths keep their ranks, and move
towards the outlook's quantiles. That is ensemble copula coupling (Schefzik, Thorarinsdottir and
Gneiting 2013). The latest rows can widen the outlook, or reject it.
"""

from typing import NamedTuple

import numpy as np
import torch

from triflow.flow import TriangularFlow
from triflow.positions import View
from triflow.series.courses import Courses
from triflow.series.design import Record
from triflow.series.layers import Layers, Replay
from triflow.series.numbers import Recalled

FEWEST_PATHS = 64  # A path's rank needs so many others.
# The first step is never moved, and at this lead paths move half of the way.
_HALFWAY_LEAD = 12
_STANDARD_ERRORS = 2.5  # The origins' futures overlap, so one would reject by chance too often.
_LEAST_LOSS = 1e-100
_NORMAL_SCORES = np.linspace(-3, 3, 13)  # Quantiles are taken at these, and interpolated.


def view_ahead(replay: Replay, origins: np.ndarray, leads: np.ndarray) -> View:
    """Give the view ``(n, d, ...)`` of the slots ``origins + leads``, from before the origins."""
    assert replay.numbers
    channels, changes, ages, outside = replay.recalled
    seasons = replay.design.lags.seasons

    def at_phase(recalled: np.ndarray, smoothers: np.ndarray) -> np.ndarray:
        # Within one period of the origin, a seasonal smoother has seen nothing after the origin.
        periods, _, delays = smoothers.T.astype(int)
        is_seasonal = np.isin(periods, seasons) & (delays == 0)
        slots = origins[:, None] + is_seasonal * (leads[:, None] % periods)
        return recalled[slots, np.arange(len(periods))]

    assert replay.change_memory
    recalled = Recalled(
        at_phase(channels, replay.memory.smoothers),
        at_phase(changes, replay.change_memory.smoothers),
        ages[origins],
        outside[origins + leads],
    )
    features, centres, spreads = replay.numbers.describe(recalled)
    log_leads = np.broadcast_to(np.log1p(leads)[:, None, None], (*centres.shape, 1))
    context = np.concatenate([features, log_leads], -1, dtype=np.float32)
    return View(
        torch.from_numpy(context), *(torch.from_numpy(a[..., None]) for a in (centres, spreads))
    )


class Outlook(NamedTuple):
    """The layer, and how it is used.

    Attributes:
        horizon: The number of leads that it has learned.
        widening: The factor on its normal scores.
    """

    flow: TriangularFlow
    horizon: int
    widening: float = 1.0

    @torch.no_grad()
    def distances(
        self,
        layers: Layers,
        history: Record,
        known: np.ndarray,
        numbers: np.ndarray,
        generator: torch.Generator,
    ) -> np.ndarray:
        """Give how far futures ``(courses, n, steps, d)`` are from their ranks' quantiles.

        ``known`` is their context. The result ends at the horizon.
        """
        courses, count, steps, width = numbers.shape
        leads = min(steps, self.horizon)
        ahead = _with_holes_ahead(history, known[:, :leads], layers.design.step or 0)
        origins = (ahead.courses.starts + history.courses.lengths).repeat(leads)
        replay = Replay(layers.design, ahead, layers.numbers)
        view = view_ahead(replay, origins, np.tile(np.arange(leads), courses))
        scores = torch.from_numpy(_NORMAL_SCORES).view(-1, 1, 1, 1)
        quantiles = view.to_values(self.flow.from_normal(scores, view.context)).numpy()
        quantiles = quantiles.reshape(-1, courses, leads, width).swapaxes(0, 1)

        # The k-th lowest path gets the k-th lowest of some normal scores, at every lead.
        drawn = torch.randn(courses, count, 1, width, generator=generator).sort(1).values.numpy()
        drawn = self.widening * drawn
        places = (drawn - _NORMAL_SCORES[0]) / (_NORMAL_SCORES[1] - _NORMAL_SCORES[0])
        below = places.clip(0, len(_NORMAL_SCORES) - 2).astype(int)
        lower, upper = (np.take_along_axis(quantiles, below + k, 1) for k in (0, 1))
        targets = np.empty((courses, count, leads, width))
        order = numbers[:, :, :leads].argsort(1)
        np.put_along_axis(targets, order, lower + (places - below) * (upper - lower), 1)

        return targets - numbers[:, :, :leads]


def moved(numbers: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Move futures by a share of those distances. Beyond the horizon, the last move is kept."""
    leads = np.arange(numbers.shape[2]).clip(max=distances.shape[2] - 1)
    shares = leads**2 / (leads**2 + _HALFWAY_LEAD**2)
    return numbers + shares[:, None] * distances[:, :, leads]


def is_harmful(numbers: np.ndarray, distances: np.ndarray, truth: np.ndarray) -> bool:
    """Tell whether moving clearly raises the CRPS of paths ``(origins, n, steps, d)``."""
    _, count, steps, _ = numbers.shape
    weights = (2 * np.arange(count) - count + 1)[:, None, None] / (count * (count - 1))

    def losses(paths: np.ndarray) -> np.ndarray:
        crps = abs(paths - truth[:, None]).mean(1) - (weights * np.sort(paths, 1)).sum(1)
        return np.nan_to_num(crps)

    plain = losses(numbers)
    # Every column counts alike, whatever its units, and so does each doubling of the lead.
    units = plain.mean(0).clip(_LEAST_LOSS) * np.arange(1, steps + 1)[:, None]
    rises = ((losses(moved(numbers, distances)) - plain) / units).sum((1, 2))
    return bool(rises.mean() > _STANDARD_ERRORS * rises.std() / len(rises) ** 0.5)


def _with_holes_ahead(history: Record, known: np.ndarray, step: float) -> Record:
    """Add an empty slot to each course for each of its contexts ``(courses, leads, g)``."""
    courses, leads = history.courses, known.shape[1]
    stops = courses.starts + courses.lengths
    places = stops.repeat(leads)
    later = courses.ticks[stops - 1, None] + step * np.arange(1, leads + 1)
    longer = Courses(
        courses.lengths + leads, np.insert(courses.ticks, places, later.ravel()), places[:0]
    )
    numbers, cells = (np.insert(a, places, np.nan, 0) for a in (history.numbers, history.cells))
    all_known = np.insert(history.known, places, known.reshape(len(places), known.shape[2]), 0)
    return Record(longer, numbers, cells, all_known, history.constants)
