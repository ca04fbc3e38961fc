"""The rule that one column decides another, as in ``maker == lookup(product)``.

``keys.py`` reads the source as codes. A lookup holds if all rows with one code agree. A code gets
an entry only if enough persons share it, since the entry would otherwise reveal one person's value.
There is one rule for each *part* of the target, such as the week, the day and the clock of a time.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from triflow.tables.privacy.persons import FEWEST_PERSONS
from triflow.tables.rules.applying.relations import Case
from triflow.tables.rules.carried import Carried
from triflow.tables.rules.kinds.formula import Formula
from triflow.tables.rules.kinds.keys import NO_CODE, Key, keys_of
from triflow.tables.rules.kinds.rule import LEAST_EVIDENCE, DirectedRule, Findings
from triflow.tables.rules.parsing import Statement
from triflow.tables.rules.survey import Survey
from triflow.tables.rules.wording import quoted

if TYPE_CHECKING:
    from triflow.tables.rules.relating import Restrictions

_SCREENED_ROWS = 10, 200  # So many rows are checked first, since they refute most candidates.


@dataclass(frozen=True, eq=False)
class Lookup(DirectedRule):
    """One part of the target has the entry of the key's code, where that code is listed.

    Attributes:
        part: That part.
        key: How the source is read.
        entries: The entry of each code. NaN is a missing value.
        is_listed: Whether each code's entry is part of the rule.
        holders: How many persons hold each code.
    """

    keyword = "lookup"
    part: int
    key: Key
    entries: np.ndarray
    is_listed: np.ndarray
    holders: np.ndarray

    @property
    def sources(self) -> list[Any]:
        return [self.key.source]

    @property
    def parts(self) -> list[int]:
        return [self.part, *self.key.states.key.terms]

    @property
    def text(self) -> str:
        return f"{quoted(self.target)} == lookup({quoted(self.key.source)})"

    @property
    def evidence(self) -> float:
        """How many persons confirm an entry that another person with their code has set.

        Those with the commonest entry do not count, since they could agree by chance.
        """
        entries = np.unique(self.entries[self.is_listed], return_inverse=True)[1]
        repeats = np.bincount(entries, (self.holders[self.is_listed] - 1).clip(0), minlength=1)
        return repeats.sum() - repeats.max()

    @cached_property
    def is_complete(self) -> bool:
        """Whether the source is a category, and decides the part for each code that occurs."""
        source = self.survey.schema.columns[self.key.source]
        if not source.is_categorical or source.pool or self.survey.parts[self.part].learned:
            return False
        return not self.holders[~self.is_listed].any()

    def as_carried(self) -> Carried:
        """Give a complete lookup as a part that is computed from its source, outside the flow."""
        table = [None if math.isnan(entry) else entry for entry in self.entries.tolist()]
        part, source = self.parts
        return Carried(part, source, table=table)

    def broken(self, values: np.ndarray) -> np.ndarray:
        codes = self.key.at(values)
        applies = self.is_listed[codes] & (codes != NO_CODE)
        return applies & ~_same(values[self.part], self.entries[codes])

    def apply(self, restrictions: "Restrictions") -> None:
        cases = [
            Case.of(self.entries.item(code)) if code != NO_CODE and self.is_listed[code] else Case()
            for code in self.key.codes
        ]
        restrictions.add_cases(self.part, self.key.states, cases)

    @classmethod
    def find(
        cls, findings: Findings, sources: Collection[Any], exclusive_flags: Sequence[set[Any]] = ()
    ) -> None:
        """Add the lookups from these sources that the rows keep, and that chance would not.

        Each set in ``exclusive_flags`` has at most one flag set in a row. A lookup of just one of
        them is skipped, since it could force that flag on after another has been drawn as set.
        """
        survey = findings.survey
        computed = {part for name in findings.targets_of(Formula) for part in survey.spans[name]}
        is_open = np.arange(survey.schema.size) >= survey.first_new
        is_open[[*computed, *survey.hidden]] = False
        earlier = findings.of_kind(cls)
        is_decided = np.zeros_like(is_open)
        is_decided[[lookup.part for lookup in earlier if lookup.is_complete]] = True
        for source in sorted(sources, key=lambda name: _rank_as_source(survey, name)):
            if is_decided[survey.spans[source]].all():
                continue  # Another column decides this source, and so all that the source decides.
            is_tried = is_open & ~is_decided
            is_tried[survey.spans[source]] = False
            is_tried[[lookup.part for lookup in earlier if lookup.key.source == source]] = False
            for key in keys_of(survey, source):
                candidates = cls._evident(survey, key, np.flatnonzero(is_tried))
                targets = {lookup.target for lookup in candidates}
                for lookup in candidates:
                    is_alone = any(flags & targets == {lookup.target} for flags in exclusive_flags)
                    if not is_alone:
                        is_tried[lookup.part] = False
                        if findings.offer(lookup) and lookup.is_complete:
                            is_decided[lookup.part] = True

    @classmethod
    def declared(cls, findings: Findings, statement: Statement) -> list[list["Lookup"]]:
        """List the ways to keep a declared lookup: for each key, a rule for each target part."""
        survey = findings.survey
        target, source = statement.columns
        keys = [*keys_of(survey, source)]
        if not keys:
            fault = f"needs {source!r} to be a category, a date or a number that repeats"
            raise statement.refusal(fault)
        ways = [[cls._of(survey, key, part) for part in survey.spans[target]] for key in keys]
        # A field of the calendar is dropped if no code has enough persons for an entry. Such a
        # lookup would hold trivially, and be chosen over a useful one.
        return [way for way in ways if way[0].key.numbers is None or way[0].is_listed.any()]

    @classmethod
    def _evident(cls, survey: Survey, key: Key, parts: np.ndarray) -> list["Lookup"]:
        """List the lookups from a key, among these parts, that hold and have evidence."""
        lookups = [cls._of(survey, key, part) for part in _decided_parts(survey, key, parts)]
        evident = {lookup.part: lookup for lookup in lookups if lookup.evidence >= LEAST_EVIDENCE}

        def is_partial_time(lookup: Lookup) -> bool:
            """Say whether a time decides only some parts of another, which is left to ``near``."""
            target, source = map(survey.quantities.get, lookup.columns)
            if not (target and source and target.is_time and source.is_time):
                return False
            return any(part not in evident for part in target.in_parts.terms)

        return [lookup for lookup in evident.values() if not is_partial_time(lookup)]

    @classmethod
    def _of(cls, survey: Survey, key: Key, part: int) -> "Lookup":
        """Give the lookup of a part that the fewest rows break."""
        codes, count = key.at(survey.values), key.codes.max() + 1
        entries = _commonest(survey.values[part], codes, count)
        holders = survey.persons.count(codes, count)
        is_listed = holders >= FEWEST_PERSONS
        if key.numbers is not None and not survey.category_counts[part]:
            # If the part is the field plus a constant, as a column "year" is, every code gets an
            # entry. That covers unseen dates, and reveals nobody.
            shifts = (entries - key.numbers)[holders > 0]
            if len(shifts) > 1 and np.ptp(shifts) == 0:
                entries = key.numbers + shifts[0]
                is_listed[:] = True
        return cls(survey, survey.owner[part], part, key, entries, is_listed, holders)


def looked_up_quantities(findings: Findings) -> set[Any]:
    """Give the numbers and times that a lookup decides, so that they need no other rule."""
    parts = {lookup.part for lookup in findings.of_kind(Lookup)}
    usable = findings.survey.usable
    return {name for name, quantity in usable.items() if quantity.leading_part in parts}


def lookup_families(findings: Findings) -> list[set[Any]]:
    """Give for each source the columns that it decides or is decided by, and itself."""
    groups = findings.columns_of(Lookup)
    sources = {lookup.key.source for lookup in findings.of_kind(Lookup)}
    return [{name for group in groups if source in group for name in group} for source in sources]


def _decided_parts(survey: Survey, key: Key, parts: np.ndarray) -> list[int]:
    """List those of the parts in which all rows with the same code agree."""
    codes = key.at(survey.values)
    rows = np.flatnonzero(codes != NO_CODE)
    example_of_code = np.zeros_like(key.codes)
    example_of_code[codes[rows]] = rows
    rows = rows[example_of_code[codes[rows]] != rows]  # An example cannot disagree with itself.
    # In a sorted table, neighbouring rows agree too often. So the screened rows are spread out.
    for tried in *(rows[:: len(rows) // count + 1] for count in _SCREENED_ROWS), rows:
        values = survey.values[np.ix_(parts, tried)]
        expected = survey.values[np.ix_(parts, example_of_code[codes[tried]])]
        parts = parts[_same(values, expected).all(1)]
        if not len(parts):
            break
    return parts.tolist()


def _commonest(values: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray:
    """Give the commonest of the values ``(n,)`` for each of ``count`` codes.

    A code that no row has is never drawn. It gets the commonest entry, which reveals nobody.
    """
    by_frequency = pd.DataFrame({"code": codes, "value": values}).value_counts(dropna=False)
    commonest = by_frequency.reset_index().drop_duplicates("code").set_index("code").value
    return commonest.reindex(range(count), fill_value=commonest.iloc[0]).to_numpy()


def _rank_as_source(survey: Survey, name: Any) -> tuple[bool, int]:
    """Sort trained columns first, then those with more values: a town can decide its county."""
    distinct = np.unique(np.nansum(survey.values[survey.spans[name]], axis=0))
    return name in survey.new_columns, -len(distinct)


def _same(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compare two arrays, with missing equal to missing."""
    return (values == others) | (np.isnan(values) & np.isnan(others))
