"""Decide which rows train and which validate."""

import numbers

import numpy as np
import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.columns.clusters import find_clusters
from triflow.rows import Rows, RowSource
from triflow.training import recipe


def split(
    rows: RowSource,
    validation: Data | None,
    generator: torch.Generator,
    groups: np.ndarray | None = None,
) -> tuple[RowSource, RowSource]:
    """The training rows and the validation rows. Rows of one group stay together."""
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
    if groups is None:
        spared = _in_small_clusters(rows)
        drawn = rows.choose(count + int(spared.sum()), generator)
        if spared.sum() < 0.2 * len(rows):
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
    return small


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
