"""Contours by the inverse first-order reliability method (IFORM; Winterstein et al., 1993)."""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.flow import TriangularFlow
from triflow.inference.conditioning import sobol_scores


@torch.no_grad()
def contour(
    flow: TriangularFlow, probability: float, points: int = 360, context: Data | None = None
) -> Tensor:
    """Rows ``(points, d)`` on the contour; ``(points, B, d)`` for contexts ``(B, c)``.

    It is the image of the sphere of normal scores beyond each of whose tangent planes lies this
    probability. For two columns the points run once around it, and the last repeats the first.

    Args:
        flow: A fitted flow. The contour depends on its order, as every IFORM contour does.
        probability: The chance of exceedance in one row: 1 / (rows in the return period).
        points: How many rows to give.
        context: The flow's context, if it takes one.

    Examples:
        >>> contour(TriangularFlow(2), 1e-5).shape
        torch.Size([360, 2])
    """
    radius = -float(ndtri(checks.check_between(probability, "probability", 0, 0.5)))
    checks.check_count(points, "points", minimum=2)
    if flow.features == 2:
        angles = torch.linspace(0, math.tau, points, dtype=torch.float64, device="cpu") % math.tau
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
    else:
        directions = sobol_scores(points, flow.features, checks.as_generator(0))
    scores = radius * directions / directions.norm(dim=1, keepdim=True)
    batch_axes = flow.as_context(context).ndim - 1
    rows = flow.from_normal(scores.to(flow.dtype).view(points, *[1] * batch_axes, -1), context)
    # A batch's first and last rows can round differently, which would leave the ring open.
    return torch.cat([rows[:-1], rows[:1]]) if flow.features == 2 else rows
