"""Tests of generated rows against held-out real ones."""

import copy

import numpy as np
import torch
from scipy import stats
from torch.nn.functional import binary_cross_entropy_with_logits

from triflow.adversarial import mlp
from triflow.diagnostics.residuals import corrected
from triflow.modes import training_mode

_STEPS = 400
_CLOSEST_SHARES = (0.01, 0.05)


@training_mode()
def classifier_test(
    real: np.ndarray, generated: np.ndarray, seed: int
) -> tuple[float, float, list[float]]:
    """The AUC of a network on rows that it has not seen, its p-value, and what each column adds.

    That is how far the AUC falls when the column is shuffled among those rows.

    Row i of each table is used at the same step, since the two may share a context.
    """
    generator = torch.Generator().manual_seed(seed)
    pairs = torch.tensor(_normal_scores(np.concatenate([real, generated]))).float()
    pairs = pairs.view(2, len(real), -1)[:, torch.randperm(len(real), generator=generator)]
    training, validation, test = pairs.tensor_split([len(real) // 2, len(real) * 6 // 10], dim=1)
    network = mlp(pairs.shape[2], seed=generator).float()
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)

    def loss(pairs: torch.Tensor) -> torch.Tensor:
        logits = network(pairs)[..., 0]
        return binary_cross_entropy_with_logits(
            logits, logits.new_tensor([[1], [0]]).expand_as(logits)
        )

    least, best = np.inf, network
    for step in range(1, _STEPS + 1):
        optimizer.zero_grad()
        loss(training[:, torch.randint(training.shape[1], (128,), generator=generator)]).backward()
        optimizer.step()
        if step % 20 == 0 and (now := loss(validation).item()) < least:
            least, best = now, copy.deepcopy(network)

    def judge(rows: torch.Tensor) -> tuple[float, float]:
        logits = best(rows.view_as(test))[..., 0].detach().numpy()
        ranked = stats.mannwhitneyu(*logits, alternative="greater")
        return float(ranked.statistic) / test.shape[1] ** 2, float(ranked.pvalue)

    rows = test.flatten(0, 1)
    others, (auc, p) = rows[torch.randperm(len(rows), generator=generator)], judge(rows)
    columns = torch.eye(rows.shape[1], dtype=torch.bool)
    return auc, p, [auc - judge(others.where(own, rows))[0] for own in columns]


def copy_test(
    real: np.ndarray,
    generated: np.ndarray,
    training: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[float, float]:
    """Whether generated rows lie nearer to the training rows than held-out real ones do.

    Gives the ratio of their median distances to the nearest one, and a p-value that also looks at
    the closest few, where a small share of copies would show.

    ``groups`` numbers the held-out rows and the training rows. One held-out row of each group is
    used, as the others are no further evidence. Its group's training rows do not count as its
    neighbours, since they would make copying look normal.
    """
    if groups:
        first_rows = np.unique(groups[0], return_index=True)[1]
        real, generated = real[first_rows], generated[first_rows]
        row_groups = torch.from_numpy(np.r_[groups[0][first_rows], np.full(len(real), -1)])
    scores = torch.tensor(_normal_scores(np.concatenate([real, generated, training])))
    rows, known = scores.split([2 * len(real), len(training)])
    nearest = []
    for places in torch.arange(len(rows)).split(max(2**23 // len(known), 1)):
        gaps = torch.cdist(rows[places], known)
        if groups:
            gaps.masked_fill_(row_groups[places, None] == torch.from_numpy(groups[1]), torch.inf)
        nearest.append(gaps.amin(1))
    squares = torch.cat(nearest).square()
    # Rounded, so that equal rows tie.
    theirs, ours = distances = squares.round(decimals=10).sqrt().view(2, -1).numpy()
    tests = [np.nan_to_num(stats.mannwhitneyu(ours, theirs, alternative="less").pvalue, nan=1)]
    for share in _CLOSEST_SHARES:
        close = (distances <= np.quantile(distances, share)).sum(1)
        tests.append(stats.hypergeom.sf(close[1] - 1, len(rows), len(ours), close.sum()))
    ratio = (np.median(ours) + 1e-9) / (np.median(theirs) + 1e-9)
    return float(ratio), corrected(tests)


def _normal_scores(rows: np.ndarray) -> np.ndarray:
    return stats.norm.ppf(stats.rankdata(rows, axis=0) / (len(rows) + 1))
