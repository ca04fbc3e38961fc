"""Keep far forecasts on track, with a second shared layer that looks ahead directly.

A path is drawn one step at a time, so a small bias of each step adds up. The *outlook* is the law
of a number at any lead, given only the real history, so its errors cannot add up. But it says
nothing of how times and columns go together. So at each lead the paths keep their ranks, and move
towards the outlook's quantiles. That is ensemble copula coupling (Schefzik, Thorarinsdottir and
Gneiting 2013). The latest rows choose how far they move, which may be not at all.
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
_SHARES = (0.5, 0.75, 1.0)
_LEAD_AT_HALF_SHARE = 4  # The first step is never moved, and the next few only a little.
_LEAST_GAIN = 0.01  # Moving must lower the paths' loss by this share, and by a standard error.
_NORMAL_SCORES = np.linspace(-3, 3, 13)  # Quantiles are taken at these, and interpolated.


def view_ahead(replay: Replay, origins: np.ndarray, leads: np.ndarray) -> View:
    """Give the view ``(n, d, ...)`` of the slots ``origins + leads``, from before the origins."""
    assert replay.numbers
    channels, sizes, ages, outside = replay.recalled
    seasons = replay.design.lags.seasons

    def at_phase(recalled: np.ndarray, periods: np.ndarray) -> np.ndarray:
        # Within one period of the origin, a seasonal smoother has not yet been changed.
        shifts = np.where(
            np.isin(periods[:, 0], seasons) & (periods[:, 2] == 0),
            leads[:, None] % periods[:, 0],
            0,
        )
        return recalled[origins[:, None] + shifts.astype(int), np.arange(len(periods))]

    assert replay.size_memory
    recalled = Recalled(
        at_phase(channels, replay.memory.smoothers),
        at_phase(sizes, replay.size_memory.smoothers),
        ages[origins],
        outside[origins + leads],
    )
    features, centres, spreads = replay.numbers.describe(recalled)
    log_leads = np.broadcast_to(np.log1p(leads)[:, None, None], (*centres.shape, 1))
    context = np.concatenate([features, log_leads], -1, dtype=np.float32)
    return View(*map(torch.from_numpy, (context, centres[..., None], spreads[..., None])))  # type: ignore[arg-type]


class Outlook(NamedTuple):
    """The layer, the number of leads that it has learned, and the share of the way that paths move."""

    flow: TriangularFlow
    horizon: int
    share: float = 1.0

    def moves(
        self,
        layers: Layers,
        history: Record,
        known: np.ndarray,
        numbers: np.ndarray,
        generator: torch.Generator,
    ) -> np.ndarray:
        """Give what to add to futures ``(courses, n, steps, d)``, whose context is ``known``.

        Beyond the horizon, each path keeps its last move.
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
        places = (drawn - _NORMAL_SCORES[0]) / (_NORMAL_SCORES[1] - _NORMAL_SCORES[0])
        below = places.clip(0, len(_NORMAL_SCORES) - 2).astype(int)
        lower, upper = (np.take_along_axis(quantiles, below + k, 1) for k in (0, 1))
        targets = np.empty((courses, count, leads, width))
        order = numbers[:, :, :leads].argsort(1)
        np.put_along_axis(targets, order, lower + (places - below) * (upper - lower), 1)

        ramp = np.arange(leads)[:, None] / (np.arange(leads)[:, None] + _LEAD_AT_HALF_SHARE)
        moves = self.share * ramp * (targets - numbers[:, :, :leads])
        return moves[:, :, np.arange(steps).clip(max=leads - 1)]


def best_share(numbers: np.ndarray, moves: np.ndarray, truth: np.ndarray) -> float:
    """Choose how far paths ``(origins, n, steps, d)`` move, by their CRPS on the true values."""
    count = numbers.shape[1]
    weights = (2 * np.arange(count) - count + 1)[:, None, None] / (count * (count - 1))

    def losses(share: float) -> np.ndarray:
        paths = np.sort(numbers + share * moves, 1)
        crps = abs(paths - truth[:, None]).mean(1) - (weights * paths).sum(1)
        return np.nansum(crps, 1)

    plain = losses(0)
    # Every column counts alike, whatever its units.
    gains = {
        share: ((plain - losses(share)) / plain.mean(0).clip(1e-300)).mean(1) for share in _SHARES
    }
    best = max(gains, key=lambda share: gains[share].mean())
    error = gains[best].std() / len(plain) ** 0.5
    return best if gains[best].mean() > max(_LEAST_GAIN, error) else 0.0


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
