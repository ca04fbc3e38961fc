"""Calibrate a flow: set its coordinates and its layers' starting laws from the training rows.

Training and ``TriangularFlow.calibrate`` call this. It works on a float64 copy on the CPU, in four
steps: the margins with the ridge regression, the lasso of ``effects.py``, the starting laws, and
the targets for the tails (``columns/knots.py``). A *level* is a value after its margin. All that is
particular to a kind of column comes from the column's type.
"""

import copy
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow.columns.fitting import SmoothMargin, fit_insets, fit_margins, outline_columns
from triflow.columns.knots import store_tail_bands
from triflow.columns.outline import Outline
from triflow.columns.tails import Tails
from triflow.columns.ties import TieSpreader, even_fractions
from triflow.flow.calibration.effects import fit_effects
from triflow.flow.calibration.regression import fit_regression
from triflow.flow.construction.leading import copy_leading
from triflow.flow.coordinates import Coordinates
from triflow.flow.layers import Layers
from triflow.rows import Rows, first_repeats

# Straight (almost linear) margins cannot give power-law tails, so they are chosen only if they gain
# this many nats a column.
_LEAST_GAIN = 0.05
# An entropy is estimated from up to so many gaps. Each tail is left out, up to this part of a gap.
_MOST_GAPS, _OUTER_GAPS = 64, 0.2
_FEWEST_STARTING_ROWS = 20  # Fewer rows would start a layer as a spike on each of them.
_STARTING_PROBABILITIES = (np.arange(256) + 0.5) / 256


@torch.no_grad()
def calibrate(
    coordinates: Coordinates,
    layers: Layers,
    rows: Rows,
    tails: Mapping[int, Tails],
    kept: Coordinates | None = None,
    groups: Tensor | None = None,
    tail_rng: np.random.Generator | None = None,
) -> None:
    """Fit the coordinates to the rows, and start the layers at their residuals' quantiles.

    Args:
        coordinates: A new flow's coordinates. They take the data's dtype if that is wider.
        layers: That flow's layers.
        rows: The training rows.
        tails: The declared tails, by column.
        kept: The coordinates of a flow's leading columns, if those are frozen and must not change.
        groups: Each row's group number ``(n,)``, such as the person that it is about.
        tail_rng: If given, each tail is a draw from its posterior, as the bootstrap needs.
    """
    sources = (coordinates.spread, rows.x, rows.context, (kept or coordinates).spread)
    is_double = any(source.dtype == torch.float64 for source in sources)
    calibration = _Calibration(coordinates, rows, tails, kept, groups, tail_rng)

    # Bending each column towards a normal law helps most tables, but it also bends linear
    # relations. So straight margins are tried too, and the tighter residuals decide.
    best = calibration.trial(straight=False)
    if best.margins:  # Only continuous columns have a margin that could be straight.
        straight = calibration.trial(straight=True)
        if straight.entropy + _LEAST_GAIN < best.entropy:
            best = straight

    fitted = best.coordinates
    fit_effects(fitted, calibration.rows, groups, calibration.new_stages)
    layers.start_from(starting_quantiles(fitted, calibration.rows).T)
    # A stretch may begin within the data if there is no other column whose relation it could
    # distort. In a bootstrap it must, or the randomly drawn tail would have little effect.
    is_alone = len(fitted.spread) == 1
    store_tail_bands(fitted.margins, best.margins, begin_in_data=is_alone or tail_rng is not None)
    calibration.restore_kept(fitted)
    fitted.calibrated.fill_(True)
    coordinates.load_state_dict((fitted if is_double else fitted.float()).state_dict())


def starting_quantiles(coordinates: Coordinates, rows: Rows) -> Tensor:
    """Return the quantiles ``(stages, 256)`` of the rows' residuals, which layers start from."""
    located = coordinates.levels(rows.x, rows.context)
    locations = coordinates.locations(located, rows.x)
    fractions = torch.from_numpy(even_fractions(len(rows.x)))

    quantiles = []
    for stage, column in enumerate(coordinates.columns):
        levels, level_weights = column.starting_levels(located.positions(stage), fractions)
        if level_weights.count_nonzero() < min(_FEWEST_STARTING_ROWS, len(levels)):
            quantiles.append(4 * _STARTING_PROBABILITIES - 2)  # This is uniform on [-2, 2].
            continue
        residuals = (levels - locations[stage]) / coordinates.spread[coordinates.context + stage]
        outline = Outline.of(
            residuals.numpy(), (rows.weights * level_weights).numpy(), most_clusters=0
        )
        quantiles.append(outline.quantiles(_STARTING_PROBABILITIES))
    return torch.from_numpy(np.stack(quantiles))


