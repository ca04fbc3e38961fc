"""Decide which rows train, which validate, and which fold each member of a committee leaves out.

Rows that belong together stay on one side of every split, or validation would reward memorising.
Those are the rows of a user's group or, without groups, of a *record*: a row and its exact copies.
``api.py`` and the table model split their rows here, before anything is fitted to them.
"""

import numbers
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns.outline import find_clusters
from triflow.rows import RowSource
from triflow.training import recipe
from triflow.training.options import Options

# A column is searched for at most this many clusters whose rows must all train.
_MOST_CLUSTERS = 64
# If more of the rows than this share lie in such clusters, too few would be left to hold out.
_MOST_IN_CLUSTERS = 0.2


class Folds(NamedTuple):
    """A committee's folds.

    Attributes:
        critics: The number of critics, each with one fold. A lone critic leaves nothing out.
        of_rows: For each training row, the critic that leaves it out, or -1.
        share: The share of the rows that a critic leaves out.
    """

    critics: int
    of_rows: Tensor
    share: float

    @classmethod
    def none(cls, rows: int) -> "Folds":
        """Give the folds of so many rows without a committee."""
        return cls(1, torch.tensor(-1, dtype=torch.int8).expand(rows), 0.0)


class Split(NamedTuple):
    """The rows of a run. Without validation rows, each critic validates on its fold."""

    training: RowSource
    validation: RowSource | None
    folds: Folds

    @property
    def sources(self) -> list[RowSource]:
        """The training rows, and any validation rows."""
        return [self.training, self.validation] if self.validation else [self.training]

    def keeping(self, usable: np.ndarray) -> "Split":
        """Give the split with only the usable rows. If no validation row is usable, all stay.

        The mask covers all rows of the arrays that the sources read from.
        """
        return self.subsets(*(usable[source.index.numpy()] for source in self.sources))

    def subsets(self, trains: np.ndarray, validates: np.ndarray | None = None) -> "Split":
        """Do as ``keeping`` does, with a mask over the places of each source."""
        validation = self.validation
        if validation and validates is not None:
            validation = validation.subset(validates) or validation
        folds = self.folds._replace(of_rows=self.folds.of_rows[trains])
        return Split(self.training.subset(trains), validation, folds)

    def with_sources(self, sources: Iterable[RowSource]) -> "Split":
        """Give the same split of other sources, which are listed as ``sources`` lists them."""
        training, *validation = sources
        return Split(training, validation[0] if validation else None, self.folds)


def split_rows(
    rows: RowSource,
    validation: Data | RowSource | None,
    options: Options,
    generator: torch.Generator,
) -> Split:
    """Split rows for a run with these options. ``validation`` is as ``train`` takes it.

    Rows are held out unless every phase has a committee, which validates on its folds.

    Examples:
        >>> rows = RowSource.checked(torch.randn(200, 2), None)
        >>> split = split_rows(rows, 0.25, Options(critics=3), torch.Generator().manual_seed(0))
        >>> len(split.training), len(split.validation), split.folds.critics
        (150, 50, 3)
    """
    phases = options.phases
    has_critics = [
        not phase.joint and phase.overrides.get("objective", options.objective) == "adversarial"
        for phase in phases
    ]
    # A penalty or an embedding ties the stages, which then need validation rows in common. So does
    # a restart, as it is compared with old layers that have trained on the rows of every fold.
    is_tied = options.penalty is not None or rows.items is not None
    folds_suffice = all(has_critics) and not is_tied and not any(p.restart for p in phases)

    critics = 1 if is_tied else recipe.default_critics(len(rows), rows.widths[0])
    critics = (options.critics or critics) if any(has_critics) else 1
    if validation is None and folds_suffice:
        folds = _draw_folds(rows, critics, generator)
        if folds.critics > 1:
            return Split(rows, None, folds)
        critics = 1  # Either no committee was wanted, or the rows could not fill two folds.
    training, held_out = hold_out(rows, validation, generator)
    return Split(training, held_out, _draw_folds(training, critics, generator))


def hold_out(
    rows: RowSource, validation: Data | RowSource | None, generator: torch.Generator
) -> tuple[RowSource, RowSource]:
    """Give the training rows and the validation rows. ``validation`` is as ``train`` takes it."""
    if isinstance(validation, RowSource):
        return rows, validation
    if validation is None:
        validation = recipe.default_validation_share(len(rows))
    if not isinstance(validation, numbers.Number):
        return rows, _passed_rows(rows, validation)

    share = checks.check_between(validation, "validation, as a fraction,", 0, 1)
    count = max(round(share * len(rows)), 1)
    groups = rows.row_groups
    if groups is None:
        held_out = _draw_records(rows, count, generator)
    else:
        held_out = _draw_groups(groups, count, generator)
    training = rows.subset(~held_out)
    if len(training) < 2:
        raise ValueError(f"validation leaves {len(training)} of {len(rows)} rows; hold out fewer")
    return training, rows.subset(held_out)


