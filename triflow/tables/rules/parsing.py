"""Read the text of a rule. It is parsed into a tree of a few known shapes, and never run."""

import ast
import itertools
import re
from collections.abc import Collection
from fractions import Fraction
from typing import Any, NamedTuple

from triflow.tables.rules.linear import Linear
from triflow.tables.rules.wording import SECONDS
from triflow.tables.schema.schema import Schema

_LONGEST = 20_000  # characters
_UNITS = SECONDS | {"d": 86_400, "h": 3600, "min": 60, "s": 1}
_SIGNS: dict[type, tuple[int, str]] = {
    ast.GtE: (1, ">="),
    ast.Gt: (1, ">"),
    ast.LtE: (-1, ">="),
    ast.Lt: (-1, ">"),
}
_FORMS = "'b >= a + 2', 'total == fare + tip', 'maker == lookup(product)' or 'pairs(a, b)'"


class Statement(NamedTuple):
    """``kind`` is ">=", ">" or "==" for ``linear`` against 0, or "lookup", "pairs" or "near".

    Attributes:
        names: Its columns, in the order of the text.
        has_unit: Whether a duration is written in it.
    """

    text: str
    kind: str
    names: list[Any]
    linear: Linear
    has_unit: bool


def parse_all(texts: Collection[str], schema: Schema, option: str) -> list[Statement]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError(f"{option} must be a list of texts, such as ['end >= start']: {texts!r}")
    return [own for text in texts for own in _Parser(text, schema, option).statements()]


class _Parser:
    def __init__(self, text: str, schema: Schema, option: str) -> None:
        self.text, self.schema, self.has_unit = text, schema, False
        self.subject = f"{text[:200]!r} in {option}"
        self.names: list[Any] = []

    def statements(self) -> list[Statement]:
        if len(self.text) > _LONGEST:
            raise self._error(f"is longer than {_LONGEST:,} characters")
        try:
            return self._read(ast.parse(self._as_python(), mode="eval").body)
        except (SyntaxError, RecursionError, MemoryError, OverflowError):
            raise self._error() from None

    def _as_python(self) -> str:
        """With ``_0``, ``_1`` and so on for columns, and durations in seconds."""
        known = {str(name): name for name in [*self.schema.left_out, *self.schema.columns]}
        bare = sorted((n for n in known if re.search(r"[^\W\d]", n)), key=len, reverse=True)
        pattern = (
            r"(?P<call>\b(?:lookup|pairs|near)\()|`(?P<quoted>[^`]*)`"
            rf"|(?<![\w.])(?P<bare>{'|'.join(map(re.escape, bare)) or '(?!)'})(?!\w)"
            rf"|(?P<number>\d+\.?\d*(?:[eE][+-]?\d{{1,3}})?)(?: ?(?P<unit>{'|'.join(_UNITS)})s?\b)?"
            r"|(?P<other>[^\W\d]\w*)|(?P<equals>(?<![<>=!])=(?!=))"
        )

        def replace(match: re.Match) -> str:
            if match["call"] or match["equals"]:
                return match["call"] or "=="
            if match["number"]:
                self.has_unit |= bool(match["unit"])
                return f"({match['number']} * {_UNITS.get(match['unit'], 1)})"
            word = match["quoted"] or match[0]
            self.names += self.schema.check_names([known.get(word, word)], self.subject)
            return f" _{len(self.names) - 1} "

        return re.sub(pattern, replace, self.text.replace("≥", ">=").replace("≤", "<=")).strip()

    def _read(self, node: ast.expr) -> list[Statement]:
        def named(kind: str, base: Linear | None = None) -> list[Statement]:
            if len(set(self.names)) < len(self.names):
                raise self._error("names one column twice")
            return [Statement(self.text, kind, self.names, base or Linear(), False)]

        match node:
            case ast.Call(ast.Name("pairs"), [ast.Name(), ast.Name()], []):
                return named("pairs")
            case ast.Call(ast.Name("near"), [ast.Name(), base], []) if self._linear(base).terms:
                return named("near", self._linear(base))
            case ast.Compare(
                ast.Name(), [ast.Eq()], [ast.Call(ast.Name("lookup"), [ast.Name()], [])]
            ):
                return named("lookup")
            case ast.Compare(left, signs, rights):
                sides = itertools.pairwise(map(self._linear, [left, *rights]))
                return [
                    self._compared(a - b, own) for own, (a, b) in zip(signs, sides, strict=True)
                ]
        raise self._error()

    def _compared(self, linear: Linear, sign: ast.cmpop) -> Statement:
        if not linear.terms or type(sign) not in (*_SIGNS, ast.Eq):
            raise self._error()
        factor, kind = _SIGNS.get(type(sign), (1, "=="))
        return Statement(self.text, kind, [*linear.terms], linear * factor, self.has_unit)

    def _linear(self, node: ast.expr) -> Linear:
        match node:
            case ast.Name(name) if name[1:].isdigit():
                return Linear.of(self.names[int(name[1:])])
            case ast.Constant(int() | float() as number) if abs(number) < 1e300:
                return Linear({}, Fraction(repr(number)))
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, inner):
                return self._linear(inner) * (-1 if isinstance(sign, ast.USub) else 1)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as sign, right):
                a, b = self._linear(left), self._linear(right)
                if isinstance(sign, ast.Add | ast.Sub):
                    return a + b if isinstance(sign, ast.Add) else a - b
                if isinstance(sign, ast.Mult) and not (a.terms and b.terms):
                    return a * b.constant if a.terms else b * a.constant
                if not b.terms and b.constant:
                    return a * (1 / b.constant)
                raise self._error(
                    "is not linear; columns can be multiplied or divided only by numbers"
                )
        raise self._error()

    def _error(self, fault: str = f"is not understood; write it like {_FORMS}") -> ValueError:
        return ValueError(f"{self.subject} {fault}")