class _Trial(NamedTuple):
    """Coordinates with one choice of margins, and how well those suit the regression.

    Attributes:
        coordinates: The coordinates, with margins and regression fitted.
        margins: The fits of the continuous columns, by column index.
        entropy: The residuals' mean entropy, in the data's units. Lower is better.
    """

    coordinates: Coordinates
    margins: dict[int, SmoothMargin]
    entropy: float


class _Calibration:
    """What the trials of one calibration share. The arguments are those of ``calibrate``.

    Attributes:
        rows: The rows in float64, with their ties spread, and with weights that sum to 1.
        new_stages: The stages that are not kept.
    """

    def __init__(
        self,
        coordinates: Coordinates,
        rows: Rows,
        tails: Mapping[int, Tails],
        kept: Coordinates | None,
        groups: Tensor | None,
        tail_rng: np.random.Generator | None,
    ) -> None:
        self.kept = kept
        self.groups = groups
        self.new_stages = range(kept.wiring.stages if kept else 0, coordinates.wiring.stages)
        self.blank = copy.deepcopy(coordinates).cpu().double()
        margins = self.blank.margins
        fit_insets(margins, rows.x.T.double())

        x = TieSpreader(rows.x, margins.types)(rows.x, torch.Generator().manual_seed(0))
        weights = rows.weights / rows.weights.sum()
        self.rows = Rows(x, rows.context.double(), weights)
        value_weights = _value_weights(rows.x, weights, groups)
        self.outlines = outline_columns(margins, x.T, value_weights, tails, tail_rng)
        # A context has no law to learn, so it needs no clusters.
        context = self.rows.context.T
        self.context_outlines = outline_columns(
            self.blank.context_margins, context, weights.expand_as(context), {}, most_clusters=0
        )

    def trial(self, straight: bool) -> _Trial:
        """Fit the margins, bent or ``straight``, and then the regression on their levels."""
        trial = copy.deepcopy(self.blank)
        margins = fit_margins(trial.margins, self.outlines, straight)
        fit_margins(trial.context_margins, self.context_outlines, straight)
        self.restore_kept(trial)
        x, context, weights = self.rows
        located = trial.levels(x, context)

        columns = (*trial.context_margins.types, *trial.columns)
        if any(column.regressed for column in trial.columns):
            is_regressed = torch.tensor([[column.regressed] for column in columns])
            levels = located.levels.where(is_regressed, 0)
            trial.regression, spreads = fit_regression(levels, weights, trial.wiring, self.groups)
            trial.spread = spreads.maximum(x.new_tensor([c.least_spread for c in columns]))

        stages = [stage for stage in self.new_stages if trial.columns[stage].fitted]
        indices = [trial.context + stage for stage in stages]
        residuals = located.levels - trial.predict(trial.bounded(located.levels))
        in_levels = _entropies(residuals[indices], weights)
        in_data_units = in_levels - located.log_sizes[stages] @ weights
        return _Trial(trial, margins, float(in_data_units.mean()))

    def restore_kept(self, coordinates: Coordinates) -> None:
        """Undo all changes to the columns that are to stay as they are."""
        if self.kept:
            copy_leading(self.kept, coordinates)
            coordinates.margins.note_clusters()


def _value_weights(x: Tensor, weights: Tensor, groups: Tensor | None) -> Tensor:
    """Return a weight for each value, ``(d, n)``, of rows ``(n, d)``.

    If a value repeats within a group, its first row there gets the weight of all the repeats.
    Otherwise one person's constant height, say, would look like a cluster.
    """
    if groups is None:
        return weights.expand_as(x.T)
    first_rows = (first_repeats(values, groups.numpy()) for values in x.T.numpy())
    return torch.stack([torch.from_numpy(rows).bincount(weights, len(x)) for rows in first_rows])


def _entropies(values: Tensor, weights: Tensor) -> Tensor:
    """Estimate the entropies ``(k,)`` of values ``(k, n)``, up to a constant (Vasicek 1976).

    They are the mean logarithms of the gaps between quantiles. A measure of scale would not do, as
    it favours sharp peaks with heavy tails, which a straight margin leaves as they are.
    """
    gaps = min(math.isqrt(values.shape[1]), _MOST_GAPS)
    probabilities = np.linspace(_OUTER_GAPS / gaps, 1 - _OUTER_GAPS / gaps, gaps + 1)
    quantiles = np.empty((len(values), gaps + 1))
    for row, of_column in zip(quantiles, values.numpy(), strict=True):
        row[:] = Outline.of(of_column, weights.numpy(), most_clusters=0).quantiles(probabilities)
    return (torch.from_numpy(quantiles).diff() + 1e-12).log().mean(1)
