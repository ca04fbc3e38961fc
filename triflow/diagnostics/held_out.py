"""The Jensen-Shannon divergence from samples alone, through Proposition 4.3 of Asatryan et al.

Where ``divergences`` needs two densities, this fits a flow to each of two samples.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import checks
from triflow.adversarial import empirical_loss
from triflow.checks import Data
from triflow.diagnostics.divergences import Estimate, mean_estimate
from triflow.diagnostics.samples import split_for_test
from triflow.flow import TriangularFlow
from triflow.training import fit

_FEWEST_ROWS = 50  # A tenth of them must still make a validation set.
_LARGEST_LOGIT = 10.0  # One row in a flow's far tail must not decide the mean.
_LOGIT_FACTORS = [tenths / 10 for tenths in range(11)]


@torch.no_grad()
def js_lower_bound(real: Data, generated: Data, *, seed: int = 0) -> Estimate:
    """Estimate a lower bound on the divergence between the laws of two samples ``(n, d)``.

    For any discriminator, L + log 2 is at most the divergence, and equal to it for the best one.
    This one is the ratio of two flows, one fitted to half of each sample. A tenth of the rows
    choose a factor from 0 to 1 that shrinks its logits, and the rest give L, the empirical loss.
    A value near zero, or below it, says that it found no difference, not that there is none.

    Examples:
        >>> real, generated = torch.randn(2, 100, 1)
        >>> js_lower_bound(real, generated + 10).value > 0.6  # It cannot exceed log 2.
        True
    """
    generated = checks.by_name(generated, "generated", checks.names_of(real, "real"))
    real = checks.as_table(real, "real")
    generated = checks.as_table(generated, "generated", real.shape[1])
    checks.check_count(len(real), "the number of real rows", _FEWEST_ROWS)
    checks.check_count(len(generated), "the number of generated rows", _FEWEST_ROWS)
    generator = checks.as_generator(seed)
    splits = (split_for_test(rows, generator) for rows in (real, generated))
    training, validation, test = zip(*splits, strict=True)

    def fitted(rows: Tensor, held_out: Tensor) -> TriangularFlow:
        flow = fit(
            rows,
            validation=held_out,
            objective="likelihood",
            seed=seed,
            progress=False,
            distributed=False,
        )
        checks.check_finished(flow.history)
        return flow

    real_flow, generated_flow = map(fitted, training, validation)

    def logits(x: Tensor) -> Tensor:
        log_ratios = real_flow.log_prob(x) - generated_flow.log_prob(x)
        return log_ratios.double().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    on_real, on_generated = map(logits, validation)
    factor = max(_LOGIT_FACTORS, key=lambda t: float(empirical_loss(t * on_real, t * on_generated)))
    on_real, on_generated = (factor * logits(rows) for rows in test)
    loss, error = mean_estimate(logsigmoid(on_real), logsigmoid(-on_generated))
    return Estimate(loss + math.log(2), error)
