"""Run all checks of a model on held-out rows.

``diagnose`` keeps at most one row of each group, sets aside impossible rows, and scores the rest.
It passes each column's *residuals* (its conditional CDF at the real values) to the tests of
``residuals``, and whole rows to those of ``samples``. It knows nothing of tables: a table model
encodes its own frames. A model of series or pictures gives rows for each of its layers, whose
results are then joined.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.special import log_ndtr

from triflow import checks
from triflow.checks import Data
from triflow.columns import broad_log_densities
from triflow.diagnostics import residuals as tests
from triflow.diagnostics.diagnosis import (
    FEWEST_ROWS,
    MOST_ROWS,
    Diagnosis,
    SampleCheck,
    StageCheck,
    stage_limit,
)
from triflow.diagnostics.samples import classifier_test, copy_test
from triflow.flow import TriangularFlow
from triflow.flow.inputs import all_names, as_context, without_embedding
from triflow.inference.arguments import row_labels
from triflow.modes import plain_mode
from triflow.rows import RowSource

# A group is large if its size is above this quantile, taken over the rows, of their groups' sizes.
_LARGE_GROUP_QUANTILE = 0.75


class LayerRows(NamedTuple):
    """The n held-out rows of one flow.

    Attributes:
        labels: What the result calls each row.
        names: What it calls each column, if not by its index.
        breaks_rule: For some columns, a mask ``(n,)`` of rows that a table's rules exclude.
        training: The m training rows, if there are any.
        groups: The number of each row's group ``(n + m,)``, if there are groups.
    """

    flow: TriangularFlow
    rows: RowSource
    labels: Any
    names: Sequence[Any] | None = None
    breaks_rule: Mapping[Any, np.ndarray] = {}
    training: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        flow: TriangularFlow,
        x: torch.Tensor,
        context: torch.Tensor,
        labels: Any,
        names: list[Any],
    ) -> "LayerRows":
        rows = RowSource(
            x.numpy(force=True), context.numpy(force=True), None, torch.arange(len(x)), "x"
        )
        return cls(flow, rows, labels, names)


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
    """Check a model of any kind on rows that it was not trained on.

    Args:
        model: What to check.
        x: At least 30 held-out rows, or pictures with so many positions in each level. Of more
            than 10,000, that many are drawn.
        context: Their contexts, if the flow takes one.
        training: The training rows, for the check that samples do not copy them. For a series they
            are the history before ``x``, and ``context`` then covers both.
        groups: Whose the rows are: the name of a column of both ``x`` and ``training``, a pair of
            their labels, or the labels of ``x`` if no group is in both. A table model finds
            persons by itself, as in ``fit_table``.
        level: The most that a true model's probability of failing may be.
        seed: Makes the result repeatable.

    Examples:
        >>> flow = TriangularFlow(2)
        >>> diagnose(flow, flow.sample(500) * torch.tensor([1, 2])).retrain
        [1]
    """
    checks.check_between(level, "level", 0, 1)
    generator = checks.as_generator(seed)
    if isinstance(model, TriangularFlow):
        rows, training_rows, group_numbers = _read(model, x, context, training, groups)
        labels = row_labels([x], len(rows))
        flow = without_embedding(model)
        layers = [LayerRows(flow, rows, labels, flow.names, {}, training_rows, group_numbers)]
    elif hasattr(model, "_held_out"):
        rows, *others = model._held_out(x, context, training, groups)
        layers = [
            LayerRows(model.flow, rows, row_labels([x], len(rows)), model.flow.names, *others)
        ]
    elif hasattr(model, "_layers_to_check"):
        layers = [*model._layers_to_check(x, context, training, groups)]
    else:
        raise TypeError(
            f"model must be a flow or another model of triflow, not {type(model).__name__}"
        )
    significance = stage_limit(level, sum(layer.flow.features for layer in layers))
    results = [_check(layer, level, significance, seed, generator) for layer in layers]
    return results[0] if len(results) == 1 else _joined(results)


def _joined(results: list[Diagnosis]) -> Diagnosis:
    """List the stages of several flows together. Each check of whole rows counts by its worst."""

    def worst(of_flows: list[SampleCheck]) -> SampleCheck:
        value, p = min(of_flows, key=lambda check: check.p)
        return SampleCheck(value, min(p * len(of_flows), 1))  # This is Bonferroni's rule.

    def merged(field: str) -> dict[Any, Any]:
        return {key: value for result in results for key, value in getattr(result, field).items()}

    count = min(len(result.residuals) for result in results)
    stages = tuple(stage for result in results for stage in result.stages)
    copying = [result.copying for result in results if result.copying]
    return dataclasses.replace(
        results[0],
        stages=stages,
        classifier=worst([result.classifier for result in results]),
        copying=worst(copying) if copying else None,
        residuals=np.hstack([result.residuals[:count] for result in results]),
        against=np.hstack([result.against[:count] for result in results]),
        impossible=merged("impossible"),
        giveaways=dict(sorted(merged("giveaways").items(), key=lambda pair: -pair[1])),
        names=tuple(stage.column for stage in stages),
        odd_rows=merged("odd_rows"),
    )


def _check(
    layer: LayerRows, level: float, significance: float, seed: int, generator: torch.Generator
) -> Diagnosis:
    """Run all checks on one flow. ``significance`` is the level of each check of a stage."""
    flow, rows, row_names, names, breaks_rule, training_rows, group_numbers = layer
    chosen = rows.choose(MOST_ROWS, generator).numpy()
    if group_numbers is not None:
        chosen = chosen[_independent_rows(group_numbers[chosen], generator)]
    real, contexts, _ = rows[torch.from_numpy(chosen)]
    log_densities = flow.conditional_log_probs(real, contexts if flow.context else None).cpu()

    # A row with a value that the model cannot give has no residuals, so it is set aside.
    labels = names or range(flow.features)
    is_impossible = {labels[c]: ~log_densities[:, c].isfinite().numpy() for c in flow.order}
    for column, mask in breaks_rule.items():
        is_impossible[column] = mask[chosen] | is_impossible.get(column, False)
    impossible = [(column, chosen[mask]) for column, mask in is_impossible.items() if mask.any()]
    possible = ~np.any([*is_impossible.values()], axis=0)
    chosen = chosen[possible]
    checks.check_count(
        len(chosen), "the number of held-out rows that the model can give", FEWEST_ROWS
    )

    scored = _Scored(
        flow, labels, real[possible], contexts[possible], log_densities[possible], generator
    )
    stages, against, outlier_masks = scored.check_stages(significance, seed)
    outlier_rows = [
        (stage.column, chosen[mask]) for stage, mask in zip(stages, outlier_masks, strict=True)
    ]
    copying = None
    if training_rows is not None:
        copy_groups = (
            None if group_numbers is None else (group_numbers[chosen], group_numbers[len(rows) :])
        )
        copying = SampleCheck(
            *copy_test(scored.real, scored.generated, scored.by_stage(training_rows), copy_groups)
        )
    classifier, giveaways = scored.classify(seed)
    return Diagnosis(
        tuple(stages),
        classifier,
        copying,
        level,
        scored.residuals,
        against,
        impossible={column: len(places) for column, places in impossible},
        giveaways=giveaways,
        names=tuple(names) if names else None,
        odd_rows=_odd_rows(impossible + outlier_rows, row_names),
    )


def _read(
    flow: TriangularFlow, x: Data, context: Data | None, training: Data | None, groups: Any
) -> tuple[RowSource, np.ndarray | None, np.ndarray | None]:
    """Check the arguments of ``diagnose`` for a flow.

    Returns:
        The n held-out rows with their contexts, the training rows ``(m, d)``, and the number of
        each row's group ``(n + m,)``.
    """
    if flow.embedding:
        context = as_context(flow, context).cpu()
    x, labels = checks.take_groups(x, groups)
    rows = RowSource.checked(x, context, None, (flow.features, flow.context), all_names(flow))
    rows.check_exact()
    training_rows = None
    if training is not None:
        if checks.is_column_name(groups):
            training, training_labels = checks.take_groups(training, groups, "training")
            labels = labels, training_labels
        training = checks.by_name(training, "training", flow.names)
        training_rows = checks.as_stored(training, "training", flow.features)
    if labels is None or labels is False:
        return rows, training_rows, None
    trained = 0 if training_rows is None else len(training_rows)
    return rows, training_rows, checks.as_joint_groups(labels, len(rows), trained)


def _independent_rows(groups: np.ndarray, generator: torch.Generator) -> np.ndarray:
    """Return the indices of at most one row of each group, given shuffled rows' groups ``(n,)``.

    A group's rows are dependent, so they would fail a true model. The model describes rows, of
    which a large group has more, so a smaller group is taken only with a probability in proportion
    to its size. If that leaves too few rows, all groups are taken, and failing that all rows.
    """
    _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
    large = np.quantile(sizes.repeat(sizes), _LARGE_GROUP_QUANTILE)
    is_taken = torch.rand(len(sizes), generator=generator).numpy() < sizes / large
    for places in (first_rows[is_taken], first_rows):
        if len(places) >= FEWEST_ROWS:
            return np.sort(places)
    return np.arange(len(groups))


class _Scored:
    """Held-out rows beside what the flow makes of them, as arrays ``(n, stages)``.

    Attributes:
        names: The name of each context column, and then of each stage's column.
        contexts: The rows' contexts ``(n, c)``.
        real: The rows.
        generated: A draw of the flow for each row's context.
        residuals: The rows' conditional CDFs.
        log_ratios: The log of a broad reference density over the flow's, at each real value. It is
            large where the flow leaves a gap.
    """

    def __init__(
        self,
        flow: TriangularFlow,
        labels: Sequence[Any],
        real: torch.Tensor,
        contexts: torch.Tensor,
        log_densities: torch.Tensor,
        generator: torch.Generator,
    ) -> None:
        given = contexts if flow.context else None
        # A user may have sampled the rows from the flow with this same seed. A derived seed keeps
        # the draws below from repeating them.
        generator = checks.as_generator(checks.draw_seed(generator))
        generated = flow.sample(() if flow.context else len(real), given, generator=generator).cpu()
        # The CDFs come from normal scores, since in float32 they would round to 1 too soon.
        residuals = log_ndtr(flow.to_normal(real, given, generator).cpu().double()).exp()
        broad = broad_log_densities(flow.types, real.T.double(), generated.T.double()).T

        self.order = list(flow.order)
        self.names: list[Any] = [f"context {c}" for c in flow.context_names or range(flow.context)]
        self.names += [labels[column] for column in self.order]
        self.contexts = contexts.numpy()
        self.real = self.by_stage(real)
        self.generated = self.by_stage(generated)
        self.residuals = self.by_stage(residuals)
        self.log_ratios = self.by_stage(broad - log_densities)

    def by_stage(self, x: Any) -> np.ndarray:
        """Put the columns in the stages' order, and rank missing values below all others."""
        return np.nan_to_num(np.asarray(x)[:, self.order], nan=-np.inf)

    def check_stages(
        self, significance: float, seed: int
    ) -> tuple[list[StageCheck], np.ndarray, list[np.ndarray]]:
        """Test each stage's residuals.

        Returns:
            Each stage's results; the ranks ``(n, stages)`` of the earlier column on which each
            stage's residual depends most; and for each stage a mask ``(n,)`` of its outliers.
        """
        rng = np.random.default_rng(seed)
        column_ranks = tests.ranks(np.hstack([self.contexts, self.real]), rng)
        column_polynomials = tests.rank_polynomials(column_ranks)
        residual_polynomials = tests.rank_polynomials(tests.ranks(self.residuals, rng))
        stages, outlier_masks = [], []
        against = np.full_like(self.residuals, np.nan)
        for stage, u in enumerate(self.residuals.T):
            place = self.contexts.shape[1] + stage  # This many columns come before the stage's.
            independence, follows = 1.0, None
            if place:
                independence, suspect = tests.independence_test(
                    residual_polynomials[stage], column_polynomials[:place]
                )
                follows = self.names[suspect]
                against[:, stage] = column_ranks[suspect]
            below, above, tails = tests.tail_test(u)
            is_outlier, outliers = tests.outlier_test(u, self.log_ratios[:, stage], significance)
            uniformity = tests.uniformity_test(u)
            stages.append(
                StageCheck(
                    self.names[place],
                    uniformity,
                    independence,
                    tails,
                    below,
                    above,
                    follows,
                    outliers,
                )
            )
            outlier_masks.append(is_outlier)
        return stages, against, outlier_masks

    def classify(self, seed: int) -> tuple[SampleCheck, dict[Any, float]]:
        """Return a classifier's result, and what each column adds to it, the largest first."""
        real, generated = (np.hstack([self.contexts, x]) for x in (self.real, self.generated))
        auc, p, falls = classifier_test(real, generated, seed)
        largest_first = sorted(zip(self.names, falls, strict=True), key=lambda pair: -pair[1])
        return SampleCheck(auc, p), dict(largest_first)


def _odd_rows(odd_values: list[tuple[Any, np.ndarray]], labels: Any) -> dict[Any, Any]:
    """Map the label of each row with an impossible value or an outlier to that value's column.

    ``odd_values`` pairs columns with the indices of such rows. One bad value can make the later
    ones of its row look bad too, so the first column that lists the row is named.
    """
    columns = {place: column for column, places in reversed(odd_values) for place in places}
    places = sorted(columns)
    return dict(zip(labels[places].tolist(), map(columns.get, places), strict=True))
