"""The libraries that triflow is measured against, built and trained as their users would."""

import copy
import math
from dataclasses import dataclass

import torch
import zuko
from nflows import transforms
from nflows.distributions import StandardNormal
from nflows.flows import Flow
from torch import Tensor


@dataclass(frozen=True)
class ZukoSetting:
    """One candidate for zuko's neural spline flow."""

    transforms: int
    width: int
    bins: int
    learning_rate: float
    weight_decay: float


ZUKO_SETTINGS = {
    "A": ZukoSetting(transforms=5, width=128, bins=8, learning_rate=2e-3, weight_decay=0.01),
    "B": ZukoSetting(transforms=3, width=64, bins=8, learning_rate=5e-3, weight_decay=0.1),
    "C": ZukoSetting(transforms=5, width=128, bins=16, learning_rate=4e-3, weight_decay=0.3),
}


def zuko_score(flow: zuko.flows.Flow, rows: Tensor) -> float:
    """Mean log-likelihood of the rows."""
    with torch.no_grad():
        return float(flow().log_prob(rows).mean())


def fit_zuko(train: Tensor, valid: Tensor, setting: ZukoSetting, seed: int) -> zuko.flows.Flow:
    """AdamW with cosine decay; returns the best state on the validation rows."""
    steps, check_every, patience = 6000, 100, 15
    torch.manual_seed(seed)
    flow = zuko.flows.NSF(
        train.shape[1],
        transforms=setting.transforms,
        bins=setting.bins,
        hidden_features=(setting.width, setting.width),
    )
    optimizer = torch.optim.AdamW(
        flow.parameters(), lr=setting.learning_rate, weight_decay=setting.weight_decay
    )
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best_score, best_step, best_state = -math.inf, 0, copy.deepcopy(flow.state_dict())
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = -flow().log_prob(train[torch.randint(len(train), (256,))]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()
        decay.step()
        if step % check_every == 0:
            score = zuko_score(flow, valid)
            if score > best_score:
                best_score, best_step, best_state = score, step, copy.deepcopy(flow.state_dict())
            elif step - best_step >= patience * check_every:
                break
    flow.load_state_dict(best_state)
    return flow


def zuko_for_speed(columns: int, coupling: bool) -> zuko.flows.Flow:
    """An NSF of 3 transforms of (64, 64). Its speed does not depend on its weights."""
    passes = 2 if coupling else None
    return zuko.flows.NSF(columns, transforms=3, hidden_features=(64, 64), passes=passes)


def nflows_for_speed(columns: int) -> Flow:
    """nflows' autoregressive spline flow of the same size."""
    steps = []
    for _ in range(3):
        spline = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
            columns, 64, num_bins=8, tails="linear", tail_bound=5.0, num_blocks=1
        )
        steps += [spline, transforms.ReversePermutation(columns)]
    return Flow(transforms.CompositeTransform(steps), StandardNormal([columns])).eval()
