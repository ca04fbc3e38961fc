"""Decide which rows train and which validate."""

import numbers
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns.clusters import find_clusters
from triflow.rows import Rows, RowSource
from triflow.training import recipe
from triflow.training.options import Options


class Folds(NamedTuple):
    """A committee's folds.

    Attributes:
        critics: Their number. One critic leaves nothing out.
        of_rows: For each training row, the critic that leaves it out, or -1.
        share: The share of the rows that a critic leaves out.
    """

    critics: int
    of_rows: Tensor
    share: float

    @classmethod
    def none(cls, rows: int) -> "Folds":
        return cls(1, torch.tensor(-1, dtype=torch.int8).expand(rows), 0.0)


class Split(NamedTuple):
    """The rows of a run. Without validation rows, the folds do their work."""

    training: RowSource
    validation: RowSource | None
    folds: Folds

    def keeping(self, usable: np.ndarray) -> "Split":
        """Only the rows that are marked, among all that the sources read from."""
        kept = usable[self.training.index.numpy()]
        validation = self.validation
        if validation and (held_out := usable[validation.index.numpy()]).any():
            validation = validation.subset(held_out)
        folds = self.folds._replace(of_rows=self.folds.of_rows[torch.from_numpy(kept)])
        return Split(self.training.subset(kept), validation, folds)


def split_rows(
    rows: RowSource,
    validation: Data | RowSource | None,
    options: Options,
    generator: torch.Generator,
) -> Split:
    """Decide which rows train, which validate, and which fold each critic leaves out."""
    phases = options.phases
    games = [
        phase
        for phase in phases
        if not phase.joint and phase.overrides.get("objective", options.objective) == "adversarial"
    ]
    critics = options.critics or recipe.default_critics(len(rows), rows.widths[0])
    critics = critics if games and not options.penalty else 1
    folds_suffice = len(games) == len(phases) and not any(phase.restart for phase in games)
    return split(rows, validation, generator, critics, folds_suffice)


def split(
    rows: RowSource,
    validation: Data | RowSource | None,
    generator: torch.Generator,
    critics: int,
    folds_suffice: bool,
) -> Split:
    """The rows of a group stay together, in one fold or among the validation rows."""
    training, held_out = rows, None
    if validation is not None or critics == 1 or not folds_suffice:
        training, held_out = hold_out(rows, validation, generator)
    folds = _folds(training, critics, generator)
    if held_out is None and folds.critics == 1:  # the rows are all one record
        return split(rows, None, generator, 1, False)
    return Split(training, held_out, folds)


