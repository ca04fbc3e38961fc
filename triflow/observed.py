"""Rows that are known only in part: with holes, with censored values, or with measurement errors.

``Observed`` holds what a user says. ``Readings`` is its checked form, which training and the
queries take. A cell's *reading* is its true value plus a normal error, and is known to lie in a
range. That one statement covers an exact value, a hole, a censored value and a noisy one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.cdfs.functions import log_mass_between
from triflow.cdfs.normal import normal_log_density, normal_to_log_odds
from triflow.supports import Periodic, Positive, Support

# These are what `_just_after` makes of 0. A flow reads them as 0, since their logarithms would
# dwarf those of all other values.
_JUST_AFTER_ZERO = [np.finfo(dtype).smallest_subnormal.item() for dtype in (np.float32, np.float64)]

_RESOLUTION = 1e-4  # Within this share of a spread, float32 CDFs differ mostly by rounding.


class Readings(NamedTuple):
    """What is known of each cell, as float64 tensors of one shape, on the CPU.

    ===============  =====  =====  ========
    The cell is      low    high   noise
    ===============  =====  =====  ========
    exact            a      a      0
    noisy            a      a      above 0
    censored         a      b      any
    a hole           -inf   inf    0
    without a value  inf    -inf   0
    ===============  =====  =====  ========
    """

    low: Tensor
    high: Tensor
    noise: Tensor

    @classmethod
    def exact(cls, x: Tensor) -> "Readings":
        """Give the readings of exact values. A NaN is a cell without a value."""
        x, has_no_value = x.double(), x.isnan()
        low, high = x.masked_fill(has_no_value, math.inf), x.masked_fill(has_no_value, -math.inf)
        return cls(low, high, torch.zeros_like(x))

    @property
    def is_hole(self) -> Tensor:
        return self.low.isneginf() & self.high.isposinf()

    @property
    def is_uncertain(self) -> Tensor:
        """The cells that have a true value which is not known exactly."""
        return (self.low < self.high) | (self.noise > 0)

    def take(self, index: Any) -> "Readings":
        """Index all three tensors alike."""
        return Readings(*(tensor[index] for tensor in self))

    def with_holes(self, cells: Tensor) -> "Readings":
        """Forget what is known of the cells that this mask marks."""
        low, high = self.low.masked_fill(cells, -math.inf), self.high.masked_fill(cells, math.inf)
        return Readings(low, high, self.noise.masked_fill(cells, 0))

    def outside(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Mark the cells that no value between these ends ``(d,)`` fits, and give their near ends.

        An error can carry a reading out of a support. A range must reach into it.
        """
        is_range = self.low < self.high
        is_below = (self.high < low) | (is_range & (self.high == low))
        is_above = (self.low > high) | (is_range & (self.low == high))
        is_outside = (is_below | is_above) & (self.noise == 0) & (self.low <= self.high)
        return is_outside, self.high.where(is_below, self.low)

    def sharpened(self, spreads: Tensor) -> tuple["Readings", Tensor]:
        """Make exact the cells that are known more finely than a layer can resolve.

        ``spreads`` ``(d,)`` are the columns' scales. The second result is what each row's log
        density then lacks: the log widths of such ranges.
        """
        finest, widths = _RESOLUTION * spreads, self.high - self.low
        is_narrow = (widths > 0) & (widths < finest)
        middles = self.low + widths / 2
        low, high = (middles.where(is_narrow, end) for end in (self.low, self.high))
        noise = self.noise.masked_fill(self.noise < finest, 0)
        return Readings(low, high, noise), widths.log().where(is_narrow, 0).sum(-1)

    def check_unwrapped(self, supports: Sequence[Support], argument: str) -> None:
        """Refuse errors and ranges that would go around a circle, as readings lie on a line."""
        for column, support in enumerate(supports):
            if not isinstance(support, Periodic):
                continue
            low, high, noise = self.take((..., column))
            name = f"column {column} of {argument}"
            checks.refuse_cells(noise > 0, noise, f"the noise in {name}", "a circle can have none")
            cure = f"on {support!r} a range cannot go around, so put the circle's ends elsewhere"
            for end in (low, high):
                is_outside = end.isfinite() & ((end < support.low) | (end > support.high))
                checks.refuse_cells(is_outside & (low < high), end, f"a limit in {name}", cure)

    def log_likelihoods(self, x: Tensor) -> Tensor:
        """Give the log density or log-probability of each noisy reading, at the true values ``x``.

        It is 0 for the cells without noise.
        """
        below, above = (self.low - x) / self.noise, (self.high - x) / self.noise
        log_likelihoods = normal_log_density(below) - self.noise.log()
        if (is_range := (self.noise > 0) & (self.low < self.high)).any():
            ends = (_normal_log_odds(end[is_range]) for end in (below, above))
            log_likelihoods[is_range] = log_mass_between(*ends)
        return log_likelihoods.where(self.noise > 0, 0)


