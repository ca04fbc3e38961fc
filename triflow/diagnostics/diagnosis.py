"""All checks of a model on held-out rows, in one call."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from triflow import checks
from triflow.checks import Data
from triflow.diagnostics import residuals as tests
from triflow.diagnostics.samples import classifier_test, copy_test
from triflow.flow import TriangularFlow
from triflow.inference.questions import row_labels
from triflow.modes import plain_mode
from triflow.rows import Rows, RowSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FEWEST_ROWS = 30
MOST_ROWS = 10_000
_LARGE_GROUP = 0.75  # as a quantile of the size of a row's group
_MOST_NAMED = 10


class StageCheck(NamedTuple):
    """One stage's results. Small p-values are bad.

    Attributes:
        column: The stage's column.
        uniformity: The p-value of its residual being uniform.
        independence: That of its residual being independent of the context and earlier columns.
        tails: That of 1% of the rows lying beyond each conditional 1% and 99% quantile.
        below: The share of rows below the first of those.
        above: The share above the second.
        follows: The earlier column on which the residual seems to depend most.
        outliers: That of no more values being absurd under its law than stray ones would be.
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
        level: The most that a true model's chance of failing any of the checks can be.
        residuals: The Rosenblatt residuals ``(n, stages)``.
        against: For each stage, the ranks of the column that it ``follows``.
        impossible: For each column that has any, the count of values that the model cannot give
            at all. The other checks leave their rows out.
        odd_rows: For each row with an impossible or an absurd value, the column of the first such.
            A row goes by its label in a pandas frame, and else by its position. They fail the model
            only if a column has clearly more than one in a thousand.
        giveaways: For each column, how far the classifier's AUC falls when it is shuffled; the
            largest first.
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
        return _stage_limit(self.level, len(self.stages))

    @property
    def sample_limit(self) -> float:
        """The same for the classifier, and for copying."""
        return 0.2 * self.level

    @property
    def retrain(self) -> list[Any]:
        """The columns whose stages fail a check, the worst first."""
        worst = sorted(self.stages, key=lambda stage: min(stage.p_values))
        return list(dict.fromkeys(s.column for s in worst if min(s.p_values) < self.stage_limit))

    @property
    def passed(self) -> bool:
        """Whether no check fails."""
        whole = [check.p for check in (self.classifier, self.copying) if check]
        impossible = any(map(self._are_too_many, self.impossible.values()))
        return not (self.retrain or impossible) and min(whole) >= self.sample_limit

    def table(self) -> list[list[str]]:
        """The stages' results as text, below a header. A star marks a failure."""
        titles = ["uniform (p)", "independent (p)", "tails (p)", "outliers (p)"]
        rows = [["column", *titles, "below 1%", "above 99%"]]
        for stage in self.stages:
            marked = [_mark(p, self.stage_limit) for p in stage.p_values]
            if stage.independence < self.stage_limit:
                marked[1] += f" ({stage.follows})"
            rows.append([str(stage.column), *marked, f"{stage.below:.1%}", f"{stage.above:.1%}"])
        return rows

    def summary(self) -> list[str]:
        """The checks of whole rows, and the verdict."""
        titled = {
            "AUC of a classifier of real and generated rows": self.classifier,
            "Distance to training rows, generated over held-out": self.copying,
        }
        lines = [
            f"{title}: {check.value:.3f}, p = {_mark(check.p, self.sample_limit)}"
            for title, check in titled.items()
            if check
        ]
        for column, count in self.impossible.items():
            star = "*" * self._are_too_many(count)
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
        """Each stage's normal scores' quantiles, and its residuals against an earlier column.

        Args:
            columns: The stages to show. By default the first 18.
        """
        from triflow.diagnostics.plots import plot_stages  # matplotlib is slow to import

        return plot_stages(self, columns)

    def _are_too_many(self, impossible: int) -> bool:
        rows = len(self.residuals) + max(self.impossible.values())
        return tests.strays(impossible, rows) < self.stage_limit

    def __str__(self) -> str:
        return "\n".join([aligned(self.table()), "", *self.summary()])


