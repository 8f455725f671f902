"""Which terms a Cox model can estimate, and may: no sum may rest on a few patients, or on a few of their events."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.estimation.small_counts import is_few
from surlon.features.covariates import Term
from surlon.survival.outcome import Cause

_INFINITE = 15.0
"""A log hazard ratio at which patients no longer count in a risk set."""

NO_EVENTS = (
    "all patients with the event have the same value in it, so its hazard ratio is 0 or infinite (separation). "
    "Merge the level with another, or remove the column"
)
SAME_WITHIN_SITES = "it is constant within each site, so its pooled hazard ratio compares whole sites"


@dataclass(frozen=True, eq=False)
class UsableTerms:
    terms: list[Term]
    references: frozenset[int]
    timed: NDArray[np.bool_]
    """Those with `min_cell` events on both sides."""
    fixed: Floats
    """In their own units, the coefficients of those that are infinite."""
    why: dict[int, str] = field(default_factory=dict)
    """Of each term that is not estimated."""

    @classmethod
    def of(cls, terms: list[Term], counts: dict[Any, Floats], cause: Cause, min_cell: int, robust: bool) -> Self:
        """From the total of `RowCounts`."""
        patients, events = counts["unusual"].min(axis=0), counts[cause, "unusual"].min(axis=0)
        why, fixed, references = {}, np.zeros(len(terms)), set()
        for name in dict.fromkeys(term.input for term in terms if term.levels):
            *others, first = (at for at, term in enumerate(terms) if term.input == name)
            fit = (counts["unusual"][0] >= min_cell) & (counts[cause, "unusual"][0] >= (min_cell if robust else 1))
            references.add(next((at for at in (first, *others) if fit[at]), first))
        for at in sorted(set(range(len(terms))) - references):
            if not patients[at]:
                why[at] = "it is constant in the patients who are analysed"
            elif patients[at] < min_cell:
                why[at] = f"fewer than {min_cell} of the patients who are analysed differ from the rest in it"
            elif not events[at]:
                at_the_lower = not counts[cause, "unusual"][0, at]
                why[at], fixed[at] = NO_EVENTS, (not counts["third value"][at]) * _INFINITE * (-1) ** at_the_lower
            elif robust and events[at] < min_cell:
                why[at] = (
                    f"fewer than {min_cell} patients with the event differ in it, and robust standard errors would "
                    "reveal them"
                )
        alike = is_few(counts["lookalikes"], min_cell).any(axis=0)
        for pair in np.column_stack(np.triu_indices(len(terms) * (min_cell > 1), 1))[alike].tolist():
            kept, dropped = pair[::-1] if pair[1] in references else pair
            if not (why.keys() & pair or dropped in references):
                why[dropped] = f"'{terms[kept].name}' determines it for all but fewer than {min_cell} patients"
        timed = events >= min_cell
        for at in references:
            # The other levels' sums add up to the reference's.
            timed &= timed[at] | np.array([term.input != terms[at].input for term in terms])
        return cls(terms, frozenset(references), timed, fixed, why)

    def within_sites(self, counts: dict[Any, Floats], cause: Cause, min_cell: int) -> Self:
        """A term's stratified sums are those of the patients who are unlike the rest of their site in it."""
        if counts["patients"] < 2 * min_cell:
            alone = (
                f"all but fewer than {min_cell} patients are at one site, and the pooled sums would reveal the others"
            )
            return replace(self, why=dict.fromkeys(np.flatnonzero(self.used).tolist(), alone) | self.why)
        unlike_site = counts[cause, "unlike site"]
        few = is_few(unlike_site, min_cell)
        for at in self.references:
            few |= few[at] & np.array([term.input == self.terms[at].input for term in self.terms])
        why = dict.fromkeys(np.flatnonzero(few & self.used).tolist(), f"but for a few patients {SAME_WITHIN_SITES}")
        why |= dict.fromkeys(np.flatnonzero((unlike_site == 0) & self.used).tolist(), SAME_WITHIN_SITES)
        return replace(self, why=self.why | why)

    @property
    def used(self) -> NDArray[np.bool_]:
        return ~np.isin(np.arange(len(self.terms)), [*self.references, *self.why])

    def reference_of(self, name: str) -> tuple[str, ...]:
        """The levels of a category that have no coefficient of their own, the chosen one first."""
        own = [at for at, term in enumerate(self.terms) if term.input == name and not (self.used[at] or self.fixed[at])]
        own = [at for at in own if "constant" not in self.why.get(at, "")]
        return tuple(level for at in sorted(own, key=self.why.__contains__) for level in self.terms[at].levels)