def _normal_log_odds(z: Tensor) -> Tensor:
    return z.where(z.isinf(), normal_to_log_odds(z))


@dataclass(frozen=True, eq=False)
class Observed:
    """Rows of which some cells are unknown, censored or noisy. It stands wherever rows do.

    A model that is fitted to them is the law of the true values. That assumes that whether a cell
    is hidden or censored does not depend on its own value, given what is seen of its row.

    Each of ``low``, ``high`` and ``noise`` is one number, one for each column, or one for each
    cell. It may also be a mapping or a frame that has only some of the columns.

    Args:
        x: The rows. A NaN or None is a value that was not seen. Only those cells have limits.
        low: Each NaN in ``x`` is at least this. None and NaN mean no limit.
        high: Each NaN in ``x`` is at most this.
        noise: The standard deviation of a normal error in ``x``. The limits apply after that error.
            None and NaN mean no error. A periodic column can have none.
        supports: What ``fit`` takes for the columns' supports, unless it is given others.

    Examples:
        >>> below_detection = Observed([0.7, math.nan, 1.9], high=0.5)
        >>> with_error_bars = Observed([[1.0, 2.0], [1.5, 0.3]], noise=[0.1, 0.0])
    """

    x: Any
    low: Any = None
    high: Any = None
    noise: Any = None
    supports: Any = field(default=None, kw_only=True)

    @classmethod
    def censored(cls, time: Any, event: Any) -> "Observed":
        """Give lifetimes: where ``event`` is false, the value is only known to exceed ``time``.

        Unless a time is negative, ``fit`` then gives no probability to negative ones.

        Examples:
            >>> Observed.censored([3.0, 5.0], [True, False]).x
            tensor([3., nan], dtype=torch.float64)
        """
        has_ended = checks.as_events(event, np.shape(time))
        if hasattr(time, "iloc"):  # A pandas object keeps its names and its dtypes.
            checks.check_present(time.isna().to_numpy(), "time")
            x, low = time.where(has_ended.numpy()), _just_after(time)
        else:
            low = time = checks.as_tensor(time, "time").detach().cpu()
            checks.check_finite(time, "time")
            x = time.where(has_ended, math.nan)
        numbers = np.asarray(time)
        is_positive = numbers.dtype.kind in "fiu" and (numbers >= 0).all()
        return cls(x, low, supports=Positive() if is_positive else None)

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "this call needs exact rows, and not Observed ones; draw some with impute(observed)"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of ``x``."""
        return tuple(np.shape(self.x))

    def checked(
        self, argument: str, width: int | None = None, names: checks.Names = None
    ) -> tuple[Tensor, Readings]:
        """Give ``x`` and its readings as ``(..., width)``, with a frame's columns as in ``names``.

        Without a ``width``, a flat ``x`` is one column.
        """
        x = checks.as_gappy_tensor(self.x, argument)
        labels = checks.names_of(self.x, argument)
        if width is None:
            width = x.shape[-1] if x.ndim > 1 else 1
        is_flat = x.ndim <= 1 and width == 1
        x = checks.as_points(x, argument, width) if not labels or is_flat else x
        checks.refuse_cells(x.isinf(), x, argument, "write NaN, with a limit", labels or ())

        low, high, noise = (
            checks.as_cells(getattr(self, name), name, x.shape, labels or names)
            for name in ("low", "high", "noise")
        )
        low, high, noise = checks.check_readings(x, low, high, noise, labels or ())
        low = low.masked_fill(torch.isin(low, low.new_tensor(_JUST_AFTER_ZERO)), 0)
        is_unseen = x.isnan()
        readings = Readings(low.where(is_unseen, x), high.where(is_unseen, x), noise)
        readings = readings._replace(noise=noise.masked_fill(readings.is_hole, 0))
        x = x.where(~(is_unseen & (low == high)), low.to(x))  # Equal limits give the value.
        if not (labels and names):
            return checks.as_points(x, argument, width), readings
        checks.by_name(self.x, argument, names)  # This refuses other columns than the flow's.
        order = ..., [labels.index(name) for name in names]
        return x[order], readings.take(order)


def _just_after(time: Any) -> Any:
    """Give the least values above those of a pandas object. On a table's grid, that is a step."""
    if time.ndim > 1:
        return time.apply(_just_after)
    if time.dtype.kind in "mM":
        return time + np.timedelta64(1, "us")
    return np.nextafter(time.astype(time.dtype if time.dtype == "float32" else float), math.inf)
