"""The table's columns: each one's latest value and, with `[model] changes`, its change and its slope."""

from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.records import Records
from surlon.features.group import Column, FeatureGroup
from surlon.features.history import view_fineness
from surlon.features.scaling import Scaling, gain_of, lacks_range
from surlon.features.table import column_names, input_of_columns, table_levels, table_views

_MOST_GAIN, _MOST_GAIN_ON_A_FOUND_RANGE = 8, 32


def indicator_scale(gain: float) -> float:
    """The prior scale of a standardised indicator. Without it, a rare level would be expected to have a huge effect."""
    return min((2 / gain) ** 0.5, 1) if gain else 1


class Table(FeatureGroup):
    """It has the views that its scaling has gains for: see `Design.compact`."""

    name = "table"
    rows_in_a_block = 2**11

    def columns(self) -> list[Column]:
        # A rare indicator is not blown up to unit spread: it would take the whole clipped norm of those who have it.
        half_width = 2 * gain_of(self.scaling.table_gain[0], 0)
        is_indicator = (self.scaling.table_mean == 0.5) & (half_width == 0.5)
        lacking = lacks_range(self.study)[: len(is_indicator)]
        most_gains = np.where(is_indicator, 1, np.where(lacking, _MOST_GAIN_ON_A_FOUND_RANGE, _MOST_GAIN)).tolist()
        inputs, numeric = input_of_columns(self.study).tolist(), len(self.study.data.numeric)
        scales = [1.0] * numeric + [indicator_scale(gain) for gain in self.scaling.table_gain[0, numeric:]]
        return [
            Column(f"{name} {view}", f"table {view}", fineness=fineness, most_gain=most_gain, input=at, scale=scale)
            for view, fineness in islice(view_fineness(self.study).items(), len(self.scaling.table_gain))
            for name, most_gain, at, scale in zip(column_names(self.study), most_gains, inputs, scales, strict=True)
        ]

    def transformed(self, standardised: Floats) -> Floats:
        return standardised

    def values(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        if len(self.scaling.table_gain) > 1:
            views = table_views(self.study, records, visits)
        else:
            views = table_levels(self.study, records, visits)[:, None]
        standardised = self.scaling.standardise_table(views)
        return self.transformed(standardised.reshape(len(visits), -1))

    def measured(self, records: Records, encoded: Any, visits: NDArray[np.int64]) -> Floats:
        views = table_views(self.study, records, visits)
        return np.where(np.isnan(views), np.nan, self.scaling.standardise_table(views)).reshape(len(visits), -1)

    def with_moments(self, centre: Floats, gain: Floats) -> tuple[Scaling, Floats, Floats]:
        """The inputs' own scaling takes them over, so that a network and `predict`'s cautions have them too."""
        before = self.scaling
        centre, gain = centre.reshape(before.table_gain.shape), gain.reshape(before.table_gain.shape)
        scaling = before.replace(
            table_mean=before.table_mean + centre[0] / before.table_gain[0], table_gain=before.table_gain * gain
        )
        rest = np.vstack([np.zeros_like(centre[:1]), (centre * gain)[1:]]).ravel()
        return scaling, self.transformed(rest), np.ones(len(rest))


class DampedTable(Table):
    """asinh(z) in place of each standardised value z, so that an outlier counts for less.

    The level of a column with a spline stays as it is: it is that spline's straight part.
    """

    def transformed(self, standardised: Floats) -> Floats:
        damped, splined = np.arcsinh(standardised), list(map(self.study.data.numeric.index, self.scaling.splines))
        damped[..., splined] = standardised[..., splined]
        return damped
