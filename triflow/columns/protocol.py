"""All that the flow, its queries and its training may ask of a column.

Every value takes the same path to its conditional law. ``Margins`` sends it through ``to_line`` and
a monotone *bend*. ``locate`` finds its *level*, a roughly standard normal position on the real
line, and its *cell*, an interval of that line, if the value has a probability of its own.
``points`` compares that with what the earlier columns predict, and ``law`` scores the result. A
draw goes back through ``values_at``. The defaults here are those of a continuous column.

A mixed column's law first picks an *outcome*: missing, a category, a *spike* (a point mass), or the
*body*, which has all its other numbers. In a table, rules can limit a column given earlier ones.

Neighbouring columns of one type are handled together, so a tensor ``(k, n)`` holds n rows of k such
columns. An argument ``x`` is ``(d, n)`` and holds all columns, of which only earlier ones are read.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from triflow.cdfs import CDF
from triflow.columns.laws import Law
from triflow.columns.outcomes import BODY
from triflow.columns.segments import POINT, Cells
from triflow.columns.stretch import Stretch
from triflow.conditioners import Features, bound, describe
from triflow.supports import Real, Support

# The squared gap between two unlike outcomes is that of numbers two standard deviations apart.
UNLIKE_GAP = 4.0
_TINY = 1e-300  # This prevents a division by a spread of zero.
_TYPICAL_RANGE = (0.05, 0.95)  # These quantiles set the width in `broad_log_density`.
_ZERO, _ONE = torch.tensor([0.0, 1.0], device="cpu")
_TRUE = torch.tensor(True, device="cpu")
_Cells = TypeVar("_Cells", Cells, "Positions")


class State(IntEnum):
    """What is known of one value when a sweep comes to its column."""

    FREE = 0  # It is drawn.
    FIXED = 1  # Its value is given, and is scored.
    PRESENT = 2  # It is drawn given that it is not missing, and that event is scored.
    SCORED = 3  # It is drawn, and the draw is scored.


class Restriction(NamedTuple):
    """The values that a table's rules leave a column, given earlier ones. Tensors are ``(n,)``.

    Attributes:
        allowed: ``(outcomes, n)``: which outcomes can occur.
        is_free: Where there is any choice left, among outcomes or within the body.
        low: The least allowed value in the body.
        high: The greatest such value.
        base: The column is modelled as its value minus this, as an end time is minus its start.
        lower: Where the range from ``low`` to ``high`` starts on the line.
        upper: Where it ends.
        slack: How far a value may be off where only one is allowed.
    """

    allowed: Tensor
    is_free: Tensor
    low: Tensor
    high: Tensor
    base: Tensor
    lower: Tensor
    upper: Tensor
    slack: float

    @property
    def leaves_a_range(self) -> Tensor:
        """Where the body is allowed, and has more than one value left."""
        return self.allowed[BODY] & (self.low < self.high)

    @property
    def width(self) -> Tensor:
        """The width of the range on the line."""
        return (self.upper - self.lower).clamp_min(POINT)

    def narrow(self, cells: _Cells, values: Tensor, in_body: Tensor, is_allowed: Tensor) -> _Cells:
        """Restrict the cells of values. ``is_allowed`` says where their outcomes can occur."""
        # Where one value is left, its cell is the whole range, even if the margin lacks the value.
        single = in_body & (self.low == self.high)
        width = self.width.where(single, cells.width)
        log_size = width.log().where(single, cells.log_size).where(self.is_free, 0)

        in_range = (values >= self.low) & (values <= self.high)
        in_range = in_range | (single & ((values - self.low).abs() <= self.slack))
        return cells._replace(
            log_size=log_size.where(is_allowed & (in_range | ~in_body), -math.inf),
            lower=self.lower.where(single, cells.lower),
            upper=self.upper.where(single, cells.upper),
            width=width,
        )

    def add_base(self, distances: Tensor, line: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the draws from the body, which have a point on the line, into values in the range.

        That point becomes NaN where the range left no choice.
        """
        values = distances.where(line.isnan(), (self.base + distances).clamp(self.low, self.high))
        return values, line.where(self.low < self.high, math.nan)


class Positions(NamedTuple):
    """Where values lie on their column's line. The defaults are for values without cells.

    Attributes:
        values: The values as they were located, which is after any base was taken off.
        level: Each value's position on the line, which later layers read.
        log_size: Added to the law's log density, it gives the value's log-probability.
        lower: The lower end of the value's cell.
        upper: Its upper end.
        width: Its width, which may be too small to show in the difference of the ends.
        outcome: The index of the value's outcome.
        free: True unless the rules force the value.
        allowed: ``(outcomes, n)``: the outcomes that the rules allow.
    """

    values: Tensor
    level: Tensor
    log_size: Tensor = _ZERO
    lower: Tensor = _ZERO
    upper: Tensor = _ZERO
    width: Tensor = _ONE
    outcome: Tensor = torch.tensor(BODY, device="cpu")
    free: Tensor = _TRUE
    allowed: Tensor = _TRUE

    @property
    def in_body(self) -> Tensor:
        return self.outcome == BODY


