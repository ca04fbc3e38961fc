"""The rule that one column decides another, as in ``maker == lookup(product)``.

``keys.py`` reads the source as codes. A lookup holds if all rows with one code agree. A code gets
an entry only if enough persons share it, since the entry would otherwise copy one of them.
"""

import math
from collections.abc import Collection, Iterator, Sequence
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

_SCREENED_ROWS = 200  # Most parts disagree with a key within so many rows, which saves the rest.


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
        """The persons who repeat a code, apart from those with the commonest entry."""
        entries = np.unique(self.entries[self.is_listed], return_inverse=True)[1]
        repeats = np.bincount(entries, (self.holders[self.is_listed] - 1).clip(0), minlength=1)
        return repeats.sum() - repeats.max()

    @cached_property
    def by_state(self) -> tuple[np.ndarray, np.ndarray]:
        """For each state of the key, its entry, and whether the rule says anything there."""
        codes = self.key.codes
        return self.entries[codes], self.is_listed[codes] & (codes != NO_CODE)

    @cached_property
    def is_complete(self) -> bool:
        """Whether the source is a category, and decides the part for each code that occurs."""
        source = self.survey.schema.columns[self.key.source]
        if not source.is_categorical or source.pool or self.survey.parts[self.part].learned:
            return False
        return not self.holders[~self.is_listed].any()

    def as_carried(self) -> Carried:
        """Give a complete lookup as a part that is carried along."""
        table = [None if math.isnan(entry) else entry for entry in self.entries.tolist()]
        part, source = self.parts
        return Carried(part, source, table=table)

    def broken(self, values: np.ndarray) -> np.ndarray:
        entries, applies = self.by_state
        states = self.key.states.at(values)
        return applies[states] & ~_same(values[self.part], entries[states])

    def apply(self, restrictions: "Restrictions") -> None:
        cases = [
            Case.of(float(entry)) if applies else Case()
            for entry, applies in zip(*self.by_state, strict=True)
        ]
        restrictions.add_cases(self.part, self.key.states, cases)

    @classmethod
    def find(
        cls, findings: Findings, sources: Collection[Any], exclusive_flags: Sequence[set[Any]] = ()
    ) -> None:
        """Add the lookups from these sources that the rows keep, and that chance would not.

        Of a set of ``exclusive_flags``, one flag alone is not looked up. It could not give way when
        another flag of the set is drawn.
        """
        survey = findings.survey
        computed = {part for name in findings.targets_of(Formula) for part in survey.spans[name]}
        for source in sorted(sources, key=lambda name: _rank_as_source(survey, name)):
            lookups = findings.of_kind(cls)
            decided = {lookup.part for lookup in lookups if lookup.is_complete}
            if decided.issuperset(survey.spans[source]):
                continue  # Its own source has decided all that it could.
            done = decided.union(computed, survey.hidden, survey.spans[source])
            done.update(lookup.part for lookup in lookups if lookup.key.source == source)
            for key in keys_of(survey, source):
                lookups = cls._evident(survey, key, np.setdiff1d(survey.new_parts, [*done]))
                targets = {lookup.target for lookup in lookups}
                for lookup in lookups:
                    if not any(flags & targets == {lookup.target} for flags in exclusive_flags):
                        findings.offer(lookup)
                        done.add(lookup.part)

    @classmethod
    def declared(cls, findings: Findings, statement: Statement) -> list[list["Lookup"]]:
        """List the ways to keep a declared lookup: for each key, a rule for each target part."""
        survey = findings.survey
        target, source = statement.columns
        keys = [*keys_of(survey, source)]
        if not keys:
            fault = f"needs {source!r} to be a category, a date or a number that repeats"
            raise statement.refusal(fault)
        ways = [[*cls._tabulated(survey, key, survey.spans[target])] for key in keys]
        # A field of the calendar that is too fine to get any entry would hold, and say nothing.
        return [way for way in ways if way[0].key.numbers is None or way[0].is_listed.any()]

    @classmethod
    def _evident(cls, survey: Survey, key: Key, parts: np.ndarray) -> list["Lookup"]:
        """List the lookups from a key, among these parts, that hold and have evidence."""
        codes = key.codes[key.states.at(survey.values)]
        rows = np.flatnonzero(codes != NO_CODE)
        examples = np.zeros(len(key.codes), dtype=int)  # One row for each code.
        examples[codes[rows]] = rows
        for tried in rows[:_SCREENED_ROWS], rows:
            values = survey.values[np.ix_(parts, tried)]
            expected = survey.values[np.ix_(parts, examples[codes[tried]])]
            parts = parts[_same(values, expected).all(1)]
        if not len(parts):
            return []
        lookups = cls._tabulated(survey, key, parts.tolist())
        evident = {lookup.part: lookup for lookup in lookups if lookup.evidence >= LEAST_EVIDENCE}

        def is_partial_time(lookup: Lookup) -> bool:
            """Two times that share only their day are left to the rules for near times."""
            target, source = map(survey.quantities.get, lookup.columns)
            if not (target and source and target.is_time and source.is_time):
                return False
            return not evident.keys() >= target.in_parts.terms.keys()

        return [lookup for lookup in evident.values() if not is_partial_time(lookup)]

    @classmethod
    def _tabulated(cls, survey: Survey, key: Key, parts: Collection[int]) -> Iterator["Lookup"]:
        """Yield for each part the lookup whose entries are the commonest values of each code."""
        codes = key.codes[key.states.at(survey.values)]
        holders = survey.persons.count(codes, key.codes.max() + 1)
        for part in parts:
            rows = pd.DataFrame({"code": codes, "entry": survey.values[part]})
            by_frequency = rows.value_counts(dropna=False).reset_index()
            commonest = by_frequency.drop_duplicates("code").set_index("code").entry
            # A code that no row has is never drawn. It repeats the commonest entry, which is safe.
            entries = commonest.reindex(range(len(holders)), fill_value=commonest.iloc[0])
            entries = entries.to_numpy()
            is_listed = holders >= FEWEST_PERSONS
            if key.numbers is not None and not survey.levels[part]:
                # A number that is the field itself, up to a shift, is known for unseen dates too.
                shifts = (entries - key.numbers)[holders > 0]
                if len(shifts) > 1 and np.ptp(shifts) == 0:
                    entries = key.numbers + shifts[0]
                    is_listed = np.ones_like(is_listed)
            yield cls(survey, survey.owner[part], part, key, entries, is_listed, holders)


def looked_up_quantities(findings: Findings) -> set[Any]:
    """Give the quantities that a lookup decides, and that need no formula and no base."""
    parts = {lookup.part for lookup in findings.of_kind(Lookup)}
    usable = findings.survey.usable
    return {name for name, quantity in usable.items() if quantity.leading_part in parts}


def lookup_families(findings: Findings) -> list[set[Any]]:
    """Give for each source the columns that it decides or is decided by, and itself."""
    groups = findings.columns_of(Lookup)
    sources = {lookup.key.source for lookup in findings.of_kind(Lookup)}
    return [{name for group in groups if source in group for name in group} for source in sources]


def _rank_as_source(survey: Survey, name: Any) -> tuple[bool, int]:
    """Sort trained columns first, and then the finer ones, since those can decide coarser ones."""
    distinct = np.unique(np.nansum(survey.values[survey.spans[name]], axis=0))
    return name in survey.new_columns, -len(distinct)


def _same(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Compare two arrays, with missing equal to missing."""
    return (values == others) | (np.isnan(values) & np.isnan(others))
