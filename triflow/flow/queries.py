"""The questions that a flow answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triflow import checks
from triflow.checks import Data, Name, Seed
from triflow.inference import questions
from triflow.inference.conditional import Conditional


class FlowQueries:
    """The query methods of ``TriangularFlow``."""

    @torch.no_grad()
    def sample(
        self: Any,
        n: int | Sequence[int] = (),
        context: Data | None = None,
        given: Mapping[Any, Any] | None = None,
        qmc: bool = False,
        generator: torch.Generator | None = None,
        *,
        do: Mapping[Any, Data] | None = None,
    ) -> Tensor:
        """Draws ``(*n, d)``, or ``(*n, B, d)`` for contexts ``(B, c)``, without gradients.

        Args:
            n: A count or a shape.
            context: One context, or a batch of them.
            given: ``{column: value}``, with one value, one for each row, or an ``Interval``. The
                draws are exact if the parents of these columns have values too. Otherwise they come
                from particles, and a poor sample raises ``ConditioningError``.
            qmc: Whether to use scrambled Sobol points. A power of two is the best count for them.
            generator: Makes the draws repeatable.
            do: ``{column: value}`` to set from outside. Only the columns that depend on it change.
        """
        if given is None and do is None and not qmc:
            return self._draw(n, context, generator)
        shape, contexts = checks.check_sample_shape(n), self.as_context(context)
        return questions.sample(
            self, shape, contexts, given, do, qmc, checks.as_generator(generator)
        )

    @torch.no_grad()
    def conditional(
        self: Any, column: Name, given: Any = None, context: Data | None = None, *, seed: Seed = 0
    ) -> Conditional:
        """The law of one column in each of B rows: its mean, quantiles, CDF, density and draws.

        Args:
            column: An index or a name.
            given: A mapping as for ``sample``, with one value or B for each column, or B rows as a
                frame or an array. In those, NaN is not known, and the column itself is not read.
            context: One context, or B.
            seed: For a law that comes from draws.

        Examples:
            >>> from triflow import TriangularFlow
            >>> law = TriangularFlow(2).conditional(1, {0: [-1.0, 0.0, 1.0]})
            >>> law.quantile([0.05, 0.95]).shape
            torch.Size([2, 3])
        """
        return questions.conditional(self, column, given, context, checks.as_generator(seed))

    @torch.no_grad()
    def impute(
        self: Any,
        x: Data,
        context: Data | None = None,
        n: int | Sequence[int] = (),
        generator: torch.Generator | None = None,
        *,
        point: bool = False,
    ) -> Tensor:
        """Copies ``(*n, ..., d)`` of the rows, with each NaN drawn given the row's other cells.

        With ``point``, there is one copy, and each NaN becomes the mean of its law.
        """
        shape = checks.check_copies_wanted(checks.check_sample_shape(n), point)
        rows, contexts = self.as_rows(x), self.as_context(context)
        return questions.impute(self, rows, contexts, shape, checks.as_generator(generator))

    @torch.no_grad()
    def marginal_log_prob(
        self: Any, x: Data, context: Data | None = None, *, seed: Seed = 0
    ) -> Tensor:
        """The log density ``(...)`` of the cells that are not NaN.

        It is exact if their parents are among them, and otherwise estimated by particles.
        """
        rows, contexts = self.as_rows(x), self.as_context(context)
        return questions.marginal_log_prob(self, rows, contexts, checks.as_generator(seed))

    @torch.no_grad()
    def blame(self: Any, x: Data, context: Data | None = None, *, seed: Seed = 0) -> Tensor:
        """``(..., d)``: if one cell of a row is a stray value, the chance that it is each."""
        rows, contexts = self.as_rows(x), self.as_context(context)
        return questions.blame(self, rows, contexts, checks.as_generator(seed))

    @torch.no_grad()
    def counterfactual(
        self: Any, x: Data, do: Mapping[Any, Data], context: Data | None = None
    ) -> Tensor:
        """The rows as they would have been with these values set. Each cell keeps its rank."""
        return questions.counterfactual(self, self.as_rows(x), do, self.as_context(context))
