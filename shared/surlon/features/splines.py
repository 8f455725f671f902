"""Restricted cubic splines: cubic between their knots, and straight beyond the outer two."""

from typing import Self

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle

QUANTILES = {3: (0.1, 0.5, 0.9), 4: (0.05, 0.35, 0.65, 0.95), 5: (0.05, 0.275, 0.5, 0.725, 0.95)}
"""Harrell's places for each number of knots."""


def spline_terms(values: Floats, knots: Floats) -> Floats:
    """(n, knots − 2) the non-linear terms x′, x″, … in the unit of `values`, as Harrell's `rcs` has them.

    With knots t₁ … t_k, term j is ((x − t_j)₊³ − (x − t_{k−1})₊³·(t_k − t_j)/(t_k − t_{k−1})
    + (x − t_k)₊³·(t_{k−1} − t_j)/(t_k − t_{k−1})) / (t_k − t₁)². NaN stays NaN.
    """
    inner, before, last = knots[:-2], knots[-2], knots[-1]
    # Past the last knot the cubes cancel to a line, and would take a far value's digits with them.
    cubes = (np.minimum(values, last)[:, None] - knots[:-1]).clip(0) ** 3
    within = cubes[:, :-1] - cubes[:, -1:] * (last - inner) / (last - before)
    beyond = (values - last).clip(0)[:, None] * 3 * (last - inner) * (before - inner)
    return (within + beyond) / (last - knots[0]) ** 2


def term_names(column: str, knots: Floats) -> list[str]:
    """Those of `spline_terms`: `age'`, `age''` and so on."""
    return [column + "'" * order for order in range(1, len(knots) - 1)]


class Spline(Bundle):
    """One column's knots, and the features that the linear score makes of its terms."""

    knots: Array
    mix: Array
    """(knots, knots − 2) each feature as a mix of 1, the value less the first knot, and `spline_terms`."""

    @classmethod
    def of(cls, knots: Floats, typical: Floats) -> Self:
        """With features that over the `typical` values have unit spread, and no part in a line or in each other.

        The terms themselves are nearly a line. A ridge on them would hold back a bend many times more than a slope.
        """
        basis = _basis(np.append(typical, knots), knots)
        triangle = np.linalg.qr(basis / np.sqrt(len(basis))).R
        return cls(knots=knots, mix=(np.linalg.inv(triangle) * np.sign(triangle.diagonal()))[:, 2:].copy())

    def features(self, values: Floats) -> Floats:
        # Not a matrix product, whose rounding depends on a patient's place among the others.
        return np.einsum("nk,kf->nf", _basis(values, self.knots), self.mix)


def _basis(values: Floats, knots: Floats) -> Floats:
    return np.column_stack([np.ones(len(values)), values - knots[0], spline_terms(values, knots)])
