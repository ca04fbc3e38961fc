"""The result of ``diagnose``: the p-values of each check, the verdict, and how they are shown.

The significance level is split among the checks by Bonferroni's rule, so that a true model fails
any of them with at most that probability. ``diagnosing`` builds a ``Diagnosis``, and a table's
report shows it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from triflow import checks
from triflow.diagnostics.residuals import stray_test

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_ROWS = 30  # With fewer, the tests' approximate laws do not hold.
MOST_ROWS = 10_000  # More would only find faults that are too small to matter.
_SAMPLE_SHARE = 0.2  # Each of the two checks of whole rows gets this share of the level.
_STAGES_SHARE = 1 - 2 * _SAMPLE_SHARE
_CHECK_TITLES = ("uniform (p)", "independent (p)", "tails (p)", "outliers (p)")
_MOST_NAMED = 10  # A summary names at most this many odd rows.


class StageCheck(NamedTuple):
    """One stage's results. Small p-values are bad.

    Attributes:
        column: The stage's column.
        uniformity: The p-value of its residual being uniform.
        independence: The p-value of its being independent of the context and earlier columns.
        tails: The p-value of 1% of the rows lying beyond each conditional 1% and 99% quantile.
        below: The share of rows below the first of those.
        above: The share above the second.
        follows: The earlier column on which the residual seems to depend most.
        outliers: The p-value of its absurd values, those far out in a tail or in a gap, being at
            most one in a thousand.
    """

    column: Any
    uniformity: float
    independence: float
    tails: float
    below: float
    above: float
    follows: Any
    outliers: float

    @property
    def p_values(self) -> tuple[float, ...]:
        return self.uniformity, self.independence, self.tails, self.outliers

    @property
    def least_p(self) -> float:
        return min(self.p_values)


class SampleCheck(NamedTuple):
    """A statistic of generated rows, and its p-value."""

    value: float
    p: float


@dataclass(frozen=True)
class Diagnosis:
    """What ``diagnose`` found. Print it for a table.

    Attributes:
        stages: A ``StageCheck`` for each stage, in the model's order.
        classifier: The AUC of a classifier of real and generated rows; 0.5 is best.
        copying: The median distance of generated rows to the training rows, over that of held-out
            ones; near 1 is good. None without training rows.
        level: The most that a true model's probability of failing any check can be.
        residuals: The Rosenblatt residuals ``(n, stages)``.
        against: For each stage, the ranks ``(n, stages)`` of the column that its ``follows`` names.
        impossible: For each column that has any, the count of values that the model cannot give
            at all. The other checks leave their rows out.
        odd_rows: For each row with an impossible or an absurd value, the column of the first such.
            A row goes by its label in a pandas frame, and else by its position. They fail the model
            only if a column has clearly more than one in a thousand.
        giveaways: For each column, how far the classifier's AUC falls when it is shuffled; the
            largest first.
        names: The names of the flow's columns, if they have any.
    """

    stages: tuple[StageCheck, ...]
    classifier: SampleCheck
    copying: SampleCheck | None
    level: float
    residuals: np.ndarray = field(repr=False)
    against: np.ndarray = field(repr=False)
    impossible: dict[Any, int] = field(default_factory=dict)
    giveaways: dict[Any, float] = field(default_factory=dict, repr=False)
    names: checks.Names = field(default=None, repr=False)
    odd_rows: dict[Any, Any] = field(default_factory=dict)

    @property
    def stage_limit(self) -> float:
        """The p-value below which a stage's check fails. The stages share 60% of the level."""
        return stage_limit(self.level, len(self.stages))

    @property
    def sample_limit(self) -> float:
        """The p-value below which the classifier's check fails, or that for copying."""
        return _SAMPLE_SHARE * self.level

    @property
    def retrain(self) -> list[Any]:
        """The columns whose stages fail a check, the worst first."""
        worst_first = sorted(self.stages, key=lambda stage: stage.least_p)
        return [stage.column for stage in worst_first if stage.least_p < self.stage_limit]

    @property
    def passed(self) -> bool:
        """Whether no check fails."""
        if self.retrain or any(map(self._are_too_many, self.impossible.values())):
            return False
        return all(check.p >= self.sample_limit for check in self._sample_checks().values())

    def table(self) -> list[list[str]]:
        """Return the stages' results as text, below a header. A star marks a failure."""
        rows = [["column", *_CHECK_TITLES, "below 1%", "above 99%"]]
        for stage in self.stages:
            marked = [_marked(p, self.stage_limit) for p in stage.p_values]
            if stage.independence < self.stage_limit:
                marked[1] += f" ({stage.follows})"
            rows.append([str(stage.column), *marked, f"{stage.below:.1%}", f"{stage.above:.1%}"])
        return rows

    def summary(self) -> list[str]:
        """Return lines of text with the checks of whole rows, and the verdict."""
        lines = [
            f"{title}: {check.value:.3f}, p = {_marked(check.p, self.sample_limit)}"
            for title, check in self._sample_checks().items()
        ]
        for column, count in self.impossible.items():
            star = "*" if self._are_too_many(count) else ""
            lines.append(f"Values of column {column!r} that the model cannot give: {count:,}{star}")
        if self.odd_rows:
            named = [f"row {row!r} in column {column!r}" for row, column in self.odd_rows.items()]
            more = len(named) - _MOST_NAMED
            ending = f", and {more:,} more rows" if more > 0 else ""
            lines.append("Odd values to check: " + ", ".join(named[:_MOST_NAMED]) + ending)
        verdict = "Passed" if self.passed else "Failed (*)"
        lines.append(f"{verdict} at level {self.level:g}, on {len(self.residuals):,} rows")
        if self.retrain:
            lines.append("Stages to retrain, worst first: " + ", ".join(map(str, self.retrain)))
        return lines

    def plot(self, columns: Sequence[Any] | None = None) -> "Figure":
        """Plot the quantiles of each stage's normal scores, and its residuals against a column.

        Args:
            columns: The stages to show. By default the first 18.
        """
        from triflow.diagnostics.plots import plot_stages  # matplotlib is slow to import

        return plot_stages(self, columns)

    def _sample_checks(self) -> dict[str, SampleCheck]:
        titled = {"AUC of a classifier of real and generated rows": self.classifier}
        if self.copying:
            titled["Distance to training rows, generated over held-out"] = self.copying
        return titled

    def _are_too_many(self, impossible: int) -> bool:
        """Tell whether this count of impossible values is significantly above ``STRAY_SHARE``."""
        # The rows with impossible values have no residuals, so they are added back.
        rows = len(self.residuals) + max(self.impossible.values())
        return stray_test(impossible, rows) < self.stage_limit

    def __str__(self) -> str:
        return "\n".join([aligned(self.table()), "", *self.summary()])


def stage_limit(level: float, stages: int) -> float:
    """Return the p-value below which one check of one stage fails."""
    return _STAGES_SHARE * level / (len(_CHECK_TITLES) * stages)


def aligned(rows: list[list[str]]) -> str:
    """Lay out a table as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _marked(p: float, limit: float) -> str:
    """Write a p-value in at most five characters, and add a star if it fails."""
    if p >= 0.001:
        text = f"{p:.3f}"
    elif p > 1e-99:
        text = f"{p:.0e}"
    else:
        text = "0"
    return f"{text}*" if p < limit else text
