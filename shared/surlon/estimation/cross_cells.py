"""Two inputs whose cross-table has a cell of few patients. Σ expected·x·y would be those patients' own, and date them.

The sites leave that sum out of every matrix, for all terms of the two inputs, since the margins would give one withheld
cell back. It is filled in here from counts of patients and from each term's own total.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.estimation.hazard_terms import UsableTerms
from surlon.estimation.small_counts import is_few
from surlon.features.covariates import Covariates
from surlon.study.schema import Study

_HALVINGS = 50


@dataclass(frozen=True, eq=False)
class CrossCells:
    """A pair's cell is the smallest set of patients who differ from a usual value in each of its terms."""

    withheld: NDArray[np.bool_]
    """(terms, terms)"""
    pairs: NDArray[np.intp]
    """(2, pairs) the withheld entries."""
    usual: Floats
    """(2, pairs) the two values, standardised."""
    jump: Floats
    """(2, pairs) the distance between a term's values if it has two, and otherwise 0."""
    margins: Floats
    """(2, pairs) the share of patients who differ in each term."""
    cell: Floats
    """(pairs,) the share who differ in both."""

    @classmethod
    def of(
        cls, study: Study, covariates: Covariates, usable: UsableTerms, counts: dict[Any, Floats], patients: int
    ) -> Self:
        """From the total of `RowCounts`, where `min_cell` is above 1."""
        cells, terms, gains = counts["cells"], np.arange(len(usable.terms)), covariates.gains(study)
        two_values = cells[0, terms, 1, terms] == 0
        few_gaps = two_values & is_few(counts["third value"], study.privacy.min_cell)
        withheld = _withheld(usable, cells, few_gaps, study.privacy.min_cell)
        pairs = np.array(np.nonzero(withheld))
        nine = cells[:, pairs[0], :, pairs[1]].reshape(-1, 9)
        sides = np.array(np.divmod(nine.argmin(axis=1), 3))
        usual = (covariates.usual(study) - covariates.centres(study)) * gains
        margins = cells[sides, pairs, sides, pairs] / patients
        return cls(
            withheld, pairs, usual[sides, pairs], (gains * two_values)[pairs], margins, nine.min(axis=1) / patients
        )

    def filled(self, sums: dict[str, Floats]) -> dict[str, Floats]:
        """One model's `HazardInformation`, with the withheld entries."""
        information, products, (plain, *weighted) = sums["information"].copy(), sums["products"], sums["margins"]
        whole = self._products(plain)
        # A weight by time can be negative, but 1 more than it cannot.
        information[:, *self.pairs] += [whole, *(self._products(plain + own) - whole for own in weighted)]
        information = (information + information.mT) / 2
        if products.size:
            weights = range(len(products) // len(self.withheld))
            model = np.block([[information[one + two] for two in weights] for one in weights])
            ratio = np.sqrt(products.diagonal() / model.diagonal().clip(1e-300))
            withheld = np.tile(self.withheld & ~np.eye(len(self.withheld), dtype=bool), (len(weights),) * 2)
            products = np.where(withheld, model * ratio * ratio[:, None], products)
        return sums | {"information": information, "products": products}

    def _products(self, totals: Floats) -> Floats:
        """(pairs,) Σ expected·x·y from Σ expected·(1, x), if expected events have the patients' odds ratio."""
        total, usual = totals[0], self.usual
        departures = totals[1:][self.pairs] / total - usual
        shares = np.divide(np.abs(departures), self.jump, out=self.margins.copy(), where=self.jump > 0).clip(1e-12, 1)
        within = _raked(self.cell, self.margins, shares) * (departures / shares).prod(axis=0)
        return total * (within + (usual[::-1] * departures).sum(axis=0) + usual.prod(axis=0))


def _withheld(usable: UsableTerms, cells: Floats, few_gaps: NDArray[np.bool_], min_cell: int) -> NDArray[np.bool_]:
    inputs, terms = np.array([term.input for term in usable.terms]), np.arange(len(usable.terms))
    same_input, used = inputs[:, None] == inputs, usable.used
    is_level, is_reference = np.array([bool(own.levels) for own in usable.terms]), np.isin(terms, [*usable.references])
    # A level without a coefficient shows only as a part of its reference.
    members = np.diag(used) | (same_input & is_reference[:, None] & ~used & (usable.fixed == 0))
    sides = np.stack([used | is_reference, used & ~is_level, used & ~is_level])
    cells = np.einsum("ij,ajbk,lk->aibl", members * 1.0, cells, members * 1.0, optimize=True)
    margins = np.einsum("aiai->ai", cells)
    # Among a rare level's patients, one whose age happens to be the usual one makes no cell.
    few = (cells < min_cell) & (2 * cells <= np.minimum.outer(margins, margins)) & np.multiply.outer(sides, sides)
    shown = (few & (cells > 0)).any(axis=(0, 2)) & ~same_input
    # An empty cell still holds the patients whose gap was filled with the mean.
    shown |= (few & (cells == 0)).any(axis=(0, 2)) & (few_gaps | few_gaps[:, None])
    return (same_input @ shown @ same_input) & used & used[:, None]


def _raked(cell: Floats, margins: Floats, wanted: Floats) -> Floats:
    """The first cell of the 2 × 2 table with the `wanted` margins and the given table's odds ratio. All are shares."""

    def diagonals(cell: Floats, margins: Floats) -> tuple[Floats, Floats]:
        return cell * (1 - margins.sum(axis=0) + cell).clip(1e-12), (margins - cell).clip(1e-12).prod(axis=0)

    (alike, unlike), low, high = diagonals(cell, margins), (wanted.sum(axis=0) - 1).clip(0), wanted.min(axis=0)
    for _ in range(_HALVINGS):
        own_alike, own_unlike = diagonals(middle := (low + high) / 2, wanted)
        above = own_alike * unlike >= own_unlike * alike
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return (low + high) / 2
