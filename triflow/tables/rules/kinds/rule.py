"""What every kind of rule can do, and the record that a search keeps of its rules.

A kind also has a class method ``find``, which seeks its instances in the rows. ``search.py`` calls
these in turn with one ``Findings``, so that each kind sees what the stronger ones have found. A
*part* is one of the numbers that encode a column: a time, for one, has a week, a day and a clock.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.precedence import Precedence
from triflow.tables.rules.survey import Quantity, Survey
from triflow.tables.rules.wording import quoted

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

# A rule is no accident if this many rows would break it, were its columns independent.
LEAST_EVIDENCE = 20


@dataclass(frozen=True, eq=False)
class Rule(ABC):
    """Something that holds among some columns of a surveyed table.

    Attributes:
        keyword: The kind, as a ``Statement`` names it.
        declared_as: The user's text, if the rule was declared.
    """

    keyword: ClassVar[str]
    survey: Survey
    declared_as: str | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def columns(self) -> list[Any]:
        """The names of its columns."""

    @property
    def parts(self) -> list[int]:
        """The parts that it reads or restricts."""
        quantities = self.survey.quantities
        return [part for name in self.columns for part in quantities[name].in_parts.terms]

    @property
    def text(self) -> str:
        """The rule as a user would declare it. By default it is a call, such as ``pairs(a, b)``."""
        return f"{self.keyword}({', '.join(map(quoted, self.columns))})"

    @abstractmethod
    def broken(self, values: np.ndarray) -> np.ndarray:
        """Say which rows ``(n,)`` of the parts ``(parts, n)`` break it."""

    @abstractmethod
    def apply(self, restrictions: "Restrictions") -> None:
        """Restrict the last of its parts in the flow's order, given the earlier ones."""

    @property
    def evidence(self) -> float:
        """How far it is from chance: the rows that would break it, were its columns independent."""
        return self.broken(self.survey.shuffled).sum()

    def is_named_by(self, statement: Statement) -> bool:
        """Say whether a statement in ``drop_rules`` means this rule, whatever its numbers are."""
        return statement.kind == self.keyword and {*statement.columns} == {*self.columns}


@dataclass(frozen=True, eq=False)
class DirectedRule(Rule):
    """A rule that gives one column from others, which must therefore come before it.

    Attributes:
        target: The name of that column.
    """

    target: Any

    @property
    @abstractmethod
    def sources(self) -> list[Any]:
        """The names of the columns that it reads."""

    @property
    def columns(self) -> list[Any]:
        return [self.target, *self.sources]

    @property
    def result(self) -> Quantity:
        """The target as a quantity. A lookup has none if its target is a category."""
        return self.survey.quantities[self.target]

    @property
    def calendar(self) -> str | None:
        """For a time, what the rule needs its first part to count: "day", "moment", or None."""
        return None


Kind = TypeVar("Kind", bound=Rule)


@dataclass
class Findings:
    """The state of a search that is under way. Only the search changes it.

    Attributes:
        survey: The table.
        precedence: What the user and the rules so far require of the order of the columns.
        dropped: The rules that the user does not want.
        rules: The rules so far.
        matched: The texts of the dropped rules that the search has come upon.
    """

    survey: Survey
    precedence: Precedence
    dropped: Sequence[Statement]
    rules: list[Rule] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)

    def of_kind(self, kind: type[Kind]) -> list[Kind]:
        return [rule for rule in self.rules if isinstance(rule, kind)]

    def targets_of(self, *kinds: type) -> set[Any]:
        """Give the targets of the rules of these kinds, each of which is a ``DirectedRule``."""
        return {rule.columns[0] for rule in self.rules if isinstance(rule, kinds)}

    def columns_of(self, kind: type[Rule]) -> list[set[Any]]:
        """Give the set of columns of each rule of this kind."""
        return [{*rule.columns} for rule in self.of_kind(kind)]

    def drops(self, is_meant: Callable[[Statement], bool]) -> bool:
        """Say whether some dropped statement passes a test, and note those that do as matched."""
        texts = {statement.text for statement in filter(is_meant, self.dropped)}
        self.matched |= texts
        return bool(texts)

    def wants(self, rule: Rule) -> bool:
        """Say whether the user has not dropped this rule."""
        return not self.drops(rule.is_named_by)

    def allows(self, target: Any, sources: Collection[Any]) -> bool:
        """Say whether a rule could still give the target from these sources."""
        return target in self.survey.new_columns and self.precedence.allows(target, sources)

    def require(self, target: Any, sources: Collection[Any]) -> bool:
        """Put the sources before the target if that is allowed, and say whether it was."""
        if is_allowed := self.allows(target, sources):
            self.precedence = self.precedence.requiring(target, sources)
        return is_allowed

    def add(self, rule: Rule) -> bool:
        """Take a rule if the order of the columns allows it, and say whether it did."""
        if isinstance(rule, DirectedRule) and not self.require(rule.target, rule.sources):
            return False
        self.rules.append(rule)
        return True

    def offer(self, rule: Rule) -> bool:
        """Take a rule that was found, unless it is dropped, and say whether it was taken."""
        return self.wants(rule) and self.add(rule)
