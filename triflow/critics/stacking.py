"""Weigh critics by the likelihood that their mixture gives held-out rows (Yao et al. 2018)."""

import numpy as np
import torch
from torch import Tensor

_ROUNDS = 200
_LEAST_LOG_RATIO = -50.0


def stack(log_densities: Tensor, weights: Tensor, prior_rows: Tensor) -> Tensor:
    """Give the weights ``(critics,)``. The first critic always sits; others may get exactly 0.

    Args:
        log_densities: ``(critics, n)``: what each gives the held-out rows.
        weights: ``(n,)``, with the effective number of rows as their sum.
        prior_rows: ``(critics,)``: each is credited with explaining so many further rows.

    Examples:
        >>> densities = torch.tensor([[1.0, 1.0, 1.0, 0.0], [0.0, 0.0, 0.0, 1.0]])
        >>> stack(densities.log(), torch.ones(4), torch.zeros(2))
        tensor([0.7500, 0.2500])
    """
    log_densities = log_densities.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
    ratios = (log_densities - log_densities.amax(0)).nan_to_num(0).clamp(min=_LEAST_LOG_RATIO).exp()
    densities, counts, prior = ratios.numpy(), weights.numpy(), prior_rows.numpy()
    shares = np.full_like(prior, 1 / len(prior))
    for _ in range(_ROUNDS):  # These are steps of EM.
        explained = (shares * (densities @ (counts / (shares @ densities))) + prior).clip(min=0)
        shares = explained / explained.sum()
    return torch.from_numpy(shares)
