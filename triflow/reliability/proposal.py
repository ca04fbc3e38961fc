"""The law that importance sampling draws from: a mixture of normal laws at the failures."""

from typing import NamedTuple

import torch
from torch import Tensor

from triflow.reliability.search import Failures

_PLAIN_SHARE = 0.05  # of the proposal is the flow itself, which bounds the weights
_WIDE_SHARE = 0.2  # reaches as far as the failures in all directions
_ROWS_AT_ONCE = 8192


class Proposal(NamedTuple):
    """The components' centres ``(k, d)``, shares ``(k,)`` and standard deviations ``(k,)``."""

    centres: Tensor
    shares: Tensor
    deviations: Tensor

    @classmethod
    def joined(cls, parts: list["Proposal"], found: list[Failures]) -> "Proposal":
        """One part for each search's failures. Unlikely regions get more than their due."""
        chances = parts[0].shares.new_tensor([own.chance for own in found])
        portions = 0.8 * chances.sqrt() / chances.sqrt().sum() + 0.2 / len(found)
        portions *= 1 - _PLAIN_SHARE - _WIDE_SHARE
        wide = max(float(found[chances.argmax()].scores.square().mean().sqrt()), 1)
        central = cls(
            parts[0].centres.new_zeros(2, parts[0].centres.shape[1]),
            chances.new_tensor([_PLAIN_SHARE, _WIDE_SHARE]),
            chances.new_tensor([1, wide]),
        )
        scaled = [p._replace(shares=p.shares * own) for p, own in zip(parts, portions, strict=True)]
        return cls(*map(torch.cat, zip(*scaled, central, strict=True)))

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        chosen = torch.multinomial(self.shares, n, True, generator=generator)
        noise = torch.randn(n, self.centres.shape[1], dtype=torch.float64, generator=generator)
        return self.centres[chosen] + self.deviations[chosen, None] * noise

    def weights(self, scores: Tensor) -> Tensor:
        """The standard normal density over this one."""
        pieces = scores.split(_ROWS_AT_ONCE)
        return torch.cat([(-self.log_ratios(piece).logsumexp(1)).exp() for piece in pieces])

    def log_ratios(self, scores: Tensor) -> Tensor:
        """The log of each component's density, with its share, over the standard normal one."""
        squares = scores.square().sum(1, keepdim=True)
        distances = squares - 2 * scores @ self.centres.T + self.centres.square().sum(1)
        log_heights = self.shares.log() - scores.shape[1] * self.deviations.log()
        return log_heights + 0.5 * (squares - distances / self.deviations**2)


def fit_proposal(scores: Tensor, generator: torch.Generator) -> Proposal:
    """Unit normal laws, fitted by EM, with as many components as pay, up to 32."""
    scores = scores[torch.randperm(len(scores), generator=generator)[:4000]]
    count, width = scores.shape
    trials, starts = [], scores[:1]
    for components in (1, 2, 4, 8, 16, 32):
        # Far-off points are likely starts, so that a small region gets one.
        while len(starts) < components:
            distances = torch.cdist(scores, starts).amin(1) ** 8 + 1e-30
            chosen = torch.multinomial(distances, 1, generator=generator)
            starts = torch.cat([starts, scores[chosen]])
        ones = starts.new_ones(components)
        trial = Proposal(starts, ones / components, ones)
        for _ in range(25):
            claims = trial.log_ratios(scores).softmax(1) + 1e-12
            trial = Proposal(claims.T @ scores / claims.sum(0)[:, None], claims.mean(0), ones)
        # The points come from few chains, so each parameter is charged several times over.
        fit = float(trial.log_ratios(scores).logsumexp(1).mean())
        trials.append((fit - 3 * components * width / count, trial))
    best = max(trials, key=lambda entry: entry[0])[1]
    return best._replace(shares=best.shares.sqrt() / best.shares.sqrt().sum())