@torch.no_grad()
@plain_mode()
def diagnose(
    model: Any,
    x: Data,
    context: Data | None = None,
    *,
    training: Data | None = None,
    groups: Any = None,
    level: float = 0.05,
    seed: int = 0,
) -> Diagnosis:
    """Check a flow, or a table model, on independent rows that it was not trained on.

    Args:
        model: What to check.
        x: At least 30 held-out rows. Of more than 10,000, that many are drawn.
        context: Their contexts, if the flow takes one.
        training: The training rows, for the check that samples do not copy them.
        groups: Whose the rows are: the name of a column of both ``x`` and ``training``, a pair of
            their labels, or the labels of ``x`` if no group is in both. A table model finds
            persons by itself, as in ``fit_table``.
        level: The most that a true model's chance of failing may be.
        seed: Makes the result repeatable.

    Examples:
        >>> flow = TriangularFlow(2)
        >>> diagnose(flow, flow.sample(500) * torch.tensor([1, 2])).retrain
        [1]
    """
    checks.check_between(level, "level", 0, 1)
    generator = checks.as_generator(seed)
    numbers = None  # of the groups of the held-out rows, and then of the training rows
    if isinstance(model, TriangularFlow):
        if model.embedding:
            model, context = model.without_embedding(), model.as_context(context).cpu()
        if checks.is_column_name(groups) and training is not None:
            training, training_labels = checks.take_groups(training, groups, "training")
            x, held_out_labels = checks.take_groups(x, groups)
            groups = held_out_labels, training_labels
        x, groups = checks.take_groups(x, groups)
        rows = RowSource.checked(x, context, None, (model.features, model.context), model.all_names)
        if training is not None:
            training = checks.by_name(training, "training", model.names)
            training = checks.as_stored(training, "training", model.features)
        if groups is not None and groups is not False:
            trained = 0 if training is None else len(training)
            numbers = checks.as_joint_groups(groups, len(rows), trained)
        flow, broken = model, {}
    elif hasattr(model, "as_rows"):
        flow, (rows, broken) = model.flow, model.as_rows(x, context)
        learned = None if training is None else model.codec.learned_of(training, "training")
        training, numbers = learned, model.people_in(x, training, groups).groups
    else:
        raise TypeError(f"model must be a flow or a table model, not {type(model).__name__}")
    chosen = rows.choose(MOST_ROWS, generator).numpy()
    if numbers is not None:
        chosen = chosen[_independent_rows(numbers[chosen], generator)]
    broken = {column: mask[chosen] for column, mask in broken.items()}
    evidence = _gather(flow, rows[torch.from_numpy(chosen)], broken, training, generator)
    if numbers is not None:
        held_out = numbers[chosen][evidence.possible]
        evidence = evidence._replace(groups=(held_out, numbers[len(rows) :]))
    diagnosis = _examine(evidence, level, seed)
    labels = row_labels([x], len(rows))
    columns = {chosen[place]: column for place, column in diagnosis.odd_rows.items()}
    positions = sorted(columns)
    odd_rows = dict(zip(labels[positions].tolist(), map(columns.get, positions), strict=True))
    return replace(diagnosis, names=flow.names, odd_rows=odd_rows)


