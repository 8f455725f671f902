"""Where the splines' knots go: by counts at round values or, in a private study, by the noisy moments."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri

from surlon.core.arrays import Floats
from surlon.estimation.knots import Histogram, fewest_in_a_cell
from surlon.features.scaling import PRIVATE_KNOTS, Scaling
from surlon.features.splines import QUANTILES, Spline
from surlon.study.schema import Study

_EVENTS_FOR_ANOTHER_KNOT = (100, 500)
_SHARES = (np.arange(200) + 0.5) / 200
_LEAST_ROOM, _MOST_ROOM = 0.5, 8
"""From a noisy mean to each end of its range, in standard deviations."""
_WIDEST_STEP = 0.2
"""Between the round values that a private study's knots may have, in standard deviations."""


def counted_splines(
    study: Study, scaling: Scaling, histograms: dict[int, Histogram], events: float
) -> tuple[dict[str, Spline], list[str]]:
    """Those of the columns that can have one, and a note on each that cannot."""
    found, notes, min_cell = {}, [], fewest_in_a_cell(study)
    most = min(QUANTILES) + sum(events >= needed for needed in _EVENTS_FOR_ANOTHER_KNOT)
    for name in study.model.splines:
        if (histogram := histograms.get(column := study.data.numeric.index(name))) is None:
            continue
        tried = (_knots(histogram, count, min_cell) for count in range(most, min(QUANTILES) - 1, -1))
        if (knots := next((each for each in tried if each is not None), None)) is None:
            notes.append(
                f"'{name}' enters as a straight line: a spline needs four ranges of values with {min_cell} training "
                "patients in each."
            )
            continue
        typical = _typical(*histogram.knots(min_cell), scaling.table_mean[column], scaling.table_gain[0, column])
        found[name] = Spline.of(knots, typical)
    return found, notes


def _typical(values: Floats, scores: Floats, mean: float, gain: float) -> Floats:
    """A stand-in for the column, from rounded figures alone: it shapes the model's file.

    Its farthest value makes up for the variance that lies beyond the ranks, as much of a skewed column's does.
    """
    typical = (np.interp(ndtri(_SHARES), scores, values) - mean) * gain
    farthest, lacking = np.abs(typical).argmax(), max(len(typical) - typical @ typical, 0)
    typical[farthest] = np.copysign(np.sqrt(typical[farthest] ** 2 + lacking), typical[farthest])
    return mean + typical / gain


def _knots(histogram: Histogram, count: int, min_cell: int) -> Floats | None:
    """The cuts nearest to Harrell's quantiles, unless they leave fewer than `min_cell` patients in some range.

    With that many in each, no mix of the terms is zero in all but a few patients. The inner knots share out those
    between the outer two, so that a column which is mostly 0 still gets them.
    """
    cuts, below, up_to, patients = histogram
    shares = np.array(QUANTILES[count])
    if not len(allowed := np.flatnonzero((up_to >= min_cell) & (patients - up_to >= min_cell))):
        return None

    def nearest(ranks: Floats) -> NDArray[np.intp]:
        return allowed[np.maximum(below[allowed] - ranks[:, None], ranks[:, None] - up_to[allowed]).argmin(axis=1)]

    first, last = nearest(shares[[0, -1]] * patients)
    chosen = np.array([first, *nearest(np.interp(shares[1:-1], shares[[0, -1]], [up_to[first], below[last]])), last])
    return cuts[chosen] if (np.diff(up_to[chosen]) >= min_cell).all() else None


def noisy_splines(study: Study, ranged: Scaling, fitted: Scaling) -> dict[str, Spline]:
    """At the quantiles of the beta distribution that has each column's range, and its `fitted` mean and spread."""
    found = {}
    for name in study.model.splines:
        column = study.data.numeric.index(name)
        mean, gain, (low, high) = fitted.table_mean[column], fitted.table_gain[0, column], ranged.ranges[column]
        under, over = (np.array([mean - low, high - mean]) * gain).clip(_LEAST_ROOM, _MOST_ROOM)
        # A product below 2 would pile the patients up at the two ends.
        under, over = max(under, min(2 / over, 2**0.5)), max(over, min(2 / under, 2**0.5))
        shape = np.array([under, over]) * (under * over - 1) / (under + over)
        typical = mean + (betaincinv(*shape, _SHARES) * (under + over) - under) / gain
        places, order = int(np.ceil(np.log10(gain / _WIDEST_STEP))), np.arange(PRIVATE_KNOTS)
        steps = np.rint(np.quantile(typical, QUANTILES[PRIVATE_KNOTS]) * 10.0**places)
        knots = (np.maximum.accumulate(steps - order) + order) / 10.0**places
        found[name] = Spline.of(knots.round(places), typical)
    return found