def _passed_rows(rows: RowSource, validation: Data) -> RowSource:
    """Check a user's validation rows, with their contexts, against the training rows."""
    _, context_width = rows.widths
    is_pair = context_width and isinstance(validation, tuple) and len(validation) == 2
    x, context = validation if is_pair else (validation, None)
    arguments = ("validation", "the context in validation=(rows, context)")
    return RowSource.checked(x, context, None, rows.widths, rows.names, arguments)


def _draw_groups(groups: np.ndarray, count: int, generator: torch.Generator) -> np.ndarray:
    """Give the mask of random groups with about ``count`` rows, or else of the smallest group."""
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise ValueError("all rows are in one group, so none can be held out; check groups")
    order = torch.randperm(len(sizes), generator=generator).numpy()
    order = order[sizes[order] <= max(count, sizes.min())]  # This skips groups that are too large.
    last = abs(sizes[order].cumsum() - count).argmin()
    return np.isin(groups, order[: last + 1])


def _draw_records(rows: RowSource, count: int, generator: torch.Generator) -> np.ndarray:
    """Give the mask of random records with about ``count`` rows.

    A record is held out if its first copy is drawn, so all records have the same probability.
    """
    must_train = _in_small_clusters(rows)
    drawn = rows.choose(count + int(must_train.sum()), generator).numpy()
    drawn = drawn[~must_train[drawn]][:count]
    mask = np.zeros_like(must_train)
    mask[drawn] = True

    # Only copies of drawn rows matter, so the hashes of a long table are never all in memory.
    drawn_hashes = _row_hashes(rows.subset(mask))
    mask = np.concatenate([np.isin(_piece_hashes(rows, p), drawn_hashes) for p in rows.pieces()])
    copies = np.flatnonzero(mask)
    first_copies = copies[_first_copies(rows.subset(mask))]
    is_held_out = np.isin(first_copies, drawn)
    # If only later copies were drawn, one record is held out all the same.
    mask[copies] = is_held_out if is_held_out.any() else first_copies == first_copies[0]
    # If all rows are one record, some of its copies must train.
    return np.isin(np.arange(len(rows)), drawn) if mask.all() else mask


def _draw_folds(rows: RowSource, critics: int, generator: torch.Generator) -> Folds:
    """Deal the groups, or else the records, into folds of about equal size."""
    if critics == 1:
        return Folds.none(len(rows))
    groups = rows.row_groups
    labels = _first_copies(rows) if groups is None else groups
    _, units, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if groups is None:
        # Rows in a small cluster of nearly equal values must always train. With a size of 0, they
        # stay out of every fold.
        sizes[units[_in_small_clusters(rows)]] = 0

    order = torch.randperm(len(sizes), generator=generator).numpy()
    order = order[sizes[order] > 0]
    starts = sizes[order].cumsum() - sizes[order]
    folds = np.full_like(sizes, -1)
    # The shuffled units are cut into equal stretches of rows. A large group can span several of
    # them, which leaves gaps in the folds' numbers, and factorize closes those.
    folds[order], numbers = pd.factorize(starts * max(critics, recipe.FEWEST_FOLDS) // sizes.sum())

    # There may be more folds than critics. Every critic trains on the surplus.
    count = min(critics, len(numbers))
    of_rows = np.where(folds < count, folds, -1)[units]
    return Folds(count, torch.from_numpy(of_rows), float(np.mean(of_rows >= 0)) / max(count, 1))


def _in_small_clusters(rows: RowSource) -> np.ndarray:
    """Mark the rows that lie in a small cluster of nearly equal values, in any column.

    They must all train, since calibration could miss the cluster if a few were held out.
    """
    must_train = np.zeros(len(rows), dtype=bool)
    x = rows.sample().x.numpy()
    if len(x) < len(rows):  # Calibration then sees only a sample, and would miss such clusters.
        return must_train
    for values in x.T:
        order = values.argsort()[: np.isfinite(values).sum()]
        for run in find_clusters(values[order].astype(float), most=_MOST_CLUSTERS):
            must_train[order[run]] |= run.stop - run.start <= recipe.SMALL_CLUSTER
    return must_train & (must_train.mean() < _MOST_IN_CLUSTERS)


def _first_copies(rows: RowSource) -> np.ndarray:
    """Give the position of each row's first copy, or its own if it has very many copies."""
    _, first, records, copies = np.unique(_row_hashes(rows), True, True, True)
    is_record = copies[records] <= recipe.MOST_COPIES
    return np.where(is_record, first[records], np.arange(len(rows)))


def _row_hashes(rows: RowSource) -> np.ndarray:
    return np.concatenate([_piece_hashes(rows, piece) for piece in rows.pieces()])


def _piece_hashes(rows: RowSource, piece: slice) -> np.ndarray:
    """Hash each row of a piece, with its context, so that only its copies share the number."""
    x, context, _ = rows[piece]
    values = np.hstack([x, context])
    hashes = pd.util.hash_array(values.ravel()).reshape(values.shape)
    # Each column has an odd factor of its own, so that the order of a row's values counts.
    factors = pd.util.hash_array(np.arange(values.shape[1])) | 1
    return hashes @ factors
