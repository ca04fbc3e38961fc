"""Normal noise that is spread more evenly than random noise: for ``qmc=True``, and for contours."""

import torch
from torch import Tensor

from triflow import checks
from triflow.modes import plain_mode

_GRID_STEP = 2.0**-30  # The Sobol points lie on a grid with this step.


def sobol_scores(count: int, width: int, generator: torch.Generator) -> Tensor:
    """Return the normal scores ``(count, width)`` of scrambled Sobol points, in float64.

    Examples:
        >>> scores = sobol_scores(64, 2, torch.Generator().manual_seed(0))
        >>> (scores > 0).sum(0).tolist()
        [32, 32]
    """
    seed = checks.draw_seed(generator)
    with plain_mode():
        engine = torch.quasirandom.SobolEngine(width, scramble=True, seed=seed)
        points = engine.draw(max(count, 1), dtype=torch.float64)[:count]
    # The grid includes 0, whose score is infinite, so the points move to the middle of its cells.
    return torch.special.ndtri(points.clamp(max=1 - _GRID_STEP) + _GRID_STEP / 2)
