"""Contours by the inverse first-order reliability method (IFORM; Winterstein et al., 1993).

A contour is the image of a sphere of normal scores under a fitted flow.
"""

import math

import torch
from scipy.special import ndtri
from torch import Tensor

from triflow import checks
from triflow.checks import Data
from triflow.flow import TriangularFlow
from triflow.flow.inputs import as_context
from triflow.inference.sampler import sobol_scores


@torch.no_grad()
def contour(
    flow: TriangularFlow, probability: float, points: int = 360, context: Data | None = None
) -> Tensor:
    """Return rows ``(points, d)`` on a contour, or ``(points, B, d)`` for contexts ``(B, c)``.

    The contour is the image of a sphere of normal scores, which has this probability beyond each
    tangent plane. For two columns the points run once around it, and the last repeats the first.

    Args:
        flow: A fitted flow. The contour depends on its order, as every IFORM contour does.
        probability: The probability of exceedance in one row: 1 / (rows in the return period).
        points: How many rows to give.
        context: The flow's context, if it takes one.

    Examples:
        >>> contour(TriangularFlow(2), 1e-5).shape
        torch.Size([360, 2])
    """
    probability = checks.check_between(probability, "probability", 0, 0.5)
    checks.check_count(points, "points", minimum=2)
    radius = -float(ndtri(probability))
    if flow.features == 2:
        angles = torch.linspace(0, math.tau, points, dtype=torch.float64, device="cpu") % math.tau
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
    else:
        directions = sobol_scores(points, flow.features, checks.as_generator(0))
    scores = radius * directions / directions.norm(dim=1, keepdim=True)
    batch_axes = as_context(flow, context).ndim - 1
    scores = scores.to(flow.dtype).view(points, *[1] * batch_axes, -1)
    rows = flow.from_normal(scores, context)
    # A batch's first and last rows can round differently, which would leave the ring open.
    return torch.cat([rows[:-1], rows[:1]]) if flow.features == 2 else rows
