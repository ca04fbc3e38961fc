"""The Jensen-Shannon divergence from samples alone, through Proposition 4.3 of Asatryan et al."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from triflow import checks
from triflow.adversarial import empirical_loss
from triflow.checks import Data
from triflow.diagnostics.divergences import Estimate, mean_of_two
from triflow.training import fit

_FEWEST_ROWS = 50
_LARGEST_LOGIT = 10.0


@torch.no_grad()
def js_lower_bound(real: Data, generated: Data, *, seed: int = 0) -> Estimate:
    """An estimate of a lower bound on the divergence between the laws of two samples.

    For any discriminator, L + log 2 is at most the divergence, and equal to it for the best one.
    This one is the ratio of two flows, one fitted to half of each sample. A tenth of the rows set
    how far to trust it, and the rest give L. A value near zero, or below it, says that this
    discriminator found no difference, not that there is none.
    """
    generated = checks.by_name(generated, "generated", checks.names_of(real, "real"))
    real = checks.as_table(real, "real")
    tables = {"real": real, "generated": checks.as_table(generated, "generated", real.shape[1])}
    generator = checks.as_generator(seed)
    parts = []
    for name, table in tables.items():
        count = checks.check_count(len(table), f"the number of {name} rows", _FEWEST_ROWS)
        shuffled = table[torch.randperm(count, generator=generator)]
        parts.append(shuffled.tensor_split([count // 2, count * 6 // 10]))
    training, validation, test = zip(*parts, strict=True)

    flows = []
    for rows, held_out in zip(training, validation, strict=True):
        flows.append(fit(rows, None, held_out, None, "likelihood", seed, False, distributed=False))
        if flows[-1].history and flows[-1].history.interrupted:
            raise KeyboardInterrupt

    def logits(x: Tensor) -> Tensor:
        return (flows[0](x) - flows[1](x)).double().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)

    on_real, on_generated = map(logits, validation)
    trust = max(
        (tenths / 10 for tenths in range(11)),
        key=lambda factor: float(empirical_loss(factor * on_real, factor * on_generated)),
    )
    on_real, on_generated = (trust * logits(rows) for rows in test)
    return mean_of_two(logsigmoid(on_real) + math.log(2), logsigmoid(-on_generated) + math.log(2))
