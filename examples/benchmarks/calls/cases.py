"""What a case of the benchmark is."""

from collections.abc import Callable
from typing import Any, NamedTuple

Call = Callable[[], object]


# triflow's call, and its peers' calls by name. Only the fastest peer is reported.
Calls = tuple[Call, dict[str, Call]]
Prepare = Callable[[Any], Calls]


class Case(NamedTuple):
    """One call on one input.

    Attributes:
        prepare: Given the input, it does all that is not timed, and returns the calls that are.
        gradients: Whether torch records them. Its methods are fastest without.
        warm_up: Whether it needs a first call that is not timed, if it has no smaller input.
        most_ratio: The target, as triflow's time over the peer's.
        most_seconds: The target, as a time on the newer machine of docs/benchmarks.md.
    """

    name: str
    input: Any
    prepare: Prepare
    gradients: bool = False
    warm_up: bool = True
    most_ratio: float | None = None
    most_seconds: float | None = None


class Cases(list[Case]):
    """A list of cases, to which a decorator adds."""

    def add(self, name: str, *inputs: Any, **options: Any) -> Callable[[Prepare], Prepare]:
        """Add a case for each input, of which the smallest must come first."""

        def register(prepare: Prepare) -> Prepare:
            self.extend(Case(name, given, prepare, **options) for given in inputs)
            return prepare

        return register
