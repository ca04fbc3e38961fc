"""The triangular map over a table's parts, which are float64 arrays ``(parts, n)``."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from triflow import checks
from triflow.flow.conditioning import condition_noise, distinct_rows, upstream
from triflow.flow.coordinates import Encoded
from triflow.flow.history import History
from triflow.tables.derived import Rule
from triflow.tables.layers import TableLayers, count_weights
from triflow.tables.margins import Cells
from triflow.tables.stages import MISSING, Stage

# In a condition: a part to draw, and one to draw given that it is not missing.
FREE, PRESENT = np.inf, -np.inf
_FEATURES_AT_ONCE = 2**21


class TableFlow(nn.Module):
    """Stages that are learned, and rules for the other parts. It computes on the CPU."""

    regression: Tensor
    device = torch.device("cpu")

    def __init__(
        self,
        stages: list[Stage],
        rules: list[Rule],
        hidden_features: Sequence[int],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.stages, self.rules, self.hidden_features = stages, rules, tuple(hidden_features)
        # A rule with a pool overrules its part's stage. The other rules stand in for one.
        self.overruling = {rule.part: rule for rule in rules if rule.pool is not None}
        self.carried = [rule for rule in rules if rule.pool is None]
        checks.check_memory(4.0 * count_weights(stages, hidden_features), "a model", self.device)
        self.layers = TableLayers(stages, hidden_features, generator).float()
        self.register_buffer("regression", torch.zeros(len(stages), len(stages)).float())
        self.starts = np.cumsum([0, *(stage.width for stage in stages)])
        self.chunk = min(max(_FEATURES_AT_ONCE // self.layers.features, 1024), 16_384)
        self.history: History | None = None

    @property
    def order(self) -> tuple[Any, ...]:
        """The label of each stage."""
        return tuple(stage.label for stage in self.stages)

    @property
    def parents(self) -> list[Sequence[int]]:
        return [range(i) if s.parents is None else s.parents for i, s in enumerate(self.stages)]

    def encode(self, parts: np.ndarray) -> Encoded:
        """The inputs, the values as ``Outcomes`` takes them, and the terms that it leaves out."""
        inputs, levels = self._blank(parts.shape[1])
        values, log_sizes = [], []
        for index, stage in enumerate(self.stages):
            outcomes, cells = stage.encode(parts[stage.part])
            self._prepare(index, inputs, levels, parts)
            self._record(index, inputs, levels, parts, cells)
            values.append(_as_values(outcomes, cells))
            log_sizes.append(torch.from_numpy(cells.log_size))
        return Encoded(inputs, torch.stack(values), torch.stack(log_sizes))

    def log_probs(self, parts: np.ndarray) -> np.ndarray:
        """The conditional log-probability of each part. That of a rule is 0, or -inf if broken."""
        result = np.zeros(parts.shape)
        for rows in self._chunks(parts.shape[1]):
            inputs, values, log_sizes = self.encode(parts[:, rows])
            for index, stage in enumerate(self.stages):
                own = self.layers.forward_one(index, inputs).log_density(values[index, None])[0]
                result[stage.part, rows] = (own + log_sizes[index]).numpy()
        for rule in self.rules:
            kept = np.where(rule.holds(parts[rule.part], parts[rule.source]), 0, -np.inf)
            result[rule.part] = np.where(rule.decides(parts), kept, result[rule.part])
        return result

    def residuals(self, parts: np.ndarray, generator: torch.Generator) -> tuple[np.ndarray, ...]:
        """The stages' conditional CDFs ``(stages, n)``, randomised within each step.

        Also each value's ``Outcomes.surprise``.
        """
        u = torch.rand(len(self.stages), parts.shape[1], dtype=torch.float64, generator=generator)
        surprises = torch.zeros_like(u)
        for rows in self._chunks(parts.shape[1]):
            inputs, values, _ = self.encode(parts[:, rows])
            for index, own in enumerate(u[:, None, rows]):
                laws = self.layers.forward_one(index, inputs)
                ruled = torch.from_numpy(self._is_ruled(self.stages[index], parts[:, rows]))
                own[:] = own.where(ruled, laws.cdf(values[index, None], own))
                surprises[index, rows] = laws.surprise(values[index, None])[0].where(~ruled, 0)
        return u.clamp(0, 1).numpy(), surprises.numpy()

    def draw(self, given: np.ndarray, conditions: Tensor, generator: torch.Generator) -> np.ndarray:
        """A row for each index into the conditions ``(parts, m)``."""
        order = [stage.part for stage in self.stages] + [rule.part for rule in self.carried]
        place = {part: index for index, part in enumerate(order)}
        sources = [[place[rule.source]] * (rule.source != rule.part) for rule in self.carried]
        fixed = ~np.isinf(given[order])
        weighted = fixed | (given[order] == PRESENT)
        for index, stage in enumerate(self.stages):
            weighted[index] &= fixed[index] | (stage.shares[MISSING] > 0)
        needed = upstream(
            torch.from_numpy(weighted.T), torch.from_numpy(fixed.T), self.parents + sources
        )
        first, sets = distinct_rows(torch.from_numpy(given.T))

        fresh = [None if matters else generator for matters in needed.any(0).tolist()]

        def weigh(noise: Tensor, which: Tensor) -> Tensor:
            return torch.from_numpy(self._build(noise, given, which, fresh, weighing=True)[1])

        noise = torch.randn(len(conditions), len(self.stages), generator=generator).float()
        condition_noise(
            noise, first[sets][conditions], needed[:, : len(self.stages)], weigh, generator
        )
        return self._build(noise, given, conditions, fresh, weighing=False)[0]

    def blueprint(self) -> object:
        """A value whose ``repr`` tells a checkpoint whether it belongs to this flow."""
        return self.to_config()

    def to_config(self) -> dict[str, Any]:
        return {
            "stages": [stage.to_config() for stage in self.stages],
            "rules": [dataclasses.asdict(rule) for rule in self.rules],
            "hidden_features": self.hidden_features,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TableFlow":
        stages, rules = map(Stage.from_config, config["stages"]), config["rules"]
        return cls(
            [*stages], [Rule(**r) for r in rules], config["hidden_features"], torch.Generator()
        )

    def _build(
        self,
        noise: Tensor,
        given: np.ndarray,
        conditions: Tensor,
        fresh: list[torch.Generator | None],
        weighing: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows of this noise, and the log-probability of their conditions along the way.

        A stage on which no condition depends has a generator in ``fresh``.
        """
        whole, log_weights = given[:, conditions.numpy()], np.zeros(len(noise))
        wanted = {rule.part: whole[rule.part].copy() for rule in self.carried}
        for rows in self._chunks(len(noise)):
            parts = whole[:, rows]
            inputs, levels = self._blank(parts.shape[1])
            for index, stage in enumerate(self.stages):
                self._prepare(index, inputs, levels, parts)
                laws, values = self.layers.forward_one(index, inputs), parts[stage.part]
                free, present = np.isinf(values), values == PRESENT
                if free.any():
                    picked, z = laws.pick(
                        noise[rows, index].double(), torch.from_numpy(present), fresh[index]
                    )
                    np.copyto(values, stage.decode(picked.numpy(), z.numpy()), where=free)
                ruled, allowed = self._is_ruled(stage, parts), True
                if rule := self.overruling.get(stage.part):
                    np.copyto(values, rule.apply(parts[rule.source]), where=free & ruled)
                    allowed = rule.holds(values, parts[rule.source]) & ~(present & np.isnan(values))
                outcomes, cells = stage.encode(values)
                if weighing:
                    own = laws.log_density(_as_values(outcomes, cells)[None])[0].numpy()
                    if stage.part in self.overruling:  # beside a rule's 1, the true mass counts
                        own = own + cells.log_size
                    there = laws.log_shares[MISSING + 1 :, 0].logsumexp(0).numpy()
                    learned = np.where(free, there * present, own)
                    log_weights[rows] += np.where(ruled, np.where(allowed, 0, -np.inf), learned)
                self._record(index, inputs, levels, parts, cells)
        for rule in self.carried:
            own, source = wanted[rule.part], whole[rule.source]
            drawn = rule.apply(source)
            kept = np.where(
                own == PRESENT, ~np.isnan(drawn), (own == FREE) | rule.holds(own, source)
            )
            log_weights[~kept] = -np.inf
            whole[rule.part] = np.where(np.isinf(own), drawn, own)
        return whole, log_weights

    def _is_ruled(self, stage: Stage, parts: np.ndarray) -> np.ndarray:
        rule = self.overruling.get(stage.part)
        return rule.decides(parts) if rule else np.zeros(parts.shape[1], dtype=bool)

    def _chunks(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.chunk) for start in range(0, count, self.chunk))

    def _blank(self, count: int) -> tuple[Tensor, Tensor]:
        stages = len(self.stages)
        blank = self.regression.new_empty
        return blank(self.layers.features + 2 * stages, count), blank(stages, count)

    def _prepare(self, index: int, inputs: Tensor, levels: Tensor, parts: np.ndarray) -> None:
        prediction, gate = self.layers.places[index]
        inputs[prediction] = self.regression[index, :index] @ levels[:index]
        inputs[gate] = torch.from_numpy(self.stages[index].is_gated(parts))

    def _record(
        self, index: int, inputs: Tensor, levels: Tensor, parts: np.ndarray, cells: Cells
    ) -> None:
        levels[index] = torch.from_numpy(cells.level)
        residual = (levels[index] - inputs[self.layers.places[index, 0]]) / self.layers.spread[
            index
        ]
        own = slice(*self.starts[index : index + 2])
        inputs[own] = self.stages[index].features(parts, levels[index], residual)


def _as_values(outcomes: np.ndarray, cells: Cells) -> Tensor:
    return torch.from_numpy(
        np.stack([outcomes, *cells[:3]], axis=-1, dtype=np.float32, casting="unsafe")
    )
