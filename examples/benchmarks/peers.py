"""The libraries that triflow is measured against, built and trained as their users would."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import zuko
from nflows import transforms
from nflows.distributions import StandardNormal
from nflows.flows import Flow
from sklearn.mixture import GaussianMixture
from torch import Tensor

# The mean log-likelihood of some rows, and (CPU seconds, validation score) through the run
Fitted = tuple[Callable[[Tensor], float], list[tuple[float, float]]]


@dataclass(frozen=True)
class ZukoSetting:
    """One candidate of a zuko family."""

    transforms: int
    width: int
    learning_rate: float
    weight_decay: float
    options: dict[str, Any]


ZUKO_SETTINGS = {
    "NSF": {
        "A": ZukoSetting(5, 128, 2e-3, 0.01, {"bins": 8}),
        "B": ZukoSetting(3, 64, 5e-3, 0.1, {"bins": 8}),
        "C": ZukoSetting(5, 128, 4e-3, 0.3, {"bins": 16}),
    },
    "NAF": {
        "A": ZukoSetting(3, 128, 4e-3, 0.1, {"signal": 8, "network": {"hidden_features": (32,)}}),
        "B": ZukoSetting(5, 128, 8e-3, 0.1, {"signal": 8, "network": {"hidden_features": (16,)}}),
    },
}


def fit_zuko(family: str, name: str, train: Tensor, valid: Tensor, steps: int, seed: int) -> Fitted:
    """AdamW with cosine decay; keeps the best state on the validation rows."""
    setting, check_every, patience = ZUKO_SETTINGS[family][name], min(100, steps), 15
    torch.manual_seed(seed)
    flow = getattr(zuko.flows, family)(
        train.shape[1],
        transforms=setting.transforms,
        hidden_features=(setting.width, setting.width),
        **setting.options,
    )

    def score(rows: Tensor) -> float:
        with torch.no_grad():
            return float(flow().log_prob(rows).mean())

    optimizer = torch.optim.AdamW(
        flow.parameters(), lr=setting.learning_rate, weight_decay=setting.weight_decay
    )
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best_score, best_step, best_state = -math.inf, 0, copy.deepcopy(flow.state_dict())
    start, curve = time.process_time(), []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = -flow().log_prob(train[torch.randint(len(train), (256,))]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()
        decay.step()
        if step % check_every == 0:
            if (now := score(valid)) > best_score:
                best_score, best_step, best_state = now, step, copy.deepcopy(flow.state_dict())
            curve.append((time.process_time() - start, best_score))
            if step - best_step >= patience * check_every:
                break
    flow.load_state_dict(best_state)
    return score, curve


def fit_gaussian_mixture(train: Tensor, valid: Tensor, seed: int) -> Fitted:
    """Full covariances. Components double, and the ridge moves, while validation improves."""
    start, tried = time.process_time(), {}

    def attempt(components: int, ridge: int) -> float:
        if (components, ridge) not in tried:
            model = GaussianMixture(components, reg_covar=10.0**ridge, random_state=seed)
            tried[components, ridge] = model.fit(train.double()).score(valid.double()), model
        return tried[components, ridge][0]

    at, best = None, (8, -4)
    while at != best:
        count, ridge = at = best
        near = [at, (2 * count, ridge), (count // 2, ridge), (count, ridge + 1), (count, ridge - 1)]
        allowed = [c for c in near if 1 <= c[0] <= len(train) // 20 and c[1] >= -6]
        best = max(allowed, key=lambda candidate: attempt(*candidate))
    reached, model = tried[best]
    return lambda rows: float(model.score(rows.double())), [(time.process_time() - start, reached)]


def zuko_for_speed(columns: int, coupling: bool = False, context: int = 0) -> zuko.flows.Flow:
    """An NSF of 3 transforms of (64, 64). Its speed does not depend on its weights."""
    passes = 2 if coupling else None
    return zuko.flows.NSF(columns, context, transforms=3, hidden_features=(64, 64), passes=passes)


def nflows_for_speed(columns: int) -> Flow:
    """nflows' autoregressive spline flow of the same size."""
    steps = []
    for _ in range(3):
        spline = transforms.MaskedPiecewiseRationalQuadraticAutoregressiveTransform(
            columns, 64, num_bins=8, tails="linear", tail_bound=5.0, num_blocks=1
        )
        steps += [spline, transforms.ReversePermutation(columns)]
    return Flow(transforms.CompositeTransform(steps), StandardNormal([columns])).eval()
