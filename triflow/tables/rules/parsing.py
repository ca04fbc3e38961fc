"""Read the text of a rule that a user declares or drops.

Names and durations are first rewritten so that Python's parser can read the text. Its tree is then
matched against a few known shapes, and is never run. The result is a ``Statement``, which
``declared.py`` checks against the rows.
"""

import ast
import itertools
import re
from collections.abc import Collection
from fractions import Fraction
from typing import Any, NamedTuple

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.survey import SECONDS
from triflow.tables.schema.schema import Schema

_MOST_CHARACTERS = 20_000
_QUOTED_CHARACTERS = 200  # An error repeats only the start of a long text.
_LARGEST_NUMBER = 1e300
_UNITS = SECONDS | {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_NOT_UNDERSTOOD = (
    "is not understood; write it like "
    "'b >= a + 2', 'total == fare + tip', 'maker == lookup(product)' or 'pairs(a, b)'"
)


class Statement(NamedTuple):
    """What the text of one rule says.

    Attributes:
        text: The text as the user wrote it.
        kind: The ``keyword`` of its kind of rule.
        columns: The columns that it names, in the order of the text.
        expression: For ">=" and "==", what is compared with 0. For "near", its second argument.
        is_strict: Whether it has ">" or "<", and so excludes equality.
        has_unit: Whether a duration is written in it.
    """

    text: str
    kind: str
    columns: list[Any]
    expression: Linear = Linear()
    is_strict: bool = False
    has_unit: bool = False

    def refusal(self, fault: str) -> ValueError:
        """Make the error for a rule that was understood, but cannot be kept."""
        return ValueError(f"the rule {self.text!r} {fault}")


def parse_all(texts: Collection[str], schema: Schema, option: str) -> list[Statement]:
    """Read the texts passed as ``option``. A chain such as ``a < b < c`` gives several."""
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{option} must be a list of texts, such as ['end >= start']: {texts!r}")
    return [statement for text in texts for statement in _Parser(text, schema, option).read()]


class _Parser:
    """Reads one text, and notes on the way which columns it names and whether it has a unit."""

    def __init__(self, text: str, schema: Schema, option: str) -> None:
        self.text = text
        self.schema = schema
        self.subject = f"{text[:_QUOTED_CHARACTERS]!r} in {option}"
        self.known_names = {str(name): name for name in [*schema.left_out, *schema.columns]}
        self.columns: list[Any] = []
        self.has_unit = False

    def read(self) -> list[Statement]:
        if len(self.text) > _MOST_CHARACTERS:
            raise self._error(f"is longer than {_MOST_CHARACTERS:,} characters")
        try:
            return self._statements(ast.parse(self._as_python(), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError, OverflowError):
            raise self._error() from None

    def _as_python(self) -> str:
        """Rewrite the text with ``_0``, ``_1`` and so on for columns, and durations in seconds."""
        # A name with a letter needs no backticks. Longer names are tried first, so that
        # "list price" is not read as "list".
        bare_names = [name for name in self.known_names if re.search(r"[^\W\d]", name)]
        bare_names.sort(key=len, reverse=True)
        any_bare_name = "|".join(map(re.escape, bare_names)) or "(?!)"
        token = (
            r"(?P<call>\b(?:lookup|pairs|near)\()"
            r"|`(?P<quoted>[^`]*)`"
            rf"|(?<![\w.])(?:{any_bare_name})(?!\w)"
            r"|(?P<number>\d+\.?\d*(?:[eE][+-]?\d{1,3})?)"
            rf"(?: ?(?P<unit>{'|'.join(_UNITS)})s?\b)?"
            r"|[^\W\d]\w*"
            r"|(?P<equals>(?<![<>=!])=(?!=))"
        )
        text = self.text.replace("≥", ">=").replace("≤", "<=")
        return re.sub(token, self._rewritten, text).strip()

    def _rewritten(self, token: re.Match) -> str:
        """Give the Python for one token. Any word that is no keyword must name a column."""
        match token.lastgroup:
            case "call":
                return token[0]
            case "equals":
                return "=="
            case "number":
                return f"({token[0]})"
            case "unit":
                self.has_unit = True
                return f"({token['number']} * {_UNITS[token['unit']]})"
        word = token["quoted"] or token[0]
        self.columns += self.schema.check_names([self.known_names.get(word, word)], self.subject)
        return f" _{len(self.columns) - 1} "

    def _statements(self, tree: ast.expr) -> list[Statement]:
        match tree:
            case ast.Call(ast.Name("pairs"), [ast.Name(), ast.Name()], []):
                statement = Statement(self.text, "pairs", self.columns)
            case ast.Call(ast.Name("near"), [ast.Name(), base], []) if self._linear(base).terms:
                base_expression = self._linear(base)
                statement = Statement(
                    self.text, "near", self.columns, base_expression, has_unit=self.has_unit
                )
            case ast.Compare(
                ast.Name(), [ast.Eq()], [ast.Call(ast.Name("lookup"), [ast.Name()], [])]
            ):
                statement = Statement(self.text, "lookup", self.columns)
            case ast.Compare(first, signs, others):
                sides = itertools.pairwise(map(self._linear, [first, *others]))
                return [*map(self._comparison, signs, sides)]
            case _:
                raise self._error()
        if len(set(self.columns)) < len(self.columns):
            raise self._error("names one column twice")
        return [statement]

    def _comparison(self, sign: ast.cmpop, sides: tuple[Linear, Linear]) -> Statement:
        """Move both sides to the left: ``a <= b`` becomes ``b - a >= 0``."""
        left, right = sides
        match sign:
            case ast.Eq():
                kind, difference = "==", left - right
            case ast.Gt() | ast.GtE():
                kind, difference = ">=", left - right
            case ast.Lt() | ast.LtE():
                kind, difference = ">=", right - left
            case _:
                raise self._error()
        if not difference.terms:
            raise self._error()
        is_strict = isinstance(sign, (ast.Gt, ast.Lt))
        return Statement(self.text, kind, [*difference.terms], difference, is_strict, self.has_unit)

    def _linear(self, tree: ast.expr) -> Linear:
        match tree:
            case ast.Name(name) if name[1:].isdigit():
                return Linear.of(self.columns[int(name[1:])])
            case ast.Constant(int() | float() as number) if number < _LARGEST_NUMBER:
                return Linear({}, Fraction(repr(number)))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._linear(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._linear(operand)
            case ast.BinOp(left, operator, right):
                return self._combined(self._linear(left), operator, self._linear(right))
        raise self._error()

    def _combined(self, left: Linear, operator: ast.operator, right: Linear) -> Linear:
        match operator:
            case ast.Add():
                return left + right
            case ast.Sub():
                return left - right
            case ast.Mult() if not right.terms:
                return left * right.constant
            case ast.Mult() if not left.terms:
                return right * left.constant
            case ast.Div() if not right.terms and right.constant:
                return left / right.constant
            case ast.Mult() | ast.Div():
                fault = "is not linear; columns can be multiplied or divided only by numbers"
                raise self._error(fault)
        raise self._error()

    def _error(self, fault: str = _NOT_UNDERSTOOD) -> ValueError:
        return ValueError(f"{self.subject} {fault}")
