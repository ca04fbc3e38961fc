"""Tests of generated rows against held-out real ones, which ``diagnose`` runs.

Both work on the normal scores of each column's ranks, so that no unit or tail dominates.
"""

import copy

import numpy as np
import torch
from scipy import stats
from scipy.special import ndtri
from torch import Tensor, nn

from triflow.adversarial import empirical_loss, mlp
from triflow.diagnostics.nearest import nearest_distances
from triflow.diagnostics.residuals import bonferroni
from triflow.modes import training_mode

_STEPS = 400
_STEPS_BETWEEN_CHECKS = 20
_BATCH_SIZE = 128
_LEARNING_RATE = 5e-3
_CLOSEST_SHARES = (0.01, 0.05)  # A few copies would show among these shares of the closest rows.
_DECIMALS = 10  # Squared distances are rounded to so many, so that equal rows tie.
_NO_DISTANCE = 1e-9  # It makes the ratio of two distances of 0 come out as 1.


def split_for_test(rows: Tensor, generator: torch.Generator) -> tuple[Tensor, ...]:
    """Shuffle rows, and return a half to train on, a tenth to validate on and the rest to test."""
    count = len(rows)
    shuffled = rows[torch.randperm(count, generator=generator)]
    return shuffled.tensor_split([count // 2, count * 6 // 10])


@training_mode()
def classifier_test(
    real: np.ndarray, generated: np.ndarray, seed: int
) -> tuple[float, float, list[float]]:
    """Train a network to tell real rows ``(n, d)`` from generated ones, and test it on others.

    Row i of both samples goes to the same side of the split, since they may share a context.

    Returns:
        The network's AUC, its p-value, and how far the AUC falls when each column is shuffled.
    """
    generator = torch.Generator().manual_seed(seed)
    pairs = torch.from_numpy(np.stack(_normal_scores(real, generated), axis=1)).float()
    training, validation, test = split_for_test(pairs, generator)
    network = _train_classifier(training, validation, generator)

    def judge(rows: Tensor) -> tuple[float, float]:
        logits = network(rows).detach().view(-1, 2).T.numpy()
        ranked = stats.mannwhitneyu(*logits, alternative="greater")
        return float(ranked.statistic) / len(test) ** 2, float(ranked.pvalue)

    rows = test.flatten(0, 1)
    auc, p = judge(rows)
    shuffled = rows[torch.randperm(len(rows), generator=generator)]
    masks = torch.eye(rows.shape[1], dtype=torch.bool)
    return auc, p, [auc - judge(shuffled.where(mask, rows))[0] for mask in masks]


def _train_classifier(
    training: Tensor, validation: Tensor, generator: torch.Generator
) -> nn.Module:
    """Return the network that does best on the validation pairs ``(n, 2, d)``."""
    network = mlp(training.shape[2], seed=generator).float()
    optimizer = torch.optim.Adam(network.parameters(), lr=_LEARNING_RATE)

    def loss(pairs: Tensor) -> Tensor:
        return -empirical_loss(*network(pairs).unbind(1))

    best = network
    least_loss = np.inf
    for step in range(1, _STEPS + 1):
        batch = torch.randint(len(training), (_BATCH_SIZE,), generator=generator)
        optimizer.zero_grad()
        loss(training[batch]).backward()
        optimizer.step()
        if step % _STEPS_BETWEEN_CHECKS == 0 and (latest := loss(validation).item()) < least_loss:
            best = copy.deepcopy(network)
            least_loss = latest
    return best


def copy_test(
    real: np.ndarray,
    generated: np.ndarray,
    training: np.ndarray,
    groups: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[float, float]:
    """Test whether generated rows ``(n, d)`` lie nearer to the training rows than real ones do.

    ``groups`` has the group numbers of the real and the training rows. One real row of each group
    is used, as the others are no further evidence. Its group's training rows do not count as its
    neighbours, since they would make copying look normal.

    Returns:
        The ratio of the median distances to the nearest training row, and a p-value.
    """
    if groups:
        held_out_groups, training_groups = groups
        distinct_groups, first_rows = np.unique(held_out_groups, return_index=True)
        groups = distinct_groups, training_groups
        real, generated = real[first_rows], generated[first_rows]
    real_scores, generated_scores, training_scores = _normal_scores(real, generated, training)
    unrounded = [
        nearest_distances(generated_scores, training_scores),
        nearest_distances(real_scores, training_scores, groups),
    ]
    distances = np.sqrt(np.square(unrounded).round(_DECIMALS))

    ranked = stats.mannwhitneyu(*distances, alternative="less")
    p_values = [np.nan_to_num(ranked.pvalue, nan=1)]
    # A few copies barely move the ranks, so Fisher's exact test also looks at the closest rows.
    for threshold in np.quantile(distances, _CLOSEST_SHARES):
        close = (distances <= threshold).sum(1)
        p_values.append(stats.hypergeom.sf(close[0] - 1, distances.size, len(real), close.sum()))
    generated_median, real_median = np.median(distances, axis=1) + _NO_DISTANCE
    return float(generated_median / real_median), bonferroni(p_values)


def _normal_scores(*tables: np.ndarray) -> list[np.ndarray]:
    """Replace each value by the normal score of its rank in its column of all these tables."""
    rows = np.concatenate(tables)
    scores = np.empty(rows.shape)
    for column, values in enumerate(rows.T):
        _, places, ties = np.unique(values, return_inverse=True, return_counts=True)
        mean_ranks = ties.cumsum() - (ties - 1) / 2
        scores[:, column] = ndtri(mean_ranks / (len(rows) + 1))[places]
    return np.split(scores, np.cumsum([len(table) for table in tables[:-1]]))