class Prefix(NamedTuple):
    """The inputs of k columns' laws that need no network, given the earlier columns.

    Attributes:
        prediction: ``(k, n)``: the level that the regression predicts.
        spread: ``(k, 1)``: the scale of the regression's residuals.
        effects: ``(1 + outcomes, n)``: the linear shift of the body, in spreads, and then of each
            outcome's logit. It has no rows for a column without outcomes.
        restriction: The values that a table's rules allow, or None if the column has no rules.
        stretch: The splines that adjust the far tails of all the flow's columns.
        columns: ``(k,)``: the indices of these columns in the data, and so in ``stretch``.
    """

    prediction: Tensor
    spread: Tensor
    effects: Tensor
    restriction: Restriction | None
    stretch: Stretch
    columns: Tensor


class ColumnType(Protocol):
    """One column of a flow.

    Attributes:
        has_density: Whether no value has a probability of its own. If so, draws have a gradient,
            and ties in the data are taken for rounding.
        fitted: Whether calibration bends its margin to the data.
        regressed: Whether its level takes part in the linear regression.
        least_spread: A lower bound on the scale of its residuals.
        is_restricted: Whether ``restriction`` gives more than None.
        has_extra_features: Whether ``extra_features`` gives more than None.
        solver: A class that can solve for earlier columns, where this one follows from them.
    """

    support: Support
    has_density: bool = True
    fitted: bool = True
    regressed: bool = True
    least_spread: float = 0.0
    is_restricted: bool = False
    has_extra_features: bool = False
    solver: Any = None

    # Its values.

    @property
    def outcome_shares(self) -> list[float]:
        """Each outcome's share of the training rows. A column with a density has no outcomes."""
        return []

    @property
    def missing_share(self) -> float:
        return 0.0

    @property
    def hidden_share(self) -> float:
        """The chance that a value which exists is a hole. One that does not exist always is.

        So a hole weighs this much less in a row whose rules give it a value. At 1 it says nothing.
        """
        return 1.0

    @property
    def grid(self) -> tuple[float, float]:
        """The step between its values, or 0 if some are continuous, and one value on that grid."""
        return 0.0, 0.0

    def is_possible(self, values: Tensor) -> Tensor:
        """Tell which values the column can take in at least some rows."""
        return values.isfinite() & (values >= self.support.low) & (values <= self.support.high)

    def has_mass(self, values: Tensor) -> Tensor:
        """Tell which values surely have a probability, and not a density."""
        return torch.zeros_like(values, dtype=torch.bool)

    def listed_values(self) -> Tensor | None:
        """Give all values ``(m,)`` in ascending order, if they are categories or are few."""
        return None

    def snap(
        self, low: Tensor, high: Tensor, restriction: Restriction | None = None
    ) -> tuple[Tensor, Tensor]:
        """Give the column's first value from ``low`` on, and its last value up to ``high``."""
        least, greatest = self.support.interior(low.dtype)
        return low.clamp(min=least), high.clamp(max=greatest)

    def within(self, low: float, high: float) -> tuple[float, float]:
        """Give the least and the greatest value in a range. They are reversed if it has none."""
        first, last = self.snap(*torch.tensor([[low], [high]], dtype=torch.float64))
        return float(first), float(last)

    # Its margin.

    @property
    def is_plain(self) -> bool:
        """Whether ``to_line`` leaves values as they are."""
        return self.support == Real()

    def to_line(self, values: Tensor, insets: Tensor) -> tuple[Tensor, Tensor]:
        """Map values from the support onto the line, and give the log-slope of that map.

        A value on or beyond the lower or the upper bound is read as lying ``insets`` inside it.
        """
        support = self.support
        lower_inset, upper_inset = insets
        values = torch.where(values <= support.low, support.low + lower_inset, values)
        values = torch.where(values >= support.high, support.high - upper_inset, values)
        return support.to_line(self._clamped(values))

    def from_line(self, line: Tensor) -> Tensor:
        """Invert ``to_line``. The results lie strictly inside the support."""
        return self._clamped(self.support.from_line(line))

    def locate(self, values: Tensor, restriction: Restriction | None) -> Positions:
        """Find where values lie on the line. They have been through ``Margins`` already."""
        return Positions(values, level=values)

    # Its conditional law.

    @property
    def reads(self) -> frozenset[int]:
        """The indices of the earlier columns that ``restriction`` reads."""
        return frozenset()

    def restriction(self, x: Tensor) -> Restriction | None:
        """Give the values that the earlier columns leave it, or None if they demand nothing."""
        return None

    def absences(self, x: Tensor) -> Iterable[tuple[int, Tensor]]:
        """List columns, each with the rows ``(n,)`` in which this one's rules leave it no value.

        Those are itself and the columns that it reads. An infinite cell of ``x`` is not known.
        """
        return ()

    def law(self, cdf: CDF) -> Law:
        """Give what turns its network's outputs into conditional laws, in a flow of this family."""
        return Law(cdf)

    def anchors(self, prefix: Prefix) -> Tensor:
        """Give the numbers ``(k, n, any)`` that its law needs besides the network's outputs."""
        return prefix.prediction.new_empty(*prefix.prediction.shape, 0)

    def points(self, positions: Positions, prefix: Prefix) -> tuple[Tensor, Tensor]:
        """Give the points ``(k, n, any)`` that its law scores, and their log sizes ``(k, n)``.

        A point's log density plus its log size is the log-probability of the located value.
        """
        stretched, log_slope = prefix.stretch(positions.level, prefix.columns)
        residuals = (stretched - prefix.prediction) / prefix.spread
        return residuals[..., None], log_slope - prefix.spread.log()

    def values_at(self, points: Tensor, prefix: Prefix) -> tuple[Tensor, Tensor]:
        """Invert ``points`` and ``locate``: give values ``(k, n)``, and their levels.

        The level is NaN for a value that was not drawn from the line, such as a category.
        """
        stretched = prefix.prediction + prefix.spread * points[..., 0]
        levels = prefix.stretch.inverse(stretched, prefix.columns)
        return levels, levels

    # What later layers see of it.

    def features(self, frequencies: int) -> Features:
        """Give the layout of what ``describe`` and then ``extra_features`` give."""
        return Features.smooth(frequencies)

    def bounded(self, level: Tensor) -> Tensor:
        """Limit a level, so that an outlier gives later layers no huge input."""
        return bound(level)

    def describe(
        self, values: Tensor, bounded: Tensor, residual: Tensor, frequencies: int
    ) -> Tensor:
        """Give the features ``(k, width, n)`` of located values, bounded levels and residuals."""
        return describe(bounded, residual, frequencies)

    def extra_features(self, x: Tensor) -> Tensor | None:
        """Give further float32 features ``(width, n)``, which may read earlier columns too."""
        return None

    # For calibration.

    @property
    def categories(self) -> int:
        """The number of categories that have an outcome of their own."""
        return 0

    @property
    def observed_shares(self) -> list[float]:
        """The ``outcome_shares`` as the values show them: the spikes' count as the body's."""
        return []

    @property
    def tail_shares(self) -> Any:
        """The shares of rows in its two tails, if its margin is not fitted by calibration."""
        return None

    def starting_levels(self, positions: Positions, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Give the levels ``(n,)`` that its untrained law should fit, and a weight for each."""
        return positions.level, torch.ones_like(uniform)

    # For queries.

    def centre(self, draws: Tensor) -> Tensor:
        """Give the best single value ``(n,)`` for draws ``(m, n)``: here, their mean.

        The least and the greatest draw are replaced by the next ones (a winsorised mean), so that
        one far draw cannot dominate. With missing draws, which sort last, the top has no limit.
        """
        ordered = draws.sort(0).values
        second_largest = ordered[-2].nan_to_num(math.inf)
        return draws.minimum(second_largest).maximum(ordered[1]).nanmean(0)

    def squared_gaps(self, draws: Tensor, centre: Tensor) -> Tensor:
        """Give the draws' squared distances ``(m, n)`` from their centre, scaled to a mean of 1."""
        squares = (draws - centre).square()
        relative = squares / squares.nanmean(0).clamp(min=_TINY)
        return relative.nan_to_num(0).masked_fill(draws.isnan() != centre.isnan(), UNLIKE_GAP)

    def broad_log_density(self, values: Tensor, typical: Tensor, x: Tensor) -> Tensor:
        """Give the log density of values under a Cauchy law around the typical ones."""
        low, high = typical.quantile(typical.new_tensor(_TYPICAL_RANGE))
        scale = (high - low).clamp(min=_TINY) / 2
        standardised = (values - low) / scale - 1
        return -(math.pi * scale).log() - 2 * torch.hypot(standardised, _ONE.to(values)).log()

    # For the flow's housekeeping.

    @property
    def batch_key(self) -> Hashable:
        """Columns with the same key can go through any of the ``(k, n)`` methods together."""
        return type(self)

    def kernel_fields(self) -> dict[str, Any]:
        """Give its fields of the kernels' ``Column`` record."""
        return {}

    def to_config(self) -> dict[str, Any] | None:
        """Give its entry in a model file, or None if its support alone describes it."""
        return None

    def is_consistent(self, index: int) -> bool:
        """Tell whether a column from a file has valid fields, and belongs at this index."""
        return True

    def _clamped(self, values: Tensor) -> Tensor:
        return values.clamp(*self.support.interior(values.dtype))


def broad_log_densities(columns: Sequence[ColumnType], x: Tensor, typical: Tensor) -> Tensor:
    """Give the log density of each cell of ``x`` ``(d, n)`` under a heavy-tailed law of outliers.

    That law is placed and scaled by ``typical`` rows ``(d, m)``, which the model has drawn. It
    stands for a data error, against which ``blame`` and the diagnostics compare the model.
    """
    rows = zip(columns, x, typical, strict=True)
    return torch.stack(
        [
            column.broad_log_density(values, typical_values, x)
            for column, values, typical_values in rows
        ]
    )