def _independent_rows(groups: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """The places of at most one row of each group, unless that leaves too few. Rows come shuffled.

    A group's rows repeat each other, and would fail a true model. Small groups are skipped at
    random, since the model is one of rows, in which large groups weigh more.
    """
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    large = np.quantile(sizes.repeat(sizes), _LARGE_GROUP)
    taken = first_rows[torch.rand(len(sizes), generator=generator).numpy() < sizes / large]
    enough = (rows for rows in (taken, first_rows) if len(rows) >= FEWEST_ROWS)
    return np.sort(next(enough, np.arange(len(groups))))


class Evidence(NamedTuple):
    """Numbers with a column for each context column, and then for each stage.

    From ``residuals`` on, the arrays have the stages alone. ``surprises`` are the log ratios of a
    broad law's density to the model's, at the real values. The arrays have only the ``possible``
    rows, and ``impossible`` marks the others for each column that is at fault. ``groups`` numbers
    those of the real rows and of the training rows.
    """

    names: list[Any]
    real: np.ndarray
    generated: np.ndarray
    residuals: np.ndarray
    surprises: np.ndarray
    training: np.ndarray | None
    possible: np.ndarray
    impossible: dict[Any, np.ndarray]
    groups: tuple[np.ndarray, np.ndarray] | None = None


def _gather(
    flow: TriangularFlow,
    rows: Rows,
    broken: dict[Any, np.ndarray],
    training: np.ndarray | None,
    generator: torch.Generator,
) -> Evidence:
    """``broken`` marks the rows in which a table's column is not what follows from its source."""
    real, contexts, _ = rows
    log_densities = flow.conditional_log_probs(real, contexts if flow.context else None).cpu()
    labels, order = flow.names or range(flow.features), [*flow.order]
    impossible = {labels[column]: ~log_densities[:, column].isfinite().numpy() for column in order}
    for column, mask in broken.items():
        impossible[column] = mask | impossible.get(column, False)
    possible = ~np.any([*impossible.values()], axis=0)
    real, contexts, log_densities = real[possible], contexts[possible], log_densities[possible]
    checks.check_count(
        len(real), "the number of held-out rows that the model can give", FEWEST_ROWS
    )
    given = contexts if flow.context else None
    # Rows that were drawn with this same seed would otherwise meet their own copies.
    generator = torch.Generator().manual_seed(checks.draw_seed(generator))
    generated = flow.sample(() if flow.context else len(real), given, generator=generator).cpu()
    # From normal scores, since in float32 a CDF rounds to 1 too soon.
    u = torch.special.log_ndtr(flow.to_normal(real, given, generator).cpu().double()).exp()
    broad = flow.coordinates.margins.broad_log_densities(real.T.double(), generated.T.double()).T

    def in_order(x: Any) -> np.ndarray:
        return np.nan_to_num(np.asarray(x)[:, order], nan=-np.inf)

    return Evidence(
        [
            *(f"context {column}" for column in flow.context_names or range(flow.context)),
            *(labels[column] for column in order),
        ],
        np.hstack([contexts, in_order(real)]),
        np.hstack([contexts, in_order(generated)]),
        in_order(u),
        in_order(broad - log_densities),
        None if training is None else in_order(training),
        possible,
        {column: mask for column, mask in impossible.items() if mask.any()},
    )


def _examine(evidence: Evidence, level: float, seed: int) -> Diagnosis:
    names, real, generated, u, surprises, training, possible, impossible, groups = evidence
    rng, first = np.random.default_rng(seed), len(names) - u.shape[1]
    columns = tests.rank_shapes(real, rng)
    stages, against = [], np.zeros_like(u)
    suspects = [(column, np.flatnonzero(mask)) for column, mask in impossible.items()]
    for stage, own in enumerate(tests.rank_shapes(u, rng)):
        independent, suspect = tests.independence(own, columns[: first + stage])
        below, above, covered = tests.tail_coverage(u[:, stage])
        follows = None if suspect is None else names[suspect]
        uniform = tests.uniformity(u[:, stage])
        absurd = tests.absurd_values(
            u[:, stage], surprises[:, stage], _stage_limit(level, u.shape[1])
        )
        outliers = tests.outliers(absurd, surprises[:, stage])
        suspects.append((names[first + stage], np.flatnonzero(possible)[absurd]))
        stages.append(
            StageCheck(
                names[first + stage], uniform, independent, covered, below, above, follows, outliers
            )
        )
        against[:, stage] = np.nan if suspect is None else 0.5 + columns[suspect, :, 0] / 12**0.5
    copying = None
    if training is not None:
        copying = SampleCheck(*copy_test(real[:, first:], generated[:, first:], training, groups))
    auc, p, falls = classifier_test(real, generated, seed)
    giveaways = dict(sorted(zip(names, falls, strict=True), key=lambda pair: -pair[1]))
    counts = {column: int(mask.sum()) for column, mask in impossible.items()}
    # An odd value can make the later ones of its row look odd too, so the first is kept.
    odd_rows = {place: column for column, places in reversed(suspects) for place in places}
    classifier = SampleCheck(auc, p)
    return Diagnosis(
        tuple(stages), classifier, copying, level, u, against, counts, giveaways, None, odd_rows
    )


def _stage_limit(level: float, stages: int) -> float:
    return 0.6 * level / (4 * stages)


def aligned(rows: list[list[str]]) -> str:
    """A table as lines of text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _mark(p: float, limit: float) -> str:
    return (f"{p:.3f}" if p >= 0.001 else f"{p:.0e}" if p > 1e-99 else "0") + "*" * (p < limit)