def _folds(rows: RowSource, critics: int, generator: torch.Generator) -> Folds:
    if critics == 1:
        return Folds.none(len(rows))
    groups = rows.row_groups
    records = _records(rows) if groups is None else torch.from_numpy(groups)
    _, records, sizes = records.unique(return_inverse=True, return_counts=True)
    spared = torch.from_numpy(_in_small_clusters(rows)) & (groups is None)
    sizes = sizes.index_fill(0, records[spared], 0)
    order = torch.randperm(len(sizes), generator=generator)
    order = order[sizes[order] > 0]
    starts, folds = sizes[order].cumsum(0) - sizes[order], torch.full_like(sizes, -1)
    parts = max(critics, recipe.FEWEST_FOLDS)
    # A large group can fill several folds, so they are numbered again.
    folds[order] = (starts * parts // sizes.sum()).unique(return_inverse=True)[1]
    count = min(critics, int(folds.max()) + 1)
    of_rows = folds.masked_fill(folds >= count, -1)[records]
    return Folds(count, of_rows, float((of_rows >= 0).double().mean()) / max(count, 1))


def _records(rows: RowSource) -> Tensor:
    """The place of each row's first copy, or its own if the copies are too many for one record."""
    keys = torch.cat([_keys(rows[piece]) for piece in rows.pieces()]).numpy()
    _, first, records, copies = np.unique(keys, True, True, True)
    rare = copies[records] <= recipe.MOST_COPIES
    return torch.from_numpy(np.where(rare, first[records], np.arange(len(rows))))


def hold_out(
    rows: RowSource,
    validation: Data | RowSource | None,
    generator: torch.Generator,
) -> tuple[RowSource, RowSource]:
    """The training rows and the validation rows."""
    if isinstance(validation, RowSource):
        return rows, validation
    if validation is None:
        share = recipe.default_validation_share(len(rows))
    elif isinstance(validation, numbers.Number):
        share = checks.check_between(validation, "validation, as a fraction,", 0, 1)
    else:
        paired = rows.widths[1] and isinstance(validation, tuple) and len(validation) == 2
        x, context = validation if paired else (validation, None)
        arguments = ("validation", "the context in validation=(rows, context)")
        return rows, RowSource.checked(x, context, None, rows.widths, rows.names, arguments)

    count = max(round(share * len(rows)), 1)
    if (groups := rows.row_groups) is None:
        spared = _in_small_clusters(rows)
        drawn = rows.choose(count + int(spared.sum()), generator)
        drawn = drawn[~spared[drawn.numpy()]]
        held_out = _with_copies(rows, drawn[:count].sort().values)
    else:
        held_out = _whole_groups(groups, count, generator)
    training = rows.subset(~held_out)
    if len(training) < 2:
        raise ValueError(f"validation leaves {len(training)} of {len(rows)} rows; hold out fewer")
    return training, rows.subset(held_out)


def _whole_groups(groups: np.ndarray, count: int, generator: torch.Generator) -> np.ndarray:
    """The mask of random groups with about ``count`` rows, or else of the smallest group."""
    sizes = np.bincount(groups)
    if len(sizes) < 2:
        raise ValueError("all rows are in one group, so none can be held out; check groups")
    order = torch.randperm(len(sizes), generator=generator).numpy()
    order = order[sizes[order] <= max(count, sizes.min())]
    taken = abs(sizes[order].cumsum() - count).argmin() + 1
    return np.isin(groups, order[:taken])


def _in_small_clusters(rows: RowSource) -> np.ndarray:
    """Rows that must train, since their cluster could not spare a few and still be found."""
    small, x = np.zeros(len(rows), dtype=bool), rows.sample().x.numpy()
    for values in x.T if len(x) == len(rows) else ():
        order = values.argsort()[: np.isfinite(values).sum()]
        for run in find_clusters(values[order].astype(float), most=64):
            small[order[run]] |= run.stop - run.start <= recipe.SMALL_CLUSTER
    return small & (small.sum() < 0.2 * len(rows))  # or too few rows would be left to choose from


def _with_copies(rows: RowSource, drawn: Tensor) -> np.ndarray:
    """The mask of held-out rows. Copies stay on one side, or validation would reward memorising.

    A record is held out if its first copy was drawn, so all records have the same chance.
    """
    pieces = checks.row_pieces(len(drawn), sum(rows.widths))
    keys, records = torch.cat([_keys(rows[drawn[p]]) for p in pieces]).unique(return_inverse=True)

    def find(piece: slice) -> tuple[Tensor, Tensor]:
        own = _keys(rows[piece])
        record = torch.searchsorted(keys, own).clamp(max=len(keys) - 1)
        found = keys[record] == own
        return found.nonzero()[:, 0] + piece.start, record[found]

    copies, first = torch.zeros_like(keys), torch.full_like(keys, len(rows))
    for places, found in map(find, rows.pieces()):
        copies += found.bincount(minlength=len(keys))
        first.scatter_reduce_(0, found, places, "amin")
    common = copies > recipe.MOST_COPIES
    whole = torch.isin(first, drawn)
    whole[records[0]] |= not whole.any()
    mask = np.zeros(len(rows), dtype=bool)
    mask[drawn[common[records]].numpy()] = True
    for places, found in map(find, rows.pieces()):
        mask[places[(whole & ~common)[found]].numpy()] = True
    return mask


def _keys(rows: Rows) -> Tensor:
    """A number for each row that only its copies share."""
    keys = np.zeros(len(rows.x), dtype=np.uint64)
    for column in torch.cat([rows.x.T.double(), rows.context.T.double()]).numpy().view(np.uint64):
        keys = (keys ^ column) * np.uint64(6364136223846793005)
        keys ^= keys >> np.uint64(29)
    return torch.from_numpy(keys.view(np.int64))
